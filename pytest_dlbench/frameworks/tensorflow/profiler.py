"""Which operators a call runs in TensorFlow: eagerly, in a graph, or compiled by XLA."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from pytest_dlbench.frameworks.tensorflow import layer_names, tensors
from pytest_dlbench.frameworks.xla.kernels import KernelReader, transfers
from pytest_dlbench.frameworks.xla.programs import LayerOf, operands_of_copy
from pytest_dlbench.frameworks.xla.spans import Level, Span, timed_runs
from pytest_dlbench.frameworks.xla.trace import Event, Trace, folder_for
from pytest_dlbench.profiling import Batch, Operand, OperatorRun, Profile

# The level at which the trace has the tensors of each node.
_WITH_SHAPES = 3
_NODE = re.compile(r"([^:\s]+):(\w+)")
# The same operator has another type where oneDNN runs it.
_KERNEL_PREFIX = re.compile(r"^_(Mkl(Native)?)?")
_TENSOR = re.compile(r"(\w+)\[([\d,]*)\]")
_DTYPE_WORDS = {"float": "float32", "double": "float64", "half": "float16"}
# Nodes that do no work, and those that only hold a function's own.
_BOOKKEEPING = {"Arg", "Retval", "NoOp", "Const", "Identity", "IdentityN"}
_CALLS = ("inference_", "forward_", "backward_", "PartitionedCall", "StatefulPartitionedCall")
# The first copy their data once. How much the others copy does not show in their arguments.
_WHOLE_COPIES = {
    "Cast",
    "Transpose",
    "DeepCopy",
    "Snapshot",
    "ConcatV2",
    "Pack",
    "ReverseV2",
    "Roll",
}
_OTHER_COPIES = {"EagerConst", "Tile", "BroadcastTo", "Pad", "PadV2", "Slice", "StridedSlice"}
# The time that the runtime takes to start a graph, and between its nodes.
_LAUNCH = "graph launch"
_COMPILER = "::RunBackend"

# For each type of operator, the tensors of its eager runs in order.
_EagerOperands = Mapping[str, list[tuple[Operand, ...]]]


@dataclass(frozen=True)
class _Integer:
    """TensorFlow 2.22 takes a plain int in these options for a bool, and then ignores it."""

    value: int

    def __index__(self) -> int:
        return self.value


@contextmanager
def profiler(device: str) -> Iterator["TensorFlowProfiler"]:
    yield TensorFlowProfiler(device)


class TensorFlowProfiler:
    """TensorFlow has no breaks in a graph, and its tensors have no strides."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._layer_of = layer_names.Scopes().layer_of
        self._reader = KernelReader(device, self._layer_of)
        self._recompilations: dict[str, None] = {}

    def profile(self, batch: Batch, trace: Path | None) -> Profile:
        options = tf.profiler.experimental.ProfilerOptions(*map(_Integer, (_WITH_SHAPES, 0, 1)))
        with folder_for(trace) as folder:
            with (
                batch as run,
                _eager_operands() as operands,
                tf.profiler.experimental.Profile(str(folder), options),
            ):
                run()
            recorded = Trace(folder)
        compiled = _compilations(recorded.host)
        self._recompilations |= {words: None for _, words in compiled}
        spans = [Span(event.start, event.end, Level.COMPILING, None) for event, _ in compiled]
        spans += _host_spans(recorded.host, operands, self._layer_of)
        if self._device != "cpu":
            spans = _on_gpu(spans, recorded)
        ran = self._reader.kernels(recorded)
        runs = timed_runs(spans + [span for kernel in ran for span in kernel.spans(kernel.run)])
        stable = layer_names.renumbered({run.layer for run in runs if run.layer})
        return Profile(
            operators=[replace(run, layer=stable[run.layer]) if run.layer else run for run in runs],
            graphs=sum(map(_calls_function, recorded.host)),
            compilations=len(compiled),
            shows_waits=False,
            recompilations=list(self._recompilations),
            trace=trace,
        )


