"""Tries an output's path before the work that fills it, and says why a write failed."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_dlbench.errors import DlbenchError

_CAUSES: dict[int | None, str] = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EROFS: "the disk is read-only",
    errno.EFBIG: "the file is over the size limit (ulimit -f)",
    errno.EACCES: "permission is denied",
    errno.ENOTDIR: "a file stands where it needs a folder",
    errno.EEXIST: "a file stands where it needs a folder",
    errno.EISDIR: "it is a folder",
    errno.ENOENT: "its folder does not exist",
}


def cause(error: OSError) -> str:
    """Why a write failed, in words."""
    return _CAUSES.get(error.errno) or error.strerror or str(error)


@contextmanager
def writing(path: Path, option: str) -> Iterator[None]:
    """Turns a failed write into an error that names the path, and the `option` that sets it."""
    try:
        yield
    except OSError as error:
        raise DlbenchError(
            f"{path} cannot be written: {cause(error)}. Mend that, or give {option} another path."
        ) from None


def require_folder(folder: Path, option: str) -> None:
    """Raises unless a file can be written in `folder`, once that is made. Nothing is made here."""
    with writing(folder, option):
        _write_a_byte(_nearest_that_exists(folder))


def require_file(file: Path, option: str, makes_folder: bool = False) -> None:
    """Raises unless `file` can be written. It is neither made nor changed."""
    with writing(file, option):
        if file.is_file() or file.is_dir():
            file.open("ab").close()
        elif not file.exists():  # Otherwise it is a pipe or a device, such as /dev/stdout.
            _write_a_byte(_nearest_that_exists(file.parent) if makes_folder else file.parent)


def _nearest_that_exists(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if path.exists())


def _write_a_byte(folder: Path) -> None:
    # A full disk may still take an empty file.
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        file.write(b"0")
