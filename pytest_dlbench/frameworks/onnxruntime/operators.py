"""Operators that ONNX's evaluator lacks, gets wrong in some version, or takes minutes over.

Each follows ONNX's specification, and is found by its class's name.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from scipy import special

from pytest_dlbench.adapter import Array
from pytest_dlbench.frameworks.onnxruntime.classifiers import without_surplus

# Before these opsets, softmax flattened its input, and Resize had no choice of coordinates.
_SOFTMAX_ALONG_ONE_AXIS = 13
_RESIZE_WITH_MODES = 11


class _Operator(OpRun):  # type: ignore[misc]
    """Reads the node itself, since the evaluator fills in the defaults of the latest opset."""

    op_domain = ""

    def compute(self, *inputs: Any) -> Any:
        raise NotImplementedError

    def _run(self, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        result = self.compute(*inputs)
        return result if isinstance(result, tuple) else (result,)

    @property
    def opset(self) -> int:
        return int(self.run_params["opsets"][""])

    def given(self, name: str, default: Any = None) -> Any:
        for attribute in self.onnx_node.attribute:
            if attribute.name == name:
                value = onnx.helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def by_the_evaluator(self, inputs: Sequence[Any], node: Any = None) -> tuple[Any, ...]:
        """What the evaluator's own code makes of this node or another, at the latest opset."""
        node = node or self.onnx_node
        feed = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        return tuple(ReferenceEvaluator(node).run(None, feed))


class _AlongRows(_Operator):
    def of_rows(self, x: Array, axis: int) -> Any:
        raise NotImplementedError

    def compute(self, *inputs: Any) -> Any:
        [x] = inputs
        if not x.size:
            return x
        if self.opset >= _SOFTMAX_ALONG_ONE_AXIS:
            return self.of_rows(x, self.given("axis", -1)).astype(x.dtype)
        rows = x.reshape(math.prod(x.shape[: self.given("axis", 1)]), -1)
        return self.of_rows(rows, 1).reshape(x.shape).astype(x.dtype)


class Softmax(_AlongRows):
    def of_rows(self, x: Array, axis: int) -> Any:
        return special.softmax(x, axis)


class LogSoftmax(_AlongRows):
    def of_rows(self, x: Array, axis: int) -> Any:
        return special.log_softmax(x, axis)


class Hardmax(_AlongRows):
    def of_rows(self, x: Array, axis: int) -> Any:
        y = np.zeros_like(x)
        np.put_along_axis(y, x.argmax(axis, keepdims=True), 1, axis)
        return y


class Erf(_Operator):
    def compute(self, *inputs: Any) -> Any:
        return np.asarray(special.erf(inputs[0]), inputs[0].dtype)


class BatchNormalization(_Operator):
    """The evaluator takes a recorded momentum to mean training."""

    def compute(self, *inputs: Any) -> Any:
        if self.given("training_mode") or len(self.onnx_node.output) > 1:
            return self.by_the_evaluator(inputs)
        x, *held = inputs
        scale, bias, mean, variance = (
            a.reshape(a.shape + (1,) * (x.ndim - 1 - a.ndim)) for a in held
        )
        y = (x - mean) / np.sqrt(variance + self.given("epsilon", 1e-5)) * scale + bias
        return y.astype(x.dtype)


class Upsample(_Operator):
    """It is Resize with the coordinates that Resize itself had at first."""

    def compute(self, *inputs: Any) -> Any:
        scales = inputs[1] if len(inputs) > 1 else np.array(self.given("scales"), np.float32)
        node = onnx.helper.make_node(
            "Resize",
            ["x", "", "scales"],
            ["y"],
            mode=self.given("mode", "nearest"),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor" if (scales >= 1).all() else "ceil",
        )
        return self.by_the_evaluator([inputs[0], None, scales], node)


class Resize(Upsample):
    def compute(self, *inputs: Any) -> Any:
        if self.opset < _RESIZE_WITH_MODES:
            return super().compute(*inputs)
        # Opset 11 marks an input as left out by making it empty.
        return self.by_the_evaluator([x if x is not None and x.size else None for x in inputs])


class Scatter(_Operator):
    def compute(self, *inputs: Any) -> Any:
        node = onnx.helper.make_node(
            "ScatterElements", ["x", "indices", "updates"], ["y"], axis=self.given("axis", 0)
        )
        return self.by_the_evaluator(inputs, node)


class _Windowed(_Operator):
    def spacing(self, rank: int) -> tuple[Array, Array]:
        """The strides and the dilations."""
        ones = [1] * rank
        return np.array(self.given("strides", ones)), np.array(self.given("dilations", ones))

    @property
    def pads_to_same(self) -> bool:
        return bool(self.given("auto_pad", "").startswith("SAME"))

    def padding(self, rank: int, total: Array | None) -> tuple[Array, Array]:
        """Before and after each axis: the node's own, or else `total` shared out."""
        if total is None:
            pads = np.array(self.given("pads", [0] * 2 * rank))
            return pads[:rank], pads[rank:]
        before = total // 2 if self.given("auto_pad") == "SAME_UPPER" else total - total // 2
        return before, total - before


