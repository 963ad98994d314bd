"""The check of a deep network: as a whole in float64, then layer by layer at its precision."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from typing import TypeVar

import numpy as np

from pytest_dlbench.checks import evaluation_mode, retries, tolerance, values
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallCheckSettings
from pytest_dlbench.checks.closeness import Tensors, require_close, scales_of
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.missing_writes import unwritten
from pytest_dlbench.checks.model import own_draws
from pytest_dlbench.checks.model.agreement import FLIPS_IN_FP32, AgreementCheck
from pytest_dlbench.checks.model.base import BaseModelChecker, Comparison
from pytest_dlbench.checks.model.layer_tensors import TensorLocation
from pytest_dlbench.checks.model.layerwise import LayerwiseCheck
from pytest_dlbench.checks.model.narrow_gradients import gradient_check
from pytest_dlbench.checks.model.passes import Passes, again_if_narrowed
from pytest_dlbench.checks.model.rounding import Rounding
from pytest_dlbench.checks.model.survey import with_smaller_batch
from pytest_dlbench.checks.model.varied_weights import hides_faults, varied_weight
from pytest_dlbench.checks.power import POOR_POWER, useful_powers
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import gradient_name, is_gradient_or_update
from pytest_dlbench.results.records import Check

T = TypeVar("T")

# The most activations that `LayerwiseCheck` records, which takes about a gigabyte.
_MOST_ACTIVATIONS = 2**27
# How much worse the outputs may be at the timed shape than on the batch whose layers were checked.
# The two are different draws of the same rounding noise. The value is empirical.
_TIMED_SHAPE_MARGIN = 4
# A note names this many faint gradients, which fit on a line or two.
_NAMED_GRADIENTS = 3


def _is_as_in_training(run: Callable[[Request], Outcome], request: Request) -> bool:
    """Whether evaluation mode changes no bit of the backward pass."""
    try:
        in_evaluation = request.tensors(run(request))
    except Fault:
        return False
    in_training = request.tensors(run(replace(request, training=True)))
    return in_evaluation.keys() == in_training.keys() and all(
        np.array_equal(array, in_training[name]) for name, array in in_evaluation.items()
    )


class ModelChecker(BaseModelChecker):
    """Checks a model that can be run part by part in float64."""

    def __init__(self, case: Case, settings: CallCheckSettings) -> None:
        super().__init__(case, settings)
        self._passes = Passes(case)
        self._powers: list[float] = []
        self._worst_error = 0.0
        self._rounding: list[Rounding] = []
        self._modes_with_own_draws: set[bool] = set()
        self._changed_by_training: set[str] = set()
        self._followed = self._reference.followed if self._reference else set(case.initial)
        trainable = self._followed.intersection(case.trainable)
        case.varied = {name for name in trainable if hides_faults(case.initial[name])}

    @cached_property
    def _layers_example(self) -> Example:
        most_elements = _MOST_ACTIVATIONS / max(self._survey.activations, 1.0)
        return Example(with_smaller_batch(self.case.arguments, most_elements), self._seed + 1)

    def check(self) -> Check:
        self._require_first_order()
        passes = self._settings.passes
        progress = self._settings.progress
        if self._reference:
            self._shared = self._reference.shared_code(self._survey.example, passes)
        examples = [self._survey.example]
        if self._layers_example.sizes != self._survey.example.sizes:
            examples.append(self._layers_example)
        is_later = self._settings.is_later_process
        if is_later:
            examples = examples[-1:]
        # A fault in every precision is found first, so that float64 can vouch for the layers.
        for example, phase in product(examples, passes):
            progress(f"checking the {phase} pass in float64")
            self._check_in_float64(example, phase)
        for phase in passes:
            progress(f"checking the {phase} pass of each layer")
            self._check_layers(phase)
        # The zoo's networks are made of layers that the `layers` level checks in both modes.
        if "backward" in passes and self.case.has_modes and not (self._is_zoo or is_later):
            progress("checking the backward pass in evaluation mode")
            self._check_evaluation_mode()
        if self._layers_example.sizes != self.case.timed.sizes:
            sizes = ", ".join(f"{name}={size}" for name, size in self._layers_example.sizes.items())
            self._notes.append(f"layers were checked at {sizes}")
            if self._survey.fits_in_fp64:
                self._check_timed_shape()
        return self._summary()

    @property
    def _is_zoo(self) -> bool:
        return self._reference is not None and self._reference.is_zoo

    @property
    def _reference_has_gradients(self) -> bool:
        return self._reference is not None and self._reference.is_native

    def _summary(self) -> Check:
        has_backward = "backward" in self._settings.passes
        against = ["each layer against itself in fp64"]
        if has_backward and (self._shared.needs_differences or not self._reference_has_gradients):
            against.insert(0, "finite differences")
        regimes = [self._survey.example.regime, self._layers_example.regime]
        power = max(self._powers, default=None) if has_backward else None
        # Only the worst tensor of each kind of layer is shown.
        worst = {r.kind: r.text for r in sorted(self._rounding, key=lambda r: r.excess)}
        record = self._record(against, regimes, self._worst_error, power)
        return replace(record, rounding=list(worst.values()))

    def _unrounded(self, example: Example, varied: Collection[str]) -> Values:
        """Rounding to the precision would make ties."""
        case = self.case
        given = {slot.name: values.argument(slot, example, "fp32") for slot in case.arguments.slots}
        given |= case.derived_values(example)
        for name, array in case.initial.items():
            if name in varied:
                array = varied_weight(array, self._seed, name)
            given[name] = array
        return given

    def _check_in_float64(self, example: Example, phase: str) -> None:
        with self._comparing(example):
            given = self._unrounded(example, self.case.varied)
            powers = self._compare_in_float64(given, self._passes.request(example, phase))
            self._note_power(powers, lambda source: f"the {gradient_name(source)}", "in float64")

    def _compare_in_float64(self, given: Values, request: Request) -> Mapping[str, float]:
        """Returns, by source, the smallest error in its gradient that would have shown."""
        self._example_count += 1
        if request.sources and not self._reference_has_gradients:
            gradients = gradient_check(self._passes, given, request)
            self._compare_with_reference(gradients.outputs, given, replace(request, sources=()))
            self._changed_by_training |= gradients.changed
            return gradients.verify()
        if self._reference is None:
            return {}
        self._compare_gradients_with_reference(given, request)
        if not (request.sources and self._shared.needs_differences):
            return dict.fromkeys(request.sources, FORMATS["fp64"].floor)
        try:
            return gradient_check(self._passes, given, request).verify()
        except Fault:
            if not self._shared.different:
                raise
        # The reference may define gradients that are not the derivative, where it has other code.
        of_shared_code = gradient_check(self._passes, given, request, self._shared.different)
        return of_shared_code.verify()

    def _compare_gradients_with_reference(self, given: Values, request: Request) -> None:
        outcome = self._passes.run(self._passes.in_fp64, given, request)
        named = replace(request, outputs=tuple(outcome.outputs))
        got = request.tensors(outcome)
        try:
            self._compare_with_reference(got, given, named, with_state=True)
        except Fault as fault:
            if request.sources:  # Finite differences can name the layer.
                gradient_check(self._passes, given, request).verify()
            if not (self.case.narrow_parts and is_gradient_or_update(fault.tensor or "")):
                raise
            # The rounding of a narrow part may have flipped a ReLU.
            self._compare_with_reference(got, given, named, with_state=True, least=FLIPS_IN_FP32)
            self._powers.append(FLIPS_IN_FP32)
        self._changed_by_training |= set(outcome.changed)

    def _compare_with_reference(
        self,
        got: Tensors,
        given: Values,
        request: Request,
        with_state: bool = False,
        least: float = 0.0,
    ) -> None:
        if self._reference is None:
            return
        truth = self._reference.truth_for(got, given, request)
        if with_state:
            got = {**got, **unwritten(self.case, given, dict(got), truth)}
        self._reference.require_agreement(got, truth, given, request, least)

    def _check_layers(self, phase: str) -> None:
        with self._comparing(self._layers_example):
            first_request = self._passes.request(self._layers_example, phase)
            layers, given, request = again_if_narrowed(partial(self._sound_layers, first_request))
            self._note_power(layers.power, TensorLocation.name, f"in {self.case.cell.precision}")
            got = request.tensors(layers.outcome)
            self._agreement(given, request).require(got)

    def _sound_layers(self, first: Request) -> tuple[LayerwiseCheck, Values, Request]:
        """A marginal fault counts if other values show it again, in the same tensor."""

        def attempt(example: Example) -> retries.Attempt[tuple[LayerwiseCheck, Values, Request]]:
            given = self.case.values(example, self._seed)
            request = replace(first, example=example, drawn={})
            layers = LayerwiseCheck(self._passes, given, request, self.first.precision)
            if faults := layers.faults(record="backward" in self._settings.passes):
                return retries.Attempt(faults=faults)
            return retries.Attempt((layers, given, request))

        tried = attempt(first.example)
        layers, given, request = tried.result or retries.confirm(
            tried.faults, first.example, attempt, retries.LAYERS
        )
        self._example_count += 1
        self._worst_error = max(self._worst_error, layers.error)
        self._rounding += layers.rounding
        layers.release()
        return layers, given, request

    def _note_power(self, powers: Mapping[T, float], name: Callable[[T], str], where: str) -> None:
        if self._settings.is_later_process:
            return  # The first process's power is the one that is reported.
        useful = useful_powers(powers.values())
        if useful is None:
            limit = percent(POOR_POWER)
            raise Discard(f"{where}, most of its gradients could be {limit} off unseen")
        if poor := [name(key) for key, power in powers.items() if not power < POOR_POWER]:
            named = ", ".join(list(dict.fromkeys(poor))[:_NAMED_GRADIENTS])
            self._notes.append(
                f"{len(poor)} of {len(powers)} gradients are too faint or random {where}, "
                f"such as {named}"
            )
        self._powers += useful

    def _check_evaluation_mode(self) -> None:
        """On the small example: the gradients in float64, and each layer's at the precision."""
        case = self.case
        example = replace(self._survey.example, evaluation=True)
        # Running statistics of zero and one would hide an evaluation mode that ignores them.
        statistics = set(filter(case.is_statistic, self._changed_by_training)) & self._followed
        given = self._unrounded(example, case.varied | statistics)
        asked = self._passes.request(example, "backward")
        run_model = partial(self._passes.run, self._passes.as_timed, given)
        if self._reference is None and _is_as_in_training(run_model, asked):
            # An allowance for rounding can hide a fault that other values show.
            if self._rounding:
                with self._comparing(example), suppress(Discard):
                    self._sound_layers(asked)
            return
        request = evaluation_mode.with_available_gradients(case.adapter, run_model, asked)
        if request.sources and self._reference and self._reference.is_native:
            run_reference = partial(self._reference.run, given)
            request = evaluation_mode.with_available_gradients(case.adapter, run_reference, request)
        self._notes += evaluation_mode.notes(asked, request)
        if not request.sources:
            return
        with self._comparing(example):
            if "forward" not in self._settings.passes and not self._outputs_agree(given, example):
                self._notes.append("the reference does not describe evaluation mode")
                return
            try:
                self._compare_in_float64(given, request)
                self._sound_layers(request)
            except Discard as discard:
                # Untrained statistics can overflow a network that is sound in training mode.
                self._notes.append(f"in evaluation mode, {discard}")

    def _outputs_agree(self, given: Values, example: Example) -> bool:
        """A test that declares only `backward` may have a reference for training mode alone."""
        try:
            self._compare_in_float64(given, self._passes.request(example, "forward"))
        except (Fault, Discard):
            return False
        return True

    def _agreement(
        self, given: Values, request: Request, checked: Tensors | None = None
    ) -> AgreementCheck:
        request = replace(request, state_only=True)

        def expected(model: Implementation, seed_offset: int) -> Tensors:
            example = replace(request.example, seed=request.example.seed + seed_offset)
            outcome = self._passes.run(model, given, replace(request, example=example))
            return request.tensors(outcome)

        def timed(dtype: str | None) -> Tensors:
            model = self.case.kernel
            with explaining(self.case, "backward"), ExitStack() as stack:
                if dtype:
                    model = replace(model, dtype=dtype, under_test=False, mixed=False)
                    stack.enter_context(self.case.adapter.exploring(dtype, True))
                return request.tensors(model.execute(model.stage(given, request.example), request))

        return AgreementCheck(self._passes, self.first.precision, expected, timed, checked=checked)

    def _comparison_for(
        self, given: Values, request: Request, checked: Tensors | None = None
    ) -> Comparison:
        agreement = self._agreement(given, request, checked)
        if request.training in self._modes_with_own_draws:
            return agreement.for_own_draws()

        def compare(got: Tensors) -> None:
            agreement.require_unchanged_model(got)
            agreement.require(got)
            if agreement.has_own_draws:
                case, precision = self.case, self.first.precision
                own_draws.require_sound_draws(self._passes, case.kernel, given, request, precision)
                self._modes_with_own_draws.add(request.training)
                self._notes.append(own_draws.NOTE)

        return compare

    def _check_timed_shape(self) -> None:
        """The layers were checked on a smaller batch, so the outputs have to be as good here."""
        case = self.case
        with self._comparing(case.timed):
            got, truth = self._outputs_in_both_precisions(self._layers_example)
            usual_errors = [
                tolerance.measure(got[name], truth[name], scale).l2
                for name, scale in scales_of(truth).items()
            ]
            floor = max(FORMATS[self.first.precision].floor, case.tolerance, *usual_errors)
            example = replace(self._layers_example, sizes=case.timed.sizes)
            got, truth = self._outputs_in_both_precisions(example)
            require_close(got, truth, _TIMED_SHAPE_MARGIN * floor, "against float64 ")
            # The zoo's own reference would take minutes and gigabytes at such a size.
            if self._reference and not self._is_zoo:
                given = case.values(example, self._seed)
                self._compare_with_reference(truth, given, self._passes.request(example, "forward"))

    def _outputs_in_both_precisions(self, example: Example) -> tuple[Tensors, Tensors]:
        passes = self._passes
        given = self.case.values(example, self._seed)
        request = passes.request(example, "forward")
        as_timed = passes.run(passes.as_timed, given, request).outputs
        return as_timed, passes.run(passes.in_fp64, given, request).outputs
