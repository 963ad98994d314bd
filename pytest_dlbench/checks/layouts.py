"""Memory layouts, as strides."""

import numpy as np

from pytest_dlbench.adapter import Array

# All but the last are the values of `Input(..., layout=)`.
CONTIGUOUS = "contiguous"
TRANSPOSED = "transposed"
SLICED = "sliced"
PADDED = "padded"
EXPANDED = "expanded"
CHANNELS_LAST = "channels_last"
# What `loss.sum().backward()` sends back: one number, expanded over every axis.
CONSTANT = "expanded from one value"

# The unused elements after each row. A slice has one too, so no single stride describes it.
_GAPS = {SLICED: 1, PADDED: 8}


def is_expanded(layout: str) -> bool:
    """Whether several elements share one place in memory, and so one value."""
    return layout in (EXPANDED, CONSTANT)


def applies(layout: str, shape: tuple[int, ...]) -> bool:
    """Whether this layout differs from a contiguous one, at this shape."""
    long_axes = len(_long_axes(shape))
    if layout == CONTIGUOUS:
        return False
    if layout == CHANNELS_LAST:
        return len(shape) in (4, 5) and shape[1] > 1 and long_axes >= 2
    if layout in (TRANSPOSED, PADDED):
        return long_axes >= 2
    return long_axes >= 1


def strides(layout: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The strides in elements, or None if they are those of a contiguous tensor."""
    if not applies(layout, shape):
        return None
    expanded = _expanded_axes(layout, shape)
    result = [0] * len(shape)
    stride = 2 if layout == SLICED else 1
    for axis in reversed(_memory_order(layout, shape)):
        if axis not in expanded:
            result[axis] = stride
            stride *= shape[axis] + _GAPS.get(layout, 0)
    return tuple(result)


def in_the_order_of(strides: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """For another shape, strides without gaps whose axes lie in memory as those of `strides` do."""
    result = [0] * len(shape)
    stride = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (strides[axis], -axis)):
        result[axis] = stride
        stride *= shape[axis]
    return tuple(result)


def conform(layout: str, array: Array) -> Array:
    """The values that a tensor in this layout can hold: equal along any expanded axis."""
    axes = _expanded_axes(layout, array.shape)
    if not axes:
        return array
    first = array[tuple(slice(1) if axis in axes else slice(None) for axis in range(array.ndim))]
    return np.broadcast_to(first, array.shape).copy()


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _expanded_axes(layout: str, shape: tuple[int, ...]) -> list[int]:
    if layout == EXPANDED:
        return _long_axes(shape)[:1]
    if layout == CONSTANT:
        return _long_axes(shape)
    return []


def _memory_order(layout: str, shape: tuple[int, ...]) -> list[int]:
    """The axes from the slowest in memory to the fastest."""
    order = list(range(len(shape)))
    if layout == TRANSPOSED:
        first, second = _long_axes(shape)[-2:]
        order[first], order[second] = second, first
    elif layout == CHANNELS_LAST:
        order = [0, *order[2:], 1]
    return order
