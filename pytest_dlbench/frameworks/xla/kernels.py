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

    def spans(self, run: OperatorRun) -> list[Span]:
        """Its end may be noted only after its successors have run, so they come first."""
        if run.name in CONTROL_FLOW:
            return [Span(self.event.start, self.end, Level.CONTROL_FLOW, run)]
        return [
            Span(self.event.start, self.event.end, Level.KERNEL, run),
            Span(self.event.end, self.end, Level.IN_THREAD_POOL, run),
        ]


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
        last = max((event.end for event in events), default=0)
        found: list[Kernel] = []
        for event in (event for event in events if event.text("hlo_op")):
            # The profiler may stop before the end of the last one has been noted.
            end = ends.get(event.text("_p"), last) if event.text("_p") else event.end
            kernel = self._kernel(trace, event, max(event.end, end))
            if found and kernel.run.name == "sort" and found[-1].event.name == event.name:
                # It first copies its argument, in an event of its own.
                kernel = replace(found.pop(), end=kernel.end)
            found.append(kernel)
        return found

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
