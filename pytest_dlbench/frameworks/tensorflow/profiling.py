"""Counts and traces of what a call does in TensorFlow."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

_CONVOLUTIONS = ("Conv2D", "Conv3D")
_MATMULS = ("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
# What may hide products: loops, nested functions, and operators that have no rule here.
_UNCOUNTED = ("While", "If", "PartitionedCall", "Cudnn", "BackpropInput")


def products(run: Callable[[], object]) -> list[int] | None:
    graph = tf.function(lambda: run(), autograph=False).get_concrete_function().graph
    operations = graph.get_operations()
    if any(word in operation.type for operation in operations for word in _UNCOUNTED):
        return None
    try:
        return [2 * n * math.prod(op.outputs[0].shape) for op in operations if (n := _terms(op))]
    except (TypeError, ValueError):  # A shape that only running it would tell.
        return None


def _terms(operation: Any) -> int:
    """The products that are summed for each element of its output."""
    if operation.type in _CONVOLUTIONS:
        return int(math.prod(operation.inputs[1].shape[:-1]))
    if operation.type == "DepthwiseConv2dNative":
        return int(math.prod(operation.inputs[1].shape[:2]))
    if operation.type in _MATMULS:
        flipped = operation.get_attr("transpose_a" if operation.type == "MatMul" else "adj_x")
        return int(operation.inputs[0].shape[-2 if flipped else -1])
    if operation.type == "Einsum" and len(operation.inputs) == 2:
        return _einsum_terms(operation.get_attr("equation").decode(), operation.inputs[0].shape)
    return 0


def _einsum_terms(equation: str, first_shape: Any) -> int:
    """The product of the first factor's axes that the result lacks."""
    factors, result = equation.split("->")
    before, _, after = factors.split(",")[0].partition("...")
    sizes = dict(zip(before, first_shape, strict=False))
    sizes.update(zip(after[::-1], first_shape[::-1], strict=False))
    return math.prod(size for letter, size in sizes.items() if letter not in result)


def trace(run: Callable[[], object], path: Path) -> Path:
    with tf.profiler.experimental.Profile(str(path)):
        run()
    return path
