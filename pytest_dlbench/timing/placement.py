"""Which core this process's threads are on. All of them stay free to move on.

A pool's idle thread spins. While it shares a core with the main thread, each parallel operator
takes milliseconds, and the system may need a tenth of a second to part them.
"""

import os
import sys
import threading
from contextlib import suppress

import psutil


def current_core() -> int | None:
    """The core that this process last ran on, where the system says."""
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


def move_to_core(core: int | None) -> None:
    """Move the calling thread to that core, and the others off it."""
    if core is None or core not in os.sched_getaffinity(0):
        return
    own, threads = threading.get_native_id(), list(map(int, os.listdir("/proc/self/task")))
    if own not in threads:  # This /proc is another container's, and so are its numbers.
        return
    for thread in sorted(threads, key=lambda thread: thread == own):
        with suppress(OSError):  # It has ended, may run on that core alone, or may not be moved.
            _move(thread, {core} if thread == own else os.sched_getaffinity(thread) - {core})


def spread_threads() -> None:
    """For just after code that may have started a pool, or woken one."""
    move_to_core(current_core())


def _move(thread: int, cores: set[int]) -> None:
    allowed = os.sched_getaffinity(thread)
    os.sched_setaffinity(thread, cores)
    os.sched_setaffinity(thread, allowed)
