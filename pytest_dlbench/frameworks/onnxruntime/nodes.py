"""One node of a graph, evaluated by ONNX's reference evaluator."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from pytest_dlbench.frameworks.onnxruntime.operators import OPERATORS

# These round many times. They are computed in float64, and their results are rounded once.
_SUMS = {
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "GRU", "LSTM", "RNN", "CumSum"),
    *("AveragePool", "GlobalAveragePool", "Softmax", "LogSoftmax", "LRN"),
    *("BatchNormalization", "InstanceNormalization", "LayerNormalization"),
    *("ReduceL1", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceLogSumExp"),
}
# The evaluator has no earlier version of DequantizeLinear. This one only adds dtypes to those.
_FIRST_DEQUANTIZE = 19


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


def nested(node: Any) -> Iterator[Any]:
    """The nodes in its branches and loop bodies, at any depth."""
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from nested(inner)


def names_read(node: Any) -> set[str]:
    """A branch or a loop's body may read, or just return, any value of the graph around it."""
    nodes = [node, *nested(node)]
    returned = {value.name for one in nodes for a in one.attribute for value in a.g.output}
    return ({name for one in nodes for name in one.input} | returned) - {""}


def describe(node: Any) -> str:
    return f"{node.op_type} node {node.name or next(iter(node.output), '')!r}"


class NodeEvaluator:
    """Creating one raises `NotImplementedError` for an operator that has no reference."""

    def __init__(self, node: Any, opsets: dict[str, int]) -> None:
        self.node = node
        self.reads = names_read(node)
        self._outputs = [name for name in node.output if name]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._outputs]
        graph = onnx.helper.make_graph([node], "node", [], outputs)
        if node.op_type == "DequantizeLinear":
            opsets = opsets | {"": max(opsets[""], _FIRST_DEQUANTIZE)}
        self._evaluator = ReferenceEvaluator(graph, opsets, new_ops=OPERATORS)

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """Its outputs by name, in the dtypes that the file gives them."""
        dtype = None
        if self.node.op_type in _SUMS and is_float(first := feed[self.node.input[0]]):
            dtype = first.dtype
            feed = {name: x.astype(np.float64) if is_float(x) else x for name, x in feed.items()}
        results = self._evaluator.run(None, feed, intermediate=True)
        outputs = {name: results[name] for name in self._outputs if name in results}
        if dtype is None:
            return outputs
        return {name: np.asarray(y, dtype) for name, y in outputs.items()}
