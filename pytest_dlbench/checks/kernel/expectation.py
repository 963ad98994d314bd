"""What is expected of the kernel on one example in one mode: the truth, and a tolerance around it.

The tolerance is worked out in steps, each dearer than the last, and only as far as it takes to
accept the kernel's answer.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_dlbench.adapter import Array, is_out_of_memory
from pytest_dlbench.checks import examples, layouts, tolerance, values
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, UnknownRange, summary
from pytest_dlbench.checks.finite_differences import Differences
from pytest_dlbench.checks.kernel import confident
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tolerance import Errors, UsualSizes, is_float

Arrays = dict[str, Array]

# Below this many elements, the truth is cheap enough to compute many times over. Empirical.
_SMALL_EXAMPLE = 50_000
# At extreme scales much correct code loses digits. A floor of 10% there caught the overflow faults
# and rejected no correct operator that was tried. `batch_norm_after_a_bias` needs it in bf16.
_EXTREME_FLOOR = 0.1
# In a sum of terms of one sign, or of equal ones, rounding errors pile up instead of cancelling.
# The factors on the floor are empirical.
_FLOOR_FACTORS = {examples.OFFSET: 2, examples.NEGATIVE: 2, examples.TIES: 4, examples.WHOLE: 4}
# A tensor is ill-conditioned once its tolerance has grown to this many floors. Empirical.
_ILL_CONDITIONED = 8

# How many random perturbations measure the truth's sensitivity. In a large example, one
# perturbation already samples many elements. Empirical.
_PERTURBATIONS_IF_SMALL = 6
_PERTURBATIONS_IF_LARGE = 2
# The size of a perturbation, in epsilons. A quarter of one is too little to reorder two values.
_PERTURBATION = 1 / 4
# An oracle that is no wider than the kernel needs this many of its own epsilons to see any change.
_LEAST_PERTURBATION = 2
# The response to a perturbation is measured from this far along it, past the jump at a tie.
_PAST_THE_TIE = 1 / 64

# The noise, in epsilons, that perturbations find at a condition number of about ten. fp32's floor
# is so many epsilons that `_ILL_CONDITIONED` alone would wait for one of 700, and then
# `batch_norm_of_two_samples` is rejected.
_SENSITIVE = 32
# Two float64 epsilons: enough to change how each term rounds, and too little to change the rest.
_FP64_PERTURBATION = 2**-51
# A larger response to that, against the tensor's scale, is a jump or a real slope. Empirical.
_MOST_FP64_ROUNDING = 1e-12

# A step of this size redraws every rounding error in float64. A result with digits of its own moves
# by under `_STEADY` of itself, up to a condition number of a billion.
_LAST_BITS = 2**-40
_STEADY = 2**-10

# An error of at most one floor, over so many elements, averages to a sixteenth of one. The limit
# is four times that, and a third of what truncating costs.
_ENOUGH_TO_AVERAGE = 256
_FP8_BIAS_IN_FLOORS = 1 / 4

# An operator is elementwise if one element reaches at most this many outputs. Empirical.
_ELEMENTWISE_REACH = 2
# The element is set to an ordinary value, at which no activation is flat or has a kink.
_PROBE_VALUE = 0.3


def floor_for(example: Example, precision: str, terms: float, declared: float) -> float:
    """The error that is always allowed in this example. `declared` is the user's tolerance."""
    floor = tolerance.floor(precision, terms) * _FLOOR_FACTORS.get(example.regime, 1)
    floor = max(floor, declared)
    if any(layouts.is_expanded(layout) for layout in example.layouts.values()):
        floor = max(floor, tolerance.floor_for_equal_terms(terms))
    if example.regime in (*examples.SCALES, examples.CONFIDENT):
        floor = max(_EXTREME_FLOOR, floor)
    return floor


