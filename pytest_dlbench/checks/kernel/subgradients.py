"""Two tests of a gradient at a kink or a tie, where it need not equal the truth's.

The shares of tied values have to add up to the truth's sum, which catches
`every_tied_maximum_gets_it_all`. Where there is one slope on each side, the gradient has to lie
between them, which catches `slope_of_two_at_zero`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Fault, WrongSlope
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation

# The relative size of a step that breaks ties. An oracle in fp32 needs one well above its epsilon.
_TIE_STEP_IN_FP64 = 2.0**-20
_TIE_STEP = 2.0**-15
# Smaller values take the step of a value of this size, so that zeros move too. Empirical.
_LEAST_STEP_SCALE = 0.25
# A change of this share of an element's scale is a jump. It is a thousand times the float64 step.
_JUMP = 2**-10
# A sum over tied values may be off by this many times its rounding error, and as many times its
# own movement. It is empirical, and `pool_that_prefers_the_last_maximum` needs it in bf16.
_SUM_MARGIN = 4

# The slopes around a point are sampled along this many directions, on both sides. If the first
# samples, from two directions, show no jump, then there is no kink. Empirical.
_DIRECTIONS = 8
_FIRST_SAMPLES = 4
# A gradient may lie outside the two slopes by this many times the worst element's limit, so that
# rounding is not taken for a wrong subgradient. Empirical.
_SLOPE_MARGIN = 2
# Confirming one element costs two evaluations of the truth, so only this many are tried.
_MOST_TO_CONFIRM = 3


def is_jump(expected: Expectation, name: str, change: Array) -> Array:
    """Which elements changed too much, over a tie-breaking step, for the truth to be continuous."""
    return np.asarray(change > _JUMP * expected.element_scales(name))


def tie_breaking_steps(expected: Expectation, errors: Arrays) -> Iterator[Arrays]:
    """Tiny steps without end: all upwards, then towards the kernel's choice, then at random."""
    rng = values.generator(expected.example.seed, "ties")
    upwards = upward_steps(expected)
    yield upwards
    signs = {
        expected.gradient_sources[name]: np.sign(error)
        for name, error in errors.items()
        if name in expected.gradient_sources
    }
    if signs:
        yield {
            source: upwards[source] * sign * rng.uniform(0.5, 1, sign.shape)
            for source, sign in signs.items()
        }
    while True:
        yield {name: step * rng.uniform(-1, 1, np.shape(step)) for name, step in upwards.items()}


def upward_steps(expected: Expectation) -> Arrays:
    size = _TIE_STEP_IN_FP64 if expected.oracle.gradients.dtype == "fp64" else _TIE_STEP
    steps = {}
    for name, array in expected.values.items():
        if tolerance.is_float(array):
            magnitudes = np.abs(tolerance.finite_part(array))
            steps[name] = size * np.maximum(magnitudes, _LEAST_STEP_SCALE, dtype=np.float64)
    return steps


class TiedSums:
    """Sums gradients over inputs of equal magnitude: the sum is the same however a tie is split."""

    def __init__(self, expected: Expectation, gradients: Sequence[str]) -> None:
        self._expected = expected
        self._gradients = gradients
        inputs = self._joined({name: self._inputs(name) for name in gradients})
        self._magnitudes, self._groups = np.unique(np.abs(inputs), return_inverse=True)
        self._signs = np.where(inputs < 0, -1.0, 1.0)
        self._movement = np.zeros(len(self._magnitudes))

    def observe(self, changes: Arrays) -> None:
        """Note how the truth's sums moved.

        A sum that moves sits on a kink of its own, as at ReLU's zero, and proves nothing.
        """
        if all(name in changes for name in self._gradients):
            self._movement = np.fmax(self._movement, np.abs(self._signed_sums(changes)))

    def require_equal(self, got: Arrays, errors: Arrays, at_kink: Arrays) -> None:
        """Raise `Fault` if a steady sum, over elements at a kink, differs from the truth's."""
        rounding = self._joined({name: self._rounding(name, got[name]) for name in self._gradients})
        allowed = _SUM_MARGIN * np.sqrt(self._sums(rounding**2))
        is_tied = self._sums(self._joined(at_kink)) > 0
        is_steady = self._movement <= allowed
        error = np.abs(self._signed_sums(errors))
        invalid = is_tied & is_steady & (error > allowed + _SUM_MARGIN * self._movement)
        if not invalid.any():
            return
        magnitude = self._magnitudes[np.argmax(error * invalid)]

        def error_at_the_tie(name: str) -> float:
            return tolerance.abs_sum(errors[name][np.abs(self._inputs(name)) == magnitude])

        name = max(self._gradients, key=error_at_the_tie)
        truth = self._expected.truth[name]
        raise Fault(
            f"{name} is not a valid subgradient",
            f"the shares of the values tied at ±{magnitude:.4g} do not add up to the gradient",
            tensor=name,
            evidence=lambda: (got[name], truth),
        )

    def _inputs(self, gradient: str) -> Array:
        return self._expected.values[self._expected.gradient_sources[gradient]]

    def _rounding(self, name: str, got: Array) -> Array:
        """The error allowed in each element. One that is zero on both sides has none."""
        expected = self._expected
        size = np.abs(got) + np.abs(expected.truth[name])
        return np.asarray(expected.allowed(name).l2 * (size + expected.scale(name) * (size > 0)))

    def _joined(self, tensors: Arrays) -> Array:
        return np.concatenate([np.zeros(0), *(np.ravel(tensors[name]) for name in self._gradients)])

    def _sums(self, joined: Array) -> Array:
        return np.bincount(self._groups, joined, len(self._magnitudes))

    def _signed_sums(self, tensors: Arrays) -> Array:
        return self._sums(self._joined(tensors) * self._signs)


