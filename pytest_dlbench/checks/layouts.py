"""Memory layouts, as strides."""

import numpy as np

from pytest_dlbench.adapter import Array

# What `loss.sum().backward()` sends back: one number, expanded over every axis.
CONSTANT = "expanded from one value"


def applies(layout: str, shape: tuple[int, ...]) -> bool:
    """Whether this layout differs from a contiguous one, at this shape."""
    long_axes = sum(size > 1 for size in shape)
    if layout == "channels_last":
        return len(shape) in (4, 5) and shape[1] > 1 and long_axes > 1
    return long_axes >= (2 if layout in ("transposed", "padded") else 1) and layout != "contiguous"


def strides(layout: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    if not applies(layout, shape):
        return None
    order = list(range(len(shape)))  # From the slowest axis in memory to the fastest.
    if layout == "transposed":
        first, second = [axis for axis in order if shape[axis] > 1][-2:]
        order[first], order[second] = second, first
    elif layout == "channels_last":
        order = [0, *order[2:], 1]
    expanded = _expanded_axes(layout, shape)
    result, step = [0] * len(shape), 2 if layout == "sliced" else 1
    for axis in reversed(order):
        if axis not in expanded:
            result[axis] = step
            # A gap after each row too, so that a slice cannot be viewed as one flat stride.
            step *= shape[axis] + {"sliced": 1, "padded": 8}.get(layout, 0)
    return tuple(result)


def conform(layout: str, array: Array) -> Array:
    """The values that a tensor in this layout can hold: equal along any expanded axis."""
    axes = _expanded_axes(layout, array.shape)
    if not axes:
        return array
    first = array[tuple(slice(1) if axis in axes else slice(None) for axis in range(array.ndim))]
    return np.broadcast_to(first, array.shape).copy()


def _expanded_axes(layout: str, shape: tuple[int, ...]) -> list[int]:
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    return {"expanded": long_axes[:1], CONSTANT: long_axes}.get(layout, [])
