"""The zoo's networks, and the layers that they are made of, as ONNX graphs on NCHW images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.errors import CannotRun

# The first opset that has Gelu, and the version of the file format that goes with it.
_OPSET = 20
_IR_VERSION = 9


def serialised(layer: zoo.Layer, shapes: Sequence[Shape]) -> bytes:
    """An ONNX model of the layer, for inputs of these shapes."""
    graph = _Graph()
    names = [f"input{index}" for index in range(len(shapes))]
    if type(layer) in (zoo.Add, zoo.MatMul):
        output = graph.node(type(layer).__name__, *names)
    else:
        output = graph.apply(layer, layer.weights(), names[0], shapes[0])
    is_network = isinstance(layer, zoo.Network)
    tokens = isinstance(layer, zoo.Network | zoo.Embedding) and layer.vocabulary
    kind = TensorProto.INT64 if tokens else TensorProto.FLOAT
    # The check draws other sizes: of a network's batch, and of anything in a layer.
    open_shapes = [[None, *s[1:]] if is_network else [None] * len(s) for s in shapes]
    inputs = [
        helper.make_tensor_value_info(n, kind, s) for n, s in zip(names, open_shapes, strict=True)
    ]
    outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
    made = helper.make_graph(graph.nodes, "zoo", inputs, outputs, graph.constants)
    graph.constants.clear()
    opsets = [helper.make_opsetid("", _OPSET)]
    return bytes(
        helper.make_model(made, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
    )


class _Graph:
    """The nodes and constants of a graph that is being built."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def node(self, kind: str, *inputs: str | Array | list[int], **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        output = f"{kind}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def outputs(self, count: int, kind: str, *inputs: str | list[int], **attributes: Any) -> Any:
        """`node`, for an operator that has several outputs."""
        first = self.node(kind, *inputs, **attributes)
        self.nodes[-1].output.extend(f"{first}_{index}" for index in range(1, count))
        return list(self.nodes[-1].output)

    def _constant(self, given: Array | list[int]) -> str:
        array = np.asarray(given, np.int64 if isinstance(given, list) else np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return str(self.constants[-1].name)

    def apply(self, layer: zoo.Layer, weights: zoo.Weights, x: str, shape: Shape) -> str:
        """Add the nodes that compute the layer from `x`. Returns the name of their output."""
        if not isinstance(layer, zoo.Network):
            return self._apply_layer(layer, weights, x, shape)

        def through(part: str, x: str, shape: Shape) -> str:
            return self.apply(layer.parts[part], zoo.within(weights, part), x, shape)

        match layer:
            case zoo.Residual():
                skipped = through("shortcut", x, shape) if layer.shortcut else x
                y = self.node("Add", through("body", x, shape), skipped)
                return self.node("Relu", y) if layer.relu else y
            case zoo.Concat():
                return self.node("Concat", x, through("body", x, shape), axis=1)
            case zoo.Mixture(experts):
                scores = through("router", x, shape)
                return self._experts(experts, zoo.within(weights, "experts"), x, scores)
            case zoo.Tied():
                y = through(
                    "body", through("embedding", x, shape), layer.embedding.output_shape(shape)
                )
                return self.node("MatMul", y, weights["embedding.weight"].T)
        for name, part in layer.parts.items():
            x, shape = through(name, x, shape), part.output_shape(shape)
        return x

    def _apply_layer(self, layer: zoo.Layer, weights: zoo.Weights, x: str, shape: Shape) -> str:
        y = (
            self._image_layer(layer, weights, x, shape)
            or self._operator(layer, weights, x)
            or self._sequence_layer(layer, weights, x, shape)
        )
        if y is None:
            raise CannotRun(f"the ONNX Runtime adapter cannot build {type(layer).__name__}")
        return y

    def _image_layer(
        self, layer: zoo.Layer, weights: zoo.Weights, x: str, shape: Shape
    ) -> str | None:
        node = self.node
        match layer:
            case zoo.Conv():
                group = layer.inputs if layer.depthwise else 1
                bias = [weights["bias"]] if layer.bias else []
                return node("Conv", x, weights["weight"], *bias, group=group, **_window(layer))
            case zoo.MaxPool():
                return node("MaxPool", x, **_window(layer))
            case zoo.MeanPool():
                return node("AveragePool", x, count_include_pad=1, **_window(layer))
            case zoo.GlobalMeanPool():
                return node("Flatten", node("GlobalAveragePool", x))
            case zoo.AdaptiveMeanPool(side) if shape[2:] == (side, side):
                return x
            case zoo.AdaptiveMeanPool():
                rows = node("MatMul", layer.matrix(shape[2]), x)
                return node("MatMul", rows, layer.matrix(shape[3]).T)
            case zoo.PaddedShortcut(zeros):
                sparse = node("Slice", x, [0, 0], list(shape[2:]), [2, 3], [2, 2])
                return node("Pad", sparse, [0, zeros, 0, 0] * 2)
            case zoo.BatchNorm(epsilon=epsilon):
                held = (weights[name] for name in ("weight", "bias", "running_mean", "running_var"))
                return node("BatchNormalization", x, *held, epsilon=epsilon)
        return None

    def _operator(self, layer: zoo.Layer, weights: zoo.Weights, x: str) -> str | None:
        node = self.node
        match layer:
            case zoo.FlatDense():
                bias = [weights["bias"]] if layer.bias else []
                return node("Gemm", node("Flatten", x), weights["weight"], *bias, transB=1)
            case zoo.Dense():
                y = node("MatMul", x, weights["weight"].T)
                return node("Add", y, weights["bias"]) if layer.bias else y
            case zoo.Embedding():
                return node("Gather", weights["weight"], x)
            case zoo.LayerNorm(epsilon=epsilon):
                return node(
                    "LayerNormalization", x, weights["weight"], weights["bias"], epsilon=epsilon
                )
            case zoo.RmsNorm(epsilon=epsilon):
                square = node("ReduceMean", node("Mul", x, x), [-1])
                rms = node("Sqrt", node("Add", square, np.array(epsilon)))
                return node("Mul", node("Div", x, rms), weights["weight"])
            case zoo.SwiGlu():
                return self._swiglu(x)
            case zoo.Relu() | zoo.Sigmoid() | zoo.Gelu() | zoo.Softmax():
                return node(type(layer).__name__, x)  # ONNX has the same names.
        return None

    def _sequence_layer(
        self, layer: zoo.Layer, weights: zoo.Weights, x: str, shape: Shape
    ) -> str | None:
        node = self.node
        match layer:
            case zoo.Lstm():
                return self._lstm(layer, weights, x)
            case zoo.Heads():
                return self._heads(layer, x, shape)
            case zoo.Positions():
                return node("Add", x, weights["weight"][: shape[1]])
            case zoo.Tokens(width):
                pixels = node("Transpose", node("Reshape", x, [0, width, -1]), perm=[0, 2, 1])
                size = node("Concat", node("Shape", x, end=1), [1, width], axis=0)
                return node("Concat", node("Expand", weights["weight"], size), pixels, axis=1)
            case zoo.FirstStep():
                return node("Flatten", node("Slice", x, [0], [1], [1]))
        return None

    def _lstm(self, layer: zoo.Lstm, weights: zoo.Weights, x: str) -> str:
        def gates(name: str) -> Array:
            """ONNX has them as input, output, forget, cell."""
            write, forget, new, read = np.split(weights[name], 4)
            return np.concatenate([write, read, forget, new])[None]

        biases = np.pad(gates("bias"), ((0, 0), (0, 4 * layer.hidden)))
        steps = self.node("Transpose", x, perm=[1, 0, 2])
        y = self.node(
            "LSTM", steps, gates("input"), gates("recurrent"), biases, hidden_size=layer.hidden
        )
        return self.node("Transpose", self.node("Squeeze", y, [1]), perm=[1, 0, 2])

    def _heads(self, layer: zoo.Heads, x: str, shape: Shape) -> str:
        node = self.node
        length = shape[1]
        depth = layer.depth(shape[2])
        by_head = node("Transpose", node("Reshape", x, [0, 0, -1, depth]), perm=[0, 2, 1, 3])
        query, key, value = self.outputs(3, "Split", by_head, list(layer.head_counts), axis=1)
        if layer.rope_base:
            tables = layer.rope_tables(length, depth)
            query, key = self._rotated(query, *tables), self._rotated(key, *tables)
        # The heads of a group count as more queries, so that no key or value is repeated.
        query = node("Reshape", query, [0, layer.kv_heads, -1, depth])
        scores = node("MatMul", query, node("Transpose", key, perm=[0, 1, 3, 2]))
        scores = node("Mul", scores, np.array(depth**-0.5))
        if layer.causal:
            mask = np.where(np.tri(length, dtype=bool), 0, -np.inf)
            scores = node("Add", scores, np.tile(mask, (layer.group, 1)))
        mixed = node("MatMul", node("Softmax", scores), value)
        mixed = node("Reshape", mixed, [0, layer.heads, -1, depth])
        return node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def _halves(self, x: str) -> Any:
        return self.outputs(2, "Split", x, axis=-1, num_outputs=2)

    def _rotated(self, x: str, cos: Array, sin: Array) -> str:
        swapped = self.node("Concat", *reversed(self._halves(x)), axis=-1)
        return self.node("Add", self.node("Mul", x, cos), self.node("Mul", swapped, sin))

    def _swiglu(self, x: str) -> str:
        gate, value = self._halves(x)
        return self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), value)

    def _experts(self, layer: zoo.Experts, weights: zoo.Weights, x: str, scores: str) -> str:
        """Each expert gathers its own tokens, as in a graph that was exported from torch."""
        node = self.node
        tokens = node("Reshape", x, [-1, layer.width])
        scores = node("Reshape", scores, [-1, layer.count])
        best, chosen = self.outputs(2, "TopK", scores, [layer.active])
        shares = node("Softmax", best)
        y = node("ConstantOfShape", node("Shape", tokens))
        for expert, (up, down) in enumerate(zip(weights["up"], weights["down"], strict=True)):
            choices = node("Transpose", node("NonZero", node("Equal", chosen, [expert])))
            rows = node("Slice", choices, [0], [1], [1])
            hidden = self._swiglu(node("MatMul", node("GatherND", tokens, rows), up.T))
            share = node("Unsqueeze", node("GatherND", shares, choices), [1])
            output = node("Mul", node("MatMul", hidden, down.T), share)
            y = node("ScatterND", y, rows, output, reduction="add")
        return node("Reshape", y, node("Shape", x))


def _window(layer: zoo.Conv | zoo.MaxPool | zoo.MeanPool) -> dict[str, Any]:
    return {
        "kernel_shape": [layer.kernel] * 2,
        "strides": [layer.stride] * 2,
        "pads": [layer.pad] * 4,
    }
