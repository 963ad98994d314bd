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


def kernels(trace: Trace, device: str, layer_of: LayerOf) -> list[Kernel]:
    events = trace.host if device == "cpu" else trace.gpus
    # One that is spread over a pool of threads goes on after its own event has ended.
    ends = {event.text("_c"): event.start for event in events if event.name.startswith(_END)}
    programs: dict[str, Program | None] = {}
    runs: dict[tuple[str, str], OperatorRun] = {}
    found = []
    for event in events:
        if not (instruction := event.text("hlo_op")):
            continue
        key = f"{event.text('hlo_module')}({event.text('program_id')})"
        if key not in programs:
            proto = trace.program(key)
            programs[key] = Program(proto) if proto else None
        program = programs[key]
        if program and instruction not in program:
            program = None
        if (key, instruction) not in runs:
            runs[key, instruction] = _operator(program, instruction, layer_of)
        end = max(event.end, ends.get(event.text("_p"), 0))
        found.append(Kernel(event, end, program, replace(runs[key, instruction])))
    return found


def transfers(trace: Trace) -> list[Span]:
    """A GPU's copies that are no instruction of a program."""
    return [
        Span(event.start, event.end, Level.KERNEL, OperatorRun(event.name, 0.0, "copy"))
        for event in trace.gpus
        if event.name.startswith("Memcpy") and not event.text("hlo_op")
    ]


def _operator(program: Program | None, instruction: str, layer_of: LayerOf) -> OperatorRun:
    if program:
        return program.operator(instruction, layer_of)
    return OperatorRun(_SERIAL_NUMBER.sub("", instruction), 0.0, "compiled")
