"""Chooses how a run is compared, and turns what the workers measured into verdicts."""

import platform
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.compare import differences, side_by_side, stored, verdicts
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.results import baselines, git, reader
from pytest_dlbench.results.records import BenchmarkTime, Run, Verdict
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.repetition import Baseline
from pytest_dlbench.workers.revisions import sides
from pytest_dlbench.workers.revisions.copies import WorkingTree
from pytest_dlbench.workers.revisions.sides import CodeVersion

_OTHER_INPUTS = "its inputs have changed, and the baseline was given today's"
_TODAYS_CODE = (
    "it is not slower with the baseline's code, but the repository does not define what it times, "
    "so both sides may have run today's"
)


@dataclass(frozen=True)
class SideBySide:
    baseline: str
    new: CodeVersion
    old: Baseline
    note: str = ""
    stored: "Stored | None" = None  # For what cannot take turns, if the baseline was saved.

    @property
    def heading(self) -> str:
        return f"Against {self.baseline}, side by side, with 99% bounds.{self.note}"

    def is_settled(self, track: BenchmarkState, limits: Limits, suite_size: int) -> bool:
        return self._obstacle(track) is not None or side_by_side.is_settled(
            track.ratios, limits.time, suite_size, track.disturbed
        )

    def verdict(self, track: BenchmarkState, limits: Limits, suite_size: int) -> Verdict:
        if obstacle := self._obstacle(track):
            return obstacle
        old, new = (
            [BenchmarkTime.of(result) for result in side] for side in (track.old, track.new)
        )
        found = side_by_side.verdict(track.ratios, limits.time, suite_size, track.disturbed)
        found = verdicts.annotated(found, old, new, limits.memory)
        # The sides differ in the repository's code alone, so a change is real. No change may only
        # mean that today's code ran on both.
        changed = found.outcome == "faster" or verdicts.fails_gate(found, strict=False)
        if track.may_be_todays_code and not changed:
            return Verdict("new", reason=_TODAYS_CODE)
        if track.on_todays_inputs:
            return replace(found, reason="; ".join(filter(None, (found.reason, _OTHER_INPUTS))))
        return found

    def _obstacle(self, track: BenchmarkState) -> Verdict | None:
        if track.unpaired or not track.old:
            return track.unpaired
        change = differences.in_hardware(
            BenchmarkTime.of(track.old[0]), BenchmarkTime.of(track.new[0])
        )
        return Verdict("not comparable", reason=change) if change else None


@dataclass(frozen=True)
class Stored:
    baseline: str
    new: CodeVersion
    run: Run
    why: str
    history: list[Run] = field(repr=False)
    damaged: list[str]
    old: None = None

    @property
    def heading(self) -> str:
        return (
            f"Against {self.baseline}, from stored numbers, because {self.why}. "
            "The 95% bounds include the drift between runs."
            + "".join(f" Left out of the history: {damage}" for damage in self.damaged)
        )

    def is_settled(self, track: BenchmarkState, limits: Limits, suite_size: int) -> bool:
        """A bad reading is tried again in a fresh process before it counts."""
        found = self.verdict(track, limits, suite_size)
        return not stored.needs_another_process(found, len(track.new))

    def verdict(self, track: BenchmarkState, limits: Limits, suite_size: int) -> Verdict:
        old = self.run.benchmarks.get(track.nodeid)
        if old is None:
            return Verdict("new")
        drift = stored.drift(track.nodeid, old, self.history)
        return stored.verdict(
            old, [BenchmarkTime.of(r) for r in track.new], drift, limits, suite_size
        )


