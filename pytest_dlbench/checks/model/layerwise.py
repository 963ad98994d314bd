"""Every layer at the timed precision, on the activations and gradients that it really receives.

One pass at that precision records each tensor that enters or leaves a part, and its gradient. A
pass in float64 then compares what it computes at each such boundary with the record, and goes on
from the record. So no error travels further than the next boundary, and the code between a block's
layers is checked as the layers are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_dlbench.adapter import Array, Part, Tensor
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Handler, Passes, name_of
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


class LayerwiseCheck:
    """Records one pass at the timed precision, and compares each of its steps with float64.

    Attributes:
        outcome: The outcome of the pass at the timed precision.
        power: For each gradient, the smallest relative error in its scale that would have shown.
        error: The largest relative L2 error among the tensors that passed at once.
    """

    def __init__(self, passes: Passes, given: Values, request: Request, precision: str) -> None:
        self.power: dict[_Location, float] = {}
        self.error = 0.0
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
        self._replay_in_fp64(request, self._compare)
        for offset in range(_PERTURBED_PASSES):
            if not self._still_outside():
                break
            # With other random numbers, a dropout's mask counts as noise. Two precisions need not
            # draw the same one, and finite differences have checked its gradient.
            example = replace(request.example, seed=request.example.seed + offset)
            rng = values.generator(example.seed, "nudges")
            self._replay_in_fp64(replace(request, example=example), self._widen_tolerance, rng)
        for location, comparison in self._outside.items():
            self._note_power(location, comparison)
        wrong = sorted(self._still_outside(), key=lambda location: -self._outside[location].excess)
        return [_fault(location, self._outside[location]) for location in wrong]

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

    def _replay_in_fp64(
        self,
        request: Request,
        on_truth: Callable[[_Location, Array], None],
        rng: np.random.Generator | None = None,
    ) -> None:
        """Run in float64, going on from the recorded values. With `rng`, they are perturbed."""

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
        outcome = self._passes.run(self._passes.in_fp64, self._values, request, hook)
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

    def _widen_tolerance(self, location: _Location, perturbed: Array) -> None:
        if comparison := self._outside.get(location):
            finite = np.where(np.isfinite(perturbed), perturbed, comparison.truth)
            shift = _errors(finite, comparison.truth, comparison.scale)
            comparison.noise = comparison.noise.at_least(shift, tolerance.PERTURBATION_MARGIN)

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


def _fault(location: _Location, comparison: _Comparison) -> Fault:
    errors = comparison.errors
    allowed = comparison.allowed
    how_wrong = errors.describe(allowed) if math.isfinite(errors.l2) else "not finite"
    direction = "backward" if location.backward else "forward"
    return Fault(
        f"the {direction} pass of {name_of(location.part)} is wrong",
        f"{location.description} is {how_wrong}",
        tensor=f"{location.description} in {name_of(location.part)}",
        evidence=lambda: (comparison.got, comparison.truth),
        doubtful=errors.l2 < _DOUBTFUL_EXCESS * allowed.l2,
    )