class _Pool(_Windowed):
    """The evaluator loops over every element in Python, and pads SAME_LOWER wrongly."""

    def reduced(self, x: Array, reduce: Any, padding: float, overhang: float) -> Array:
        """`overhang` fills what ceil_mode lets a window cover beyond the padding."""
        kernel, sizes = np.array(self.given("kernel_shape")), np.array(x.shape[2:])
        rank = len(kernel)
        strides, dilations = self.spacing(rank)
        spans = (kernel - 1) * dilations + 1
        to_same = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before, after = self.padding(rank, to_same if self.pads_to_same else None)
        room = sizes + before + after - spans
        counts = room // strides + 1
        if self.given("ceil_mode"):
            counts += (room % strides > 0) & (counts * strides < sizes + before)
        beyond = np.maximum((counts - 1) * strides - room, 0)
        x = np.pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=padding)
        x = np.pad(x, [(0, 0), (0, 0), *((0, n) for n in beyond)], constant_values=overhang)
        windows: Any = sliding_window_view(x, tuple(spans), tuple(range(2, x.ndim)))
        steps = (slice(None, None, step) for step in (*strides, *dilations))
        return np.asarray(reduce(windows[(..., *steps)], axis=tuple(range(-rank, 0))))


class MaxPool(_Pool):
    def compute(self, *inputs: Any) -> Any:
        [x] = inputs
        if len(self.onnx_node.output) > 1:
            return self.by_the_evaluator(inputs)
        least = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
        return self.reduced(x, np.max, least, least)


class AveragePool(_Pool):
    def compute(self, *inputs: Any) -> Any:
        [x] = inputs
        ones = np.ones_like(x[:1, :1])
        counts = self.reduced(ones, np.sum, self.given("count_include_pad", 0), 0)
        return self.reduced(x, np.sum, 0, 0) / counts


class ConvTranspose(_Windowed):
    """The evaluator loops over every element in Python."""

    def compute(self, *inputs: Any) -> Any:
        x, weight = inputs[:2]
        bias = inputs[2] if len(inputs) > 2 else None
        rank, groups = x.ndim - 2, self.given("group", 1)
        sizes, kernel = np.array(x.shape[2:]), weight.shape[2:]
        strides, dilations = self.spacing(rank)
        reach = (sizes - 1) * strides + 1
        full = reach + (np.array(kernel) - 1) * dilations + self.given("output_padding", 0)
        wanted = self.given("output_shape", sizes * strides if self.pads_to_same else None)
        before, after = self.padding(rank, None if wanted is None else full - wanted[-rank:])
        y: Any = np.zeros((len(x), weight.shape[1] * groups, *full), x.dtype)
        grouped = x.reshape(len(x), groups, x.shape[1] // groups, -1)
        for tap in np.ndindex(*kernel):
            matrices = weight[(..., *tap)].reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
            places = map(slice, tap * dilations, tap * dilations + reach, strides)
            y[(..., *places)] += (matrices @ grouped).reshape(len(x), -1, *sizes)
        y = y[(..., *map(slice, np.maximum(before, 0), full - np.maximum(after, 0)))]
        # A negative pad asks for more than the kernel reaches.
        more = np.maximum(-before - after, 0)
        y = np.pad(y, [(0, 0), (0, 0), *((0, n) for n in more)])
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)


class Optional(_Operator):
    """The evaluator wraps the value in a list, which would pass for a sequence."""

    def run(self, *inputs: Any, **_: Any) -> tuple[Any, ...]:
        return (inputs[0] if inputs else None,)


class LinearClassifier(_Operator):
    op_domain = "ai.onnx.ml"

    def compute(self, *inputs: Any) -> Any:
        x = np.atleast_2d(inputs[0])
        labels, scores = self.by_the_evaluator([x], without_surplus(self.onnx_node, x.shape[1]))
        return labels, scores.astype(np.float32)


class ZipMap(_Operator):
    op_domain = "ai.onnx.ml"

    def compute(self, *inputs: Any) -> Any:
        names = [label.decode() for label in self.given("classlabels_strings", [])]
        labels = names or self.given("classlabels_int64s")
        return [dict(zip(labels, row, strict=True)) for row in np.atleast_2d(inputs[0]).tolist()]


OPERATORS = [
    AveragePool,
    BatchNormalization,
    ConvTranspose,
    Erf,
    Hardmax,
    LinearClassifier,
    LogSoftmax,
    MaxPool,
    Optional,
    Resize,
    Scatter,
    Softmax,
    Upsample,
    ZipMap,
]
