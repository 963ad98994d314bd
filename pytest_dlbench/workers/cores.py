"""The cores that workers run on. A turn starts on the one where the other side's ended.

A process tends to stay on one core, and cores differ: in their clock, and in who shares them. That
difference would otherwise be a bias between the two sides, for as long as the pair lives.
"""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil

from pytest_dlbench.timing import busy_seconds

# An idle OpenMP thread spins 300,000 times. Beside another job it then uses up its time slice, and
# every parallel operator waits some 8 ms for it, whatever its work. A hundredth of that still spans
# the gap from one operator to the next.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "3000"}
# A job that keeps this much of a core busy is in the way.
_BUSY_CORES = 0.25
# The system's counters tick every 10 ms, so a shorter look says little.
_LEAST_SECONDS = 0.5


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


class OtherJobs:
    """Measures what processes other than this one and its descendants take of its cores."""

    def __init__(self) -> None:
        self._since = time.monotonic()
        self._used = _used_by_others()
        self._were_busy = False

    def have_been_busy(self) -> bool:
        """At any time since this was made. Each call looks at the time since the last."""
        seconds = time.monotonic() - self._since
        if seconds >= _LEAST_SECONDS and not self._were_busy:
            before, self._used = self._used, _used_by_others()
            self._since += seconds
            self._were_busy = self._used - before > _BUSY_CORES * seconds
        return self._were_busy


def _used_by_others() -> float:
    """In seconds, from an arbitrary start."""
    used = busy_seconds()
    this = psutil.Process()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            used -= times.user + times.system + times.children_user + times.children_system
    return used


def environment_when_shared() -> dict[str, str]:
    """The environment for workers that share their cores, unless the user has chosen one."""
    if any(name in os.environ for name in ("OMP_WAIT_POLICY", *_SHORT_SPIN)):
        return {}
    return _SHORT_SPIN
