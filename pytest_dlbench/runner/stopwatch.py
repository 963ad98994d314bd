"""Times a checked kernel, and its rival if it has one, and records the conditions."""

import platform
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Protocol

from pytest_dlbench.adapter import Adapter, Timer
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.records import Conditions, Estimate, Measurement, Rival, Timing
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing import allocator, disturbance, estimates
from pytest_dlbench.timing.engine import Engine, NextTurn, Workload

# How much longer a race may go on while its interval straddles `min_speedup`.
_OVERTIME = 4


class Timeable(Protocol):
    def workload(self) -> Workload: ...

    def peak_memory(self) -> int | None: ...


@dataclass(frozen=True)
class Pace:
    """What an engine goes by, if not by this process alone."""

    timer: Timer
    clock: Callable[[], float] = time.perf_counter
    watch: Callable[[], disturbance.Watch | None] = disturbance.watch

    def engine(self, settings: TimingSettings, progress: Callable[[str], None]) -> Engine:
        return Engine(self.timer, settings, progress=progress, clock=self.clock, watch=self.watch)


def take(
    adapter: Adapter,
    cell: Cell,
    timed: Sequence[Timeable],
    settings: TimingSettings,
    *,
    first_call: float,
    work: Mapping[str, float | None],
    rival_name: str,
    min_speedup: float | None,
    progress: Callable[[str], None],
    next_turn: NextTurn | None,
    percentiles: bool = False,
    pace: Pace | None = None,
) -> Timing:
    pace, threads = pace or Pace(adapter.timer(cell.device)), adapter.threads()
    peak_memory = timed[0].peak_memory()
    workloads = [one.workload() for one in timed]
    if percentiles:
        workloads = [replace(workload, max_calls=1) for workload in workloads]
        settings = replace(
            settings, min_samples=max(settings.min_samples, estimates.FOR_PERCENTILES)
        )
    engine = pace.engine(settings, progress)
    measurements = engine.measure(workloads) if workloads[1:] or not next_turn else []
    if min_speedup and (race := _speedup(measurements)).low < min_speedup <= race.high:
        longer = replace(settings, max_time=settings.max_time * _OVERTIME, target=0.0)
        measurements = pace.engine(longer, progress).measure(workloads)
    own = engine.take_turns(workloads[0], next_turn) if next_turn else measurements[0]
    if adapter.threads() != threads:
        raise DlbenchError(
            f"The thread count went from {threads} to {adapter.threads()} during timing. "
            "Set it before calling dlbench, or with --dl-threads."
        )
    median = estimates.median(own.samples)
    rates = {name: amount and float(amount) / median.value for name, amount in work.items()}
    missing = {
        f"{name}_per_second": f"{name}= does not give the work of the {cell.phase} pass"
        for name, rate in rates.items()
        if rate is None
    }
    rival = None
    if len(measurements) > 1:
        theirs = measurements[1].samples
        rival = Rival(rival_name, estimates.median(theirs), _speedup(measurements), theirs)
    else:
        missing["rival"] = "no rival= was given"
    if own.disturbed is None:
        missing["disturbed"] = "this system does not report waits for a core"
    if not peak_memory:
        hidden = f"{adapter.name} does not show it in its memory pool"
        missing["peak_memory"] = hidden if peak_memory is None else "less than a page"
    tail = estimates.percentiles(own.samples) if percentiles else None
    if tail is None:
        missing["percentiles"] = "too few calls" if percentiles else "percentiles= was not given"
    return Timing(
        median=median,
        first_call=first_call,
        measurements=[own],
        conditions=Conditions(
            device_name=adapter.device_name(cell.device) or cpu_name(),
            threads=threads,
            timer=pace.timer.name,
            allocator="pinned" if allocator.is_pinned() else "system",
        ),
        items_per_second=rates["items"],
        flops_per_second=rates["flops"],
        bytes_per_second=rates["bytes"],
        peak_memory=peak_memory or None,
        rival=rival,
        missing=missing,
        percentiles=tail,
    )


def _speedup(measurements: Sequence[Measurement]) -> Estimate:
    ours, theirs = (measurement.samples for measurement in measurements)
    return estimates.median([slow / fast for fast, slow in zip(ours, theirs, strict=True)])


@cache
def cpu_name() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
