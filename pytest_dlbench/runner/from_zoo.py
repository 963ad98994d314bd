"""Turns a call on a layer of the zoo into a call on a framework's own."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Adapter, Array
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.runner.call import Call
from pytest_dlbench.zoo import Layer

_TO_NHWC, _TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


def native_call(adapter: Adapter, call: Call) -> Call:
    layer: Layer = call.fn
    if not call.args or not all(isinstance(arg, Input) for arg in call.args):
        raise DlbenchError(
            f"{layer!r} takes Input(...) arguments, so that every framework can make them."
        )
    built = adapter.build(layer)

    def reference(*inputs: Array, parameters: Mapping[str, Array], training: bool = False) -> Array:
        arrays = [x.transpose(_TO_NCHW) for x in inputs] if built.channels_last else inputs
        y = layer.reference(arrays, built.weights(parameters), training)
        return y.transpose(_TO_NHWC) if built.channels_last and y.ndim == 4 else y

    shapes = _shapes(call)
    products = layer.multiply_adds(shapes)
    # The backward pass of a product is two more: one for each factor.
    all_factors = all(arg.grad for arg in call.args)
    flops = products and {
        "forward": 2 * products,
        **({"backward": 4 * products} if all_factors else {}),
    }
    return replace(
        call,
        fn=built.fn,
        args=[_channels_last(arg) for arg in call.args] if built.channels_last else call.args,
        reference=call.reference or reference,
        items=call.items or (shapes[0][0] if shapes[0] else None),
        flops=call.flops or flops or None,
    )


def least_traffic(call: Call, element: int, output_bytes: int) -> dict[str, float]:
    """Bytes moved if each tensor is read or written once.

    The backward pass reads the upstream gradient and writes the others. What it has to read again
    depends on the implementation, and is left out.
    """
    layer, shapes = call.fn, _shapes(call)
    weights = sum(array.size for array in layer.weights().values()) - layer.elements_unread(shapes)
    sizes = [
        math.prod(s) * (element if a.floating else 8)
        for a, s in zip(call.args, shapes, strict=True)
    ]
    gradients = [
        size for size, arg in zip(sizes, call.args, strict=True) if arg.floating and arg.grad
    ]
    shared = weights * element + output_bytes
    return {"forward": sum(sizes) + shared, "backward": sum(gradients) + shared}


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [tuple(d.size if isinstance(d, Dim) else d for d in arg.dims) for arg in call.args]


def _channels_last(image: Input) -> Input:
    if len(image.dims) != 4:
        raise DlbenchError("An image layer takes Input(batch, channels, height, width).")
    options: dict[str, Any] = {name: value for name, value in vars(image).items() if name != "dims"}
    return Input(*(image.dims[axis] for axis in _TO_NHWC), **options)
