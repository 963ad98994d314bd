"""Tells which samples were held up by other processes."""

import os
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

import psutil

_TASKS = "/proc/self/task"
TOLERATED_WAIT = 0.02


class WaitMeter(Protocol):
    def waited(self) -> float:
        """Seconds that this process's threads have spent waiting for a core since the last call."""

    def contended(self) -> bool:
        """Whether other processes have been competing for its cores since the watch began."""

    def away(self) -> AbstractContextManager[None]:
        """Around a wait for this process's turn, when others rightly have the cores."""


class SchedulerWaitMeter:
    def __init__(self) -> None:
        self._waits = _run_queue_waits()
        self._start: Sequence[float] = _usage()

    def waited(self) -> float:
        before, self._waits = self._waits, _run_queue_waits()
        return sum(wait - before.get(thread, 0) for thread, wait in self._waits.items()) / 1e9

    @contextmanager
    def away(self) -> Iterator[None]:
        left = _usage()
        yield
        self._start = [
            at + now - then for at, now, then in zip(self._start, _usage(), left, strict=True)
        ]

    def contended(self) -> bool:
        wall, ours, busy, idle = (
            now - then for now, then in zip(_usage(), self._start, strict=True)
        )
        # The system's counters tick every 10 ms.
        return busy - ours > 0.15 * wall + 0.02 and idle < wall


def new_wait_meter() -> WaitMeter | None:
    """None where the system does not report waits."""
    return SchedulerWaitMeter() if os.path.exists(f"{_TASKS}/{os.getpid()}/schedstat") else None


def _run_queue_waits() -> dict[str, int]:
    waits = {}
    for thread in os.listdir(_TASKS):
        # The thread may have ended.
        with (
            suppress(OSError, IndexError),
            open(f"{_TASKS}/{thread}/schedstat", "rb", buffering=0) as file,
        ):
            waits[thread] = int(file.read(100).split()[1])
    return waits


def _usage() -> tuple[float, float, float, float]:
    allowed = os.sched_getaffinity(0)
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    busy = sum(times.user + times.nice + times.system for times in cores)
    return time.perf_counter(), time.process_time(), busy, sum(times.idle for times in cores)


def without_waits(seconds: float, waited: float) -> float:
    """Roughly what a sample would have taken alone. `waited` is a share of `seconds`.

    The waits of several threads can add up to more than the sample took, so a tenth is left.
    """
    return seconds * max(1 - waited, 0.1)


def most_samples_waited(waits: Sequence[float]) -> bool:
    """Whether most samples waited."""
    return statistics.median(waits) > TOLERATED_WAIT


def undisturbed_samples(
    waits: Sequence[float], contended: bool, needed: int
) -> tuple[list[int], bool]:
    """Which samples to keep, given each one's wait as a share of its length.

    A workload with more threads than cores makes itself wait, and that is part of its cost. So
    unless others are competing, only waits well above its usual ones count. The flag is true if
    others are competing and too few samples escaped them.
    """
    clean = [index for index, wait in enumerate(waits) if wait <= TOLERATED_WAIT]
    if contended and len(clean) >= needed:
        return clean, False
    usual = statistics.quantiles(waits, n=4, method="inclusive")[0] if len(waits) > 1 else waits[0]
    by_wait = sorted(range(len(waits)), key=waits.__getitem__)
    count = sum(wait <= TOLERATED_WAIT + 2 * usual for wait in waits)
    return sorted(by_wait[: needed if contended else max(count, needed)]), contended
