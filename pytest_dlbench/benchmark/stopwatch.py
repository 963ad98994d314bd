"""Times checked code and its rivals, and records the conditions."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pytest_dlbench.adapter import SupportsKernelTiming, Timer, require, supports
from pytest_dlbench.benchmark.calls.checking import timed_error
from pytest_dlbench.benchmark.memory_leaks import LeakSearch
from pytest_dlbench.benchmark.rivals import RivalDroppedOut, Rivals
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import TimedCode, Workloads
from pytest_dlbench.devices.cpu import cpu_name
from pytest_dlbench.devices.monitor import Monitor
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import (
    ENERGY_NOT_REQUESTED,
    Conditions,
    Estimate,
    Measurement,
    Rival,
    Timing,
)
from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import (
    Block,
    Endurance,
    Engine,
    NextTurn,
    Workload,
    allocator_is_pinned,
    memory_growth_since,
    memory_in_use,
    spin,
)

# How many budgets a race may take while its interval straddles `min_speedup`.
_OVERTIME = 4
# A held stream takes only about a thousand launches, and a layer may make a dozen.
_MOST_HELD_CALLS = 64
# A kernel timer watches this many calls, to see how they launch their work.
_SETTLING_CALLS = 12
_HOST_TIME_CALLS = 9
_FOR_CALLABLES = "it is for a function or a model"
_NO_OWN_CHECK = "it is for a function, a model or an optimizer that was checked"
_ON_RANKS = "it is not measured on ranks"
_NOT_ON_RANKS = (
    "caches_values",
    "workspace_memory",
    "retained_memory",
    "retained_device_memory",
    "host",
    "disturbed",
)


class _Pair(NamedTuple):
    """The benchmark's samples and one rival's, from the same rounds."""

    ours: Measurement
    theirs: Measurement

    @property
    def speedup(self) -> Estimate:
        rounds = zip(self.ours.samples, self.theirs.samples, strict=True)
        return estimates.median([their_time / our_time for our_time, their_time in rounds])


class Stopwatch:
    """Takes the `Timing` of one benchmark's workloads.

    `cache` is the state of a GPU's cache at each call. It is None where that is left to chance.
    """

    def __init__(self, settings: BenchmarkSettings, workloads: Workloads) -> None:
        self._settings = settings
        self._adapter = settings.adapter
        self._device = settings.cell.device
        self._workloads = workloads
        self._rank_timer = workloads.rank_timer
        self._timer: Timer = self._rank_timer or self._adapter.timer(self._device)
        self._monitor = Monitor(settings.gpu) if settings.gpu else None
        self._progress = settings.progress
        if self._monitor:
            self._progress = self._monitor.with_readings(settings.progress)
        self.cache = self._choose_cache()
        self.race = workloads.race or Rivals(self._adapter)

    def take(self) -> Timing:
        own = self._workloads.own
        threads = self._adapter.threads()
        known = self._settings.known
        measures_memory = known is None or self._settings.needs_memory
        peak_memory = own.peak_memory() if measures_memory else None
        their_memory = self.race.each(self._workloads.rivals, lambda code: code.peak_memory())
        sampled = self._as_sampled(own.workload)
        theirs = self._rivals_as_sampled()
        engine = self._engine(self._timing_settings)
        memory_before = memory_in_use() if measures_memory else None
        measurement, pairs = self._sample(engine, sampled, theirs)
        if known is None:
            _require_steady_state(engine, own, sampled)
            for name in pairs:
                with suppress(RivalDroppedOut), self.race.blaming(name):
                    _require_steady_state(engine, self._workloads.rivals[name], theirs[name])
        self._require_same_threads(threads)
        conditions = self._conditions(threads, sampled.timer or self._timer)
        rivals = [self._rival(name, pair, their_memory[name]) for name, pair in pairs.items()]
        timing = self._timing(measurement, rivals, conditions, peak_memory)
        if memory_before and not self._rank_timer:
            leaks = LeakSearch(self._adapter, self._device, own.workload, self._progress)
            timing = leaks.added_to(timing, memory_growth_since(memory_before))
        timing = self._with_long_runs(timing)
        if self._monitor:
            timing = replace(timing, telemetry=self._monitor.record())
        return replace(timing, missing=self._reasons(timing, peak_memory) | timing.missing)

    def _choose_cache(self) -> str | None:
        asked = self._settings.timing.cache
        usual = self._workloads.usual_cache
        if self._device == "cpu":
            return None
        if asked in ("cold", "graph"):
            if self._rank_timer:
                raise CannotRun("ranks are timed together, so their cache is always warm")
            require(self._adapter, SupportsKernelTiming)
        if asked == "graph" and self._settings.cell.phase != "forward":
            raise CannotRun("only the forward pass is replayed as a CUDA graph")
        if usual and not supports(self._adapter, SupportsKernelTiming):
            return "warm"
        return asked or usual

    @property
    def _hides_launches(self) -> bool:
        """A model's launches are part of its cost, unless a state of the cache says otherwise."""
        if self.cache is None or not supports(self._adapter, SupportsKernelTiming):
            return False
        return self.cache != "warm" or self._workloads.usual_cache == "cold"

    @property
    def _timing_settings(self) -> TimingSettings:
        settings = self._settings.timing
        if not self._workloads.percentiles:
            return settings
        return replace(settings, min_samples=max(settings.min_samples, estimates.FOR_PERCENTILES))

    def _as_sampled(self, workload: Workload) -> Workload:
        if self.cache and self._hides_launches:
            workload = self._with_kernel_timer(workload, self.cache)
        if self._workloads.percentiles:
            # In a gate it matters more that a stall is in the time than that calls are single.
            workload = replace(workload, max_calls=1, singly=self._settings.next_turn is None)
        return workload

    def _rivals_as_sampled(self) -> dict[str, Workload]:
        race = self.race
        sampled = race.each(self._workloads.rivals, lambda code: self._as_sampled(code.workload))
        return {name: race.watched(name, workload) for name, workload in sampled.items()}

    def _with_kernel_timer(self, workload: Workload, cache: str) -> Workload:
        timer = require(self._adapter, SupportsKernelTiming).kernel_timer(self._device, cache)
        for _ in range(_SETTLING_CALLS):
            with workload.batch(1) as run:
                timer(run)
        calls = 1 if cache == "cold" else min(workload.max_calls, _MOST_HELD_CALLS)
        return Workload(workload.batch, calls, timer)

    def _engine(self, settings: TimingSettings) -> Engine:
        if self._rank_timer:
            return self._rank_timer.engine(settings, self._progress)
        is_throttled = self._monitor.is_throttled if self._monitor else lambda: None
        return Engine(
            self._timer, settings, progress=self._progress, is_throttled=is_throttled, idle=spin
        )

    def _sample(
        self, engine: Engine, own: Workload, rivals: Mapping[str, Workload]
    ) -> tuple[Measurement, dict[str, _Pair]]:
        """The result's own measurement, and those that were taken in alternation with rivals."""
        next_turn = self._settings.next_turn
        pairs: dict[str, _Pair] = {}
        if rivals or not next_turn:
            measurement, pairs = self._race(engine, own, rivals)
        if self._is_undecided(pairs):
            settings = self._timing_settings
            longer = replace(settings, max_time=settings.max_time * _OVERTIME, target=0.0)
            measurement, pairs = self._race(self._engine(longer), own, rivals)
        if next_turn:
            wait_for_turn = partial(self._wait_for_turn, next_turn)
            measurement = engine.take_turns(own, wait_for_turn, self._settings.known)
        return measurement, pairs

    def _race(
        self, engine: Engine, own: Workload, rivals: Mapping[str, Workload]
    ) -> tuple[Measurement, dict[str, _Pair]]:
        while True:
            remaining = self.race.remaining(rivals)
            with suppress(RivalDroppedOut):
                ours, *theirs = engine.measure([own, *remaining.values()])
                pairs = (_Pair(ours, measurement) for measurement in theirs)
                return ours, dict(zip(remaining, pairs, strict=True))

    def _wait_for_turn(self, next_turn: NextTurn, last_block: Block) -> bool:
        """Before the first turn the others make their checks, and need what this one's has used."""
        if self._settings.gpu and not last_block:
            self._adapter.empty_cache()
        return next_turn(last_block)

    def _is_undecided(self, pairs: Mapping[str, _Pair]) -> bool:
        """Whether the interval of the speed-up over the fastest rival straddles `min_speedup`."""
        least = self._settings.min_speedup
        if not (least and pairs):
            return False
        speedups = [pair.speedup for pair in pairs.values()]
        return min(one.low for one in speedups) < least <= min(one.high for one in speedups)

    def _require_same_threads(self, before: int) -> None:
        if (now := self._adapter.threads()) != before:
            raise DlbenchError(
                f"The thread count went from {before} to {now} during timing. "
                "Set it before calling dlbench, or with --dl-threads."
            )

    def _conditions(self, threads: int, timer: Timer) -> Conditions:
        return Conditions(
            device_name=self._adapter.device_name(self._device) or cpu_name(),
            threads=threads,
            timer=timer.name,
            allocator="pinned" if allocator_is_pinned() else "system",
            hosts=self._rank_timer.hosts if self._rank_timer else 1,
        )

    def _timing(
        self,
        measurement: Measurement,
        rivals: list[Rival],
        conditions: Conditions,
        peak_memory: int | None,
    ) -> Timing:
        workloads = self._workloads
        median = estimates.median(measurement.samples)
        repetition = workloads.own.repeated_calls

        def per_second(amount: float | None) -> float | None:
            return float(amount) / median.value if amount else None

        return Timing(
            median=median,
            first_call=workloads.first_call,
            measurements=[measurement],
            conditions=conditions,
            items_per_second=per_second(workloads.work.items),
            flops_per_second=per_second(workloads.work.flops),
            bytes_per_second=per_second(workloads.work.bytes),
            peak_memory=peak_memory or None,
            rival=None,
            rivals=rivals,
            name=workloads.own.name,
            error=timed_error(workloads.own.check, self._settings.cell.phase),
            missing={},
            percentiles=estimates.percentiles([measurement]) if workloads.percentiles else None,
            caches_values=repetition.caches_values if repetition else None,
            workspace_memory=repetition.workspace_memory if repetition else None,
        )

    def _rival(self, name: str, pair: _Pair, peak_memory: int | None) -> Rival:
        code = self._workloads.rivals[name]
        rival = Rival(
            name=name,
            median=estimates.median(pair.theirs.samples),
            speedup=pair.speedup,
            samples=pair.theirs.samples,
            caches_values=code.repeated_calls.caches_values if code.repeated_calls else None,
            peak_memory=peak_memory or None,
            error=timed_error(code.check, self._settings.cell.phase),
            against=code.check.against if code.check else None,
            parameters=code.parameters,
        )
        reasons = self._reasons_of_any_code(code, peak_memory) | {"against": _NO_OWN_CHECK}
        missing = {field: why for field, why in reasons.items() if vars(rival)[field] is None}
        return replace(rival, missing=missing)

    def _with_long_runs(self, timing: Timing) -> Timing:
        """Adds what is measured in runs with no pause: throttling, the host's time and energy."""
        settings = self._settings.timing
        workload = self._workloads.own.workload
        clock = self._rank_timer.clock if self._rank_timer else time.perf_counter
        endurance = Endurance(workload, self._timer, timing.median.value, self._progress, clock)
        if settings.sustain:
            timing = replace(timing, sustained=endurance.sustain(settings.sustain))
        if not self._monitor:
            return timing
        if not self._rank_timer:
            timing = replace(timing, host=_host_time(workload, self._timer))
        if not settings.energy:
            return timing
        joules = endurance.energy(partial(self._read_energy, self._monitor))
        if isinstance(joules, str):
            return replace(timing, missing={"energy": self._monitor.missing.get("energy", joules)})
        return replace(timing, energy=joules)

    def _read_energy(self, monitor: Monitor) -> float | None:
        """Ranks all go by the first one's card, so that they stop together."""
        joules: float | None = monitor.read("energy")
        return self._rank_timer.of_first_rank(joules) if self._rank_timer else joules

    def _reasons(self, timing: Timing, peak_memory: int | None) -> dict[str, str]:
        """For each field that is null."""
        phase = self._settings.cell.phase
        repetition = self._workloads.own.repeated_calls
        for_gpus = "it is for GPUs"
        reasons = {
            f"{name}_per_second": f"{name}= does not give the work of the {phase} pass"
            for name in ("items", "flops", "bytes")
        }
        reasons |= self._reasons_of_any_code(self._workloads.own, peak_memory)
        reasons |= {
            "name": _FOR_CALLABLES,
            "percentiles": "percentiles= was not given",
            "caches_values": repetition.reason if repetition else _FOR_CALLABLES,
            "workspace_memory": _FOR_CALLABLES,
            "retained_memory": "this system does not report it",
            "retained_device_memory": self._hidden_by_the_pool if self._monitor else for_gpus,
            "host": for_gpus,
            "telemetry": for_gpus,
            "energy": for_gpus if self._settings.timing.energy else ENERGY_NOT_REQUESTED,
            "sustained": "it is for a test marked sustained=, with --dl-sustain",
            "disturbed": "this system does not report waits for a core",
        }
        if self._workloads.percentiles:
            reasons["percentiles"] = "too few calls"
        if self._rank_timer:
            reasons |= dict.fromkeys(_NOT_ON_RANKS, _ON_RANKS)
        figures = vars(timing) | {"disturbed": timing.measurements[0].disturbed}
        return {name: why for name, why in reasons.items() if figures[name] is None}

    def _reasons_of_any_code(self, code: TimedCode, peak_memory: int | None) -> dict[str, str]:
        """For the figures that rivals have too."""
        no_memory = self._hidden_by_the_pool if peak_memory is None else "less than a page"
        return {
            "peak_memory": _ON_RANKS if self._rank_timer else no_memory,
            "error": "it could only be compared with itself" if code.check else _NO_OWN_CHECK,
        }

    @property
    def _hidden_by_the_pool(self) -> str:
        return f"{self._adapter.name} does not show it in its memory pool"


def _require_steady_state(engine: Engine, code: TimedCode, sampled: Workload) -> None:
    if code.repeated_calls:
        code.repeated_calls.require_steady_state(partial(engine.rise_with_use, sampled))


def _host_time(workload: Workload, timer: Timer) -> float:
    """Until a call returns, on a device that is idle. Its work may still be under way."""
    times: list[float] = []

    def call(run: Callable[[], object]) -> object:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        return result

    for _ in range(_HOST_TIME_CALLS):
        with workload.batch(1) as run:
            timer(partial(call, run))
    return statistics.median(times)
