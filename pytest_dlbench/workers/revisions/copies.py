"""Copies of the user's repository, which a side runs in as it would in the checkout itself."""

import filecmp
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pytest_dlbench.results import git

# A larger untracked file is linked, so that a gate does not begin by copying weights.
_LARGEST_COPY = 16_000_000
_CACHES = ("__pycache__", ".pytest_cache")


def make_folder(repository: Path, scratch: Path) -> Path:
    """Make an empty folder for a copy, amid links to the checkout's neighbours, as `../data`."""
    original = Path(repository.anchor)
    copy = scratch / "root"
    for part in repository.parts[1:]:
        copy.mkdir(parents=True)
        with suppress(PermissionError):
            for name in set(os.listdir(original)) - {part}:
                (copy / name).symlink_to(original / name)
        original /= part
        copy /= part
    copy.mkdir(parents=True)
    return copy


class WorkingTree:
    """The checkout, copied to `files` as it is now. Later edits do not reach the copy."""

    def __init__(self, repository: Path, scratch: Path, started_in: Path) -> None:
        self._started_in = started_in
        self.repository = repository
        self.files = make_folder(repository, scratch)
        self._tracked, self._untracked, self._ignored = git.working_files(repository)
        self._copied_at: dict[str, int] = {}
        small = (name for name in self._untracked if not _is_large(repository / name))
        for name in (*self._tracked, *small):
            source, target = repository / name, self.files / name
            if source.is_file() or source.is_symlink():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, target, follow_symlinks=False)
                self._copied_at[name] = target.lstat().st_mtime_ns
        if head := git.commit(repository, "HEAD"):
            git.borrow_history(git.git_folder(repository), head, self.files)

    def link_rest(self, files: Path, without: Collection[Path] = ()) -> None:
        """Give a side what git does not hold, such as data. It gets no source that is new today.

        Nor does it get the files that are named in `without`, or a folder that has one.
        """
        if self._started_in.is_relative_to(self.repository):
            # As a link, it would lead a worker and its relative paths back to the checkout.
            (files / self._started_in.relative_to(self.repository)).mkdir(
                parents=True, exist_ok=True
            )
        data = (name for name in self._untracked if not name.endswith(git.SOURCES))
        kept_out = {folder for path in without for folder in (path, *path.parents)}
        for name in (*data, *self._ignored):
            source = self.repository / name
            if source.name not in _CACHES and source not in kept_out:
                _link(source, files / name, files)

    def hand_back(self) -> None:
        """Put what the tests wrote in the checkout, but over nothing that has changed there."""
        for name in file_names(self.files):
            written, target = self.files / name, self.repository / name
            copied_at = self._copied_at.get(name)
            if written.is_symlink() or written.stat().st_mtime_ns == copied_at:
                continue
            if not os.path.lexists(target) or target.lstat().st_mtime_ns == copied_at:
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(written, target)

    def changed_in(self, files: Path, tests: Collection[Path]) -> list[str]:
        """The files that differ from those of a commit's copy, or that only one of the two has.

        `tests` count even if git ignores them.
        """
        sources = (name for name in self._untracked if name.endswith(git.SOURCES))
        changed = differing(self.files, files, {*self._tracked, *sources, *file_names(files)})
        inside = (path for path in tests if path.is_relative_to(self.repository))
        names = (str(path.relative_to(self.repository)) for path in inside)
        return sorted({*changed, *(name for name in names if not (files / name).exists())})


def file_names(files: Path) -> list[str]:
    """Every file of a copy, relative to it, without git's and the caches."""
    found = []
    for folder, inside, names in os.walk(files):
        inside[:] = [name for name in inside if name not in (".git", *_CACHES)]
        found += [str(Path(folder, name).relative_to(files)) for name in names]
    return found


def differing(one: Path, other: Path, names: Iterable[str]) -> list[str]:
    """Those of the named files that differ between two folders, or that only one of them has."""
    return sorted(name for name in names if _differ(one / name, other / name))


def _differ(one: Path, other: Path) -> bool:
    if one.is_file() and other.is_file():
        return not filecmp.cmp(one, other, shallow=False)
    return one.is_file() or other.is_file()


def _is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > _LARGEST_COPY


def _link(source: Path, target: Path, files: Path) -> None:
    """Link to `source`, but keep what the side has, and never write through an earlier link."""
    if target.is_symlink() or not target.parent.resolve().is_relative_to(files):
        return
    if target.is_dir() and source.is_dir():
        for entry in source.iterdir():
            if entry.name not in _CACHES:
                _link(entry, target / entry.name, files)
    elif not target.exists():
        with suppress(FileExistsError, NotADirectoryError):  # The side has a file of that name.
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(source)
