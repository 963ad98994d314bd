"""Keeps a widened tolerance from letting gross errors through.

The tolerance grows with the reference's own error and with the truth's sensitivity. Where either
is large, it would pass almost anything. So at the timed shape it is capped, and elements that are
too sensitive to have a right value are kept from setting the scale of the others.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, tolerance
from pytest_dlbench.checks.faults import Fault, percent
from pytest_dlbench.checks.kernel import comparable, kinks
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tolerance import Errors, is_float

# The elements that may dominate a tensor are at most this share of those that are not zero. They
# do so if the others' size is below this share of the whole. Both are empirical.
_FEW = 0.1
_DOMINATED = 1 / 4
# Over a step, a smooth function's second difference is far below its first. At a jump the two are
# equal, so this lies halfway.
_JUMPY = 1 / 2
# One random step may miss every kink that the kernel's own rounding crossed. Empirical.
_DRAWS_FOR_JUMPS = 3
# A perturbation is a quarter of an epsilon, and one rounding up to half of one.
_PERTURBATIONS_IN_A_ROUNDING = 2


def cap(expected: Expectation, name: str) -> Errors:
    """The limits on a tensor's errors, however far the tolerance widens. Most examples have none.

    At small shapes correct code is often ill-conditioned, as a norm over two elements is.
    """
    example = expected.example
    is_timed = example.regime == examples.PLAIN and example.sizes == expected.case.timed.sizes
    applies = is_timed or example.regime == examples.CONFIDENT
    if not applies or example.layouts or expected.request.order > 1:
        return Errors(math.inf, math.inf, math.inf)
    # A factor that is off by `BLUNT` has to fail even if rounding hides one floor of it.
    most = BLUNT - FORMATS[expected.precision].floor
    least = tolerance.allowance(expected.floor(name), Errors())
    return Errors(math.inf, max(most, least.l2), max(most, least.bias))


def require_within_cap(expected: Expectation, got: Arrays, errors: dict[str, Errors]) -> None:
    """Raise `Fault` if only a blunt tolerance has let one of these tensors pass."""
    for name in errors:
        limits = cap(expected, name)
        if errors[name].excess(limits) <= 1 or not _has_digits(expected, name):
            continue
        tensor = _Conditioning(expected, name)
        if tensor.is_mostly_within(got[name], limits):
            continue
        if not tensor.is_mostly_within(kinks.adjust(expected, got, [name]).at_kinks[name], limits):
            raise _too_far_off(expected, name, got[name], errors[name], limits)


def require_the_rest(expected: Expectation, got: Arrays) -> None:
    """Where a few ill-conditioned elements dominate a tensor, compare the others without them."""
    if expected.example.regime != examples.PLAIN:
        return
    for name, array in got.items():
        if name not in expected.truth or not _has_digits(expected, name):
            continue
        truth = expected.where_defined(name, expected.truth[name])
        if not (is_float(array) and is_float(truth) and _dominate(truth, _largest_few(truth))):
            continue
        expected.widen_fully()
        tensor = _Conditioning(expected, name)
        if expected.is_sensitive(name):
            tensor.require_without_the_most_sensitive(got)


def _has_digits(expected: Expectation, name: str) -> bool:
    """A vanishing gradient has none to get right, nor has a small output that cancels by chance."""
    if name in expected.gradient_sources:
        return not expected.vanishes(name)
    return expected.truth[name].size >= tolerance.FEW_ELEMENTS


def _largest_few(array: Array) -> Array:
    count = int(_FEW * np.count_nonzero(array))
    if not count:
        return np.zeros(array.shape, bool)
    magnitudes = np.abs(array)
    return np.asarray(magnitudes > np.partition(magnitudes, -count - 1, axis=None)[-count - 1])


def _dominate(truth: Array, few: Array) -> bool:
    return 0 < tolerance.rms(truth[~few]) < _DOMINATED * tolerance.rms(truth)


class _Conditioning:
    """How each element of one tensor responds to the rounding of the inputs."""

    def __init__(self, expected: Expectation, name: str) -> None:
        self._expected = expected
        self._name = name
        self._truth = expected.where_defined(name, expected.truth[name])

    @cached_property
    def _shifts(self) -> list[Array]:
        responses = self._expected.rounding_responses()
        return [tolerance.finite_part(one[self._name]) for one in responses if self._name in one]

    @cached_property
    def _spread(self) -> Array:
        return np.asarray(np.max(np.abs([np.zeros(self._truth.shape), *self._shifts]), axis=0))

    @cached_property
    def too_sensitive(self) -> Array:
        """The elements that one rounding moves by over `BLUNT`, unless most of them are such."""
        magnitudes = np.abs(self._truth)
        moved = _PERTURBATIONS_IN_A_ROUNDING * self._spread
        found = moved > BLUNT * np.maximum(magnitudes, np.median(magnitudes))
        return np.asarray(found & (2 * found.sum() < np.count_nonzero(magnitudes)))

    def _jumps(self, part: Array) -> bool:
        """Whether one rounding crosses kinks in this part, as it does in a chain of ReLUs."""
        expected = self._expected
        size = FORMATS[expected.precision].epsilon / 2
        for number in range(_DRAWS_FOR_JUMPS):
            steps = expected.perturbation(f"jumps {number}", size, at_least_median=True)
            differences = expected.differences(steps)
            if differences.has(self._name):
                second = tolerance.finite_part(differences.second(self._name, self._truth))
                first = tolerance.finite_part(differences.central(self._name))
                if tolerance.rms(second[part]) > _JUMPY * tolerance.rms(first[part]):
                    return True
        return False

    def is_mostly_within(self, array: Array, limits: Errors) -> bool:
        """As a whole, or else but for the elements that are too sensitive."""
        if self.is_within(array, np.ones(array.shape, bool), limits):
            return True
        return bool(self.too_sensitive.any()) and self.is_within(array, ~self.too_sensitive, limits)

    def is_within(self, array: Array, part: Array, limits: Errors) -> bool:
        """Whether this part is close to the truth, or to what the reference gives in its place."""
        errors = self._errors(array, self._truth, part)
        if errors.excess(limits) <= 1:
            return True
        stock = self._reference_as_a_standard()
        if stock is not None and self._errors(array, stock, part).excess(limits) <= 1:
            return True
        # Crossing a kink changes single elements by any amount, but leaves no steady bias.
        return errors.bias <= limits.bias and self._jumps(part)

    def _reference_as_a_standard(self) -> Array | None:
        """Code that keeps digits in its loss which the reference drops is not held to that one."""
        expected = self._expected
        answer = expected.reference_at_precision
        is_confident = expected.example.regime == examples.CONFIDENT
        if is_confident and not comparable.outputs_keep_digits(expected, answer):
            return None
        return answer.get(self._name)

    def require_without_the_most_sensitive(self, got: Arrays) -> None:
        expected = self._expected
        name = self._name
        few = _largest_few(self._spread) | _largest_few(self._truth) | self.too_sensitive
        if not _dominate(self._truth, few):
            return
        allowed = self._allowed(~few)
        limits = cap(expected, name)

        def passes(array: Array) -> bool:
            is_allowed = self._errors(array, self._truth, ~few).excess(allowed) <= 1
            return is_allowed and self.is_within(array, ~few, limits)

        if passes(got[name]):
            return
        adjusted = kinks.adjust(expected, got, [name])
        if passes(adjusted.near_kinks[name] if self._jumps(~few) else adjusted.at_kinks[name]):
            return
        errors = self._errors(got[name], self._truth, ~few)
        detail = errors.describe(allowed.at_most(limits))
        raise Fault(
            f"{name} is wrong",
            f"{detail}, leaving aside {few.sum()} ill-conditioned elements",
            tensor=name,
            evidence=lambda: (np.where(few, self._truth, got[name]), self._truth),
            doubtful=True,
        )

    def _allowed(self, part: Array) -> Errors:
        """The usual tolerance, as if the tensor had no other elements."""
        expected = self._expected
        correct = [(self._truth + shift, tolerance.PERTURBATION_MARGIN) for shift in self._shifts]
        if self._name in expected.reference_at_precision:
            correct.append(
                (expected.reference_at_precision[self._name], tolerance.REFERENCE_MARGIN)
            )
        noise = Errors()
        for array, margin in correct:
            errors = self._errors(array, self._truth, part)
            if math.isfinite(errors.l2):
                noise = noise.at_least(errors, margin)
        # A single element may be the one by which the large ones' rounding errors spill over.
        return replace(tolerance.allowance(expected.floor(self._name), noise), worst=math.inf)

    def _errors(self, array: Array, against: Array, part: Array) -> Errors:
        expected = self._expected
        scale = expected.scale(self._name)
        if not part.all():
            scale = max(tolerance.rms(self._truth[part]), tolerance.least_scale(expected.precision))
        got, right = (expected.where_defined(self._name, one)[part] for one in (array, against))
        return tolerance.measure(got, right, scale)


def _too_far_off(
    expected: Expectation, name: str, array: Array, errors: Errors, limits: Errors
) -> Fault:
    return Fault(
        f"{name} is wrong",
        errors.describe(limits),
        tensor=name,
        evidence=lambda: (array, expected.truth[name]),
        doubtful=True,
        advice=(
            f"Rounding to {expected.precision} can do that at these values, but a check that "
            f"allows over {percent(BLUNT)} shows too little. Compute in fp32 and round once, "
            "or accept the error with tolerance=."
        ),
    )
