"""The code that each side of a comparison runs."""

import os
import shutil
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import git
from pytest_dlbench.workers.revisions import copies, lenient
from pytest_dlbench.workers.revisions.copies import WorkingTree

_COMPILE_CACHES = ("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class CodeVersion:
    """Attributes:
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
        """This side's counterpart of a path in the user's checkout."""
        if self.repository and self.files and path.resolve().is_relative_to(self.repository):
            return self.files / path.resolve().relative_to(self.repository)
        return path

    def with_own_caches(self) -> "CodeVersion":
        """A cache that is keyed by an extension's name would hand one side the other's build."""
        caches = {name: str(self.scratch / name.lower()) for name in _COMPILE_CACHES}
        return replace(self, environment={**self.environment, **caches})


def today(scratch: Path, tree: WorkingTree | None) -> CodeVersion:
    """The working tree. Outside git there is no copy of it."""
    if tree is None:
        return CodeVersion("the working tree", scratch / "new")
    tree.link_rest(tree.files)
    return CodeVersion(
        "the working tree", scratch / "new", repository=tree.repository, files=tree.files
    )


def environments(
    scratch: Path, tree: WorkingTree | None, python: str
) -> tuple[CodeVersion, CodeVersion]:
    """Today's files in this environment, and in another."""
    ours = replace(today(scratch, tree), name="this environment")
    # Not resolved: a virtual environment's python is a link to one that knows nothing of it.
    theirs = replace(ours, name=python, scratch=scratch / "old", python=os.path.abspath(python))
    return ours.with_own_caches(), theirs.with_own_caches()


@dataclass(frozen=True)
class Revisions:
    """Two revisions of one repository.

    Attributes:
        tests: Today's test files and pytest's configuration, as paths in the checkout.
        uninitialised: The submodules that neither has.
    """

    new: CodeVersion
    old: CodeVersion
    tests: Collection[Path]
    uninitialised: list[str]

    def baseline_with_todays_tests(self) -> CodeVersion:
        """A third copy, for a test that is new, renamed or changed."""
        old = self.old
        assert old.repository is not None
        assert old.files is not None
        scratch = old.scratch.with_name("old-with-new-tests")
        side = replace(old, scratch=scratch, files=copies.place(old.repository, scratch))
        shutil.copytree(old.files, side.moved(old.repository), symlinks=True, dirs_exist_ok=True)
        for path in self.tests:
            source, target = self.new.moved(path), side.moved(path)
            # A link may lead back into the checkout, where nothing is to be written.
            if source.is_file() and target.parent.resolve().is_relative_to(scratch):
                target.parent.mkdir(parents=True, exist_ok=True)
                target.unlink(missing_ok=True)
                text = source.read_bytes()
                target.write_bytes(lenient.rewritten(text) if path.suffix == ".py" else text)
        return side.with_own_caches()


def revisions(
    scratch: Path,
    tree: WorkingTree,
    sha: str,
    name: str,
    tests: Collection[Path],
    build: str | None,
    at: str | None = None,
) -> Revisions:
    """The working tree, or the commit `at`, and the commit `sha`."""
    repository = tree.repository

    def exported(commit: str, folder: str) -> tuple[Path, list[str]]:
        files = copies.place(repository, scratch / folder)
        left_out = git.export(repository, commit, files)
        git.borrow_history(git.git_folder(repository), commit, files)
        return files, left_out

    old_files, uninitialised = exported(sha, "old")
    if at:
        new_files, _ = exported(at, "at")
        every = {*copies.listed(old_files), *copies.listed(new_files)}
        changed = copies.differing(old_files, new_files, every)
    else:
        new_files, changed = tree.files, tree.changed_in(old_files, tests)

    def side(name: str, folder: str, files: Path, without: Collection[Path]) -> CodeVersion:
        given = sys.executable, repository, files, changed, files != tree.files
        made = CodeVersion(name, scratch / folder, *given).with_own_caches()
        if build:
            made = _built(made, build)
        # Only now, or a build would write to the user's own build folder.
        tree.link_rest(files, without)
        return made

    new = side(at[:10] if at else "the working tree", "new", new_files, ())
    return Revisions(new, side(name, "old", old_files, tests), tests, uninitialised)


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
