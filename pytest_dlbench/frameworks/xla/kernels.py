"""The instructions of compiled programs that ran in a trace."""

import re
from dataclasses import dataclass, replace

from pytest_dlbench.frameworks.xla.programs import CONTROL_FLOW, LayerOf, Program
from pytest_dlbench.frameworks.xla.spans import Level, Span
from pytest_dlbench.frameworks.xla.trace import Event, Trace
from pytest_dlbench.profiling import OperatorRun

_END = "end: "
# What XLA adds to tell instructions apart, as in "fusion.12".
_SERIAL_NUMBER = re.compile(r"(\.\d+|\.clone)+$")


@dataclass(frozen=True)
class Kernel:
    """One run of one instruction. `program` is None if the trace does not describe it."""

    event: Event
    end: int
    program: Program | None
    run: OperatorRun

    def span(self, run: OperatorRun) -> Span:
        level = Level.CONTROL_FLOW if run.name in CONTROL_FLOW else Level.KERNEL
        return Span(self.event.start, self.end, level, run)


class KernelReader:
    """Reads each program once, since every round of a profile runs the same ones."""

    def __init__(self, device: str, layer_of: LayerOf) -> None:
        self._device = device
        self._layer_of = layer_of
        self._programs: dict[str, Program | None] = {}
        self._runs: dict[tuple[str, str], OperatorRun] = {}

    def kernels(self, trace: Trace) -> list[Kernel]:
        events = trace.host if self._device == "cpu" else trace.gpus
        # One that is spread over a pool of threads goes on after its own event has ended.
        ends = {event.text("_c"): event.start for event in events if event.name.startswith(_END)}
        ends.pop("", None)
        return [
            self._kernel(trace, event, max(event.end, ends.get(event.text("_p"), 0)))
            for event in events
            if event.text("hlo_op")
        ]

    def _kernel(self, trace: Trace, event: Event, end: int) -> Kernel:
        name = f"{event.text('hlo_module')}({event.text('program_id')})"
        if name not in self._programs:
            proto = trace.program(name)
            self._programs[name] = Program(proto) if proto else None
        program, instruction = self._programs[name], event.text("hlo_op")
        if (name, instruction) not in self._runs:
            if program and instruction in program:
                run = program.operator(instruction, self._layer_of)
            else:
                run = OperatorRun(_SERIAL_NUMBER.sub("", instruction), 0.0, "compiled")
            self._runs[name, instruction] = run
        # Spans that have the very same run are added up, so each gets a copy.
        return Kernel(event, end, program, replace(self._runs[name, instruction]))


def transfers(trace: Trace) -> list[Span]:
    """A GPU's copies that are no instruction of a program."""
    return [
        Span(event.start, event.end, Level.KERNEL, OperatorRun(event.name, 0.0, "copy"))
        for event in trace.gpus
        if event.name.startswith("Memcpy") and not event.text("hlo_op")
    ]
