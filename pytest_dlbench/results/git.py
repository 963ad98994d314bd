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
_SUBMODULE_MODE = "160000"


def _git(folder: Path, *arguments: str, **environment: str) -> str | None:
    """git's output, or None if it fails. A full disk raises, since that is not git's failure."""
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
    """The top of the working tree that `folder` lies in, if there is one."""
    found = _git(folder, "rev-parse", "--show-toplevel")
    return Path(found).resolve() if found else None


def repository_containing(folder: Path) -> Path | None:
    """Like `root`, but None for a folder that the repository ignores, or an installed package."""
    repository = root(folder)
    if repository is None or repository == folder.resolve():
        return repository
    if _git(repository, "check-ignore", "-q", str(folder.resolve())) is not None:
        return None
    prefix = Path(sys.prefix).resolve()
    installed = folder.resolve().is_relative_to(prefix) and prefix.is_relative_to(repository)
    return None if installed else repository


def commit(repository: Path, revision: str) -> str | None:
    """The hash that `revision` stands for. None if this clone has no such commit."""
    return _git(
        repository, "rev-parse", "-q", "--verify", "--end-of-options", f"{revision}^{{commit}}"
    )


def _names(repository: Path, *arguments: str) -> list[str]:
    return [name for name in (_git(repository, *arguments, "-z") or "").split("\0") if name]


def _untracked(repository: Path) -> list[str]:
    """The untracked files, less virtual environments, which older Pythons do not hide from git."""
    names = _names(repository, "ls-files", "--others", "--exclude-standard")
    marker = "/pyvenv.cfg"
    environments = tuple(name.removesuffix(marker) + "/" for name in names if name.endswith(marker))
    return [name for name in names if not name.startswith(environments)]


def source(folder: Path, storage: Path) -> Source:
    """The commit of the code in `folder`. Changes under `storage` do not make it dirty."""
    repository = root(folder)
    head = commit(repository, "HEAD") if repository else None
    if repository is None or head is None:
        return Source(None, False)
    lines = _names(repository, "status", "--porcelain", "--no-renames", "--untracked-files=no")
    changed = [line[3:] for line in lines]
    changed += [name for name in _untracked(repository) if name.endswith(SOURCES)]
    return Source(head, any(not (repository / name).is_relative_to(storage) for name in changed))


def export(repository: Path, sha: str, into: Path) -> list[str]:
    """Writes a commit's files, and its submodules', into a folder.

    Returns the submodules that it left out, which the working tree has not initialised either.
    """
    _check_out(repository, sha, into)
    current = _submodules_in_index(repository)
    left_out = []
    for path, wanted in _submodules_at(repository, sha).items():
        # The submodule may have been moved since, so every one of today's is asked.
        if clone := _clone_with(wanted, [repository / name for name in (path, *current)]):
            left_out += [f"{path}/{name}" for name in export(clone, wanted, into / path)]
        elif current.get(path) == wanted and not _is_initialised(repository / path):
            left_out.append(path)
        else:
            left_out += _export_removed(repository, path, wanted, into / path)
    return left_out


def _check_out(repository: Path, sha: str, into: Path) -> None:
    """Uses an index of its own, so that the repository's stays as it is."""
    into.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index = str(Path(scratch, "index"))
        settings = ["-c", "core.sparseCheckout=false"]
        for step in (["read-tree", sha], ["checkout-index", "--all", f"--prefix={into}/"]):
            if _git(repository, *settings, *step, GIT_INDEX_FILE=index) is None:
                raise DlbenchError(
                    f"git cannot read the files of commit {sha[:12]} in {repository}. "
                    f"Fetch it there with `git fetch origin {sha}`."
                )


def _is_initialised(submodule: Path) -> bool:
    return (submodule / ".git").exists()


def _clone_with(sha: str, submodules: list[Path]) -> Path | None:
    for submodule in submodules:
        if _is_initialised(submodule) and commit(submodule, sha):
            return submodule
    return None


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


def _submodules_at(repository: Path, sha: str) -> dict[str, str]:
    return _submodules_in(_git(repository, "ls-tree", "-r", "-z", sha), hash_column=2)


def _submodules_in_index(repository: Path) -> dict[str, str]:
    return _submodules_in(_git(repository, "ls-files", "--stage", "-z"), hash_column=1)


def _submodules_in(listing: str | None, hash_column: int) -> dict[str, str]:
    """Each submodule's commit, by its path."""
    found = {}
    for line in (listing or "").split("\0"):
        columns, _, path = line.partition("\t")
        if columns.startswith(_SUBMODULE_MODE):
            found[path] = columns.split()[hash_column]
    return found


def borrow_history(git_folder: Path, sha: str, into: Path) -> None:
    """Makes `into` a repository at that commit, which reads another's objects and has its tags.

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
    """The folder with its objects, which a worktree shares with the checkout it was added from."""
    return (repository / (_git(repository, "rev-parse", "--git-common-dir") or ".git")).resolve()


def working_files(repository: Path) -> tuple[list[str], list[str], list[str]]:
    """The tracked, untracked and ignored files. The last two may name whole folders."""
    tracked = _names(repository, "ls-files")
    untracked = _untracked(repository)
    ignored = _names(
        repository, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    for path in _submodules_in_index(repository):
        if _is_initialised(repository / path):
            inside = working_files(repository / path)
            for names, more in zip((tracked, untracked, ignored), inside, strict=True):
                names += [f"{path}/{name}" for name in more]
    return tracked, untracked, ignored


def commits_between(repository: Path, first: str, last: str) -> list[str]:
    """The commits from one to the other, oldest first. A merged branch counts as its merge."""
    start = _require_commit(repository, first)
    end = _require_commit(repository, last)
    options = ("--ancestry-path", "--first-parent", "--reverse")
    later = _git(repository, "rev-list", *options, f"{start}..{end}")
    if not later:
        raise DlbenchError(f"{first} is not before {last} on its line of first parents.")
    return [start, *later.split()]


def _require_commit(repository: Path, revision: str) -> str:
    sha = commit(repository, revision)
    if sha is None:
        raise DlbenchError(f"This clone has no commit {revision}. If it is shallow, fetch more.")
    return sha


def summary(repository: Path, sha: str) -> str:
    """A commit's short hash and its subject."""
    text = _git(repository, "log", "-1", "--no-show-signature", "--format=%h %s", sha) or sha
    return "".join(c for c in text if c.isprintable())
