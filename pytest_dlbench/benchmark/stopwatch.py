"""Times checked code, and its rival if it has one, and records the conditions."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from pytest_dlbench.adapter import Adapter, SupportsKernelTiming, Timer, require, supports
from pytest_dlbench.benchmark.calls.repetition import Repetition
from pytest_dlbench.benchmark.leaks import LeakSearch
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
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing import (
    Endurance,
    Engine,
    NextTurn,
    WaitMeter,
    Workload,
    allocator_is_pinned,
    memory_growth_since,
    memory_in_use,
    new_wait_meter,
    spin,
)

# How much longer a race may go on while its interval straddles `min_speedup`.
_OVERTIME = 4
# A held stream takes only about a thousand launches, and a layer may make a dozen.
_HELD_CALLS, _SETTLING_CALLS, _HOST_CALLS = 64, 12, 9


class Timeable(Protocol):
    def workload(self) -> Workload: ...

    def peak_memory(self) -> int | None: ...


@dataclass(frozen=True)
class Plain:
    """A workload whose memory is not measured."""

    load: Workload

    def workload(self) -> Workload:
        return self.load

    def peak_memory(self) -> None:
        return None


@dataclass(frozen=True)
class Pace:
    """What an engine goes by, if not by this process alone."""

    timer: Timer
    clock: Callable[[], float] = time.perf_counter
    watch: Callable[[], WaitMeter | None] = new_wait_meter
    is_throttled: Callable[[], bool | None] = lambda: None
    idle: Callable[[float], None] | None = None

    def engine(self, settings: TimingSettings, progress: Callable[[str], None]) -> Engine:
        hooks: dict[str, Any] = {
            "clock": self.clock,
            "watch": self.watch,
            "is_throttled": self.is_throttled,
            "idle": self.idle,
        }
        return Engine(self.timer, settings, progress=progress, **hooks)


def cache_for(adapter: Adapter, cell: Cell, asked: str | None, is_layer: bool) -> str | None:
    """None on the CPU. A layer's inputs are seldom in the cache when a network gets to it."""
    if cell.device == "cpu":
        return None
    able = supports(adapter, SupportsKernelTiming)
    if asked in ("cold", "graph"):
        require(adapter, SupportsKernelTiming)
    if asked == "graph" and cell.phase != "forward":
        raise CannotRun("only the forward pass is replayed as a CUDA graph")
    return asked or ("cold" if able and is_layer else "warm")


