"""Host files, as MPI's launchers take them."""

import re
from pathlib import Path

from pytest_dlbench.errors import DlbenchError

MOST_RANKS = 1024
_LARGEST_FILE = 1_000_000
_LINE = re.compile(r"(\w[\w.@-]*)(?::(\d+)|\s+slots\s*=\s*(\d+))?(?:\s+max.slots=\d+)?", re.I)


def read(path: Path, slots: int = 1) -> tuple[str, ...]:
    """Each rank's host. A line that gives no count has `slots` ranks."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise DlbenchError(f"{path} is over 1 MB, which is more than a host file can be.")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise DlbenchError(f"The host file {path} cannot be read as UTF-8 text: {error}.") from None
    hosts: list[str] = []
    for number, with_comment in enumerate(text.splitlines(), 1):
        if not (line := with_comment.partition("#")[0].strip()):
            continue
        found = _LINE.fullmatch(line)
        count = int(found[2] or found[3] or slots) if found else 0
        if not (found and count):
            raise DlbenchError(
                f"{path}, line {number}: expected HOST, HOST:2 or HOST slots=2, not {line[:60]!r}."
            )
        if len(hosts) + count > MOST_RANKS:
            raise DlbenchError(f"{path} asks for over {MOST_RANKS} ranks. Use torchrun or mpiexec.")
        hosts += [found[1]] * count
    if not hosts:
        raise DlbenchError(f"{path} names no host. Put one on each line.")
    return tuple(hosts)
