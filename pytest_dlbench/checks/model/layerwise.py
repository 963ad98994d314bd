"""Every layer at the timed precision, on the activations and gradients that it really receives.

One pass at that precision records each tensor that enters or leaves a part, and its gradient. A
pass in float64 then compares what it computes at each such boundary with the record, and goes on
from the record. So no error travels further than the next boundary, and the code between a block's
layers is checked as the layers are.

A tensor that is too far off may be so by the framework's own rounding. Two more passes can show
that, and neither hides what a user's code does in the timed dtype alone. One runs the float64 code
and rounds after each stock operator, which is what that dtype costs the formula. The other runs the
timed code with each stock operator computed in float64, which takes away only their own error.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_dlbench.adapter import Array, Part, SupportsOperatorControl, Tensor, supports
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Handler, Passes, name_of
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stored_weights import as_stored
from pytest_dlbench.checks.tensor_names import gradient_name, is_buffer, write_name
from pytest_dlbench.checks.tolerance import Errors

# A perturbation of this share of the floor, times `tolerance.PERTURBATION_MARGIN`, allows about
# one floor for each unit of the layer's condition number.
_PERTURBATION = 1 / 8
# Each perturbed pass costs as much as the float64 one, so there are few. The count is empirical.
# `test_a_correct_model_passes` needs them for its convolutional networks in fp32.
_PERTURBED_PASSES = 3
# Zeros move as a value of this share of the tensor's size does, since a tie between them may be
# broken either way. Empirical.
_STEP_SCALE_OF_ZEROS = 1 / 64
# An L2 error within this many times the tolerance has to show again with other values. Empirical.
_DOUBTFUL_EXCESS = 8
# A large tensor's error may be this many times that of the float64 code with rounded operators. The
# two are about equal, since they are the same roundings.
_ROUNDED_MARGIN = 2
# A sum that has stopped growing loses its whole size at most. A larger error is no operator's
# rounding, unless the truth has cancelled, and then it is no measure of that rounding.
_WHOLE_SIZE = 1.0
# This stands in for a size of zero, and makes that gradient's power as good as infinite.
_NO_SIZE = 1e-100

_DIVERGED = "it takes another path in float64 than at the timed precision"


@dataclass(frozen=True)
class _Location:
    """Where in the model a compared tensor is.

    Attributes:
        key: The index of its boundary, or the name of an output, a source or a buffer.
        part: The part whose own code computed it.
        description: What it is to that part, such as "its output".
    """

    key: int | str
    backward: bool
    part: Part | None
    description: str


@dataclass
class _Comparison:
    """One tensor at the timed precision beside its truth, with the tolerance found so far."""

    got: Array
    truth: Array
    scale: float
    floor: float
    errors: Errors
    noise: Errors = field(default_factory=Errors)

    @property
    def allowed(self) -> Errors:
        return tolerance.allowance(self.floor, self.noise)

    @property
    def excess(self) -> float:
        return self.errors.excess(self.allowed)

    def errors_of(self, other: Array) -> Errors:
        return _errors(other, self.truth, self.scale)


@dataclass(frozen=True)
class Rounding:
    """A tensor that the framework's own rounding puts beyond the tolerance.

    Attributes:
        kind: That of the part which computed it.
        excess: Its error over the tolerance.
    """

    kind: str
    excess: float
    text: str


class LayerwiseCheck:
    """Records one pass at the timed precision, and compares each of its steps with float64.

    Attributes:
        outcome: The outcome of the pass at the timed precision.
        power: For each gradient, the smallest relative error in its scale that would have shown.
        error: The largest relative L2 error among the tensors that passed at once.
        rounding: The tensors that only the framework's own rounding excuses.
    """

    def __init__(self, passes: Passes, given: Values, request: Request, precision: str) -> None:
        self.power: dict[_Location, float] = {}
        self.error = 0.0
        self.rounding: list[Rounding] = []
        self._passes = passes
        self._adapter = passes.case.adapter
        self._values = given
        self._request = request
        self._precision = precision
        self._recorded: dict[tuple[int | str, bool], Array] = {}
        self._most_elements = 1
        self._outside: dict[_Location, _Comparison] = {}
        hook = BoundaryHook(
            passes.case, self._recorder(backward=False), self._recorder(backward=True)
        )
        self.outcome = passes.run(passes.as_timed, given, request, hook)
        for location, array in self._results(self.outcome).items():
            self._recorded[location.key, location.backward] = array

    def faults(self, record: bool) -> list[Fault]:
        """The faults, worst first. Raises `Discard` if the two passes cannot be compared.

        With `record`, the truth is computed as in training, to expose a wrong no-grad path.
        """
        request = replace(self._request, record=record)
        self._replay(self._passes.in_fp64, request, self._compare)
        for offset in range(_PERTURBED_PASSES):
            if not self._still_outside():
                break
            # With other random numbers, a dropout's mask counts as noise. Two precisions need not
            # draw the same one, and finite differences have checked its gradient.
            example = replace(request.example, seed=request.example.seed + offset)
            rng = values.generator(example.seed, "nudges")
            reseeded = replace(request, example=example)
            self._replay(self._passes.in_fp64, reseeded, self._widen_tolerance, rng)
        if self._still_outside() and supports(self._adapter, SupportsOperatorControl):
            self._excuse_rounding(self._adapter, request)
        for location, comparison in self._outside.items():
            self._note_power(location, comparison)
        wrong = sorted(self._still_outside(), key=lambda location: -self._outside[location].excess)
        # The gradient of a weight that layers share does not tell which of them is wrong.
        unshared = [location for location in wrong if not self._is_shared_weight(location)]
        return [_fault(location, self._outside[location]) for location in unshared or wrong]

    def _is_shared_weight(self, location: _Location) -> bool:
        return isinstance(location.key, str) and len(self._passes.owners(location.key)) > 1

    def _excuse_rounding(self, adapter: SupportsOperatorControl, request: Request) -> None:
        """Clear the tensors that are off by the framework's own rounding, and note their errors."""
        before = {location: replace(self._outside[location]) for location in self._still_outside()}
        self._allow_for_rounded_results(adapter, request)
        if self._still_outside():
            self._discount_operators(adapter)
        for location, compared in before.items():
            if self._outside[location].excess <= 1 and compared.errors.l2 < _WHOLE_SIZE:
                self.rounding.append(_rounding(location, compared, self._precision))

    def _allow_for_rounded_results(
        self, adapter: SupportsOperatorControl, request: Request
    ) -> None:
        """Add to the tolerance what the float64 code loses if each operator's result is rounded."""
        dtype = "bf16" if self._precision == "autocast" else self._precision.replace("tf32", "fp32")

        def widen(location: _Location, rounded: Array) -> None:
            comparison = self._outside.get(location)
            # The framework derives the backward pass, but the author chose the formula.
            is_excusable = comparison and (location.backward or comparison.errors.l2 <= BLUNT)
            if comparison and is_excusable and comparison.excess > 1:
                self._widen_tolerance(location, rounded, _rounded_margin(comparison, rounded))

        for attempt in range(_PERTURBED_PASSES):
            # Other values round differently.
            rng = values.generator(request.example.seed + attempt, "roundings") if attempt else None
            # Rounding may send the pass down another path, which then excuses nothing more.
            with adapter.rounded_operators(dtype), suppress(Discard):
                self._replay(self._passes.in_fp64, request, widen, rng)
            if not self._still_outside():
                break

    def _discount_operators(self, adapter: SupportsOperatorControl) -> None:
        """Judge a tensor by what the timed code gives when its stock operators are exact."""
        with adapter.exact_operators():
            exact = self._errors_when_repeated()
        cured = [
            location
            for location, errors in exact.items()
            if errors.excess(self._outside[location].allowed) <= 1
            and self._outside[location].errors.l2 <= self._most_operator_error(location)
        ]
        # A fault that comes and goes is gone in any second pass, whatever its operators.
        plain = self._errors_when_repeated() if cured else {}
        for location in cured:
            comparison = self._outside[location]
            if location in plain and plain[location].excess(comparison.allowed) > 1:
                comparison.errors = exact[location]

    def _most_operator_error(self, location: _Location) -> float:
        """Each term of a sum adds one rounding at most, which a cancellation may magnify."""
        longest_sum = FORMATS[self._precision].epsilon * self._most_elements
        most = min(longest_sum, _WHOLE_SIZE if location.backward else BLUNT)
        return max(most, tolerance.REFERENCE_MARGIN * self._outside[location].noise.l2)

    def _errors_when_repeated(self) -> dict[_Location, Errors]:
        """Of the tensors still outside, when the timed code goes on from the recorded values."""
        outside = set(self._still_outside())
        errors = {}

        def measure(location: _Location, got: Array) -> None:
            if location in outside:
                errors[location] = self._outside[location].errors_of(got)

        with suppress(Discard):
            self._replay(self._passes.as_timed, self._request, measure)
        return errors

    def _still_outside(self) -> list[_Location]:
        return [location for location, compared in self._outside.items() if compared.excess > 1]

    def _recorder(self, backward: bool) -> Handler:
        previous = np.empty(0)

        def record(boundary: Boundary, tensor: Tensor) -> Tensor:
            nonlocal previous
            array = self._adapter.to_numpy(tensor)
            # What leaves one layer mostly enters the next as it is, and then one copy serves both.
            if not np.array_equal(array, previous):
                previous = array
            self._recorded[boundary.index, backward] = previous
            self._most_elements = max(self._most_elements, array.size)
            return tensor if backward else self._adapter.copy(tensor)

        return record

    def _replay(
        self,
        model: Implementation,
        request: Request,
        on_truth: Callable[[_Location, Array], None],
        rng: np.random.Generator | None = None,
    ) -> None:
        """Run the model, going on from the recorded values. With `rng`, they are perturbed."""

        def handler(backward: bool) -> Handler:
            def replay(boundary: Boundary, tensor: Tensor) -> Tensor:
                truth = self._adapter.to_numpy(tensor)
                recorded = self._recorded.get((boundary.index, backward))
                if recorded is None and backward and not truth.any():
                    return tensor
                if recorded is None or recorded.shape != truth.shape:
                    raise Discard(_DIVERGED)
                on_truth(_location(boundary, backward), truth)
                onward = self._perturbed(recorded, rng) if rng else recorded
                return self._adapter.refill(self._adapter.copy(tensor), onward)

            return replay

        hook = BoundaryHook(self._passes.case, handler(backward=False), handler(backward=True))
        outcome = self._passes.run(model, self._values, request, hook)
        for location, truth in self._results(outcome).items():
            on_truth(location, truth)

    def _perturbed(self, array: Array, rng: np.random.Generator) -> Array:
        reach = np.abs(array) + tolerance.rms(tolerance.finite_part(array)) * _STEP_SCALE_OF_ZEROS
        size = FORMATS[self._precision].floor * _PERTURBATION
        return np.asarray(array + reach * rng.uniform(-size, size, array.shape))

    def _results(self, outcome: Outcome) -> dict[_Location, Array]:
        """The compared tensors that cross no boundary: outputs, gradients and updated buffers."""
        owner = self._passes.owner
        results = {_Location(name, False, None, name): a for name, a in outcome.outputs.items()}
        for source, gradient in outcome.gradients.items():
            description = f"the {gradient_name(source)}"
            results[_Location(source, True, owner(source), description)] = gradient
        for name, before in self._values.items():
            if is_buffer(name) and self._request.training and not as_stored(before):
                after = outcome.changed.get(name, before)
                results[_Location(name, False, owner(name), write_name(name))] = after
        return {location: a for location, a in results.items() if tolerance.is_float(a)}

    def _compare(self, location: _Location, truth: Array) -> None:
        got = self._recorded.get((location.key, location.backward))
        if got is None or got.shape != truth.shape:
            raise Discard(_DIVERGED)
        if np.array_equal(got, truth):  # It was passed on unchanged, or is a mask of infinities.
            return
        masked = np.isinf(truth) & (got == truth)
        if masked.any():
            got = np.where(masked, 0, got)
            truth = np.where(masked, 0, truth)
        scale = max(tolerance.rms(truth), tolerance.least_scale(self._precision))
        if not math.isfinite(scale) or self._rightly_overflows(got, truth):
            where = f"in {name_of(location.part)}"
            raise Discard(f"{where}, {location.description} overflows {self._precision}")
        floor = tolerance.floor(self._precision, self._most_elements / truth.size)
        floor = max(floor, self._passes.case.tolerance)
        comparison = _Comparison(got, truth, scale, floor, _errors(got, truth, scale))
        if not math.isfinite(comparison.errors.l2):
            raise _fault(location, comparison)  # It would spread to every later layer.
        if comparison.excess > 1:
            self._outside[location] = comparison
        else:
            self.error = max(self.error, comparison.errors.l2)
            self._note_power(location, comparison)

    def _rightly_overflows(self, got: Array, truth: Array) -> bool:
        limit = tolerance.overflow_limit(self._precision)
        return not tolerance.all_finite(got) and tolerance.abs_max(truth) > limit

    def _widen_tolerance(
        self, location: _Location, perturbed: Array, margin: float = tolerance.PERTURBATION_MARGIN
    ) -> None:
        if comparison := self._outside.get(location):
            finite = np.where(np.isfinite(perturbed), perturbed, comparison.truth)
            comparison.noise = comparison.noise.at_least(comparison.errors_of(finite), margin)

    def _note_power(self, location: _Location, comparison: _Comparison) -> None:
        if location.backward:
            size = tolerance.rms(comparison.truth) or _NO_SIZE
            self.power[location] = tolerance.power(comparison.allowed, comparison.scale / size)


