"""Long runs of a workload, with no pause: for the energy of a call, and for throttling."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from pytest_dlbench.adapter import Timer
from pytest_dlbench.results.records import Sustained
from pytest_dlbench.timing.engine import Workload

_BATCH_SECONDS = 0.02
# A counter ticks about every 100 ms. A window starts and ends on a tick, and holds many.
_LEAST_WINDOW, _LEAST_TICKS, _MOST_WINDOW = 3.0, 10, 30.0
# Below this share of the time in calls, the energy is largely that of setting them up.
_LEAST_BUSY = 0.9
# The device stands idle while the counter is read, so it gets this many times as long in between.
_WORK_PER_READING = 30
_WINDOWS = 20


class _Tick(NamedTuple):
    """The energy counter when it had just moved, with the calls so far and their seconds."""

    time: float
    joules: float
    calls: int
    busy: float


@dataclass(frozen=True)
class Endurance:
    """Runs a workload for a long time with no pause. `seconds` is about how long a call takes."""

    workload: Workload
    timer: Timer
    seconds: float
    progress: Callable[[str], None]
    clock: Callable[[], float] = time.perf_counter

    @property
    def _calls(self) -> int:
        return min(math.ceil(_BATCH_SECONDS / self.seconds), self.workload.max_calls)

    def _batch(self) -> float:
        """Makes `_calls` calls, and returns their seconds."""
        with self.workload.batch(self._calls) as run:
            return self.timer(run)

    def energy(self, counter: Callable[[], float | None]) -> float | str:
        """The joules of a call, with the card's idle power in them, or why that is not known."""
        began = self.clock()
        last_joules = counter()
        between_readings = _WORK_PER_READING * (self.clock() - began)
        batches = max(math.ceil(between_readings / (self._calls * self.seconds)), 1)
        calls = 0
        busy = 0.0
        ticks: list[_Tick] = []
        while len(ticks) <= _LEAST_TICKS or ticks[-1].time - ticks[0].time < _LEAST_WINDOW:
            if self.clock() - began > max(_MOST_WINDOW, 2 * _LEAST_TICKS * self.seconds):
                return f"the energy counter ticked only {len(ticks)} times in {_MOST_WINDOW:g} s"
            self.progress("measuring energy")
            busy += sum(self._batch() for _ in range(batches))
            calls += batches * self._calls
            if last_joules is None or (joules := counter()) is None:
                return "the energy counter cannot be read"
            if joules < last_joules:
                return "the energy counter went back"
            if joules > last_joules:
                ticks.append(_Tick(self.clock(), joules, calls, busy))
            last_joules = joules
        first, last = ticks[0], ticks[-1]
        busy_share = (last.busy - first.busy) / (last.time - first.time)
        if busy_share < _LEAST_BUSY:
            return f"the calls took only {busy_share:.0%} of the time, and their setup the rest"
        return (last.joules - first.joules) / (last.calls - first.calls)

    def sustain(self, seconds: float) -> Sustained:
        began = self.clock()
        medians = []
        for window in range(1, _WINDOWS + 1):
            times = [self._batch()]
            while self.clock() - began < seconds * window / _WINDOWS:
                self.progress(f"sustaining, {self.clock() - began:.0f} of {seconds:g} s")
                times.append(self._batch())
            medians.append(statistics.median(times) / self._calls)
        early = statistics.median(medians[:3])
        late = statistics.median(medians[-_WINDOWS // 4 :])
        return Sustained(self.clock() - began, medians, late / early - 1)
