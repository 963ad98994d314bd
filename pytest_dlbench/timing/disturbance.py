"""Tells which samples were held up by other processes."""

import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Protocol

import psutil

_TASKS = "/proc/self/task"
# The share of a sample that may go on waiting for a core before the sample counts as disturbed.
TOLERATED_WAIT = 0.02
# With this share, a sample says little about the code.
HELD_UP = 0.25


class WaitMeter(Protocol):
    """Measures how much other processes keep this one from its cores."""

    def waited(self) -> float:
        """Seconds that this process's threads have spent waiting for a core since the last call."""

    def contended(self) -> bool:
        """Whether other processes have been competing for its cores since it was made."""

    def away(self) -> AbstractContextManager[None]:
        """Leaves a block out of `contended`: a wait for this process's turn, when others run."""


class _CpuUsage(NamedTuple):
    """Seconds on the clock, of this process, and of its allowed cores when busy and when idle."""

    wall: float
    ours: float
    busy: float
    idle: float


class SchedulerWaitMeter:
    """A `WaitMeter` that reads the counters of Linux's scheduler."""

    def __init__(self) -> None:
        self._waits = _run_queue_waits()
        self._start = _usage()

    def waited(self) -> float:
        before = self._waits
        self._waits = _run_queue_waits()
        return sum(wait - before.get(thread, 0) for thread, wait in self._waits.items()) / 1e9

    @contextmanager
    def away(self) -> Iterator[None]:
        used_before = _usage_since(self._start)
        yield
        # From this later start, the usage until now is again what it was before the block.
        self._start = _usage_since(used_before)

    def contended(self) -> bool:
        used = _usage_since(self._start)
        # The system's counters tick every 10 ms.
        return used.busy - used.ours > 0.15 * used.wall + 0.02 and used.idle < used.wall


def new_wait_meter() -> WaitMeter | None:
    """None where the system does not report waits."""
    return SchedulerWaitMeter() if os.path.exists(f"{_TASKS}/{os.getpid()}/schedstat") else None


def _run_queue_waits() -> dict[str, int]:
    """The nanoseconds that each thread has ever waited for a core."""
    waits = {}
    for thread in os.listdir(_TASKS):
        # The thread may have ended.
        with suppress(OSError, IndexError):
            # This runs twice for each sample, and `open` would take far longer.
            file = os.open(f"{_TASKS}/{thread}/schedstat", os.O_RDONLY)
            try:
                waits[thread] = int(os.read(file, 100).split()[1])
            finally:
                os.close(file)
    return waits


def busy_seconds() -> float:
    """What all processes have used of the cores that this one may run on."""
    return _usage().busy


def _usage() -> _CpuUsage:
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = [times for core, times in enumerate(cores) if core in allowed]
    busy = sum(times.user + times.nice + times.system for times in cores)
    idle = sum(times.idle for times in cores)
    return _CpuUsage(time.perf_counter(), time.process_time(), busy, idle)


def _usage_since(start: _CpuUsage) -> _CpuUsage:
    return _CpuUsage(*(now - then for now, then in zip(_usage(), start, strict=True)))


def without_waits(seconds: float, waited: float) -> float:
    """Roughly what a sample would have taken alone. `waited` is a share of `seconds`.

    The waits of several threads can add up to more than the sample took, so a tenth is left.
    """
    return seconds * max(1 - waited, 0.1)


def most_samples_waited(waits: Sequence[float]) -> bool:
    """`waits` has each sample's wait for a core, as a share of its length."""
    return statistics.median(waits) > TOLERATED_WAIT


def undisturbed_samples(
    waits: Sequence[float], contended: bool, needed: int
) -> tuple[list[int], bool]:
    """The indices of at least `needed` samples to keep, given each one's wait as a share of it.

    A workload with more threads than cores makes itself wait, and that is part of its cost. So
    unless others are competing, only waits well above its usual ones count. The flag is true if
    others are competing and too few samples escaped them.
    """
    clean = [index for index, wait in enumerate(waits) if wait <= TOLERATED_WAIT]
    if contended and len(clean) >= needed:
        return clean, False
    usual = statistics.quantiles(waits, n=4, method="inclusive")[0] if len(waits) > 1 else waits[0]
    by_wait = sorted(range(len(waits)), key=waits.__getitem__)
    if contended:
        return sorted(by_wait[:needed]), True
    count = sum(wait <= TOLERATED_WAIT + 2 * usual for wait in waits)
    return sorted(by_wait[: max(count, needed)]), False
