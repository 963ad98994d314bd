"""How much of the host's memory there is to be had, and a way to stay within it."""

import ctypes
import math
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@cache
def glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def trim_heap() -> None:
    """Hands back what is free, so that resident memory means memory in use."""
    if libc := glibc():
        libc.malloc_trim(0)


def available_memory() -> int:
    """Bytes that this process can still take, within its container's limit if it has one."""
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # No cgroup, or the limit is "max".
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return free


@contextmanager
def failing_beyond(share: float, most_bytes: float = math.inf) -> Iterator[None]:
    """Makes an allocation fail beyond this share of the available memory, or so many bytes.

    Linux otherwise grants memory that it does not have, and later kills the process for it. With
    the limit, the host runs out of memory as a GPU does: with an error that can be caught.
    """
    if sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(min(share * available_memory(), most_bytes))
    if soft != resource.RLIM_INFINITY:
        limit = min(limit, soft)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
