"""Other jobs on the cores that workers run on, and how workers then wait for their threads."""

import os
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
