"""Reads a git repository. Nothing here changes its working tree, index or refs."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.records import Source

# An untracked file of these kinds may be code that the commit lacks. Logs and reports are not.
_SOURCES = (
    ".py",
    ".pyx",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".cuh",
    ".h",
    ".hpp",
    ".toml",
    ".ini",
    ".cfg",
)


def _git(folder: Path, *arguments: str, **environment: str) -> str | None:
    # Without optional locks, `git status` does not refresh the index.
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", **environment}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True)
    except OSError:
        return None
    return os.fsdecode(done.stdout).removesuffix("\n") if done.returncode == 0 else None


def root(folder: Path) -> Path | None:
    found = _git(folder, "rev-parse", "--show-toplevel")
    return Path(found).resolve() if found else None


def commit(repository: Path, revision: str) -> str | None:
    return _git(
        repository, "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    )


def _names(repository: Path, *arguments: str) -> list[str]:
    return [name for name in (_git(repository, *arguments, "-z") or "").split("\0") if name]


def _untracked(repository: Path) -> list[str]:
    """Without virtual environments, which older Pythons do not hide from git."""
    names = _names(repository, "ls-files", "--others", "--exclude-standard")
    marker = "/pyvenv.cfg"
    environments = tuple(name.removesuffix(marker) + "/" for name in names if name.endswith(marker))
    return [name for name in names if not name.startswith(environments)]


def source(folder: Path, storage: Path) -> Source:
    repository = root(folder)
    head = commit(repository, "HEAD") if repository else None
    if repository is None or head is None:
        return Source(None, False)
    lines = _names(repository, "status", "--porcelain", "--no-renames", "--untracked-files=no")
    changed = [line[3:] for line in lines]
    changed += [name for name in _untracked(repository) if name.endswith(_SOURCES)]
    return Source(head, any(not (repository / name).is_relative_to(storage) for name in changed))


def export(repository: Path, sha: str, into: Path) -> None:
    """Write a commit's files, and its submodules', through an index of our own."""
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
        for step in (["read-tree", sha], ["checkout-index", "--all", f"--prefix={into}/"]):
            if _git(repository, "-c", "core.sparseCheckout=false", *step, **index) is None:
                raise DlbenchError(
                    f"git cannot read the files of commit {sha[:12]} in {repository}. "
                    f"Fetch it there with `git fetch origin {sha}`."
                )
    for line in (_git(repository, "ls-tree", "-r", "-z", sha) or "").split("\0"):
        entry, _, path = line.partition("\t")
        if entry.startswith("160000") and (repository / path / ".git").exists():
            export(repository / path, entry.split()[2], into / path)


def copy_working_tree(repository: Path, into: Path) -> None:
    """Tracked files as they are now, and untracked ones that are not ignored."""
    for name in (*_names(repository, "ls-files", "--recurse-submodules"), *_untracked(repository)):
        if (repository / name).is_file() or (repository / name).is_symlink():
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(repository / name, into / name, follow_symlinks=False)


def line(repository: Path, first: str, last: str) -> list[str]:
    """The commits from one to the other, oldest first. A merged branch counts as its merge."""
    ends = [commit(repository, name) for name in (first, last)]
    for name, sha in zip((first, last), ends, strict=True):
        if sha is None:
            raise DlbenchError(f"This clone has no commit {name}. If it is shallow, fetch more.")
    path = ("--ancestry-path", "--first-parent", "--reverse", f"{ends[0]}..{ends[1]}")
    if not (later := (_git(repository, "rev-list", *path) or "").split()):
        raise DlbenchError(f"{first} is not before {last} on its line of first parents.")
    return [str(ends[0]), *later]


def summary(repository: Path, sha: str) -> str:
    text = _git(repository, "log", "-1", "--no-show-signature", "--format=%h %s", sha) or sha
    return "".join(c for c in text if c.isprintable())
