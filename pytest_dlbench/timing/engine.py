"""Warms workloads up, then samples them in turn until the answer is precise or time is up."""

import gc
import math
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile

from pytest_dlbench.adapter import Timer, hid_the_host
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Measurement, Stall, StopReason
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import disturbance, placement, slowing, spikes, stalls
from pytest_dlbench.timing.throttling import Throttling
from pytest_dlbench.timing.turns import Block, KnownBehaviour, NextTurn, turn_orders

# The most of a sample that reading the timer may take.
_TIMER_SHARE = 0.005
# Shares of the time budget. A flat start may be a plateau, so neither stage ends at once.
_LEAST_WARMUP = 0.1
_LEAST_SAMPLING = 0.2
# The warm-up is over when the last third of it takes at least this share of the third before.
_SETTLED = 0.98
_SAMPLES_FOR_PRECISION = 16
# Samples whose time changes by this factor from start to end are not steady.
_DRIFT = 1.15
_RESTARTS = 2
# Sampling starts again when batches ought to be this many times as large as they are.
_OUTGROWN = 3
# Looking at the samples costs time and cache, and each look is a chance to stop on a fluke.
_NEXT_LOOK = 1.3
# With others on the cores, the budget may be stretched this far in search of clean samples.
_PATIENCE = 3
# Seconds. In a sample this long, waking threads and filling caches hardly show.
_HIDES_WAKING = 0.008
# Seconds. A CPU's caches fill in about a millisecond, which is a hundredth of a call this long.
_HIDES_A_RIVAL = 0.1
# Stalls are looked for if one stretch of calls fits in this many seconds, and this many budgets.
# That takes in calls of up to 100 ms, also on the smaller budget of a process that takes turns.
_STRETCH_SECONDS = 5.0
_STRETCH_BUDGETS = 12.5


@dataclass(frozen=True, eq=False)
class Workload:
    """Calls that can be set up and timed in batches.

    Attributes:
        batch: Given a number of calls, sets them up untimed and yields a function that makes them.
        max_calls: The most that can be set up at once, for calls that each need their own memory.
        timer: Its own, in place of the engine's.
        singly: Each sample has to be one call, even if that leaves a stall out of the median.
    """

    batch: Callable[[int], AbstractContextManager[Callable[[], object]]]
    max_calls: int = sys.maxsize
    timer: Timer | None = None
    singly: bool = False


@dataclass(frozen=True)
class _Preparation:
    """What a workload's warm-up and the search for its stalls came to.

    Attributes:
        seconds: The time of a call at the end of the warm-up.
        calls_made: The calls of both.
        stretch: The calls that were timed one by one in search of a stall.
    """

    calls_per_sample: int
    seconds: float
    calls_made: int
    stretch: int
    stall: Stall | None

    def longest_period(self, calls_per_sample: int) -> int:
        return max(calls_per_sample, stalls.LONGEST_PERIOD if self.stretch else 1)


@dataclass(frozen=True)
class _Sampled:
    """Each workload's samples, from the same rounds.

    Attributes:
        early: The rounds that were left out as a slow start.
        dropped: The rounds that were left out because they waited for a core.
    """

    series: list[list[float]]
    early: int
    dropped: int
    disturbed: bool | None
    stopped_by: StopReason = "time"


