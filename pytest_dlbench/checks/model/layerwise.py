"""Every layer at the timed precision, on the activations and gradients that it really receives.

One pass at that precision records each tensor that enters or leaves a part, and its gradient. A
pass in float64 then compares what it computes at each such boundary with the record, and goes on
from the record. So no error travels further than the next boundary, and the code between a block's
layers is checked as the layers are.
"""

import math
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain

import numpy as np

from pytest_dlbench.adapter import Array, Part, SupportsOperatorControl, Tensor, supports
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.layer_tensors import LayerTensor, TensorLocation
from pytest_dlbench.checks.model.near_ties import near_ties
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Handler, Passes, name_of
from pytest_dlbench.checks.model.rounding import OnTensor, Rounding, RoundingCheck
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.quantised import with_quantising_noise
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stored_weights import as_stored
from pytest_dlbench.checks.tensor_names import gradient_name, is_buffer, write_name

# A perturbation of this share of the floor, times `tolerance.PERTURBATION_MARGIN`, allows about
# one floor for each unit of the layer's condition number.
_PERTURBATION = 1 / 8
# Each perturbed pass costs as much as the float64 one, so there are few. The count is empirical.
# `test_a_correct_model_passes` needs them for its convolutional networks in fp32.
_PERTURBED_PASSES = 3
# Zeros move as a value of this share of the tensor's size does, since a tie between them may be
# broken either way. Empirical.
_STEP_SCALE_OF_ZEROS = 1 / 64
# This stands in for a size of zero, and makes that gradient's power as good as infinite.
_NO_SIZE = 1e-100

_DIVERGED = "it takes another path in float64 than at the timed precision"


