"""Reads a git repository. Nothing here changes its working tree, index or refs."""

import errno
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Source

# An untracked file of these kinds may be code that the commit lacks. Logs and reports are not.
SOURCES = (".py", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".toml", ".ini", ".cfg")
_SUBMODULE = "160000"


def _git(folder: Path, *arguments: str, **environment: str) -> str | None:
    """None if it fails. A full disk is raised, since it says nothing about the repository."""
    # Without optional locks, `git status` does not refresh the index.
    env = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C", **environment}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True)
    except OSError:
        return None
    if done.returncode == 0:
        return os.fsdecode(done.stdout).removesuffix("\n")
    if re.search(rb"No space left|quota exceeded|unable to write", done.stderr):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return None


def root(folder: Path) -> Path | None:
    found = _git(folder, "rev-parse", "--show-toplevel")
    return Path(found).resolve() if found else None


def repository_containing(folder: Path) -> Path | None:
    """The repository that has this folder's files. It has none that it ignores, or an install's."""
    repository = root(folder)
    if repository is None or repository == folder.resolve():
        return repository
    if _git(repository, "check-ignore", "-q", str(folder.resolve())) is not None:
        return None
    prefix = Path(sys.prefix).resolve()
    installed = folder.resolve().is_relative_to(prefix) and prefix.is_relative_to(repository)
    return None if installed else repository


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
    changed += [name for name in _untracked(repository) if name.endswith(SOURCES)]
    return Source(head, any(not (repository / name).is_relative_to(storage) for name in changed))


def export(repository: Path, sha: str, into: Path) -> list[str]:
    """Write a commit's files, and its submodules', through an index of our own.

    Returns the submodules that it left out, which the working tree has not initialised either.
    """
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index = {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
        for step in (["read-tree", sha], ["checkout-index", "--all", f"--prefix={into}/"]):
            settings = "-c", "core.sparseCheckout=false"
            if _git(repository, *settings, *step, **index) is None:
                raise DlbenchError(
                    f"git cannot read the files of commit {sha[:12]} in {repository}. "
                    f"Fetch it there with `git fetch origin {sha}`."
                )
    todays, left_out = _submodules(repository), []
    for path, wanted in _submodules(repository, sha).items():
        # It may have been moved since.
        clones = (repository / name for name in (path, *todays))
        initialised = (clone for clone in clones if (clone / ".git").exists())
        if clone := next((clone for clone in initialised if commit(clone, wanted)), None):
            left_out += [f"{path}/{name}" for name in export(clone, wanted, into / path)]
        elif todays.get(path) == wanted and not (repository / path / ".git").exists():
            left_out.append(path)
        else:
            left_out += _export_removed(repository, path, wanted, into / path)
    return left_out


def _export_removed(repository: Path, path: str, sha: str, into: Path) -> list[str]:
    """git keeps the objects of a submodule that was removed or deinitialised."""
    modules = repository / (_git(repository, "rev-parse", "--git-path", "modules") or "")
    for objects in modules.glob("**/objects"):
        with tempfile.TemporaryDirectory() as scratch:
            borrow_history(objects.parent, sha, Path(scratch))
            if commit(Path(scratch), sha):
                return [f"{path}/{name}" for name in export(Path(scratch), sha, into)]
    raise DlbenchError(
        f"The baseline has the submodule {path} at commit {sha[:12]}, which this clone lacks. Run "
        f"`git submodule update --init --recursive`, and then `git fetch origin {sha}` in the "
        "submodule. If it has been removed since, check the baseline out and run those there."
    )


def _submodules(repository: Path, sha: str | None = None) -> dict[str, str]:
    """Each one's commit by its path, at `sha` or else in the index."""
    listing = ("ls-tree", "-r", "-z", sha) if sha else ("ls-files", "--stage", "-z")
    entries = (line.partition("\t") for line in (_git(repository, *listing) or "").split("\0"))
    return {
        path: entry.split()[2 if sha else 1]
        for entry, _, path in entries
        if entry.startswith(_SUBMODULE)
    }


def borrow_history(git_folder: Path, sha: str, into: Path) -> None:
    """Make `into` a repository at that commit, which reads another's objects and has its tags.

    Many projects ask git for their version.
    """
    _git(into, "init", "-q", "--template=")
    ours = into / ".git"
    (ours / "objects/info/alternates").write_text(f"{git_folder / 'objects'}\n")
    (ours / "HEAD").write_text(f"{sha}\n")
    if (git_folder / "shallow").exists():
        (ours / "shallow").write_bytes((git_folder / "shallow").read_bytes())
    where = f"--git-dir={git_folder}", f"--work-tree={into}"
    tags = _git(into, *where, "for-each-ref", "--format=%(objectname) %(refname)", "refs/tags")
    (ours / "packed-refs").write_bytes(os.fsencode(f"{tags}\n" if tags else ""))
    _git(into, "read-tree", sha)


def git_folder(repository: Path) -> Path:
    """A worktree shares it with the checkout that it was added from."""
    return (repository / (_git(repository, "rev-parse", "--git-common-dir") or ".git")).resolve()


def working_files(repository: Path) -> tuple[list[str], list[str], list[str]]:
    """The tracked, the untracked and the ignored. The last two may be whole folders."""
    tracked, untracked = _names(repository, "ls-files"), _untracked(repository)
    ignored = _names(
        repository, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    for path in _submodules(repository):
        if (repository / path / ".git").exists():
            inside = working_files(repository / path)
            for names, more in zip((tracked, untracked, ignored), inside, strict=True):
                names += [f"{path}/{name}" for name in more]
    return tracked, untracked, ignored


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
