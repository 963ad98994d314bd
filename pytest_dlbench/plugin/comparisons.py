"""Chooses how a run is compared, and turns what the workers measured into verdicts."""

import platform
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.history import baselines, git, reader
from pytest_dlbench.plugin import options
from pytest_dlbench.records import Figure, Run, Verdict
from pytest_dlbench.regression import side_by_side, stored, verdicts
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers import sides
from pytest_dlbench.workers.campaign import Track
from pytest_dlbench.workers.sides import Side


@dataclass(frozen=True)
class SideBySide:
    baseline: str
    new: Side
    old: Side
    note: str = ""
    stored: "Stored | None" = None  # For what cannot take turns, if the baseline was saved.

    @property
    def heading(self) -> str:
        return f"Against {self.baseline}, side by side, with 99% bounds.{self.note}"

    def is_settled(self, track: Track, limits: Limits, suite_size: int) -> bool:
        return self._obstacle(track) is not None or side_by_side.is_settled(
            track.ratios, limits.time, suite_size
        )

    def verdict(self, track: Track, limits: Limits, suite_size: int) -> Verdict:
        if obstacle := self._obstacle(track):
            return obstacle
        old, new = ([Figure.of(result) for result in side] for side in (track.old, track.new))
        found = side_by_side.verdict(track.ratios, limits.time, suite_size)
        return verdicts.annotated(found, old, new, limits.memory)

    def _obstacle(self, track: Track) -> Verdict | None:
        if track.unpaired is not None:
            return (
                Verdict("not comparable", reason=track.unpaired)
                if track.unpaired
                else Verdict("new")
            )
        return verdicts.incomparable(Figure.of(track.old[0]), Figure.of(track.new[0]))


@dataclass(frozen=True)
class Stored:
    baseline: str
    new: Side
    run: Run
    why: str
    history: list[Run] = field(repr=False)
    old: None = None

    @property
    def heading(self) -> str:
        return (
            f"Against {self.baseline}, from stored numbers, because {self.why}. "
            "The 95% bounds include the drift between runs."
        )

    def is_settled(self, track: Track, limits: Limits, suite_size: int) -> bool:
        """A bad reading is tried again in a fresh process before it counts."""
        found = self.verdict(track, limits, suite_size)
        doubtful = found.regressed or found.outcome == "inconclusive"
        return not doubtful or len(track.new) >= stored.MOST_PROCESSES

    def verdict(self, track: Track, limits: Limits, suite_size: int) -> Verdict:
        old = self.run.figures.get(track.nodeid)
        if old is None:
            return Verdict("new")
        drift = stored.drift(track.nodeid, old, self.history)
        return stored.verdict(old, [Figure.of(r) for r in track.new], drift, limits, suite_size)


def choose(
    config: pytest.Config, scratch: Path, used: Collection[str]
) -> SideBySide | Stored | None:
    """`used` are the frameworks of the selected tests."""
    against, name = config.getoption("dl_against"), config.getoption("dl_compare")
    repository = git.root(config.rootpath)
    if against is not None:
        sha = git.commit(repository, against) if repository else None
        if sha is None and (python := shutil.which(against)):
            return SideBySide(against, *sides.environments(scratch, python))
        if repository is None:
            raise DlbenchError(
                f"--dl-against {against}: that is no Python executable, "
                f"and {config.rootpath} is not in a git repository."
            )
        if sha is None:
            raise DlbenchError(
                f"--dl-against {against}: that is no Python executable, and no commit that this "
                "clone has. If it is shallow, run `git fetch --unshallow` or `git fetch origin "
                f"{against.removeprefix('origin/')}`."
            )
        return _with_commit(config, scratch, repository, sha, f"{against} ({sha[:10]})")
    if name is None:
        return None
    storage = options.storage(config)
    run, label = baselines.load(storage, name), f"baseline {name}"
    why = (
        "--dl-stored was given"
        if config.getoption("dl_stored")
        else _cannot_rerun(run, repository, used)
    )
    ours = Side("the working tree", scratch)
    numbers = Stored(label, ours, run, why or "", list(reader.recent(storage)))
    if why:
        return numbers
    assert repository is not None
    assert run.source.commit is not None
    if git.commit(repository, run.source.commit) is None:
        raise DlbenchError(
            f"The commit of {label} is not in this clone, as happens when it is shallow. Run "
            f"`git fetch origin {run.source.commit}`. Or pass --dl-stored to compare with its "
            "stored numbers, which show only large slowdowns."
        )
    sha = run.source.commit
    rerun = _with_commit(config, scratch, repository, sha, f"{label} ({sha[:10]})")
    return replace(rerun, stored=numbers)


def _with_commit(
    config: pytest.Config, scratch: Path, repository: Path, sha: str, label: str
) -> SideBySide:
    now = git.source(repository, options.storage(config))
    note = " The working tree is that very commit." if now.commit == sha and not now.dirty else ""
    return SideBySide(
        label,
        *sides.revisions(
            scratch, repository, sha, label, config.getoption("dl_build"), config.getoption("dl_at")
        ),
        note,
    )


def _cannot_rerun(run: Run, repository: Path | None, used: Collection[str]) -> str | None:
    if run.source.commit is None:
        return "it does not record a commit"
    if run.source.dirty:
        return "it was saved from uncommitted edits"
    if repository is None:
        return "this is not a git repository"
    then, now = {"Python": _minor(run.python)}, {"Python": _minor(platform.python_version())}
    for figure in run.figures.values():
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