def require_between_slopes(expected: Expectation, trust_truth: bool) -> None:
    """Where the sum of the outputs has one slope on each side, the gradient must lie between them.

    With `trust_truth`, an element that equals the truth's passes anyway.
    """
    if expected.kernel is None:
        return
    request = replace(expected.request, ones=True)
    of_sum = Expectation(
        expected.case, expected.oracle, expected.values, request, expected.precision, usual={}
    )
    samples = _gradients_around_a_kink(of_sum)
    if not samples:
        return
    got = request.tensors(expected.kernel.run(expected.values, request))
    for name in of_sum.gradient_sources:
        margin = _SLOPE_MARGIN * max(expected.allowed(name).worst, _JUMP)
        slopes = _SlopeRange(of_sum, name, [sample[name] for sample in samples], margin)
        slopes.require_to_contain(got[name], trust_truth)


def _gradients_around_a_kink(of_sum: Expectation) -> list[Arrays]:
    """The true gradients at points close around the example's. There are none if none jumps."""
    names = of_sum.gradient_sources.keys()
    samples: list[Arrays] = []
    # The first step moves equal values equally. It would leave a tie whole, and so give a third
    # slope: the reference's own choice.
    for steps in islice(tie_breaking_steps(of_sum, {}), 1, 1 + _DIRECTIONS):
        samples += [dict(side) for side in of_sum.differences(steps).sides if side.keys() >= names]
        jumps = (
            is_jump(of_sum, name, np.abs(sample[name] - of_sum.truth[name])).any()
            for sample in samples
            for name in names
        )
        if len(samples) >= _FIRST_SAMPLES and not any(jumps):
            return []
    return samples


class _SlopeRange:
    """The least and the greatest slope around each element of one source, as flat arrays."""

    def __init__(
        self, of_sum: Expectation, name: str, samples: Sequence[Array], margin: float
    ) -> None:
        self._of_sum = of_sum
        self._name = name
        self._source = of_sum.gradient_sources[name]
        flat = [sample.reshape(-1) for sample in samples]
        self._low = reduce(np.minimum, flat)
        self._high = reduce(np.maximum, flat)
        self._slack = margin * (np.maximum(-self._low, self._high) + of_sum.scale(name))
        self._has_two_slopes = self._high - self._low > 2 * self._slack
        # Few elements are at a kink, so only those are stacked.
        at = np.flatnonzero(self._has_two_slopes)
        stack = np.stack([sample[at] for sample in flat])
        at_an_end = np.minimum(stack - self._low[at], self._high[at] - stack) <= self._slack[at]
        self._has_two_slopes[at] = at_an_end.all(axis=0)

    def require_to_contain(self, gradient: Array, trust_truth: bool) -> None:
        flat = gradient.reshape(-1)
        distance = np.maximum(self._low - flat, flat - self._high) - self._slack
        outside = self._has_two_slopes & (distance > 0)
        if trust_truth:
            outside &= np.abs(flat - self._of_sum.truth[self._name].reshape(-1)) > self._slack
        # The samples moved all elements together, so a jump may have come from another element.
        for index in np.flatnonzero(outside)[:_MOST_TO_CONFIRM]:
            slopes = self._one_sided_slopes(int(index))
            ends = [self._low[index], self._high[index]]
            if len(slopes) == 2 and np.allclose(slopes, ends, rtol=0, atol=self._slack[index]):
                raise self._fault(gradient, outside, int(index), slopes)

    def _one_sided_slopes(self, index: int) -> list[float]:
        """The slopes on either side when only this element moves, in ascending order."""
        steps = upward_steps(self._of_sum)[self._source]
        alone = np.zeros(np.shape(steps))
        alone.flat[index] = np.ravel(steps)[index]
        sides = self._of_sum.differences({self._source: alone}).sides
        return sorted(side[self._name].flat[index] for side in sides if self._name in side)

    def _fault(self, gradient: Array, outside: Array, index: int, slopes: list[float]) -> Fault:
        flat = gradient.reshape(-1)
        nearest_valid = np.where(outside, np.clip(flat, self._low, self._high), flat)
        return WrongSlope(
            f"{self._name} is not a valid subgradient",
            f"at {self._of_sum.values[self._source].flat[index]:.4g} it is {flat[index]:.4g}, "
            f"and the slopes on either side are {slopes[0]:.4g} and {slopes[1]:.4g}",
            tensor=self._name,
            evidence=lambda: (gradient, nearest_valid.reshape(gradient.shape)),
        )
