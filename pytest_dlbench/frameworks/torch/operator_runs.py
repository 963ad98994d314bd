"""Reads which operators ran from the tree of events that torch's profiler leaves.

An operator is what the user's code called, such as `aten::linear`, with all that it ran in turn.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.profiling import Operand, OperatorRole, OperatorRun

# Marks the profiled calls, as against their setting up.
CALLS = "dlbench: the calls"
_BACKWARD_NODE = "autograd::engine::evaluate_function"
_GRAPHS = ("Torch-Compiled Region", "CompiledFunctionBackward")
_AROUND_GRAPHS = (
    "TorchDynamo Cache Lookup",
    "CompiledFunction",
    "## Call CompiledFxGraph",
    "Pregraph bytecode",
    "AOTDispatcher",
)
_COMPILING = ("(dynamo_timed)", "entire_frame_compile", "backend_compile")
_COPY = "aten::copy_"
# These do nothing but copy, if they do anything.
_MAY_COPY = frozenset(
    f"aten::{name}"
    for name in (
        *("copy_", "clone", "contiguous", "to", "_to_copy", "type_as"),
        *("reshape", "reshape_as", "flatten", "ravel"),
    )
)
_WAITS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize")


class EventReader:
    """Turns one profile's events into `runs`, and counts the compiled `graphs` that ran."""

    def __init__(self, results: Any, on_gpu: bool) -> None:
        self.runs: list[OperatorRun] = []
        self.graphs = 0
        self._on_gpu = on_gpu
        # By the number that autograd gave to its node, when each forward operator started.
        self._forward_starts: dict[int, int] = {}
        self._kernels: dict[int, list[Any]] = defaultdict(list)
        roots = sorted(results.experimental_event_tree(), key=lambda event: event.start_time_ns)
        calls = next(event for event in _with_descendants(roots) if event.name == CALLS)
        self._start, self._end = calls.start_time_ns, calls.end_time_ns
        if on_gpu:
            self._find_kernels(results)
        for event in roots:
            self._read(event, None)
        # A kernel that no operator launched, as Triton's are, stands for itself.
        for kernels in self._kernels.values():
            self.runs += [OperatorRun(one.name(), one.duration_ns() / 1e9) for one in kernels]

    def _find_kernels(self, results: Any) -> None:
        for event in results.events():
            on_device = event.device_type().name != "CPU"
            if on_device and not event.is_user_annotation() and event.start_ns() >= self._start:
                self._kernels[event.linked_correlation_id()].append(event)

    def _read(self, event: Any, forward: int | None) -> None:
        """`forward` is when the operator started whose backward pass this event is in."""
        name = event.name
        if name.endswith(_COMPILING):
            self._add(event, "the compiler", "compiled", event.duration_time_ns / 1e9)
            return
        if name in _WAITS:
            self._add(event, name, "wait", 0.0)
        if not _is_operator(event):
            return
        if name.startswith("aten::"):
            self._read_operator(event, forward)
            return
        if name.startswith(_BACKWARD_NODE):
            forward = self._forward_starts.get(event.extra_fields.sequence_number)
        elif forward is None:
            self._note_forward([event], event.start_time_ns)
        self._read_enclosing(event, forward)

    def _read_enclosing(self, event: Any, forward: int | None) -> None:
        """Its own time is an operator's if it is compiled or a library's, and else Python's."""
        name, children = event.name, event.children
        own = (event.duration_time_ns - sum(child.duration_time_ns for child in children)) / 1e9
        if self._on_gpu:
            own = self._kernel_seconds([event]) if name != CALLS else 0.0
        if name.startswith(_GRAPHS + _AROUND_GRAPHS):
            self.graphs += name.startswith(_GRAPHS) and self._is_in_calls(event)
            self._add(event, "compiled code", "compiled", own, forward, _allocated(children))
        elif ("::" in name and "autograd::" not in name) or (self._on_gpu and own):
            self._add(event, name, "compute", own, forward, _allocated(children))
        for child in children:
            self._read(child, forward)

    def _read_operator(self, event: Any, forward: int | None) -> None:
        events = list(_with_descendants([event]))
        operators = [one for one in events if _is_operator(one)]
        if forward is None:
            self._note_forward(operators, event.start_time_ns)
        if not self._is_in_calls(event):
            return
        names = [one.name for one in operators]
        copies = [one for one, name in zip(operators, names, strict=True) if name == _COPY]
        role: OperatorRole = "copy" if copies and names[0] in _MAY_COPY else "compute"
        if self._on_gpu and any(one.name in _WAITS for one in events):
            role = "wait"
        # A copy shows its source and then its target, and so any conversion.
        given = _tensors(copies[0])[::-1] if role == "copy" else _tensors(event)
        seconds = self._kernel_seconds(operators) if self._on_gpu else event.duration_time_ns / 1e9
        run = OperatorRun(
            name=names[0],
            seconds=seconds,
            role=role,
            operands=tuple(map(_operand, given)),
            inner=tuple(names[1:]),
            copied=sum(map(_bytes_copied, copies)),
            allocated=_allocated(events),
            started=event.start_time_ns,
            forward_started=forward,
        )
        self.runs.append(run)

    def _add(
        self,
        event: Any,
        name: str,
        role: OperatorRole,
        seconds: float,
        forward: int | None = None,
        allocated: int = 0,
    ) -> None:
        if not self._is_in_calls(event):
            return
        has_tensors = role == "compute"
        run = OperatorRun(
            name=name,
            seconds=max(seconds, 0.0),
            role=role,
            operands=tuple(map(_operand, _tensors(event))) if has_tensors else None,
            copied=0,
            allocated=allocated,
            started=event.start_time_ns,
            forward_started=forward,
        )
        self.runs.append(run)

    def _note_forward(self, operators: Sequence[Any], started: int) -> None:
        """Several operators show a number, and the last of them is the one that made the node."""
        for operator in operators:
            if (number := operator.extra_fields.sequence_number) >= 0:
                self._forward_starts[number] = started

    def _is_in_calls(self, event: Any) -> bool:
        return bool(self._start <= event.start_time_ns <= self._end)

    def _kernel_seconds(self, operators: Sequence[Any]) -> float:
        kernels = [
            one for event in operators for one in self._kernels.pop(event.correlation_id, ())
        ]
        return float(sum(kernel.duration_ns() for kernel in kernels) / 1e9)


