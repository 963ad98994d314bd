"""The code that each side of a comparison runs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import git
from pytest_dlbench.workers.revisions import copies, lenient
from pytest_dlbench.workers.revisions.copies import WorkingTree

_WORKING_TREE = "the working tree"
_COMPILE_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True, eq=False)
class CodeVersion:
    """The files and the Python that a worker runs: today's, or those of a gate's other side.

    Attributes:
        scratch: A folder of its own, which goes when the run ends.
        repository: The user's checkout, if this side runs in a copy of it.
        files: Where that copy is.
        changed: If it is one of two revisions, the files in which they differ.
        is_commit: Whether its files come from a commit, and not from the working tree.
    """

    name: str
    scratch: Path
    python: str = sys.executable
    repository: Path | None = None
    files: Path | None = None
    changed: list[str] | None = None
    is_commit: bool = False
    environment: dict[str, str] = field(default_factory=dict)

    def moved(self, path: Path) -> Path:
        """Where this side has a path of the user's checkout."""
        if self.repository and self.files and path.resolve().is_relative_to(self.repository):
            return self.files / path.resolve().relative_to(self.repository)
        return path

    def with_own_caches(self) -> "CodeVersion":
        """A cache that is keyed by an extension's name would hand one side the other's build."""
        caches = {name: str(self.scratch / name.lower()) for name in _COMPILE_CACHES}
        return replace(self, environment={**self.environment, **caches})


@dataclass(frozen=True)
class BaselineCode:
    """The code that today's is run against.

    Attributes:
        with_todays_tests: Gives the same code under today's test files, if those may differ.
    """

    version: CodeVersion
    with_todays_tests: Callable[[], CodeVersion] | None = None


@dataclass(frozen=True)
class Sides:
    """The two sides of a gate. `uninitialised` are the submodules that neither has."""

    new: CodeVersion
    old: BaselineCode
    uninitialised: Sequence[str] = ()


class Workspace:
    """Makes the code versions of one run, in its scratch folder.

    Attributes:
        tree: A copy of the working tree. There is none outside git, or if nothing depends on it.
    """

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.tree: WorkingTree | None = None

    def copy_working_tree(self, repository: Path, started_in: Path) -> WorkingTree:
        """Fix today's code as it is now. Call this before asking for any version."""
        self.tree = WorkingTree(repository, self.scratch / "new", started_in.resolve())
        return self.tree

    @cached_property
    def in_place(self) -> CodeVersion:
        """Today's code where it is, in the user's checkout."""
        return CodeVersion(_WORKING_TREE, self.scratch / "new")

    @cached_property
    def today(self) -> CodeVersion:
        """Today's code, in its copy if there is one."""
        if self.tree is None:
            return self.in_place
        self.tree.link_rest(self.tree.files)
        return replace(self.in_place, repository=self.tree.repository, files=self.tree.files)

    def against_python(self, python: str) -> Sides:
        """Today's files in this environment, and in another."""
        ours = replace(self.today, name="this environment")
        # Not resolved: a virtual environment's python is a link to one that knows nothing of it.
        executable = os.path.abspath(python)
        theirs = replace(ours, name=python, scratch=self.scratch / "old", python=executable)
        return Sides(ours.with_own_caches(), BaselineCode(theirs.with_own_caches()))

    def against_commit(
        self, sha: str, name: str, tests: Collection[Path], build: str | None, at: str | None
    ) -> Sides:
        """The working tree, or else the commit `at`, and the commit `sha`.

        Args:
            name: What messages call the commit `sha`.
            tests: Today's test files and pytest's configuration, as paths in the checkout.
            build: The shell command that builds each side.
        """
        tree = self.tree
        assert tree is not None
        old_files, uninitialised = _export(tree.repository, sha, self.scratch / "old")
        new = replace(self.in_place, repository=tree.repository, files=tree.files)
        if at:
            new_files, _ = _export(tree.repository, at, self.scratch / "at")
            names = {*copies.file_names(old_files), *copies.file_names(new_files)}
            changed = copies.differing(old_files, new_files, names)
            new = replace(new, name=at[:10], files=new_files, changed=changed, is_commit=True)
        else:
            new = replace(new, changed=tree.changed_in(old_files, tests))
        old = replace(new, name=name, scratch=self.scratch / "old", files=old_files, is_commit=True)
        new = _prepared(new, tree, build, without=())
        old = _prepared(old, tree, build, without=tests)
        with_todays_tests = cache(partial(_with_todays_tests, old, new, tests))
        return Sides(new, BaselineCode(old, with_todays_tests), uninitialised)


def _export(repository: Path, commit: str, scratch: Path) -> tuple[Path, list[str]]:
    """The folder with a commit's files, and the submodules that had to be left out."""
    files = copies.make_folder(repository, scratch)
    uninitialised = git.export(repository, commit, files)
    git.borrow_history(git.git_folder(repository), commit, files)
    return files, uninitialised


def _prepared(
    side: CodeVersion, tree: WorkingTree, build: str | None, without: Collection[Path]
) -> CodeVersion:
    """Build it, and give it links to the checkout's files that git does not hold."""
    assert side.files is not None
    files = side.files
    side = side.with_own_caches()
    if build:
        side = _built(side, build)
    # Only now, or a build would write to the user's own build folder.
    tree.link_rest(files, without)
    return side


def _with_todays_tests(old: CodeVersion, new: CodeVersion, tests: Collection[Path]) -> CodeVersion:
    """A third copy, for a test that is new, renamed or changed."""
    assert old.repository is not None
    assert old.files is not None
    scratch = old.scratch.with_name("old-with-new-tests")
    files = copies.make_folder(old.repository, scratch)
    shutil.copytree(old.files, files, symlinks=True, dirs_exist_ok=True)
    side = replace(old, scratch=scratch, files=files)
    for path in tests:
        source, target = new.moved(path), side.moved(path)
        # A link may lead back into the checkout, where nothing is to be written.
        if source.is_file() and target.parent.resolve().is_relative_to(scratch):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            text = source.read_bytes()
            target.write_bytes(lenient.rewritten(text) if path.suffix == ".py" else text)
    return side.with_own_caches()


def _built(side: CodeVersion, command: str) -> CodeVersion:
    environment = {**side.environment, "DLBENCH_SITE": str(side.scratch / "site")}
    (side.scratch / "site").mkdir(parents=True)
    # With this environment's tools first, `python` and `pip` mean what the user expects.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    done = subprocess.run(
        command,
        shell=True,
        cwd=side.files,
        env={**os.environ, **environment, "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise DlbenchError(
            f"--dl-build failed for {side.name}, with exit status {done.returncode}:\n"
            f"{done.stdout[-3000:]}"
        )
    return replace(side, environment=environment)
