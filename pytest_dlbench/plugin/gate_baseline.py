"""Chooses what a gate compares with, and by which method, from the command line's options."""

import platform
import shutil
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.compare.gate_methods import SideBySideMethod, StoredMethod
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.results import baselines, git, reader
from pytest_dlbench.results.records import Run
from pytest_dlbench.workers.revisions.sides import BaselineCode, CodeVersion, Sides, Workspace


@dataclass(frozen=True)
class GatePlan:
    """What a gate runs, and how it judges it.

    Attributes:
        baseline_name: What messages call the baseline.
        heading: The line above the verdicts.
        new, old: The code of each side. There is no `old` if stored numbers stand for it.
        stored: The baseline's numbers, if it was saved. A test that cannot take turns needs them.
    """

    baseline_name: str
    heading: str
    method: SideBySideMethod | StoredMethod
    new: CodeVersion
    old: BaselineCode | None = None
    stored: StoredMethod | None = None


def choose(config: pytest.Config, workspace: Workspace, items: Collection[pytest.Item]) -> GatePlan:
    """The plan for --dl-against or --dl-compare. `items` are the selected benchmarks."""
    against = config.getoption("dl_against")
    if against is None:
        return _against_saved_run(config, workspace, items)
    tree = workspace.tree
    if tree and (sha := git.commit(tree.repository, against)):
        return _against_commit(config, workspace, items, sha, against)
    if python := shutil.which(against):
        return _side_by_side(against, workspace.against_python(python))
    if tree is None:
        raise DlbenchError(
            f"--dl-against {against}: that is no Python executable, such as ENV/bin/python, "
            f"and {config.rootpath} is not in a git repository, or is ignored by it."
        )
    raise DlbenchError(
        f"--dl-against {against}: that is no Python executable, and no commit that this "
        "clone has. If it is shallow, run `git fetch --unshallow` or `git fetch origin "
        f"{against.removeprefix('origin/')}`."
    )


def _against_saved_run(
    config: pytest.Config, workspace: Workspace, items: Collection[pytest.Item]
) -> GatePlan:
    """Run the saved baseline's commit again if that can be done, and else use its numbers."""
    storage = options.storage(config)
    run = baselines.load(storage, config.getoption("dl_compare"))
    name = f"baseline {config.getoption('dl_compare')}"
    why_stored = _why_not_rerun(config, workspace, items, run)
    damaged: list[str] = []
    stored = StoredMethod(run, list(reader.recent(storage, damaged.append)))
    if why_stored:
        heading = (
            f"Against {name}, from stored numbers, because {why_stored}. "
            "The 95% bounds include the drift between runs."
        )
        heading += "".join(f" Left out of the history: {damage}" for damage in damaged)
        return GatePlan(name, heading, stored, workspace.today, stored=stored)
    sha = run.source.commit
    assert sha is not None
    assert workspace.tree is not None
    if git.commit(workspace.tree.repository, sha) is None:
        raise DlbenchError(
            f"The commit of {name} is not in this clone, as happens when it is shallow. Run "
            f"`git fetch origin {sha}`. Or pass --dl-stored to compare with its "
            "stored numbers, which show only large slowdowns."
        )
    return replace(_against_commit(config, workspace, items, sha, name), stored=stored)


def _against_commit(
    config: pytest.Config, workspace: Workspace, items: Collection[pytest.Item], sha: str, name: str
) -> GatePlan:
    name = f"{name} ({sha[:10]})"
    build, at = config.getoption("dl_build"), config.getoption("dl_at")
    sides = workspace.against_commit(sha, name, _test_files(config, items), build, at)
    note = ""
    if not sides.new.changed:
        note += " The working tree is that very commit."
    if sides.uninitialised:
        note += f" Neither side has {', '.join(sides.uninitialised)}: it is not initialised."
    return _side_by_side(name, sides, note)


def _side_by_side(name: str, sides: Sides, note: str = "") -> GatePlan:
    heading = f"Against {name}, side by side, with 99% bounds.{note}"
    return GatePlan(name, heading, SideBySideMethod(), sides.new, sides.old)


def _test_files(config: pytest.Config, items: Collection[pytest.Item]) -> set[Path]:
    """The benchmarks' files, with those that configure them."""
    files = {item.path.resolve() for item in items}
    files |= {folder / "conftest.py" for file in files for folder in file.parents}
    if config.inipath:
        files.add(config.inipath.resolve())
    return {file for file in files if file.is_file()}


def _why_not_rerun(
    config: pytest.Config, workspace: Workspace, items: Collection[pytest.Item], run: Run
) -> str | None:
    """Why a saved run's code is not to be run again beside today's, if it is not."""
    if config.getoption("dl_stored"):
        return "--dl-stored was given"
    if run.source.commit is None:
        return "it does not record a commit"
    if run.source.dirty:
        return "it was saved from uncommitted edits"
    if workspace.tree is None:
        return "this is not a git repository"
    used = {item.stash[VARIANT].cell.framework for item in items if VARIANT in item.stash}
    return _changed_version(run, used)


def _changed_version(run: Run, used_frameworks: Collection[str]) -> str | None:
    """The first of Python and the frameworks' libraries whose version is not the saved run's."""
    then = {"Python": _minor(run.python)}
    now = {"Python": _minor(platform.python_version())}
    for saved in run.benchmarks.values():
        if saved.result and saved.result.identity.framework in used_frameworks:
            then |= saved.result.versions
            now |= frameworks.load(saved.result.identity.framework).versions()
    for library, version in then.items():
        if version and now.get(library, version) != version:
            return f"it was saved with {library} {version}, and this is {now[library]}"
    return None


def _minor(python: str | None) -> str:
    return ".".join((python or "").split(".")[:2])
