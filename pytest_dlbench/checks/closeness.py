"""Compares two sets of named tensors, and says what is wrong with the first that differs."""

import math
import statistics
from collections.abc import Callable, Mapping

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.tensor_names import is_gradient_or_update, is_write
from pytest_dlbench.checks.tolerance import Errors

Tensors = Mapping[str, Array]

# Beside a model's largest gradient, one this small is what rounding left of one that cancels, as
# 11 of MobileNet v3's do in training mode. Empirical.
_NEGLIGIBLE = 1e-6
# A gradient that cancels is the rounding error of terms as large as its neighbours, so its scale is
# at least the median gradient's size over this. Empirical.
_CANCELLED_ONE_IN = 20


def negligible_size(tensors: Tensors) -> float:
    """The size below which one of these tensors is only rounding error."""
    sizes = (tolerance.rms(a) for name, a in tensors.items() if is_gradient_or_update(name))
    return _NEGLIGIBLE * max(sizes, default=0.0)


def scales_of(tensors: Tensors) -> dict[str, float]:
    """The magnitude to measure each floating-point tensor's errors against. It is never zero."""
    negligible = negligible_size(tensors)
    return {
        name: max(tolerance.rms(array), negligible) or 1.0
        for name, array in tensors.items()
        if tolerance.is_float(array)
    }


def scales_when_rounded(tensors: Tensors) -> dict[str, float]:
    """The same for code that does not compute in float64, whose cancelled gradients are larger."""
    scales = scales_of(tensors)
    gradients = {name: scale for name, scale in scales.items() if is_gradient_or_update(name)}
    cancelled = statistics.median(gradients.values() or [0.0]) / _CANCELLED_ONE_IN
    return scales | {name: max(scale, cancelled) for name, scale in gradients.items()}


def first_fault(
    got: Tensors,
    expected: Tensors,
    allowed: Callable[[str, float, int], Errors],
    scales: Mapping[str, float] | None = None,
    when: str = "",
) -> Fault | None:
    """The first tensor that has the wrong shape, or floating-point values outside their limits.

    Integers, such as the best class, are not compared, since rounding may rightly change them.

    Args:
        allowed: Gives the limits from a tensor's name, its scale and its number of elements.
        when: Starts the message's detail, such as "in float64 ".
    """
    scales = scales or scales_of(expected)
    for name, truth in expected.items():
        if is_write(name) and name not in got:
            continue  # The change was too small for the precision.
        if name not in got or got[name].shape != truth.shape:
            detail = f"expected {list(truth.shape)}"
            return Fault(f"{name} has the wrong shape", detail, tensor=name)
        if name not in scales or np.array_equal(got[name], truth):
            continue
        errors = tolerance.measure(got[name], truth, scales[name])
        error, limit = errors.to_report(allowed(name, scales[name], truth.size))
        if not error <= limit:
            how_wrong = beyond(error, limit) if math.isfinite(error) else "not finite"
            return _wrong(name, got[name], truth, f"{when}it is {how_wrong}" if when else how_wrong)
    return None


def _wrong(name: str, got: Array, truth: Array, detail: str) -> Fault:
    return Fault(f"{name} is wrong", detail, tensor=name, evidence=lambda: (got, truth))


def first_integer_fault(got: Tensors, expected: Tensors, when: str = "") -> Fault | None:
    """The first tensor of integers or booleans that is not exactly as expected."""
    for name, truth in expected.items():
        if tolerance.is_float(truth) or name not in got or np.array_equal(got[name], truth):
            continue
        wrong = truth.size
        if got[name].shape == truth.shape:
            wrong = tolerance.count_different(got[name], truth)
        detail = f"{when}{wrong} of {truth.size} elements differ"
        return Fault(f"{name} is wrong", detail, tensor=name)
    return None


def require_same_integers(got: Tensors, truth: Tensors, when: str) -> None:
    if fault := first_integer_fault(got, truth, when):
        raise fault


def require_close(
    got: Tensors,
    truth: Tensors,
    floor: float,
    when: str = "",
    scales: Mapping[str, float] | None = None,
) -> None:
    """Raise `Fault` unless every floating-point tensor is within this floor of the truth."""
    limits = tolerance.allowance(floor, noise=Errors())
    if fault := first_fault(got, truth, lambda name, scale, count: limits, scales, when):
        raise fault
