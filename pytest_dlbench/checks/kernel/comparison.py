"""Decides whether what the kernel computed is right."""

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, tolerance
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.kernel import (
    comparable,
    indices,
    kinks,
    overwrites,
    sharpening,
    tied_choices,
)
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.request import Outcome
from pytest_dlbench.checks.tolerance import is_float

# An error within this many times the tolerance has to show again with other values. Empirical.
DOUBTFUL_EXCESS = 4
# A message gives no percentage of a tensor this small, which is zero but for rounding. Empirical.
_TOO_SMALL_TO_QUOTE = 1e-9


def compare(expected: Expectation, outcome: Outcome, closely: bool = False) -> float:
    """Return the largest relative L2 error in the kernel's outcome, or raise `Fault`.

    Raises `Discard` if the example has no right answer. To look `closely` costs more, and
    finds errors that a few ill-conditioned elements would hide.
    """
    overwrites.require_declared([(expected, outcome)])
    got = indices.with_ties_resolved(expected, comparable.select(expected, outcome))
    if outside := _outside_full_tolerance(expected, got):
        tied_choices.require_one_answer(expected, outside)
        adjusted = kinks.adjust(expected, got, list(outside))
        for name, array in outside.items():
            _require_explained(expected, outcome, name, array, adjusted)
        got |= adjusted.near_kinks
    if expected.is_extreme:
        return 0.0
    errors = {name: expected.errors(name, array) for name, array in got.items() if is_float(array)}
    sharpening.require_within_cap(expected, got, errors)
    if closely:
        sharpening.require_the_rest(expected, got)
    if expected.example.regime == examples.CONFIDENT:
        return 0.0
    return max((error.l2 for error in errors.values()), default=0.0)


def missing_gradient(name: str, zeros: Array, truth: Array | None) -> Fault:
    return Fault(
        f"{name} is missing",
        "the backward pass gave none, and the true one is not zero",
        tensor=name,
        evidence=lambda: None if truth is None else (zeros, truth),
        advice="If that is intended, use Input(..., grad=False), or check the forward pass only.",
    )


def _outside_full_tolerance(expected: Expectation, got: Arrays) -> Arrays:
    """The tensors that stay outside the tolerance, however far it is widened."""
    outside = _outside_tolerance(expected, got)
    for name, array in outside.items():
        _require_finite(expected, name, array)
    while outside and expected.widen_tolerance():
        outside = _outside_tolerance(expected, outside)
    return outside


def _outside_tolerance(expected: Expectation, got: Arrays) -> Arrays:
    return {name: array for name, array in got.items() if expected.excess(name, array) > 1}


def _require_finite(expected: Expectation, name: str, array: Array) -> None:
    """An overflow is a fault, unless the reference overflows at the timed precision too."""

    def is_finite(name: str, array: Array) -> bool:
        return tolerance.all_finite(expected.where_defined(name, array))

    if is_finite(name, array):
        return
    if all(is_finite(*item) for item in expected.reference_at_precision.items()):
        raise comparable.not_finite(expected, name, array, "is not finite")
    raise Discard(f"{name} overflows {expected.case.cell.dtype}, in the reference too")


def _require_explained(
    expected: Expectation, outcome: Outcome, name: str, array: Array, adjusted: kinks.Adjusted
) -> None:
    """Raise `Fault` unless kinks account for this tensor's being outside the tolerance."""
    excess = expected.excess(name, adjusted.near_kinks[name])
    if excess > 1:
        fault = _wrong(expected, outcome, name, array, doubtful=excess < DOUBTFUL_EXCESS)
        # Beside a kink, or where terms cancel, unlucky values can cause an error of any size.
        unlucky = adjusted.saw_kinks or expected.is_extreme or expected.is_ill_conditioned(name)
        if unlucky and not fault.doubtful:
            fault.doubtful = True
            fault.must_repeat = True
        raise fault
    # Rounding across a kink accounts for single elements, never for a steady bias.
    at_kinks = adjusted.at_kinks[name]
    if is_float(at_kinks) and expected.errors(name, at_kinks).bias > expected.allowed(name).bias:
        raise _wrong(expected, outcome, name, array, doubtful=True)


def _wrong(
    expected: Expectation, outcome: Outcome, name: str, array: Array, doubtful: bool
) -> Fault:
    truth = expected.truth[name]
    if expected.gradient_sources.get(name) in outcome.missing:
        return missing_gradient(name, array, truth)
    if is_float(array) and is_float(truth):
        # A reader takes a percentage to be of the tensor's own size, and not of its scale.
        size = expected.sizes[name]
        factor = expected.scale(name) / size if size > _TOO_SMALL_TO_QUOTE else 1.0
        detail = expected.errors(name, array).describe(expected.allowed(name), factor)
    else:
        detail = f"{tolerance.count_different(array, truth)} of {array.size} elements differ"
    return Fault(
        f"{name} is wrong", detail, tensor=name, evidence=lambda: (array, truth), doubtful=doubtful
    )
