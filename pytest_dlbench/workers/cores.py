"""The cores that workers run on. A turn starts on the one where the other side's ended.

A process tends to stay on one core, and cores differ: in their clock, and in who shares them. That
difference would otherwise be a bias between the two sides, for as long as the pair lives.
"""

import os
import sys
import threading
from contextlib import suppress

import psutil

# An idle OpenMP thread spins 300,000 times. Beside another job it then uses up its time slice, and
# every parallel operator waits some 8 ms for it, whatever its work. A hundredth of that still spans
# the gap from one operator to the next.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "3000"}
# The system's counters tick every 10 ms, and a job that keeps half a core busy is in the way.
_LOOK_SECONDS = 0.1
_BUSY_CORES = 0.5


def current() -> int | None:
    """The core that this process last ran on, where the system says."""
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


def move_to(core: int | None) -> None:
    """Move the calling thread to that core and the others off it, and leave all free to move on.

    A pool's idle thread spins. If the two shared a core, each parallel operator would take
    milliseconds until the system parted them.
    """
    allowed = os.sched_getaffinity(0) if core is not None else set()
    if core not in allowed:
        return
    others = [int(thread) for thread in os.listdir("/proc/self/task")]
    others.remove(threading.get_native_id())
    for thread in others:
        with suppress(OSError):  # It has ended, or may run on that core alone.
            _move(thread, os.sched_getaffinity(thread) - {core})
    _move(0, {core})


def _move(thread: int, cores: set[int]) -> None:
    allowed = os.sched_getaffinity(thread)
    os.sched_setaffinity(thread, cores)
    os.sched_setaffinity(thread, allowed)


def are_busy() -> bool:
    """Whether other jobs are running. Ask while no worker is."""
    return bool(sum(psutil.cpu_percent(_LOOK_SECONDS, percpu=True)) > 100 * _BUSY_CORES)


def environment_when_shared() -> dict[str, str]:
    """The environment for workers that share their cores, unless the user has chosen one."""
    if any(name in os.environ for name in ("OMP_WAIT_POLICY", *_SHORT_SPIN)):
        return {}
    return _SHORT_SPIN
