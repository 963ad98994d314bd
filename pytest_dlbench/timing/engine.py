"""Warms workloads up, then samples them in turn until the answer is precise or time is up."""

import gc
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial

from pytest_dlbench.adapter import Timer
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Measurement, Stall, StopReason
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import disturbance, slowing, stalls

_TIMER_SHARE = 0.005
# Shares of the time budget. A flat start may be a plateau, so neither stage ends at once.
_LEAST_WARMUP, _LEAST_SAMPLING = 0.1, 0.2
_SAMPLES_FOR_PRECISION = 16
_DRIFT = 1.15
_RESTARTS = 2
# With others on the cores, the budget may be stretched this far in search of clean samples.
_PATIENCE = 3
# Stalls are looked for if one stretch of calls fits in this many seconds, and this many budgets.
# That takes in calls of up to 100 ms, also on the smaller budget of a process that takes turns.
_STRETCH_SECONDS, _STRETCH_BUDGETS = 5.0, 12.5

# Samples: seconds per call, and the share of each that was spent waiting for a core.
Block = list[tuple[float, float]]
NextTurn = Callable[[Block], bool]


@dataclass(frozen=True, eq=False)
class Workload:
    """Attributes:
    batch: Given a number of calls, sets them up untimed and yields a function that makes them.
    max_calls: For calls that each need their own memory.
    timer: Its own, in place of the engine's.
    singly: Each sample has to be one call, even if that leaves a stall out of the median.
    """

    batch: Callable[[int], AbstractContextManager[Callable[[], object]]]
    max_calls: int = sys.maxsize
    timer: Timer | None = None
    singly: bool = False


@dataclass(frozen=True)
class _Start:
    """What came before a workload's samples.

    Attributes:
        made: The calls of the warm-up and the stretch.
        stretch: The calls that were timed one by one in search of a stall.
    """

    calls_per_sample: int
    made: int
    stretch: int
    stall: Stall | None

    def longest_period(self, calls_per_sample: int) -> int:
        return max(calls_per_sample, stalls.LONGEST_PERIOD if self.stretch else 1)


@dataclass(frozen=True)
class _Taken:
    """Each workload's samples, less the `early` rounds of a slow start and the `dropped` ones."""

    series: list[list[float]]
    early: int
    dropped: int
    disturbed: bool | None
    stopped_by: StopReason


