"""Keeps glibc from handing memory back between calls.

By default, whether a large block goes back to the system depends on what the process did before,
and a call that has to fault its pages in again can take three times as long. The setting is
process-wide and glibc cannot report the old one, so it stays on.
"""

import ctypes
from functools import cache

from pytest_dlbench.host_memory import glibc

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


@cache
def pin_allocator() -> bool:
    """Makes glibc keep what is freed. Returns False where there is no glibc."""
    libc = glibc()
    return bool(libc and libc.mallopt(_M_MMAP_MAX, 0) and libc.mallopt(_M_TRIM_THRESHOLD, -1))


def allocated() -> int | None:
    """The bytes that have been asked for and not freed. None without glibc 2.33 or later."""
    read = getattr(glibc(), "mallinfo2", None)
    if read is None:
        return None
    read.restype = _HeapInfo
    info = read()
    return int(info.uordblks + info.hblkhd)


def allocator_is_pinned() -> bool:
    """Pinning cannot be undone, so an earlier test may have done it."""
    return bool(pin_allocator.cache_info().currsize) and pin_allocator()
