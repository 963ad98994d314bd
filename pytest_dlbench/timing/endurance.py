"""Long runs of a workload, with no pause: for the energy of a call, and for throttling."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from pytest_dlbench.adapter import Timer
from pytest_dlbench.results.records import Sustained
from pytest_dlbench.timing.engine import Workload

_BATCH_SECONDS = 0.02
# A counter ticks about every 100 ms. A window starts and ends on a tick, and holds many.
_LEAST_WINDOW, _LEAST_TICKS, _MOST_WINDOW = 3.0, 10, 30.0
_LEAST_BUSY = 0.9
_WINDOWS = 20


@dataclass(frozen=True)
class Endurance:
    """`seconds` is about how long a call takes."""

    workload: Workload
    timer: Timer
    seconds: float
    progress: Callable[[str], None]
    clock: Callable[[], float] = time.perf_counter

    @property
    def _calls(self) -> int:
        return min(math.ceil(_BATCH_SECONDS / self.seconds), self.workload.max_calls)

    def _batch(self) -> float:
        with self.workload.batch(self._calls) as run:
            return self.timer(run)

    def energy(self, counter: Callable[[], float | None]) -> float | str:
        """Joules for a call, with the card's idle power in them. Or why there is no figure."""
        began, last, calls, busy = self.clock(), counter(), 0, 0.0
        ticks: list[tuple[float, float, int, float]] = []
        while len(ticks) <= _LEAST_TICKS or ticks[-1][0] - ticks[0][0] < _LEAST_WINDOW:
            if self.clock() - began > max(_MOST_WINDOW, 2 * _LEAST_TICKS * self.seconds):
                return f"the energy counter ticked only {len(ticks)} times in {_MOST_WINDOW:g} s"
            self.progress("measuring energy")
            busy, calls = busy + self._batch(), calls + self._calls
            if last is None or (now := counter()) is None:
                return "the energy counter cannot be read"
            if now < last:
                return "the energy counter went back"
            ticks += [(self.clock(), now, calls, busy)] if now > last else []
            last = now
        window, joules, count, worked = (b - a for a, b in zip(ticks[0], ticks[-1], strict=True))
        if worked < _LEAST_BUSY * window:
            return (
                f"the calls took only {worked / window:.0%} of the time, and their setup the rest"
            )
        return joules / count

    def sustain(self, seconds: float) -> Sustained:
        began, medians = self.clock(), []
        for window in range(1, _WINDOWS + 1):
            times = [self._batch()]
            while self.clock() - began < seconds * window / _WINDOWS:
                self.progress(f"sustaining, {self.clock() - began:.0f} of {seconds:g} s")
                times.append(self._batch())
            medians.append(statistics.median(times) / self._calls)
        early, late = statistics.median(medians[:3]), statistics.median(medians[-_WINDOWS // 4 :])
        return Sustained(self.clock() - began, medians, late / early - 1)