class Engine:
    """`idle` keeps a core busy for so many seconds. Without it, the code's stalls and drift cannot
    be told from the machine's, and are not looked for.
    """

    def __init__(
        self,
        timer: Timer,
        settings: TimingSettings,
        *,
        progress: Callable[[str], None] = lambda text: None,
        clock: Callable[[], float] = time.perf_counter,
        watch: Callable[[], disturbance.WaitMeter | None] = disturbance.new_wait_meter,
        is_throttled: Callable[[], bool | None] = lambda: None,
        idle: Callable[[float], None] | None = None,
    ) -> None:
        self._idle = idle
        # Every sample of each workload: its calls, and the seconds for one, less waits.
        self._history: dict[Workload, list[tuple[int, float]]] = {}
        self._is_throttled = is_throttled
        self._throttled: int | None = None
        self._slowed = False
        self._timer, self._settings = timer, settings
        self._progress, self._clock, self._new_watch = progress, clock, watch
        self._watch: disturbance.WaitMeter | None = None

    def measure(self, workloads: Sequence[Workload]) -> list[Measurement]:
        """Sample k of every workload comes from the same round, so that they can be paired."""
        with undisturbed_interpreter():
            starts = [self._start(workload) for workload in workloads]
            batches = tuple(start.calls_per_sample for start in starts)
            early_rounds = 0
            for restarts_left in range(_RESTARTS, -1, -1):
                taken = self._collect(workloads, batches)
                trends = [estimates.trend(samples) for samples in taken.series]
                early_rounds += taken.early
                medians = map(statistics.median, taken.series)
                found = [start.stall for start in starts]
                wanted = tuple(map(self._batch_for, workloads, medians, batches, found))
                outgrown = any(new > 3 * old for new, old in zip(wanted, batches, strict=True))
                if not restarts_left or not (outgrown or min(trends) <= 1 / _DRIFT):
                    break
                # It is faster than it was, or still getting faster, so all of that was warm-up.
                batches = wanted
                early_rounds += len(taken.series[0]) + taken.dropped
        return [
            Measurement(
                samples=samples,
                calls_per_sample=calls,
                warmup_calls=start.made + early_rounds * calls,
                steady=1 / _DRIFT < trend < _DRIFT,
                dropped=taken.dropped,
                disturbed=taken.disturbed,
                stopped_by=taken.stopped_by,
                throttled=self._throttled,
                slowed=self._slowed,
                calls_in_a_row=max(start.stretch, (len(samples) + taken.dropped) * calls),
                longest_period=start.longest_period(calls),
                stall=start.stall,
            )
            for samples, calls, start, trend in zip(
                taken.series, batches, starts, trends, strict=True
            )
        ]

    def take_turns(self, workload: Workload, next_turn: NextTurn) -> Measurement:
        """Sample a short block each time `next_turn`, which is given the last block, says so."""
        with undisturbed_interpreter():
            begun = self._start(workload)
            calls, in_a_row = begun.calls_per_sample, begun.stretch
            self._watch = self._new_watch()
            block: Block = []
            taken: Block = []
            away = self._watch.away if self._watch else nullcontext
            while True:
                with away():
                    if not next_turn(block):
                        break
                start, block = self._clock(), []
                while not block or self._clock() - start < self._settings.turn:
                    sample = self._sample(workload, calls)
                    if self._drops(patient=self._clock() - start < _PATIENCE * self._settings.turn):
                        continue
                    block.append(sample)
                    # If others held up the whole warm-up, its batches are far too small.
                    wanted = self._batch_for(workload, block[-1][0], calls, begun.stall)
                    if wanted > 3 * calls:
                        calls, block = wanted, []
                in_a_row = max(in_a_row, len(block) * calls)
                # The other side has had the caches, and this side's threads have been asleep.
                # No stall goes with that sample, since each of the others holds as many.
                block = block[1:] or block
                taken += block
        waits = [wait for _, wait in taken]
        kept, _ = disturbance.undisturbed_samples(waits, False, 2)
        samples = [taken[index][0] for index in kept]
        steady = 1 / _DRIFT < estimates.trend(samples) < _DRIFT
        disturbed = None
        if self._watch:
            disturbed = self._watch.contended() and disturbance.most_samples_waited(waits)
        return Measurement(
            samples,
            calls,
            begun.made,
            steady,
            len(taken) - len(kept),
            disturbed,
            "turns",
            self._throttled,
            self._slowed,
            in_a_row,
            begun.longest_period(calls),
            begun.stall,
        )

    def rise_with_use(self, workload: Workload) -> float | None:
        """After sampling: how many times slower it has become, if each call slows the next."""
        if self._idle is None:
            return None
        # Samples that were dropped count here, since their calls added to the state too.
        history = self._history[workload]
        calls = history[-1][0]
        samples = [seconds for count, seconds in history if count == calls]

        def sample() -> tuple[float, float]:
            self._progress("watching a time that rises")
            return self._sample(workload, calls)

        with undisturbed_interpreter():
            return slowing.rise_with_use(samples, calls, sample, self._idle)

    def _start(self, workload: Workload) -> _Start:
        self._watch = self._new_watch()
        calls, made, seconds = self._warm_up(workload)
        allowed = min(_STRETCH_SECONDS, _STRETCH_BUDGETS * self._settings.max_time)
        if self._idle and made == 1 and seconds < allowed:
            # The one call of the warm-up may have been a stall.
            made, seconds = 2, min(seconds, self._sample(workload, 1)[0])
        if self._idle is None or seconds * stalls.LONGEST_PERIOD > allowed:
            return _Start(calls, made, 0, None)
        rest = partial(self._idle, seconds)
        resting = Workload(lambda _: nullcontext(rest))

        def one(of: Workload) -> tuple[float, float]:
            self._progress("looking for stalls")
            return self._sample(of, 1)

        stall, stretch = stalls.search(partial(one, workload), partial(one, resting), seconds)
        if stall and not workload.singly:
            calls = stalls.calls_per_sample(stall, calls)
        return _Start(calls, made + stretch, stretch, stall)

    def _drops(self, patient: bool) -> bool:
        """Whether the last sample goes, because the card was held back."""
        if (throttled := self._is_throttled()) is None:
            return False
        self._throttled = (self._throttled or 0) + (throttled and patient)
        self._slowed |= throttled and not patient
        return throttled and patient

    def _sample(self, workload: Workload, calls: int) -> tuple[float, float]:
        """Seconds per call, and the share of the sample that was spent waiting for a core."""
        gc.collect(0)  # Or cyclic garbage would pile up for as long as the collector is off.
        seconds = waited = 0.0
        # A stall's period may be more calls than can be set up at once.
        for made in range(0, calls, workload.max_calls):
            with workload.batch(min(calls - made, workload.max_calls)) as run:
                if self._watch:
                    self._watch.waited()
                seconds += max((workload.timer or self._timer)(run), 1e-9)
                waited += self._watch.waited() if self._watch else 0.0
        sample = seconds / calls, waited / seconds
        self._history.setdefault(workload, []).append((calls, disturbance.without_waits(*sample)))
        return sample

    @cached_property
    def _shortest_sample(self) -> float:
        overhead = min(self._timer(lambda: None) for _ in range(5))
        return max(self._settings.shortest_sample, overhead / _TIMER_SHARE)

    def _batch_for(
        self, workload: Workload, seconds: float, calls: int, stall: Stall | None = None
    ) -> int:
        """`calls`, unless a call that takes this long needs a much larger batch."""
        wanted = min(math.ceil(self._shortest_sample / seconds), workload.max_calls)
        if workload.singly or wanted <= 1.5 * calls:
            return calls
        wanted = min(wanted, 100 * calls)
        return stalls.calls_per_sample(stall, wanted) if stall else wanted

    def _warm_up(self, workload: Workload) -> tuple[int, int, float]:
        """Returns the calls per sample, the calls that it made, and the seconds for one."""
        budget, start = self._settings.max_time, self._clock()
        calls, made = 1, 0
        times: list[float] = []
        while True:
            self._progress("warming up")
            seconds, _ = self._sample(workload, calls)
            made += calls
            if (wanted := self._batch_for(workload, seconds, calls)) != calls:
                calls, times = wanted, []
                continue
            times.append(seconds)
            elapsed, third = self._clock() - start, max(len(times) // 3, 1)
            settled = len(times) > 1 and (
                statistics.median(times[-third:])
                > 0.98 * statistics.median(times[-2 * third : -third])
            )
            if elapsed >= budget or (settled and elapsed >= _LEAST_WARMUP * budget):
                return calls, made, statistics.median_low(times[-max(third, 3) :])

    def _collect(self, workloads: Sequence[Workload], batches: Sequence[int]) -> _Taken:
        settings, start = self._settings, self._clock()
        budget, needed = settings.max_time * len(workloads), max(settings.min_samples, 2)
        self._watch = self._new_watch()
        order, shuffler = list(range(len(workloads))), random.Random(0)
        rounds: list[dict[int, float]] = []
        waits: list[float] = []
        next_look = _LEAST_SAMPLING * budget
        while True:
            shuffler.shuffle(order)
            taken = {index: self._sample(workloads[index], batches[index]) for index in order}
            if self._drops(patient=self._clock() - start < _PATIENCE * budget):
                self._progress("waiting for a throttled card")
                continue
            rounds.append({index: seconds for index, (seconds, _) in taken.items()})
            waits.append(max(wait for _, wait in taken.values()))
            elapsed = self._clock() - start
            self._progress(f"timing, {len(rounds)} samples")
            if len(rounds) < needed or elapsed < next_look:
                continue
            # Looking costs time and cache, and each look is a chance to stop on a fluke.
            next_look = min(1.3 * elapsed, budget) if elapsed < budget else 1.3 * elapsed
            kept, disturbed = list(range(len(rounds))), None
            if self._watch:
                kept, disturbed = disturbance.undisturbed_samples(
                    waits, self._watch.contended(), needed
                )
            series = [[rounds[at][index] for at in kept] for index in range(len(workloads))]
            early = min(max(map(estimates.slow_start, series)), len(kept) - needed)
            series = [samples[early:] for samples in series]
            precise = not disturbed and self._is_precise(series)
            if precise or elapsed >= budget * (_PATIENCE if disturbed else 1):
                stopped_by: StopReason = "precision" if precise else "time"
                return _Taken(series, early, len(rounds) - len(kept), disturbed, stopped_by)

    def _is_precise(self, series: list[list[float]]) -> bool:
        return len(series[0]) >= _SAMPLES_FOR_PRECISION and all(
            estimates.median(samples).margin <= self._settings.target for samples in series
        )


def spin(seconds: float) -> None:
    """Unlike a sleep, this leaves the machine as busy as a call does."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@contextmanager
def undisturbed_interpreter() -> Iterator[None]:
    """No garbage collection, and no tracing by a coverage tool or profiler."""
    collecting, tracer, profiler = gc.isenabled(), sys.gettrace(), sys.getprofile()
    gc.disable()
    sys.settrace(None)
    if callable(profiler):
        sys.setprofile(None)
    try:
        yield
    finally:
        if callable(profiler):
            sys.setprofile(profiler)
        sys.settrace(tracer)
        if collecting:
            gc.enable()