def _with_descendants(events: Sequence[Any]) -> Iterator[Any]:
    for event in events:
        yield event
        yield from _with_descendants(event.children)


def _is_operator(event: Any) -> bool:
    return bool(event.tag == torch._C._profiler._EventType.TorchOp)


def _allocated(events: Sequence[Any]) -> int:
    allocation = torch._C._profiler._EventType.Allocation
    return sum(max(one.extra_fields.alloc_size, 0) for one in events if one.tag == allocation)


def _tensors(event: Any) -> list[Any]:
    """The descriptions of an operator's tensors, also of those in a list."""
    given = event.extra_fields.inputs
    flat = (one for value in given for one in (value if isinstance(value, list) else [value]))
    return [one for one in flat if isinstance(one, torch._C._profiler._TensorMetadata)]


def _bytes_copied(copy: Any) -> int:
    return sum(math.prod(target.sizes) * target.dtype.itemsize for target in _tensors(copy)[:1])


def _operand(tensor: Any) -> Operand:
    shape, strides = tuple(tensor.sizes), tuple(tensor.strides)
    dtype = tensors.dtype_name(tensor.dtype)
    step = 1
    for size, stride in zip(shape[::-1], strides[::-1], strict=False):
        if size > 1 and stride != step:
            return Operand(dtype, shape, strides)
        step *= size
    return Operand(dtype, shape)