class LayerwiseCheck:
    """Records one pass at the timed precision, and compares each of its steps with float64.

    Attributes:
        outcome: The outcome of the pass at the timed precision.
        power: For each gradient, the smallest relative error in its scale that would have shown.
        error: The largest relative L2 error among the tensors that passed at once.
        rounding: The tensors that only the framework's own rounding excuses.
    """

    def __init__(self, passes: Passes, given: Values, request: Request, precision: str) -> None:
        self.power: dict[TensorLocation, float] = {}
        self.error = 0.0
        self.rounding: list[Rounding] = []
        self._passes = passes
        self._adapter = passes.case.adapter
        self._values = given
        self._request = self._fp64_request = request
        self._precision = precision
        self._recorded: dict[tuple[int | str, bool], Array] = {}
        self._most_elements = 1
        self._outside: dict[TensorLocation, LayerTensor] = {}
        hook = BoundaryHook(
            passes.case, self._recorder(backward=False), self._recorder(backward=True)
        )
        self._ties = near_ties(self._adapter, precision)
        self.outcome = passes.run(passes.as_timed, given, request, hook)
        for location, array in self._results(self.outcome).items():
            self._recorded[location.key, location.backward] = array

    def faults(self, record: bool) -> list[Fault]:
        """The faults, worst first. Raises `Discard` if the two passes cannot be compared.

        With `record`, the truth is computed as in training, to expose a wrong no-grad path.
        """
        self._fp64_request = replace(self._request, record=record)
        self._compare_all()
        # The framework's own rounding is the usual cause, and more perturbed passes do not cure it.
        for offsets in (range(1), range(1, _PERTURBED_PASSES)):
            for offset in offsets:
                if self._still_outside():
                    self._perturbed_pass(offset)
            if self._still_outside() and supports(self._adapter, SupportsOperatorControl):
                rounding = RoundingCheck(self._adapter, self, self._precision, self._most_elements)
                self.rounding += rounding.excuse(self._still_outside())
        for tensor in self._outside.values():
            self._note_power(tensor)
        wrong = sorted(self._still_outside(), key=lambda tensor: -tensor.excess)
        # The gradient of a weight that layers share does not tell which of them is wrong.
        unshared = [tensor for tensor in wrong if not self._is_shared_weight(tensor.location)]
        named = unshared or wrong
        users = self._users_of_weights([tensor.location for tensor in named])
        return [tensor.fault(users.get(tensor.location, ())) for tensor in named]

    def release(self) -> None:
        """Let go of the recorded activations, which its hooks would keep until a collection."""
        self._recorded.clear()
        self._outside.clear()

    def _perturbed_pass(self, offset: int) -> None:
        # With other random numbers, a dropout's mask counts as noise. Two precisions need not
        # draw the same one, and finite differences have checked its gradient.
        example = replace(self._request.example, seed=self._request.example.seed + offset)
        rng = values.generator(example.seed, "nudges")
        reseeded = self._fp64_request
        if self._may_draw_differently():
            reseeded = replace(reseeded, example=example)
        self._replay(self._passes.in_fp64, reseeded, self._widen_tolerance, rng)

    def _users_of_weights(
        self, locations: Sequence[TensorLocation]
    ) -> dict[TensorLocation, list[str]]:
        """For each that is a weight's gradient, the names of all the code that adds to it."""
        owners = {
            location: self._passes.owners(location.key)
            for location in locations
            if location.backward and location.part and isinstance(location.key, str)
        }
        if not owners:
            return {}
        from_elsewhere = self._gradients_without(set(chain(*owners.values())))
        users = {location: list(map(name_of, parts)) for location, parts in owners.items()}
        for location, names in users.items():
            if np.any(from_elsewhere.get(str(location.key), 0)):
                names.append("other code that uses this weight")
        return users

    def _gradients_without(self, parts: Collection[Part]) -> dict[str, Array]:
        """The sources' gradients when none reaches these parts, and the others get theirs."""

        def unless_for_parts(boundary: Boundary, gradient: Tensor) -> Tensor:
            onward = self._recorded.get((boundary.index, True))
            shape = self._adapter.describe(gradient).shape
            if boundary.computed_by in parts or onward is None or onward.shape != shape:
                onward = np.zeros(shape)
            return self._adapter.refill(self._adapter.copy(gradient), onward)

        passes = self._passes
        hook = BoundaryHook(passes.case, lambda _, x: self._adapter.copy(x), unless_for_parts)
        return passes.run(passes.as_timed, self._values, self._request, hook).gradients

    def _compare_all(self) -> None:
        """If a model that ranks scores seems to be wrong, once more with its own choices."""
        try:
            self.replay_in_fp64(self._compare)
            if not (self._ties.has_ranked and self._still_outside()):
                return
        except Discard:
            if not self._ties.has_ranked:
                raise
        with self._ties.recording():
            self._passes.run(self._passes.as_timed, self._values, self._request)
        self._outside.clear()
        self.replay_in_fp64(self._compare)

    def replay_as_timed(self, on_tensor: OnTensor) -> None:
        self._replay(self._passes.as_timed, self._request, on_tensor)

    def replay_in_fp64(self, on_tensor: OnTensor, perturbation: int | None = None) -> None:
        rng = None
        if perturbation is not None:
            rng = values.generator(self._request.example.seed + perturbation, "nudges")
        with self._ties.repeating():
            self._replay(self._passes.in_fp64, self._fp64_request, on_tensor, rng)

    def _may_draw_differently(self) -> bool:
        """On a CPU, float64 is given the timed draws. Outputs would show if it had others."""
        is_on_cpu = self._passes.case.cell.device == "cpu"
        if not (is_on_cpu and supports(self._adapter, SupportsOperatorControl)):
            return True
        return any(not tensor.location.backward for tensor in self._still_outside())

    def _is_shared_weight(self, location: TensorLocation) -> bool:
        return isinstance(location.key, str) and len(self._passes.owners(location.key)) > 1

    def _still_outside(self) -> list[LayerTensor]:
        return [tensor for tensor in self._outside.values() if tensor.excess > 1]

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
        on_tensor: OnTensor,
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
                on_tensor(TensorLocation.at(boundary, backward), truth)
                onward = self._perturbed(recorded, rng) if rng else recorded
                if rng and boundary.entering and boundary.part.input_step:
                    onward = with_quantising_noise(onward, boundary.part.input_step, rng)
                if (masked := self._masks(recorded)).any():
                    # It may meet another mask, which would be far lower.
                    onward = np.where(masked & self._masks(truth), truth, onward)
                return self._adapter.refill(self._adapter.copy(tensor), onward)

            return replay

        hook = BoundaryHook(self._passes.case, handler(backward=False), handler(backward=True))
        with ExitStack() as stack:
            if model.dtype == "fp64" and supports(self._adapter, SupportsOperatorControl):
                stack.enter_context(self._adapter.narrow_draws(request.dtype))
            outcome = self._passes.run(model, self._values, request, hook)
        for location, truth in self._results(outcome).items():
            on_tensor(location, truth)

    def _perturbed(self, array: Array, rng: np.random.Generator) -> Array:
        ordinary = np.where(self._masks(array), 0, tolerance.finite_part(array))
        reach = np.abs(ordinary) + tolerance.rms(ordinary) * _STEP_SCALE_OF_ZEROS
        size = FORMATS[self._precision].floor * _PERTURBATION
        return np.asarray(array + reach * rng.uniform(-size, size, array.shape))

    def _results(self, outcome: Outcome) -> dict[TensorLocation, Array]:
        """The compared tensors that cross no boundary: outputs, gradients and updated buffers."""
        owner = self._passes.owner
        results = {
            TensorLocation(name, False, None, name): a for name, a in outcome.outputs.items()
        }
        for source, gradient in outcome.gradients.items():
            description = f"the {gradient_name(source)}"
            results[TensorLocation(source, True, owner(source), description)] = gradient
        for name, before in self._values.items():
            if is_buffer(name) and self._request.training and not as_stored(before):
                after = outcome.changed.get(name, before)
                results[TensorLocation(name, False, owner(name), write_name(name))] = after
        return {location: a for location, a in results.items() if tolerance.is_float(a)}

    def _compare(self, location: TensorLocation, truth: Array) -> None:
        got = self._recorded.get((location.key, location.backward))
        if got is None or got.shape != truth.shape:
            raise Discard(_DIVERGED)
        if np.array_equal(got, truth):  # It was passed on unchanged, or is a mask of infinities.
            return
        masked = (np.isinf(truth) & (got == truth)) | (self._masks(got) & self._masks(truth))
        if masked.any():
            got = np.where(masked, 0, got)
            truth = np.where(masked, 0, truth)
        scale = max(tolerance.rms(truth), tolerance.least_scale(self._precision))
        if not math.isfinite(scale) or self._rightly_overflows(got, truth):
            where = f"in {name_of(location.part)}"
            raise Discard(f"{where}, {location.description} overflows {self._precision}")
        floor = tolerance.floor(self._precision, self._most_elements / truth.size)
        floor = max(floor, self._passes.case.tolerance)
        tensor = LayerTensor(location, got, truth, scale, floor, masked if masked.any() else None)
        tensor.errors = tensor.errors_of(got)
        if not math.isfinite(tensor.errors.l2):
            raise tensor.fault()  # It would spread to every later layer.
        if tensor.excess > 1:
            self._outside[location] = tensor
        else:
            self.error = max(self.error, tensor.errors.l2)
            self._note_power(tensor)

    def _masks(self, array: Array) -> Array:
        """A mask holds its dtype's lowest number, which is another one in float64."""
        return array <= -tolerance.overflow_limit(self._precision)

    def _rightly_overflows(self, got: Array, truth: Array) -> bool:
        limit = tolerance.overflow_limit(self._precision)
        return not tolerance.all_finite(got) and tolerance.abs_max(truth) > limit

    def _widen_tolerance(self, location: TensorLocation, perturbed: Array) -> None:
        if tensor := self._outside.get(location):
            shift = tensor.shift_to(perturbed)
            tensor.noise = tensor.noise.at_least(shift, tolerance.PERTURBATION_MARGIN)

    def _note_power(self, tensor: LayerTensor) -> None:
        if tensor.location.backward:
            size = tolerance.rms(tensor.truth) or _NO_SIZE
            self.power[tensor.location] = tolerance.power(tensor.allowed, tensor.scale / size)
