"""Sorts what a call produced into its outputs and its other changes."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import is_write, written_path


def split_outputs(
    arrays: Mapping[str, Array],
    stored: Collection[str],
    arguments: Arguments,
    before: Values,
    request: Request,
) -> tuple[dict[str, Array], dict[str, Array]]:
    """A call's outputs, which gradients flow back from, and the other changes that it made.

    A tensor that the kernel puts into an object is an output. One in an argument that is declared
    to be overwritten may be scratch, so that is an output only if nothing is returned.

    Args:
        arrays: All that the call returned and wrote.
        stored: The tensors that the call put into objects, as against overwriting them.
        before: The values that the call was given.
    """
    returns_nothing = all(map(is_write, arrays))
    outputs = {}
    changed = {}
    for name, array in arrays.items():
        path = written_path(name)
        if not is_write(name):
            is_output = True
        elif request.outputs:
            is_output = name in request.outputs
        elif arguments.is_declared(path):
            is_output = returns_nothing
        else:
            is_output = name in stored
        if is_output:
            outputs[name] = array
        elif path not in before or has_changed(array, before[path]):
            changed[path] = array
    return outputs, changed


def has_changed(now: Array, before: Array) -> bool:
    """Whether a tensor that was given the values `before` holds others now."""
    if before.dtype.kind == "c":
        before = as_array(before)
        now = as_array(now)
    if now.shape == before.shape and now.dtype.kind == "f" and before.itemsize > now.itemsize:
        return False  # Finite differences nudged the values, and this dtype rounded them.
    # The test that allows for NaNs is slower, so it comes second.
    return not (np.array_equal(now, before) or np.array_equal(now, before, equal_nan=True))


def as_array(value: Any) -> Array:
    """A copy of an array or a number. Complex numbers become pairs, as a framework's do."""
    array = np.array(value)
    return np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array
