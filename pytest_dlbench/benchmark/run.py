"""The one lifecycle of a benchmark: check, time, check again, record."""

import gc
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from pytest_dlbench import retirement
from pytest_dlbench.adapter import SupportsTracing, require
from pytest_dlbench.benchmark.process_state import process_state
from pytest_dlbench.benchmark.profiles.rounds import ProfileOrder, ProfileRounds, open_profiler
from pytest_dlbench.benchmark.roofline import roofline_of
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.stopwatch import Stopwatch
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    Description,
    ExtraFigures,
    Subject,
    Workloads,
)
from pytest_dlbench.devices import nvml
from pytest_dlbench.devices.driver import Unavailable
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Identity, LayerTime, Result, Roofline, Timing
from pytest_dlbench.timing import pin_allocator

# Models are full of reference cycles, and a collection takes a tenth of a second.
_PARAMETERS_WORTH_COLLECTING = 4_000_000


@dataclass(frozen=True)
class _Measured:
    """All that a timed benchmark adds to its check. `missing` has the reasons for its nulls."""

    timing: Timing | None = None
    cache: str | None = None
    flops: float | None = None
    trace: str | None = None
    layers: list[LayerTime] | None = None
    roofline: Roofline | None = None
    extra: ExtraFigures = field(default_factory=ExtraFigures)
    missing: dict[str, str] = field(default_factory=dict)


def run(subject: Subject, settings: BenchmarkSettings) -> Result:
    """Raises `CheckFailed` if the code is wrong, and a `DlbenchError` if it cannot be measured."""
    labelled_device = settings.cell.device  # On ranks, each goes on to use its own.
    settings = subject.adjusted(settings)
    if settings.min_speedup and not subject.has_rival:
        raise DlbenchError(
            "The marker sets min_speedup, and this benchmark has nothing to race. Take it off, or "
            "give rival= to dlbench(...) or dlbench.optimizer(...)."
        )
    if settings.trace:
        require(settings.adapter, SupportsTracing)
    if settings.timed and settings.timing.pin_allocator:
        pin_allocator()
    with process_state(settings):
        result = _check_and_measure(subject, settings, labelled_device)
        if (result.parameters or 0) > _PARAMETERS_WORTH_COLLECTING:
            gc.collect()
    return result


def _check_and_measure(subject: Subject, settings: BenchmarkSettings, device: str) -> Result:
    with ExitStack() as cleanup:
        if settings.profile:
            checked = _profile(subject, settings, settings.profile, cleanup)
            measured = _Measured()
        else:
            checked = subject.checked(settings, cleanup)
            measured = _measure(subject, checked, settings) if settings.timed else _Measured()
    description = checked.description
    return Result(
        identity=_identity(subject, description, settings, device, measured.cache),
        versions=_versions(settings) | description.versions,
        check=checked.check,
        timing=measured.timing,
        parameters=description.parameters,
        flops=measured.flops,
        layers=measured.layers,
        trace=measured.trace,
        training=measured.extra.training,
        distributed=measured.extra.distributed,
        decoding=measured.extra.decoding,
        roofline=measured.roofline,
        offered_threads=settings.offered_threads,
        missing=measured.missing,
        digests=settings.digests.own,
    )


def _measure(subject: Subject, checked: CheckedSubject, settings: BenchmarkSettings) -> _Measured:
    workloads = checked.workloads()
    stopwatch = Stopwatch(settings, workloads)
    timing = stopwatch.take()
    trace = _save_trace(subject, workloads, settings)
    if checked.check:
        settings.progress("checking again")
        checked.check_again()
    timing = stopwatch.race.settled(timing)
    missing = {}
    layers = None
    if settings.layers:
        layers = checked.layer_times()
        if layers is None:
            missing["layers"] = "it has no layers"
    roofline = None
    if settings.is_first_process:
        found = roofline_of(settings, timing, workloads.work, stopwatch.cache)
        if isinstance(found, Roofline):
            roofline = found
        else:
            missing["roofline"] = found
    extra = checked.extra_figures(timing)
    flops = workloads.work.flops
    return _Measured(timing, stopwatch.cache, flops, trace, layers, roofline, extra, missing)


def _profile(
    subject: Subject, settings: BenchmarkSettings, order: ProfileOrder, cleanup: ExitStack
) -> CheckedSubject:
    adapter, device = settings.adapter, settings.cell.device
    profiler = cleanup.enter_context(open_profiler(adapter, device))
    checked = subject.checked(settings, cleanup)
    workload = checked.workloads().own.workload
    ProfileRounds(workload, adapter.timer(device), adapter, profiler).take(order)
    return checked


def _save_trace(subject: Subject, workloads: Workloads, settings: BenchmarkSettings) -> str | None:
    """Returns where it is. Every rank saves its own."""
    path = settings.trace
    if path is None:
        return None
    if subject.ranks:
        path = path.with_name(f"{path.name}-rank{subject.ranks.rank}")
    if settings.gpu:
        retirement.retire()  # CUPTI stays attached after a profile, and then adds to every launch.
    with workloads.own.workload.batch(1) as call:
        return str(require(settings.adapter, SupportsTracing).trace(call, path))


def _identity(
    subject: Subject,
    description: Description,
    settings: BenchmarkSettings,
    device: str,
    cache: str | None,
) -> Identity:
    cell = settings.cell
    return Identity(
        framework=cell.framework,
        device=device,
        precision=cell.precision,
        phase=cell.phase,
        inputs=description.inputs,
        outputs=description.outputs,
        size=settings.size,
        model=description.model,
        mode=cell.mode,
        recipe=description.recipe,
        ranks=subject.ranks.size if subject.ranks else None,
        scheme=description.scheme,
        cache=cache,
        arguments=description.arguments,
    )


def _versions(settings: BenchmarkSettings) -> dict[str, str]:
    versions = settings.adapter.versions()
    if settings.gpu:
        with suppress(Unavailable):
            return versions | {"driver": nvml.driver_version()}
    return versions