class Engine:
    """Measures workloads with one timer.

    `idle` keeps a core busy for so many seconds. Without it, the code's stalls and drift cannot be
    told from the machine's, and are not looked for.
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
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._timer = timer
        self._settings = settings
        self._progress = progress
        self._clock = clock
        self._new_wait_meter = watch
        self._throttling = Throttling(is_throttled, sleep)
        self._idle = idle
        self._wait_meter: disturbance.WaitMeter | None = None
        # Every sample of each workload: its calls, the seconds for one, and its share of waiting.
        self._history: dict[Workload, list[tuple[int, float, float]]] = {}

    def measure(self, workloads: Sequence[Workload]) -> list[Measurement]:
        """Sample any number of workloads in turn, in this process.

        Sample k of every workload comes from the same round, so that they can be paired.
        """
        with undisturbed_interpreter():
            prepared = [self._prepare(workload) for workload in workloads]
            batches = [preparation.calls_per_sample for preparation in prepared]
            sampled = self._sample_rounds(workloads, batches)
            early_rounds = sampled.early
            for _ in range(_RESTARTS):
                wanted = self._batches_for(workloads, prepared, batches, sampled)
                if not _was_still_warming_up(sampled, batches, wanted):
                    break
                early_rounds += len(sampled.series[0]) + sampled.dropped
                batches = wanted
                sampled = self._sample_rounds(workloads, batches)
                early_rounds += sampled.early
        return [
            Measurement(
                samples=samples,
                calls_per_sample=calls,
                warmup_calls=preparation.calls_made + early_rounds * calls,
                steady=_is_steady(samples),
                dropped=sampled.dropped,
                disturbed=sampled.disturbed,
                stopped_by=sampled.stopped_by,
                throttled=self._throttling.dropped,
                slowed=self._throttling.slowed,
                calls_in_a_row=max(preparation.stretch, (len(samples) + sampled.dropped) * calls),
                longest_period=preparation.longest_period(calls),
                stall=preparation.stall,
            )
            for samples, calls, preparation in zip(sampled.series, batches, prepared, strict=True)
        ]

    def take_turns(
        self, workload: Workload, next_turn: NextTurn, known: KnownBehaviour | None = None
    ) -> Measurement:
        """Sample one workload in turns with other processes, for as long as `next_turn` says."""
        with undisturbed_interpreter():
            preparation = self._prepare_known(workload, known) if known else self._prepare(workload)
            calls = preparation.calls_per_sample
            calls_in_a_row = preparation.stretch
            prepared_samples = len(self._history[workload])
            self._wait_meter = self._new_wait_meter()
            block: Block = []
            taken: Block = []
            while self._wait_for_turn(next_turn, block):
                if calls * preparation.seconds < _HIDES_WAKING:
                    # The other side has had the caches, and this side's threads have been asleep.
                    # No stall is lost with this sample, since each of the others holds as many.
                    self._sample(workload, calls)
                block, calls = self._sample_block(workload, calls, preparation.stall)
                calls_in_a_row = max(calls_in_a_row, len(block) * calls)
                taken += block
        waits = [wait for _, wait in taken]
        kept, _ = disturbance.undisturbed_samples(waits, False, 2)
        samples = [taken[index][0] for index in kept]
        steady = _is_steady(samples)
        history, usual = self._history[workload], statistics.median(samples)
        cold = list(takewhile(lambda sample: sample[1] > _DRIFT * usual, history))
        # A stall that was found is in every sample of the turns, and so is no spike.
        watched = history[prepared_samples if preparation.stall else len(cold) :]
        disturbed = None
        if self._wait_meter:
            disturbed = self._wait_meter.contended() and disturbance.most_samples_waited(waits)
        return Measurement(
            samples=samples,
            calls_per_sample=calls,
            warmup_calls=preparation.calls_made,
            steady=steady,
            dropped=len(taken) - len(kept),
            disturbed=disturbed,
            stopped_by="turns",
            throttled=self._throttling.dropped,
            slowed=self._throttling.slowed,
            calls_in_a_row=calls_in_a_row,
            longest_period=preparation.longest_period(calls),
            stall=preparation.stall,
            cold_calls=sum(calls for calls, _, _ in cold),
            spikes=spikes.spikes_among(watched, usual),
        )

    def rise_with_use(self, workload: Workload) -> float | None:
        """After sampling: how many times slower it has become, if each call slows the next."""
        if self._idle is None:
            return None
        # Samples that were dropped count here, since their calls added to the state too.
        history = self._history[workload]
        calls = history[-1][0]
        samples = [disturbance.without_waits(*taken) for count, *taken in history if count == calls]

        def sample() -> tuple[float, float]:
            self._progress("watching a time that rises")
            return self._sample(workload, calls)

        with undisturbed_interpreter():
            return slowing.rise_with_use(samples, calls, sample, self._idle)

    def _prepare(self, workload: Workload) -> _Preparation:
        """Warm it up, and look for stalls if its calls are short enough for that."""
        self._wait_meter = self._new_wait_meter()
        calls, calls_made, seconds = self._warm_up(
            workload, _LEAST_WARMUP * self._settings.max_time
        )
        allowed = min(_STRETCH_SECONDS, _STRETCH_BUDGETS * self._settings.max_time)
        if self._idle and calls_made == 1 and seconds < allowed:
            # The one call of the warm-up may have been a stall.
            seconds = min(seconds, self._sample(workload, 1)[0])
            calls_made += 1
        if self._idle is None or seconds * stalls.LONGEST_PERIOD > allowed:
            return _Preparation(calls, seconds, calls_made, 0, None)
        rest = partial(self._idle, seconds)
        resting = Workload(lambda _: nullcontext(rest))

        def one_call(of: Workload) -> tuple[float, float]:
            self._progress("looking for stalls")
            return self._sample(of, 1)

        stall, stretch = stalls.search(
            partial(one_call, workload), partial(one_call, resting), seconds
        )
        if stall and not workload.singly:
            calls = stalls.calls_per_sample(stall, calls)
        return _Preparation(calls, seconds, calls_made + stretch, stretch, stall)

    def _prepare_known(self, workload: Workload, known: KnownBehaviour) -> _Preparation:
        """Warm it up for as many calls as it needed before, and take its stall as given."""
        calls = min(math.ceil(self._shortest_sample / known.seconds), workload.max_calls)
        self._wait_meter = self._new_wait_meter()
        calls, calls_made, seconds = self._warm_up(workload, 0.0, known.cold_calls, calls)
        if known.stall and not workload.singly:
            calls = stalls.calls_per_sample(known.stall, calls)
        return _Preparation(calls, seconds, calls_made, 0, known.stall)

    def _warm_up(
        self, workload: Workload, least_seconds: float, least_calls: int = 0, calls: int = 1
    ) -> tuple[int, int, float]:
        """Returns the calls per sample, the calls that it made, and the seconds for one."""
        budget = self._settings.max_time
        start = self._clock()
        calls_made = 0
        times: list[float] = []
        while True:
            self._progress("warming up")
            seconds, waited = self._sample(workload, calls)
            if waited > disturbance.HELD_UP:
                placement.spread_threads()
            calls_made += calls
            if (wanted := self._batch_for(workload, seconds, calls)) != calls:
                calls = wanted
                times = []
                continue
            times.append(seconds)
            elapsed = self._clock() - start
            third = max(len(times) // 3, 1)
            settled = len(times) > 1 and (
                statistics.median(times[-third:])
                > _SETTLED * statistics.median(times[-2 * third : -third])
            )
            is_long_enough = elapsed >= least_seconds and calls_made >= least_calls
            if elapsed >= budget or (settled and is_long_enough):
                return calls, calls_made, statistics.median_low(times[-max(third, 3) :])

    def _sample_rounds(self, workloads: Sequence[Workload], batches: Sequence[int]) -> _Sampled:
        """Give each workload one sample a round, until all are precise or the time is up."""
        start = self._clock()
        budget = self._settings.max_time * len(workloads)
        needed = max(self._settings.min_samples, 2)
        self._wait_meter = self._new_wait_meter()
        # A fixed seed, since ranks that each run an engine have to agree on the order.
        orders = turn_orders(len(workloads), random.Random(0))
        rounds: list[Block] = []
        next_look = _LEAST_SAMPLING * budget
        while True:
            taken = {}
            for at in next(orders):
                if len(workloads) > 1:
                    self._refill_caches(workloads[at])
                taken[at] = self._sample(workloads[at], batches[at])
            if self._throttling.drops_last_sample(start + _PATIENCE * budget - self._clock()):
                self._progress("waiting for a throttled card")
                continue
            rounds.append([taken[at] for at in range(len(workloads))])
            elapsed = self._clock() - start
            self._progress(f"timing, {len(rounds)} samples")
            if len(rounds) < needed or elapsed < next_look:
                continue
            next_look = _NEXT_LOOK * elapsed
            if elapsed < budget:
                next_look = min(next_look, budget)
            sampled = self._usable(rounds, needed)
            if not sampled.disturbed and self._is_precise(sampled.series):
                return replace(sampled, stopped_by="precision")
            if elapsed >= budget * (_PATIENCE if sampled.disturbed else 1):
                return sampled

    def _refill_caches(self, workload: Workload) -> None:
        """With a call off the clock. Otherwise its time would depend on how many rivals it has.

        A workload with a timer of its own is on a GPU, where that timer sees to the cache. Where
        single calls are timed, every other call must not go unseen.
        """
        _, last_seconds, _ = self._history[workload][-1]
        if workload.timer is None and not workload.singly and last_seconds < _HIDES_A_RIVAL:
            with workload.batch(1) as run:
                self._timer(run)

    def _usable(self, rounds: Sequence[Block], needed: int) -> _Sampled:
        """Leave out the rounds that waited for a core, and a slow start, but keep `needed`."""
        kept = list(range(len(rounds)))
        disturbed = None
        if self._wait_meter:
            waits = [max(wait for _, wait in samples) for samples in rounds]
            contended = self._wait_meter.contended()
            kept, disturbed = disturbance.undisturbed_samples(waits, contended, needed)
        series = [[rounds[index][at][0] for index in kept] for at in range(len(rounds[0]))]
        early = min(max(map(estimates.slow_start, series)), len(kept) - needed)
        series = [samples[early:] for samples in series]
        return _Sampled(series, early, len(rounds) - len(kept), disturbed)

    def _is_precise(self, series: list[list[float]]) -> bool:
        return len(series[0]) >= _SAMPLES_FOR_PRECISION and all(
            estimates.median(samples).margin <= self._settings.target for samples in series
        )

    def _wait_for_turn(self, next_turn: NextTurn, last_block: Block) -> bool:
        with self._wait_meter.away() if self._wait_meter else nullcontext():
            return next_turn(last_block)

    def _sample_block(
        self, workload: Workload, calls: int, stall: Stall | None
    ) -> tuple[Block, int]:
        """Sample for one turn. Returns the block, and the calls in each of its samples."""
        turn = self._settings.turn
        start = self._clock()
        block: Block = []
        while not block or self._clock() - start < turn:
            seconds, wait = self._sample(workload, calls)
            if self._throttling.drops_last_sample(start + _PATIENCE * turn - self._clock()):
                continue
            block.append((seconds, wait))
            # If others held up the whole warm-up, its batches are far too small.
            wanted = self._batch_for(workload, seconds, calls, stall)
            if wanted > _OUTGROWN * calls:
                calls = wanted
                block = []
        return block, calls

    def _sample(self, workload: Workload, calls: int) -> tuple[float, float]:
        """Seconds per call, and the share of the sample that was spent waiting for a core."""
        gc.collect(0)  # Or cyclic garbage would pile up for as long as the collector is off.
        timer = workload.timer or self._timer
        seconds = waited = 0.0
        # A stall's period may be more calls than can be set up at once.
        for made in range(0, calls, workload.max_calls):
            with workload.batch(min(calls - made, workload.max_calls)) as run:
                if self._wait_meter:
                    self._wait_meter.waited()
                seconds += max(timer(run), 1e-9)
                if self._wait_meter and not hid_the_host(timer):
                    waited += self._wait_meter.waited()
        sample = seconds / calls, waited / seconds
        self._history.setdefault(workload, []).append((calls, *sample))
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

    def _batches_for(
        self,
        workloads: Sequence[Workload],
        prepared: Sequence[_Preparation],
        batches: Sequence[int],
        sampled: _Sampled,
    ) -> list[int]:
        """The batch that each workload needs, now that its samples show how long a call takes."""
        return [
            self._batch_for(workload, statistics.median(samples), calls, preparation.stall)
            for workload, preparation, calls, samples in zip(
                workloads, prepared, batches, sampled.series, strict=True
            )
        ]


def _was_still_warming_up(sampled: _Sampled, batches: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether some workload is far faster than in its warm-up, or still getting faster."""
    if any(new > _OUTGROWN * old for new, old in zip(wanted, batches, strict=True)):
        return True
    return min(map(estimates.trend, sampled.series)) <= 1 / _DRIFT


def _is_steady(samples: Sequence[float]) -> bool:
    return 1 / _DRIFT < estimates.trend(samples) < _DRIFT


def spin(seconds: float) -> None:
    """Wait for so long. Unlike a sleep, this leaves the machine as busy as a call does."""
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