class Expectation:
    """The truth for one example in one mode, and how far from it the kernel may be.

    Attributes:
        truth: The oracle's outputs, gradients and writes, by name.
        sizes: The root mean square of each.
        undefined: Where each is not a finite number, for those that have such elements.
        usual: For a drawn example, each tensor's size under standard values.
        kernel: Runs the kernel on values of these shapes. None if nothing can.
        is_extreme: Whether the values are far larger or smaller than usual.
    """

    def __init__(
        self,
        case: Case,
        oracle: Oracle,
        values: Values,
        request: Request,
        precision: str,
        usual: Mapping[str, UsualSizes],
    ) -> None:
        """Raises `Discard` if the oracle refuses these values."""
        self.case = case
        self.kernel: Evaluator | None = case.kernel
        self.oracle = oracle
        self.values = values
        self.request = request
        self.example = request.example
        self.precision = precision
        self.usual = usual
        self.is_extreme = self.example.regime in examples.SCALES
        self.outcome = self._evaluate()
        self.truth = request.tensors(self.outcome)
        self.sizes = {name: tolerance.rms(array) for name, array in self.truth.items()}
        self.undefined = {
            name: ~np.isfinite(self.truth[name])
            for name, size in self.sizes.items()
            if not math.isfinite(size)
        }
        for name in self.undefined:
            self.sizes[name] = tolerance.rms(self.where_defined(name, self.truth[name]))
        self._noise = {name: Errors() for name in self.truth}
        self._times_widened = 0
        self._densities: dict[str, float] = {}

    def _evaluate(self) -> Outcome:
        oracle = self.oracle
        try:
            return oracle.evaluate(self.values, self.request)
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            who = "reference" if oracle.has_reference else f"kernel in {oracle.outputs.dtype}"
            raise Discard(f"the {who} raised {summary(error)}", for_shape=True) from error

    def where_defined(self, name: str, array: Array) -> Array:
        """`array` with zeros wherever the truth is not a finite number."""
        return np.where(self.undefined[name], 0, array) if name in self.undefined else array

    def has_only_poles(self, gradient: str) -> bool:
        """Whether it is infinite in a few elements at the edge of a domain, and else is sound."""
        if self.example.regime != examples.PLAIN or gradient not in self.gradient_sources:
            return False
        has_nan = np.isnan(self.truth[gradient]).any()
        return not has_nan and bool(self.undefined[gradient].mean() < 1 / 2)

    @cached_property
    def gradient_sources(self) -> dict[str, str]:
        """For each gradient's name, the tensor that it is the gradient of."""
        return {self.request.gradient_name(source): source for source in self.outcome.gradients}

    @cached_property
    def gradient_size(self) -> float:
        """The magnitude of the terms that gradients are made from. Upstream gradients have 1."""
        return max([1.0, *(self.sizes[name] for name in self.gradient_sources)])

    @cached_property
    def _most_elements(self) -> int:
        return max(array.size for array in (*self.values.values(), *self.truth.values()))

    @property
    def is_small(self) -> bool:
        return self._most_elements < _SMALL_EXAMPLE

    # Errors, and the limits on them

    def scale(self, name: str) -> float:
        """The magnitude that errors in this tensor are measured against."""
        if self.example.regime == examples.TINY:
            # Not against the tiny values themselves, or `exponential_less_one` would fail for not
            # being expm1.
            return max(self.sizes[name], *self.usual.get(name, [1.0])) or 1.0
        if self._is_confident_gradient(name):
            # It is small because a probability cancels against 1, which is what is being tried.
            return max(self.sizes[name], tolerance.least_scale(self.precision))
        if self._minute_gradients.get(name):
            return max(self.sizes[name], tolerance.least_scale(self.precision))
        term_size = self.gradient_size if name in self.gradient_sources else 1.0
        return tolerance.scale(
            self.sizes[name], self.truth[name].size, self.precision, self.usual.get(name), term_size
        )

    def _is_confident_gradient(self, name: str) -> bool:
        source = self.gradient_sources.get(name)
        if not any(pair.logits.name == source for pair in self._confident_pairs):
            return False
        return self.sizes[name] > tolerance.CANCELLED_IN_FP64 * self.gradient_size

    @cached_property
    def _confident_pairs(self) -> list[confident.LogitsAndLabels]:
        if self.example.regime != examples.CONFIDENT:
            return []
        return confident.pairs(self.case.arguments, self.example.sizes)

    @cached_property
    def _minute_gradients(self) -> dict[str, bool]:
        """If all are as small as float64's rounding at the timed shape, whether each has digits.

        A long product has. What is left of terms that cancel changes with their last bits.
        """
        example = self.example
        is_timed = example.regime == examples.PLAIN and example.sizes == self.case.timed.sizes
        largest = max((self.sizes[name] for name in self.gradient_sources), default=0.0)
        if not is_timed or example.layouts or not 0 < largest <= tolerance.CANCELLED_IN_FP64:
            return {}
        if self.oracle.gradients.dtype != "fp64":
            return {}
        steps = (self.perturbation(f"digits {n}", _LAST_BITS) for n in range(self._perturbations))
        nearby = [self.truth_at(self.moved(step)) for step in steps]
        return {
            name: all(
                tolerance.rms(other[name] - self.truth[name]) < _STEADY * self.sizes[name]
                for other in nearby
                if name in other
            )
            for name in self.gradient_sources
        }

    def vanishes(self, gradient: str) -> bool:
        """Whether it is as good as zero: beside the largest gradient, or in any timed precision."""
        largest = max(self.sizes[name] for name in self.gradient_sources)
        least = max(tolerance.VANISHING_GRADIENT * largest, tolerance.least_scale("fp32"))
        return self.sizes[gradient] <= least or self._minute_gradients.get(gradient) is False

    def element_scales(self, name: str) -> Array:
        """The magnitude that an error in each single element is measured against."""
        return np.asarray(np.abs(self.truth[name] * 1.0) + self.scale(name))

    def errors(self, name: str, array: Array) -> Errors:
        if name not in self._densities:
            self._densities[name] = tolerance.density(self.truth[name])
        return tolerance.measure(
            self.where_defined(name, array),
            self.where_defined(name, self.truth[name]),
            self.scale(name),
            self._densities[name],
        )

    def floor(self, name: str) -> float:
        terms = self._most_elements / max(self.truth[name].size, 1)
        return floor_for(self.example, self.precision, terms, self.case.tolerance_of(name))

    def allowed(self, name: str) -> Errors:
        """The limits on the errors, as far as they have been widened."""
        limits = tolerance.allowance(self.floor(name), self._noise[name])
        if name in self._fp8_bias:
            return replace(limits, bias=math.hypot(self._fp8_bias[name], self._noise[name].bias))
        return limits

    @cached_property
    def _fp8_bias(self) -> dict[str, float]:
        """Rounding to 8 bits averages out. Truncating or a wrong scale does not."""
        found = {}
        is_plain = self.example.regime == examples.PLAIN and not self.example.layouts
        for name, dtype in self.case.stored_in_fp8.items():
            if is_plain and name in self.truth and self.truth[name].size >= _ENOUGH_TO_AVERAGE:
                of_rounding = self.errors(name, rounded(self.truth[name], dtype)).bias
                least = max(self.floor(name) * _FP8_BIAS_IN_FLOORS, self.case.tolerance)
                found[name] = max(least, tolerance.REFERENCE_MARGIN * of_rounding)
        return found

    def noise(self, name: str) -> Errors:
        """What the tolerance has been widened by so far."""
        return self._noise[name]

    def excess(self, name: str, array: Array) -> float:
        """Above 1, `array` is outside the tolerance as it stands. Integers have to be equal."""
        if is_float(array) and is_float(self.truth[name]):
            return self.errors(name, array).excess(self.allowed(name))
        return 0.0 if np.array_equal(array, self.truth[name]) else math.inf

    def is_ill_conditioned(self, name: str) -> bool:
        allowed = self.allowed(name).l2 * self.scale(name)
        return allowed > _ILL_CONDITIONED * FORMATS[self.precision].floor * self.sizes[name]

    def is_sensitive(self, name: str) -> bool:
        """Whether rounding the inputs moves it by many epsilons, as far as is known yet."""
        sensitive = _SENSITIVE * FORMATS[self.precision].epsilon
        return self.is_ill_conditioned(name) or self._noise[name].l2 > sensitive

    # The truth at other values

    def truth_at(self, values: Values) -> Arrays:
        """The truth at other values. It is empty if the oracle refuses them, as it may."""
        return self._answer(values, None)

    @cached_property
    def reference_at_precision(self) -> Arrays:
        """The reference's answer at the timed precision. It is empty if there is none."""
        if self.oracle.at_precision is None:
            return {}
        return self._answer(self.values, self.oracle.at_precision)

    def _answer(self, values: Values, evaluator: Evaluator | None) -> Arrays:
        try:
            if evaluator is None:
                outcome = self.oracle.evaluate(values, self.request)
            else:
                # It runs as the kernel does, so that both take any no-grad path.
                as_kernel = replace(self.request, record=bool(self.request.sources))
                outcome = evaluator.run(values, as_kernel)
        except UnknownRange:
            raise
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            return {}
        return {
            name: array
            for name, array in self.request.tensors(outcome).items()
            if name in self.truth and array.shape == self.truth[name].shape
        }

    def moved(self, steps: Values, times: float = 1.0) -> Values:
        """The example's values plus `times` these steps, kept within the declared ranges."""
        specs = {slot.name: slot.spec for slot in self.case.arguments.slots}
        moved = {
            name: values.clipped(np.asarray(self.values[name] + times * step), specs.get(name))
            for name, step in steps.items()
        }
        return {**self.values, **moved}

    def differences(self, steps: Values) -> Differences:
        """The truth with these steps added to the values, and with them subtracted."""
        return Differences.of(lambda times: self.truth_at(self.moved(steps, times)), 1)

    def perturbation(self, label: str, size: float, at_least_median: bool = False) -> Arrays:
        """Random steps of up to `size` times each value, or times the median one. Zeros stay."""
        rng = values.generator(self.example.seed, label)
        labels = {pair.labels.name for pair in self._confident_pairs}  # Zero and one are exact.
        steps = {}
        for name, array in self.values.items():
            if is_float(array) and name not in labels:
                reach = np.abs(tolerance.finite_part(array))
                if at_least_median and reach.size:
                    reach = np.maximum(reach, np.median(reach)) * (reach > 0)
                steps[name] = np.asarray(reach * rng.uniform(-size, size, array.shape))
        return steps

    def acts_elementwise(self, source: str) -> bool:
        """Whether one element of a source reaches only a few outputs, as in an activation."""
        # Along an axis of one or two elements, a reduction would pass for elementwise.
        sizes = self.example.sizes
        shortest = (dim for dim in self.case.arguments.dims if sizes[dim.name] == dim.nearest(1))
        if any(sizes[dim.name] <= _ELEMENTWISE_REACH < dim.size for dim in shortest):
            return False
        # It is tried at the usual scale, where nothing saturates.
        scale = examples.SCALES[self.example.regime]
        drawn = {slot.name for slot in self.case.arguments.slots if slot.spec and slot.floating}
        unscaled = {name: a / scale if name in drawn else a for name, a in self.values.items()}
        changed = np.array(unscaled[source], np.float64)
        changed.flat[0] = _PROBE_VALUE
        before = self.truth_at(unscaled)
        after = self.truth_at({**unscaled, source: changed})
        names = before.keys() & after.keys() & self.outcome.outputs.keys()
        reached = sum(tolerance.count_different(before[name], after[name]) for name in names)
        outputs = sum(before[name].size for name in names)
        similar_size = outputs // 2 <= changed.size <= 2 * outputs
        return 0 < reached <= _ELEMENTWISE_REACH < outputs and similar_size

    # Widening the tolerance

    def widen_tolerance(self) -> bool:
        """Take the next step towards the full tolerance. Returns False if there is none left."""
        perturbations = self._perturbations
        if self._times_widened == 0:
            self._allow_for(self.reference_at_precision, tolerance.REFERENCE_MARGIN)
        elif self._times_widened <= perturbations:
            self._allow_for(self._with_rounded_inputs(), tolerance.PERTURBATION_MARGIN)
        elif self._times_widened <= 2 * perturbations and self._cancelled:
            self._allow_for(self._with_rounded_terms(), tolerance.REFERENCE_MARGIN)
        else:
            return False
        self._times_widened += 1
        return True

    def widen_fully(self) -> None:
        while self.widen_tolerance():
            pass

    @property
    def _perturbations(self) -> int:
        return _PERTURBATIONS_IF_SMALL if self.is_small else _PERTURBATIONS_IF_LARGE

    def _allow_for(self, correct: Arrays, margin: float) -> None:
        """Allow `margin` times the errors of these tensors, which correct code could give."""
        for name, array in correct.items():
            if is_float(array):
                errors = self.errors(name, array)
                if math.isfinite(errors.l2):
                    self._noise[name] = self._noise[name].at_least(errors, margin)

    def _with_rounded_inputs(self) -> Arrays:
        """The truth, shifted as it is when the inputs move by a rounding error."""
        shifts = self._rounding_response(self._times_widened)
        return {name: self.truth[name] + shift for name, shift in shifts.items()}

    def rounding_responses(self) -> list[Arrays]:
        """The shifts of the truth by which the tolerance is widened."""
        return [self._rounding_response(number + 1) for number in range(self._perturbations)]

    def _rounding_response(self, number: int) -> Arrays:
        size = max(
            _PERTURBATION * FORMATS[self.precision].epsilon,
            _LEAST_PERTURBATION * FORMATS[self.oracle.outputs.dtype].epsilon,
        )
        return self._response(number, size, start=_PAST_THE_TIE)

    def _with_rounded_terms(self) -> Arrays:
        """The truth, shifted by the rounding of the terms that cancel in it.

        Their rounding in float64 is measured, and scaled up to the timed precision.
        """
        factor = FORMATS[self.precision].epsilon / FORMATS["fp64"].epsilon
        shifts = self._response(self._times_widened, _FP64_PERTURBATION, start=1 / 2)
        return {
            name: self.truth[name] + factor * shift
            for name, shift in shifts.items()
            if name in self._cancelled and self._is_rounding_of_terms(name, tolerance.rms(shift))
        }

    def _is_rounding_of_terms(self, name: str, shift: float) -> bool:
        if self.is_sensitive(name) and shift < _MOST_FP64_ROUNDING * self.scale(name):
            return True
        # A small gradient has cancelled only if it moves by far more than its own rounding.
        own = _SENSITIVE * FORMATS["fp64"].epsilon * self.sizes[name]
        return (
            self._is_tiny_gradient(name) and own < shift < _MOST_FP64_ROUNDING * self.gradient_size
        )

    def _response(self, number: int, size: float, start: float) -> Arrays:
        """How the truth moves from `start` of the way along a new perturbation to its end."""
        steps = self.perturbation(f"rounding {number}", size)
        near = self.truth_at(self.moved(steps, start))
        far = self.truth_at(self.moved(steps, 1))
        return {
            name: far[name] - near[name] for name in far.keys() & near.keys() if is_float(far[name])
        }

    @cached_property
    def _cancelled(self) -> list[str]:
        """Tensors that may be small beside the terms that they are made from."""
        if not self.oracle.outputs.dtype == self.oracle.gradients.dtype == "fp64":
            return []
        return [
            name for name in self.truth if self.is_sensitive(name) or self._is_tiny_gradient(name)
        ]

    def _is_tiny_gradient(self, name: str) -> bool:
        """Whether it vanishes beside another gradient, and yet is not zero."""
        return name in self.gradient_sources and self.sizes[name] > 0 and self.vanishes(name)