def choose(
    config: pytest.Config, scratch: Path, tree: WorkingTree | None, items: Collection[pytest.Item]
) -> SideBySide | Stored:
    """`items` are the selected benchmarks. There is no `tree` outside git."""
    against, name = config.getoption("dl_against"), config.getoption("dl_compare")
    repository = tree.repository if tree else None
    if against is not None:
        sha = git.commit(repository, against) if repository else None
        if sha is None and (python := shutil.which(against)):
            ours, theirs = sides.environments(scratch, tree, python)
            return SideBySide(against, ours, Baseline(theirs))
        if tree is None:
            raise DlbenchError(
                f"--dl-against {against}: that is no Python executable, such as ENV/bin/python, "
                f"and {config.rootpath} is not in a git repository, or is ignored by it."
            )
        if sha is None:
            raise DlbenchError(
                f"--dl-against {against}: that is no Python executable, and no commit that this "
                "clone has. If it is shallow, run `git fetch --unshallow` or `git fetch origin "
                f"{against.removeprefix('origin/')}`."
            )
        return _with_commit(config, scratch, tree, items, sha, f"{against} ({sha[:10]})")
    storage = options.storage(config)
    run, label = baselines.load(storage, name), f"baseline {name}"
    used = {item.stash[VARIANT].cell.framework for item in items if VARIANT in item.stash}
    why = (
        "--dl-stored was given"
        if config.getoption("dl_stored")
        else _cannot_rerun(run, repository, used)
    )
    damaged: list[str] = []
    history = list(reader.recent(storage, damaged.append))
    if why:
        return Stored(label, sides.today(scratch, tree), run, why, history, damaged)
    assert tree is not None
    assert run.source.commit is not None
    if git.commit(tree.repository, run.source.commit) is None:
        raise DlbenchError(
            f"The commit of {label} is not in this clone, as happens when it is shallow. Run "
            f"`git fetch origin {run.source.commit}`. Or pass --dl-stored to compare with its "
            "stored numbers, which show only large slowdowns."
        )
    sha = run.source.commit
    rerun = _with_commit(config, scratch, tree, items, sha, f"{label} ({sha[:10]})")
    return replace(rerun, stored=Stored(label, rerun.new, run, "", history, damaged))


def _with_commit(
    config: pytest.Config,
    scratch: Path,
    tree: WorkingTree,
    items: Collection[pytest.Item],
    sha: str,
    label: str,
) -> SideBySide:
    build, at = config.getoption("dl_build"), config.getoption("dl_at")
    both = sides.revisions(scratch, tree, sha, label, _test_files(config, items), build, at)
    note = "" if both.new.changed else " The working tree is that very commit."
    if both.uninitialised:
        note += f" Neither side has {', '.join(both.uninitialised)}: it is not initialised."
    old = Baseline(both.old, cache(both.baseline_with_todays_tests))
    return SideBySide(label, both.new, old, note)


def _test_files(config: pytest.Config, items: Collection[pytest.Item]) -> set[Path]:
    """Those of the benchmarks, with the files that configure them."""
    files = {item.path.resolve() for item in items}
    conftests = {folder / "conftest.py" for file in files for folder in file.parents}
    every = files | conftests | ({config.inipath.resolve()} if config.inipath else set())
    return {file for file in every if file.is_file()}


def _cannot_rerun(run: Run, repository: Path | None, used: Collection[str]) -> str | None:
    if run.source.commit is None:
        return "it does not record a commit"
    if run.source.dirty:
        return "it was saved from uncommitted edits"
    if repository is None:
        return "this is not a git repository"
    then, now = {"Python": _minor(run.python)}, {"Python": _minor(platform.python_version())}
    for figure in run.benchmarks.values():
        if figure.result and figure.result.identity.framework in used:
            then |= figure.result.versions
            now |= frameworks.load(figure.result.identity.framework).versions()
    changed = [
        library
        for library, version in then.items()
        if version and now.get(library, version) != version
    ]
    if changed:
        return (
            f"it was saved with {changed[0]} {then[changed[0]]}, and this is {now.get(changed[0])}"
        )
    return None


def _minor(python: str | None) -> str:
    return ".".join((python or "").split(".")[:2])