@contextmanager
def _eager_operands() -> Iterator[_EagerOperands]:
    """The trace has none for an eager operator. They are filled in on leaving."""
    seen = []

    def note(
        operator: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is None:
            shown = [*inputs, *outputs] if operator in ("Cast", b"Cast") else inputs
            seen.append((operator, [(x.dtype, x.shape) for x in shown if _has_shape(x)]))

    found: dict[str, list[tuple[Operand, ...]]] = defaultdict(list)
    op_callbacks.add_op_callback(note)
    try:
        yield found
    finally:
        op_callbacks.remove_op_callback(note)
    for operator, given in seen:
        found[tf.compat.as_str(operator)].append(
            tuple(_operand(dtype, shape) for dtype, shape in given)
        )


def _has_shape(value: object) -> bool:
    return isinstance(value, tf.Tensor | tf.Variable) and value.dtype != tf.resource


def _operand(dtype: Any, shape: Any) -> Operand:
    return Operand(tensors.dtype_name(dtype), tuple(shape or ()))


def _calls_function(event: Event) -> bool:
    return event.name == "EagerExecute" and event.text("is_func") == "1"


def _compilations(host: Sequence[Event]) -> list[tuple[Event, str]]:
    """Each with its words. What is traced or compiled for another's sake is a part of that."""
    found: list[tuple[Event, str]] = []
    for event in host:
        if found and event.start < found[-1][0].end:
            continue
        if event.text("tf_function_call").startswith("traced"):
            found.append((event, f"tf.function({event.name}) is traced again"))
        elif event.name.endswith(_COMPILER):
            found.append((event, "XLA compiles a function again, for other shapes or constants"))
    return found


def _host_spans(host: Sequence[Event], operands: _EagerOperands, layer_of: LayerOf) -> list[Span]:
    allocations = _Allocations(host)
    eager = defaultdict(list)
    spans = []

    def add(event: Event, level: Level, run: OperatorRun) -> None:
        spans.append(Span(event.start, event.end, level, allocations.added_to(run, event)))

    for event in host:
        if _calls_function(event):
            add(event, Level.LAUNCH, OperatorRun(_LAUNCH, 0.0, started=event.start))
        elif event.name == "EagerExecute":
            eager[event.text("eager_op")].append(event)
        elif (node := _NODE.fullmatch(event.name)) and _does_work(node[2]):
            run = _operator(node[2], _node_operands(event.text("shape")))
            add(event, Level.GRAPH_NODE, replace(run, layer=layer_of(node[1])))
    for kind, events in eager.items():
        is_known = len(operands.get(kind, ())) == len(events)
        for index, event in enumerate(events):
            run = _operator(kind, operands[kind][index] if is_known else None)
            add(event, Level.KERNEL, replace(run, started=event.start))
    return spans


def _does_work(kind: str) -> bool:
    name = kind.lstrip("_")
    return name not in _BOOKKEEPING and not name.startswith(_CALLS)


def _operator(kind: str, operands: tuple[Operand, ...] | None) -> OperatorRun:
    name = _KERNEL_PREFIX.sub("", kind)
    if name not in _WHOLE_COPIES | _OTHER_COPIES:
        is_fused = kind.startswith("_") and name.startswith("Fused") and "BatchNorm" not in name
        return OperatorRun(name, 0.0, "compiled" if is_fused else "compute", operands, copied=0)
    if not operands:
        return OperatorRun(name, 0.0, "copy")
    data = operands_of_copy(operands, ())
    copied = sum(map(_bytes, data)) if name in _WHOLE_COPIES else None
    return OperatorRun(name, 0.0, "copy", operands if name == "Cast" else data, copied=copied)


def _bytes(operand: Operand) -> int:
    return int(tensors.native_dtype(operand.dtype).size) * math.prod(operand.shape)


def _node_operands(text: str) -> tuple[Operand, ...] | None:
    """From a text such as "(float[256,256];int32[2])"."""
    if not text:
        return None
    found = []
    for word, sizes in _TENSOR.findall(text):
        with suppress(TypeError):  # It is a reference, or another thing that is no plain tensor.
            dtype = tf.as_dtype(_DTYPE_WORDS.get(word, word))
            found.append(_operand(dtype, [int(size) for size in sizes.split(",") if size]))
    return tuple(found)


class _Allocations:
    """Those that the trace has. On a CPU they are oneDNN's, and only from 256 KiB on."""

    def __init__(self, host: Sequence[Event]) -> None:
        self._events = [event for event in host if event.name == "MemoryAllocation"]
        self._starts = [event.start for event in self._events]

    def added_to(self, run: OperatorRun, event: Event) -> OperatorRun:
        during = self._events[
            bisect_left(self._starts, event.start) : bisect_left(self._starts, event.end)
        ]
        own = [one for one in during if one.thread == event.thread]
        if run.name == _LAUNCH:  # A graph's nodes may run on its caller's thread.
            own = [one for one in own if one.text("tf_op").lstrip("_").startswith(_CALLS)]
        if not own:
            return run
        if run.name == "Cast" and run.operands and len(run.operands) == 1:
            # In a graph, only the allocation of its result shows the dtype that it converts to.
            with suppress(TypeError, ValueError):
                result = _operand(tf.as_dtype(int(own[0].text("data_type"))), run.operands[0].shape)
                run = replace(run, operands=(*run.operands, result))
        return replace(run, allocated=sum(int(one.text("requested_bytes")) for one in own))


def _on_gpu(host_spans: Sequence[Span], trace: Trace) -> list[Span]:
    """Each operator with the times of the kernels that it launched, in the place of its own."""
    launches = {
        event.text("correlation_id"): event.start
        for event in trace.host
        if event.text("correlation_id")
    }
    operators = sorted((span for span in host_spans if span.run), key=lambda span: span.start)
    starts = [span.start for span in operators]
    spans = [replace(span, end=span.start) for span in operators] + transfers(trace)
    for kernel in trace.gpus:
        earlier = bisect_left(starts, launches.get(kernel.text("correlation_id"), 0))
        if earlier and not (kernel.text("hlo_op") or kernel.name.startswith("Memcpy")):
            spans.append(Span(kernel.start, kernel.end, Level.KERNEL, operators[earlier - 1].run))
    return spans
