"""Compares two sets of named tensors, and says what is wrong with the first that differs."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.tensor_names import is_gradient_or_update, is_write
from pytest_dlbench.checks.tolerance import Errors

Tensors = Mapping[str, Array]


def negligible_size(tensors: Tensors) -> float:
    """Below this, a gradient is what rounding left of one that cancels."""
    derived = (a for name, a in tensors.items() if is_gradient_or_update(name))
    return 1e-6 * max(map(tolerance.rms, derived), default=0.0)


def scales_of(tensors: Tensors) -> dict[str, float]:
    faint = negligible_size(tensors)
    return {
        name: max(tolerance.rms(a), faint) or 1.0
        for name, a in tensors.items()
        if a.dtype.kind == "f"
    }


def first_fault(
    got: Tensors,
    expected: Tensors,
    allowed: Callable[[str, float, int], Errors],
    scales: Mapping[str, float] | None = None,
    when: str = "",
) -> Fault | None:
    scales = scales or scales_of(expected)
    for name, truth in expected.items():
        if is_write(name) and name not in got:
            continue  # A change too small for the precision.
        if name not in got or got[name].shape != truth.shape:
            return Fault(
                f"{name} has the wrong shape", f"expected {list(truth.shape)}", tensor=name
            )
        array = got[name]
        # Integers, such as the best class, may rightly differ after rounding.
        if name not in scales or np.array_equal(array, truth):
            continue
        errors = tolerance.measure(array, truth, scales[name])
        limits = allowed(name, scales[name], truth.size)
        error, limit = (errors.l2, limits.l2) if errors.l2 > limits.l2 else errors.over(limits)
        if not error <= limit:
            size = beyond(error, limit) if math.isfinite(error) else "not finite"
            return Fault(
                f"{name} is wrong",
                f"{when}it is {size}" if when else size,
                tensor=name,
                evidence=lambda: (array, truth),  # noqa: B023
            )
    return None


def first_integer_fault(got: Tensors, truth: Tensors, when: str = "") -> Fault | None:
    for name, array in truth.items():
        if array.dtype.kind != "f" and name in got and not np.array_equal(got[name], array):
            wrong = (
                int(np.sum(got[name] != array)) if got[name].shape == array.shape else array.size
            )
            return Fault(
                f"{name} is wrong", f"{when}{wrong} of {array.size} elements differ", tensor=name
            )
    return None


def require_same_integers(got: Tensors, truth: Tensors, when: str) -> None:
    if fault := first_integer_fault(got, truth, when):
        raise fault


def require_close(got: Tensors, truth: Tensors, floor: float, when: str = "") -> None:
    if fault := first_fault(
        got, truth, lambda *_: tolerance.allowance(floor, Errors()), None, when
    ):
        raise fault