@dataclass(frozen=True)
class Stopwatch:
    """Attributes:
    card: The GPU as the driver numbers it, or None for the CPU.
    kernel_cache: Set to time the device alone, with its cache in that state.
    pace: Set on ranks.
    """

    adapter: Adapter
    cell: Cell
    settings: TimingSettings
    progress: Callable[[str], None]
    card: str | None
    next_turn: NextTurn | None = None
    min_speedup: float | None = None
    kernel_cache: str | None = None
    pace: Pace | None = None

    def take(
        self,
        timed: Sequence[Timeable],
        first_call: float,
        work: Mapping[str, float | None],
        rival_name: str = "",
        percentiles: bool = False,
        repetitions: Sequence[Repetition] = (),
    ) -> Timing:
        """`repetitions` go with `timed`, where that is a user's callable."""
        adapter, threads = self.adapter, self.adapter.threads()
        monitor = Monitor(self.card) if self.card else None
        pace = self.pace or Pace(adapter.timer(self.cell.device), idle=spin)
        if monitor and not self.pace:
            pace = replace(pace, is_throttled=monitor.is_throttled)
        progress = monitor.with_readings(self.progress) if monitor else self.progress
        peak_memory, plain = timed[0].peak_memory(), timed[0].workload()
        workloads, settings = [self._on_device(one.workload()) for one in timed], self.settings
        if percentiles:
            # In a gate it matters more that a stall is in the time than that calls are single.
            singly = self.next_turn is None
            workloads = [replace(workload, max_calls=1, singly=singly) for workload in workloads]
            least = max(settings.min_samples, estimates.FOR_PERCENTILES)
            settings = replace(settings, min_samples=least)
        engine_for = partial(pace.engine, progress=progress)
        engine, memory_before = engine_for(settings), memory_in_use()
        own, race = self._sample(engine, workloads, settings, engine_for)
        for repetition, workload in zip(repetitions, workloads, strict=False):
            repetition.require_steady_state(partial(engine.rise_with_use, workload))
        if adapter.threads() != threads:
            raise DlbenchError(
                f"The thread count went from {threads} to {adapter.threads()} during timing. "
                "Set it before calling dlbench, or with --dl-threads."
            )
        median = estimates.median(own.samples)
        rates: dict[str, Any] = {
            f"{name}_per_second": (amount := work.get(name)) and float(amount) / median.value
            for name in ("items", "flops", "bytes")
        }
        rival = None
        if race[1:]:
            theirs = race[1].samples
            rival = Rival(rival_name, estimates.median(theirs), _speedup(race), theirs)
            if repetitions:
                rival = replace(rival, caches_values=repetitions[1].caches_values)
        conditions = Conditions(
            device_name=adapter.device_name(self.cell.device) or cpu_name(),
            threads=threads,
            timer=(workloads[0].timer or pace.timer).name,
            allocator="pinned" if allocator_is_pinned() else "system",
        )
        timing = Timing(
            median,
            first_call,
            [own],
            conditions,
            **rates,
            peak_memory=peak_memory or None,
            rival=rival,
            missing={},
            percentiles=estimates.percentiles([own]) if percentiles else None,
        )
        if not self.pace:
            leaks = LeakSearch(adapter, self.cell.device, plain, progress)
            timing = leaks.added_to(timing, memory_growth_since(memory_before))
            timing = self._endured(
                timing, Endurance(plain, pace.timer, median.value, progress), monitor
            )
        timing = replace(timing, telemetry=monitor.record() if monitor else None)
        if repetitions:
            ours = repetitions[0]
            timing = replace(
                timing, caches_values=ours.caches_values, workspace_memory=ours.workspace_memory
            )
        missing = self._reasons(timing, peak_memory, percentiles) | timing.missing
        if repetitions and timing.caches_values is None:
            missing["caches_values"] = repetitions[0].reason
        return replace(timing, missing=missing)

    def _on_device(self, workload: Workload) -> Workload:
        """With a timer of its own, which has seen how it launches its work."""
        if not self.kernel_cache:
            return workload
        adapter = require(self.adapter, SupportsKernelTiming)
        timer = adapter.kernel_timer(self.cell.device, self.kernel_cache)
        for _ in range(_SETTLING_CALLS):
            with workload.batch(1) as run:
                timer(run)
        calls = 1 if self.kernel_cache == "cold" else min(workload.max_calls, _HELD_CALLS)
        return Workload(workload.batch, calls, timer)

    def _sample(
        self,
        engine: Engine,
        workloads: Sequence[Workload],
        settings: TimingSettings,
        engine_for: Callable[..., Engine],
    ) -> tuple[Measurement, list[Measurement]]:
        """The result's own measurement, and those that were taken in alternation with a rival."""
        least = self.min_speedup
        race = engine.measure(workloads) if workloads[1:] or not self.next_turn else []
        if least and (speedup := _speedup(race)).low < least <= speedup.high:
            longer = replace(settings, max_time=settings.max_time * _OVERTIME, target=0.0)
            race = engine_for(longer).measure(workloads)
        return engine.take_turns(workloads[0], self.next_turn) if self.next_turn else race[0], race

    def _endured(self, timing: Timing, long: Endurance, monitor: Monitor | None) -> Timing:
        sustained = long.sustain(self.settings.sustain) if self.settings.sustain else None
        timing = replace(timing, sustained=sustained, host=_host_time(long) if monitor else None)
        if not (monitor and self.settings.energy):
            return timing
        found = long.energy(partial(monitor.read, "energy"))
        if isinstance(found, str):
            return replace(timing, missing={"energy": monitor.missing.get("energy", found)})
        return replace(timing, energy=found)

    def _reasons(
        self, timing: Timing, peak_memory: int | None, percentiles: bool
    ) -> dict[str, str]:
        """For each field that is null."""
        unseen = f"{self.adapter.name} does not show it in its memory pool"
        elsewhere = "it is not measured on ranks" if self.pace else "it is for GPUs"
        no_callable = elsewhere if self.pace else "it is for a function or a model"
        reasons = {
            f"{name}_per_second": f"{name}= does not give the work of the {self.cell.phase} pass"
            for name in ("items", "flops", "bytes")
        }
        reasons |= {
            "rival": "no rival= was given",
            "peak_memory": elsewhere
            if self.pace
            else unseen
            if peak_memory is None
            else "less than a page",
            "percentiles": "too few calls" if percentiles else "percentiles= was not given",
            "caches_values": no_callable,
            "workspace_memory": no_callable,
            "retained_memory": elsewhere,
            "retained_device_memory": elsewhere if self.pace or not self.card else unseen,
            "host": elsewhere,
            "telemetry": elsewhere,
            "energy": elsewhere if self.settings.energy else ENERGY_NOT_REQUESTED,
            "sustained": "it is for a test marked sustained=, with --dl-sustain",
        }
        found = {name: why for name, why in reasons.items() if getattr(timing, name) is None}
        if timing.measurements[0].disturbed is None:
            found["disturbed"] = (
                elsewhere if self.pace else "this system does not report waits for a core"
            )
        return found


def _host_time(long: Endurance) -> float:
    """Until a call returns, on a device that is idle. Its work may still be under way."""
    times: list[float] = []

    def call(run: Callable[[], object]) -> object:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        return result

    for _ in range(_HOST_CALLS):
        with long.workload.batch(1) as run:
            long.timer(partial(call, run))
    return statistics.median(times)


def _speedup(measurements: Sequence[Measurement]) -> Estimate:
    ours, theirs = (measurement.samples for measurement in measurements)
    return estimates.median([slow / fast for fast, slow in zip(ours, theirs, strict=True)])
