"""The stages of a model's check, and the record that they come to."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from pytest_dlbench.adapter import SupportsAutograd, is_out_of_memory, supports
from pytest_dlbench.checks import evaluation_mode, retries, tolerance, values
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.closeness import Tensors, require_close, require_same_integers, scales_of
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Discard, Fault, percent, summary
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.missing_writes import unwritten
from pytest_dlbench.checks.model import survey
from pytest_dlbench.checks.model.agreement import AgreementCheck
from pytest_dlbench.checks.model.gradients import ModelGradientCheck
from pytest_dlbench.checks.model.layerwise import LayerwiseCheck
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.numpy_reference import NumPyCode
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.checks.request import Evaluator, Request, Values
from pytest_dlbench.checks.tensor_names import is_output
from pytest_dlbench.results.records import Check

# The most activations that `LayerwiseCheck` records, which takes about a gigabyte.
_RECORDED = 2**27
# A gradient with so little power is one that cancels, underflows or is random.
_BLUNT = 0.25
# A graph that runs as a whole is judged as a whole, after the rounding of all its layers.
_WHOLE_GRAPH = 8
_ADVICE = "Change the model or its inputs, or check its parts one by one"


class ModelGate:
    """Makes the timed callable's first calls. Every method raises `CheckFailed` if it is wrong.

    Args:
        phases: The passes that the test declares, which `verify` checks.
        own: Those of them in which the timed callable is called.
    """

    def __init__(
        self,
        case: Case,
        found: survey.Survey,
        reference: Callable[..., Any] | None,
        phases: Collection[str],
        own: Collection[str],
        seed: int,
        output_dtype: str | None,
    ) -> None:
        self.case, self._survey, self._phases, self._seed = case, found, phases, seed
        self._whole_graph = not supports(case.adapter, SupportsAutograd)
        self._started = time.perf_counter()
        self._notes: list[str] = []
        self._power: list[float] = []
        self._error = 0.0
        self._examples = 0
        # A loss's gradient is far smaller than a standard normal one, which can overflow fp16.
        case.upstream_scale = 2**-5 if case.cell.dtype == "fp16" else 1.0
        with self._judging(case.timed):
            self.first = FirstCalls(case, own, output_dtype)
        self._passes = Passes(case)
        self._is_zoo = isinstance(reference, NumPyCode)
        self._reference, followed = self._take(reference)
        self._followed = followed if self._reference else set(case.initial)
        self._trained_state: set[str] = set()
        # Initial ones and zeros hide a missing factor, or stop every gradient.
        drawn = (
            name for name in followed.intersection(case.trainable) if case.initial[name].size > 1
        )
        case.varied = {name for name in drawn if np.ptp(case.initial[name]) == 0}
        most = _RECORDED / max(found.activations, 1.0)
        self._recorded = Example(survey.shrunk(case.arguments, most), seed + 1)

    @contextmanager
    def _judging(self, example: Example, when: str = "") -> Iterator[None]:
        try:
            with own_numpy():
                yield
        except Fault as fault:
            precision = self.case.cell.precision
            raise failed(fault, example, precision, self._seed, when) from fault.__cause__
        except Discard as discard:
            raise cannot_vouch(str(discard), _ADVICE, self._seed) from discard.__cause__

    def _take(self, reference: Callable[..., Any] | None) -> tuple[Evaluator | None, set[str]]:
        """The reference in float64, and the variables whose other values it would follow."""
        case = self.case
        if reference is None or reference is case.kernel.fn:
            return None, set(case.trainable)
        numpy = case.numpy_reference(reference)
        if numpy.is_certain or self._whole_graph:
            return numpy, set(case.trainable if numpy.parameters else ())
        side, followed = case.native_reference(reference)
        return replace(side, dtype="fp64"), followed

    def verify(self, order: int, progress: Callable[[str], None]) -> Check:
        if order > 1:
            raise cannot_vouch("a model is checked to first order", "Pass model=False", self._seed)
        drawn = self._survey.example
        if self._whole_graph:
            progress("checking the outputs")
            with self._judging(drawn):
                given = self.case.values(drawn)
                request = self.first.request(drawn, "forward")
                with explaining(self.case, "forward"):
                    self._require_reference(
                        self.case.kernel.run(given, request).outputs, given, request
                    )
        else:
            # A fault in every precision is found first, so that float64 can vouch for the layers.
            larger = [] if drawn.sizes == self._recorded.sizes else [self._recorded]
            for example, phase in product([drawn, *larger], self._phases):
                progress(f"checking the {phase} pass in float64")
                with self._judging(example):
                    self._check_in_float64(example, phase)
            for phase in self._phases:
                progress(f"checking the {phase} pass of each layer")
                self._check_layers(phase)
            # The zoo's networks are made of layers that the `layers` level checks in both modes.
            if "backward" in self._phases and self.case.has_modes and not self._is_zoo:
                progress("checking the backward pass in evaluation mode")
                self._check_evaluation_mode()
        return self._record()

    def _unrounded(self, example: Example, varied: Collection[str]) -> Values:
        """Rounding to the precision would make ties."""
        case = self.case
        given = {slot.name: values.argument(slot, example, "fp32") for slot in case.arguments.slots}
        for name, array in case.initial.items():
            given[name] = values.varied(array, self._seed, name) if name in varied else array
        return given

    def _check_evaluation_mode(self) -> None:
        """On the small example: the gradients in float64, and each layer's at the precision."""
        case, passes = self.case, self._passes
        example = replace(self._survey.example, evaluation=True)
        # Running statistics of zero and one would hide an evaluation mode that ignores them.
        statistics = set(filter(case.is_statistic, self._trained_state)) & self._followed
        given = self._unrounded(example, case.varied | statistics)
        asked = passes.request(example, "backward")
        request = evaluation_mode.with_available_gradients(
            case.adapter, partial(passes.run, passes.as_timed, given), asked
        )
        if request.sources and isinstance(self._reference, Implementation):
            request = evaluation_mode.with_available_gradients(
                case.adapter, partial(self._reference.run, given), request
            )
        self._notes += evaluation_mode.notes(asked, request)
        if not request.sources:
            return
        with self._judging(example):
            if "forward" not in self._phases and not self._agrees_with_reference(given, example):
                self._notes.append("the reference does not describe evaluation mode")
                return
            try:
                self._compare_in_float64(given, request)
                self._sound_layers(request)
            except Discard as discard:
                # Untrained statistics can overflow a network that is sound in training mode.
                self._notes.append(f"in evaluation mode, {discard}")

    def _agrees_with_reference(self, given: Values, example: Example) -> bool:
        """A test that declares only `backward` may have a reference for training mode alone."""
        try:
            self._compare_in_float64(given, self._passes.request(example, "forward"))
        except (Fault, Discard):
            return False
        return True

    def _check_in_float64(self, example: Example, phase: str) -> None:
        given = self._unrounded(example, self.case.varied)
        powers = self._compare_in_float64(given, self._passes.request(example, phase))
        self._note_power(powers, "in float64")

    def _compare_in_float64(self, given: Values, request: Request) -> Collection[float]:
        """Returns the smallest error in each gradient that would have shown."""
        passes = self._passes
        self._examples += 1
        if isinstance(self._reference, Implementation) or not request.sources:
            # A reference in the model's framework defines the gradients too.
            if self._reference:
                outcome = passes.run(passes.in_fp64, given, request)
                named = replace(request, outputs=tuple(outcome.outputs))
                try:
                    self._require_reference(request.tensors(outcome), given, named, True)
                except Fault:
                    if request.sources:  # These can name the layer.
                        ModelGradientCheck(passes, given, request).verify()
                    raise
                self._trained_state |= set(outcome.changed)
                return [FORMATS["fp64"].floor]
            return []
        slopes = ModelGradientCheck(passes, given, request)
        if self._reference:
            self._require_reference(slopes.outputs, given, replace(request, sources=()))
        self._trained_state |= slopes.changed
        return slopes.verify().values()

    def _require_reference(
        self, got: Tensors, given: Values, request: Request, compares_state: bool = False
    ) -> None:
        opaque = self._whole_graph
        if self._reference is None:
            raise Discard("it has no reference, and no wider precision to be compared with")
        returned = tuple(name for name in got if is_output(name))
        request = replace(request, outputs=request.outputs or returned)
        try:
            truth = request.tensors(self._reference.run(given, request))
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            raise Discard(f"the reference raised {summary(error)}") from error
        if not truth.keys() >= set(returned):
            raise Discard("the reference does not return the same tensors")
        for name in set(request.outputs) - truth.keys():
            detail = "the call writes it, and the reference does not"
            raise Fault(f"{name} is wrong", detail, tensor=name)
        if compares_state:
            got = {**got, **unwritten(self.case, given, dict(got), truth)}
        floor = (
            FORMATS[self.first.precision].floor * _WHOLE_GRAPH if opaque else FORMATS["fp64"].floor
        )
        when = "against the reference " + ("" if opaque else "in float64, ")
        require_close(got, truth, max(floor, self.case.tolerance), when)
        if not opaque:
            require_same_integers(got, truth, when)
        self._examples += opaque

    def _check_layers(self, phase: str) -> None:
        with self._judging(self._recorded):
            layers, given, request = self._sound_layers(self._passes.request(self._recorded, phase))
            self._note_power(layers.power.values(), f"in {self.case.cell.precision}")
            tapped = request.tensors(layers.outcome)
            del layers
            self._agreement(given, request).require(tapped)

    def _sound_layers(self, first: Request) -> tuple[LayerwiseCheck, Values, Request]:
        """A marginal fault counts if other values show it again, in the same tensor."""

        def attempt(example: Example) -> retries.Attempt[tuple[LayerwiseCheck, Values, Request]]:
            given = self.case.values(example, self._seed)
            request = replace(first, example=example, drawn={})
            layers = LayerwiseCheck(self._passes, given, request, self.first.precision)
            if faults := layers.faults(record="backward" in self._phases):
                return retries.Attempt(faults=faults)
            return retries.Attempt((layers, given, request))

        tried = attempt(first.example)
        layers, given, request = tried.result or retries.confirm(
            tried.faults, first.example, attempt, retries.LAYERS
        )
        self._examples += 1
        self._error = max(self._error, layers.error)
        return layers, given, request

    def _note_power(self, powers: Collection[float], where: str) -> None:
        sharp = [power for power in powers if power < _BLUNT]
        if len(sharp) < len(powers) / 2:
            raise Discard(f"{where}, most of its gradients could be {percent(_BLUNT)} off unseen")
        if blunt := len(powers) - len(sharp):
            self._notes.append(
                f"{blunt} of {len(powers)} gradients are too faint or random {where}"
            )
        self._power += sharp

    def _agreement(self, given: Values, request: Request) -> AgreementCheck:
        request = replace(request, state_only=True)

        def expected(side: Implementation, offset: int) -> Tensors:
            example = replace(request.example, seed=request.example.seed + offset)
            return request.tensors(self._passes.run(side, given, replace(request, example=example)))

        def widened() -> Tensors:
            side = replace(self.case.kernel, dtype="fp64", under_test=False)
            with explaining(self.case, "backward"), self.case.adapter.exploring("fp64", True):
                return request.tensors(side.execute(side.stage(given, request.example), request))

        return AgreementCheck(self._passes, self.first.precision, expected, widened)

    def _judge_of(
        self, example: Example, phase: str
    ) -> tuple[Values, Request, Callable[[Tensors], None]]:
        """Values at the timed shape, and what judges the timed callable's answer to them."""
        given = self.case.values(example, self._seed)
        request = replace(self.first.timed_request(example, phase), state_only=True)
        if self._whole_graph:
            return given, request, lambda got: self._require_reference(got, given, request)
        return given, request, self._agreement(given, request).require

    def check_first_calls(self) -> None:
        timed = self.case.timed
        for phase in self.first.phases:
            with self._judging(timed, "as it is timed"):
                _, request, require = self._judge_of(timed, phase)
                require(request.tensors(self.first.outcomes.pop(phase)))

    def check_timed_shape(self) -> None:
        """If the layers were checked on a smaller batch, the outputs must be as good here."""
        case, passes = self.case, self._passes
        if self._recorded.sizes == case.timed.sizes or self._whole_graph:
            return

        def both(example: Example) -> list[Tensors]:
            given, request = case.values(example, self._seed), passes.request(example, "forward")
            return [
                passes.run(side, given, request).outputs
                for side in (passes.as_timed, passes.in_fp64)
            ]

        with self._judging(case.timed):
            got, truth = both(self._recorded)
            usual = [tolerance.measure(got[n], truth[n], s).l2 for n, s in scales_of(truth).items()]
            floor = max(FORMATS[self.first.precision].floor, case.tolerance, *usual)
            example = replace(self._recorded, sizes=case.timed.sizes)
            got, truth = both(example)
            require_close(got, truth, 4 * floor, "against float64 ")
            # The zoo's own reference would take minutes and gigabytes at such a size.
            if self._reference and not self._is_zoo:
                given = case.values(example, self._seed)
                self._require_reference(truth, given, passes.request(example, "forward"))

    def prepare_recheck(self, phase: str) -> Callable[[StagedTensors], None]:
        """Work out the truth for new values now. The result tries them in the timed buffers."""
        example, kernel = Example(self.case.timed.sizes, self._seed + 2), self.case.kernel
        with self._judging(example):
            given, request, require = self._judge_of(example, phase)

        def recheck(staged: StagedTensors) -> None:
            with self._judging(example, "after timing"), explaining(self.case, phase):
                kernel.refill(staged, given)
                require(request.tensors(kernel.execute(staged, request)))

        return recheck

    def _record(self) -> Check:
        case, backward = self.case, "backward" in self._phases
        kind = "reference" if isinstance(self._reference, Implementation) else "NumPy reference"
        against = [f"{kind} in fp64"] if self._reference else []
        against += ["finite differences"] if backward and kind != "reference" else []
        against += [] if self._whole_graph else ["each layer against itself in fp64"]
        if self._recorded.sizes != case.timed.sizes and not self._whole_graph:
            sizes = ", ".join(f"{name}={size}" for name, size in self._recorded.sizes.items())
            self._notes.append(f"layers were checked at {sizes}")
        if case.tolerance:
            self._notes.append(f"tolerance raised to {percent(case.tolerance)}")
        power = max(self._power) if backward and self._power else None
        return Check(
            against=", ".join(against),
            seed=self._seed,
            examples=self._examples,
            discarded=0,
            regimes=list(dict.fromkeys((self._survey.example.regime, self._recorded.regime))),
            layouts=[],
            refused=[],
            gradients=list(self._passes.request(case.timed, "backward").sources)
            if backward
            else [],
            order=1,
            worst_error=self._error,
            power=power,
            seconds=time.perf_counter() - self._started,
            notes=[*dict.fromkeys(self._notes)]
            + ([] if power else ["no power: only outputs were checked"]),
        )