def _location(boundary: Boundary, backward: bool) -> _Location:
    if backward and boundary.entering:
        description = "the gradient of its input"
    elif backward:
        description = f"the gradient that it gives to {boundary.part.name}"
    elif boundary.entering:
        description = f"what it passes to {boundary.part.name}"
    else:
        description = "its output"
    part = boundary.used_by if backward else boundary.computed_by
    return _Location(boundary.index, backward, part, description)


def _errors(got: Array, truth: Array, scale: float) -> Errors:
    return tolerance.measure(got, truth, scale, tolerance.density(truth))


def _rounded_margin(comparison: _Comparison, rounded: Array) -> float:
    """The errors of a few elements vary more. A tensor that has cancelled has no power to lose."""
    if comparison.errors_of(rounded).l2 > _WHOLE_SIZE:
        return tolerance.PERTURBATION_MARGIN
    is_small = rounded.size < tolerance.FEW_ELEMENTS
    return tolerance.REFERENCE_MARGIN if is_small else _ROUNDED_MARGIN


def _rounding(location: _Location, comparison: _Comparison, precision: str) -> Rounding:
    error, _ = comparison.errors.to_report(comparison.allowed)
    where = " in its worst element" if error == comparison.errors.worst else ""
    text = (
        f"the framework's own rounding in {precision}: in {name_of(location.part)}, "
        f"{location.description} is off by {percent(error)}{where}"
    )
    return Rounding(location.part.kind if location.part else "", comparison.excess, text)


def _fault(location: _Location, comparison: _Comparison) -> Fault:
    errors = comparison.errors
    allowed = comparison.allowed
    how_wrong = errors.describe(allowed) if math.isfinite(errors.l2) else "not finite"
    if allowed.l2 > _WHOLE_SIZE and allowed.l2 < errors.l2 < math.inf:
        size, noise = errors.l2 * comparison.scale, allowed.l2 * comparison.scale
        how_wrong = f"of size {size:.2g} where it should vanish, and rounding explains {noise:.2g}"
    direction = "backward" if location.backward else "forward"
    return Fault(
        f"the {direction} pass of {name_of(location.part)} is wrong",
        f"{location.description} is {how_wrong}",
        tensor=f"{location.description} in {name_of(location.part)}",
        evidence=lambda: (comparison.got, comparison.truth),
        doubtful=errors.l2 < _DOUBTFUL_EXCESS * allowed.l2,
    )
