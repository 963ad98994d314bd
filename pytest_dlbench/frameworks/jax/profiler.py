"""Which operators a call runs in JAX, from its profiler's trace and the programs in it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jax

from pytest_dlbench.frameworks.jax import layer_names
from pytest_dlbench.frameworks.jax.modules import RUN_MODE
from pytest_dlbench.frameworks.xla.kernels import Kernel, KernelReader, transfers
from pytest_dlbench.frameworks.xla.programs import function_of, plain_name
from pytest_dlbench.frameworks.xla.spans import Level, Span, timed_runs
from pytest_dlbench.frameworks.xla.trace import Event, Trace, folder_for
from pytest_dlbench.profiling import Batch, OperatorRole, OperatorRun, Profile

_LAUNCH_EVENT = "PjitFunction("
_HOST_EVENTS: dict[str, tuple[str, OperatorRole]] = {
    "np.asarray(jax.Array)": ("reading an array on the host", "wait"),
    "DevicePut": ("device_put", "copy"),
}
_TRACING = "/jax/core/compile/jaxpr_trace_duration"
_COMPILING = "/jax/core/compile/backend_compile_duration"


class _CompileStep(NamedTuple):
    """Tracing, lowering or compiling one function."""

    event: str
    function: str
    span: Span


# Those of the batches that are being profiled.
_STEPS: list[list[_CompileStep]] = []


@contextmanager
def profiler(device: str) -> Iterator["JaxProfiler"]:
    """Layers are named from now on, since the first call compiles their names in."""
    _listen()
    before, RUN_MODE.names_layers = RUN_MODE.names_layers, True
    try:
        yield JaxProfiler(device)
    finally:
        RUN_MODE.names_layers = before


class JaxProfiler:
    """JAX has no breaks in a graph: what `jit` cannot trace is an error."""

    def __init__(self, device: str) -> None:
        self._reader = KernelReader(device, layer_names.layer_of)
        self._recompilations: dict[str, None] = {}

    def profile(self, batch: Batch, trace: Path | None) -> Profile:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with folder_for(trace) as folder:
            with (
                batch as run,
                _compile_steps() as steps,
                jax.profiler.trace(folder, profiler_options=options),
            ):
                run()
            recorded = Trace(folder)
        compiled = _compiled_functions(steps)
        self._recompilations |= dict.fromkeys(compiled)
        return Profile(
            operators=timed_runs(self._spans(recorded, steps)),
            compilations=len(compiled),
            recompilations=list(self._recompilations),
            trace=trace,
        )

    def _spans(self, trace: Trace, steps: Sequence[_CompileStep]) -> list[Span]:
        spans = [step.span for step in steps] + transfers(trace)
        layers = [event for event in trace.host if event.name.startswith(layer_names.PREFIX)]
        ran = self._reader.kernels(trace)
        for launch, own in _with_launches(_by_program_run(ran), _launches(trace.host, steps)):
            spans += _program_spans(own, launch, _layer_around(launch, layers))
        for event in trace.host:
            if event.name in _HOST_EVENTS:
                name, role = _HOST_EVENTS[event.name]
                run = OperatorRun(name, 0.0, role, started=event.start)
                level = Level.WAIT if role == "wait" else Level.GRAPH_NODE
                spans.append(Span(event.start, event.end, level, run))
        return spans


@cache
def _listen() -> None:
    """Older releases cannot take a listener off again, so there is only ever one."""

    def note(event: str, start_time: float, end_time: float, **details: str | int) -> None:
        if _STEPS and event.startswith("/jax/core/compile/"):
            span = Span(int(start_time * 1e9), int(end_time * 1e9), Level.COMPILING, None)
            _STEPS[-1].append(_CompileStep(event, str(details.get("fun_name", "")), span))

    jax.monitoring.register_event_time_span_listener(note)


@contextmanager
def _compile_steps() -> Iterator[list[_CompileStep]]:
    _STEPS.append([])
    try:
        yield _STEPS[-1]
    finally:
        _STEPS.pop()


def _compiled_functions(steps: Sequence[_CompileStep]) -> list[str]:
    """In words, each that was compiled, and each that was only traced, and not inside another."""
    compiled = [step.function for step in steps if step.event == _COMPILING]
    traced = []
    outer_start = float("inf")
    for step in reversed(steps):  # They are in the order that they ended.
        if step.event == _TRACING and step.span.start < outer_start:
            outer_start = step.span.start
            traced.append(f"jit({step.function})")
    return [f"{name} is traced and compiled again" for name in compiled] + [
        f"{name} is traced again" for name in traced if name not in compiled
    ]


def _by_program_run(ran: Sequence[Kernel]) -> list[list[Kernel]]:
    groups = defaultdict(list)
    for kernel in ran:
        groups[kernel.event.text("program_id"), kernel.event.text("run_id")].append(kernel)
    return list(groups.values())


def _launches(host: Sequence[Event], steps: Sequence[_CompileStep]) -> dict[str, list[Event]]:
    """By its function, each call that is not being traced. One call may nest several events."""
    launches: dict[str, list[Event]] = defaultdict(list)
    for event in (event for event in host if event.name.startswith(_LAUNCH_EVENT)):
        alike = launches[plain_name(event.name.removeprefix(_LAUNCH_EVENT))]
        is_traced = any(step.span.start <= event.start <= step.span.end for step in steps)
        if not (is_traced or (alike and alike[-1].holds(event))):
            alike.append(event)
    return launches


def _with_launches(
    program_runs: Sequence[list[Kernel]], launches: dict[str, list[Event]]
) -> Iterator[tuple[Event | None, list[Kernel]]]:
    """A program runs on another thread, and only its name and its turn tie it to its launch."""
    by_function = defaultdict(list)
    for own in program_runs:
        by_function[function_of(own[0].event.text("hlo_module"))].append(own)
    for function, runs in by_function.items():
        if len(runs) == len(launches[function]):
            yield from zip(launches[function], runs, strict=True)
        else:
            yield from ((None, own) for own in runs)


def _layer_around(launch: Event | None, layers: Sequence[Event]) -> str | None:
    around = (layer for layer in reversed(layers) if launch and layer.holds(launch))
    return next((layer.name.removeprefix(layer_names.PREFIX) for layer in around), None)


def _program_spans(own: Sequence[Kernel], launch: Event | None, layer: str | None) -> list[Span]:
    """The launch counts as Python's time, and all buffers as the first instruction's."""
    started = launch.start if launch else None
    program = own[0].program
    runs = [replace(one.run, started=started, layer=layer or one.run.layer) for one in own]
    runs[0] = replace(runs[0], allocated=program.allocated if program else None)
    return [span for one, run in zip(own, runs, strict=True) for span in one.spans(run)]
