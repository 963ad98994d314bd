"""Turns a call on a layer or network of the zoo into a call on a framework's own."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_dlbench.adapter import Adapter, Array, SupportsAutograd, SupportsZoo, require, supports
from pytest_dlbench.benchmark.calls.call import Call, flops_by_phase
from pytest_dlbench.checks import NumPyCode
from pytest_dlbench.dims import timed_size
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Input
from pytest_dlbench.settings import Cell
from pytest_dlbench.zoo import Add, Layer, Network, Weights

_TO_NHWC = (0, 2, 3, 1)
_TO_NCHW = (0, 3, 1, 2)
_INDEX_BYTES = 8


def native_call(adapter: Adapter, call: Call) -> Call:
    layer: Layer = call.fn
    if not call.args or not all(isinstance(arg, Input) for arg in call.args):
        raise DlbenchError(
            f"{layer!r} takes Input(...) arguments, so that every framework can make them."
        )
    shapes = _shapes(call)
    built = require(adapter, SupportsZoo).build(layer, shapes)
    is_network = isinstance(layer, Network)

    def compute(inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        arrays = [x.transpose(_TO_NCHW) for x in inputs] if built.channels_last else inputs
        y = layer.reference(arrays, weights, training)
        return y.transpose(_TO_NHWC) if built.channels_last and y.ndim == 4 else y

    def of_layer(*inputs: Array, parameters: Mapping[str, Array], training: bool = False) -> Array:
        return compute(inputs, built.weights(parameters), training)

    # A network's weights are drawn again, which also shows that it was built with them.
    of_network = NumPyCode(lambda inputs, training: compute(inputs, layer.weights(), training))
    return replace(
        call,
        fn=built.fn,
        args=[_channels_last(arg) for arg in call.args] if built.channels_last else call.args,
        reference=call.reference or (of_network if is_network else of_layer),
        items=call.items or (shapes[0][0] if shapes[0] else None),
        flops=call.flops or _flops(call),
        model=is_network if call.model is None else call.model,
        parameters=call.parameters
        or (None if supports(adapter, SupportsAutograd) else _parameters(layer)),
    )


def _flops(call: Call) -> dict[str, float] | None:
    layer = call.fn
    shapes = _shapes(call)
    if isinstance(layer, Network):
        first_reads_data = call.args[0].floating and not call.args[0].grad
        return flops_by_phase([2 * n for n in layer.products(shapes[0])], first_reads_data)
    products = layer.multiply_adds(shapes)
    if products and not all(arg.grad for arg in call.args):
        return {"forward": 2 * products}
    return flops_by_phase([2 * products] if products else [], first_reads_data=False)


def _parameters(layer: Layer) -> int:
    return sum(array.size for name, array in layer.weights().items() if "running_" not in name)


def least_traffic(call: Call, cell: Cell, output_bytes: int) -> dict[str, float]:
    """Bytes moved if each tensor is read or written once.

    The backward pass reads the upstream gradient and writes the others. What it has to read again
    depends on the implementation, and is left out.
    """
    layer = call.fn
    shapes = _shapes(call)
    weights = sum(array.size for array in layer.weights().values()) - layer.elements_unread(shapes)
    forward = backward = weights * cell.element_bytes + output_bytes
    for spec, shape in zip(call.args, shapes, strict=True):
        size = math.prod(shape) * (cell.element_bytes if spec.floating else _INDEX_BYTES)
        forward += size
        if spec.floating and spec.grad:
            backward += size
    if isinstance(layer, Add):  # Both its gradients may be the upstream tensor itself.
        return {"forward": forward}
    return {"forward": forward, "backward": backward}


def _shapes(call: Call) -> list[tuple[int, ...]]:
    return [tuple(map(timed_size, arg.dims)) for arg in call.args]


def _channels_last(image: Input) -> Input:
    if len(image.dims) != 4:
        raise DlbenchError("An image layer takes Input(batch, channels, height, width).")
    return image.with_dims(*(image.dims[axis] for axis in _TO_NHWC))
