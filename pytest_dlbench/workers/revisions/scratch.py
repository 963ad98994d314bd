"""The temporary folder of a run's workers."""

import errno
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_dlbench.errors import DlbenchError

# The read ends when this process does, however it does. The pause lets its workers die first.
_REMOVE_AFTERWARDS = 'read _; sleep 0.1; rm -rf -- "$1"'


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A new folder, which is removed afterwards even if this process is killed."""
    with explaining_a_full_disk():
        path = Path(tempfile.mkdtemp(prefix="dlbench-")).resolve()
    with subprocess.Popen(
        ["sh", "-c", _REMOVE_AFTERWARDS, "sh", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as remover:
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            remover.kill()


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Turn the OSError of a full disk into a message that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise DlbenchError(
            f"The disk that holds {tempfile.gettempdir()} is full ({error.strerror}), and workers "
            "keep their files there. Free some space, or set TMPDIR to another folder."
        ) from None
