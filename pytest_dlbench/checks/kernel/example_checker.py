"""Runs one example in every mode, and says whether the kernel got it right."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import evaluation_mode, examples, retries
from pytest_dlbench.checks.call_errors import raised
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, Refusal
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.kernel import confident, overwrites, power, randomness, subgradients
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.kernel.gradients import KernelGradientCheck
from pytest_dlbench.checks.kernel.oracle import Oracle, OracleFinder
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import is_write
from pytest_dlbench.checks.tolerance import UsualSizes

# A mode is a phase, or one of these. A tensor has other usual sizes in each mode.
_SECOND_ORDER = "second order"
_EVALUATION = "evaluation mode"
# A draw that changes one element in a thousand is sure to show among so many.
_ELEMENTS_FOR_RARE_DRAWS = 2**15


@dataclass
class ExampleSummary:
    """What a passed example showed.

    Attributes:
        errors: By phase, the largest relative L2 error.
        sizes: By phase and tensor, the truth's root mean square.
        power: By source, the smallest relative error in its gradient that would have failed.
            Gradients that are truly zero are left out.
        compared: For a large example, which of its elements were compared with what, in words.
        left_out: What memory or time did not allow to be compared.
    """

    errors: dict[str, float] = field(default_factory=dict)
    sizes: dict[tuple[str, str], float] = field(default_factory=dict)
    power: dict[str, float] = field(default_factory=dict)
    compared: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


class ExampleChecker:
    """Finds an oracle for a kernel, and then checks the kernel against it, one example at a time.

    Attributes:
        kernel: Runs the kernel on an example's values.
        phases: Those in which an example is checked.
        probe: A small example that the kernel and the reference accept, or else the timed one.
        reference: The reference as the oracle runs it, if there is one.
        oracles: The oracle for each phase.
        random_phases: The phases in which the kernel draws random numbers.
    """

    def __init__(
        self, case: Case, first: FirstCalls, reference: Callable[..., Any] | None, seed: int
    ) -> None:
        """Raises `Discard` if the reference runs on no example."""
        self.case = case
        self.first = first
        self.seed = seed
        self.kernel: Evaluator = case.kernel
        self.phases = first.phases
        self.random_phases: set[str] = set()
        self._usual: dict[str, dict[str, UsualSizes]] = {}
        self._finder = OracleFinder(case, None if reference is case.kernel.fn else reference)
        self.probe, self._best = self._find_probe()
        self.reference = self._best.outputs if self._best.has_reference else None
        # Varied first, since a weight of zeros, as an adapter has, hides the dropout before it.
        case.varied = self._finder.followed
        self.oracles = {phase: self._oracle_for(phase) for phase in first.phases}
        first.seeded = bool(self.random_phases) or case.adapter.seeds_cheaply
        if self.reference is None:
            # Running statistics of zero and one would hide an evaluation mode that ignores them.
            case.varied |= {name for name in first.overwritten if case.is_statistic(name)}
        elif first.has_backward:
            self._hold_caches_constant()

    def values(self, example: Example) -> Values:
        return self.case.values(example, self.seed)

    def expectation(self, values: Values, request: Request, phase: str) -> Expectation:
        """The truth and the tolerance for a request. Raises `Discard` if the oracle refuses it."""
        mode = _SECOND_ORDER if request.order > 1 else phase
        if request.example.evaluation:
            mode = _EVALUATION
        usual = {} if request.example.timed_values else dict(self._usual.get(mode, {}))
        oracle = self.oracle_of(request, phase)
        request = self.for_the_truth(request)
        if request.example.frozen:
            # Freezing one input does not change another's gradient, so the truth has them all.
            example = replace(request.example, frozen=())
            request = replace(request, example=example, sources=self.first.sources)
        expected = Expectation(self.case, oracle, values, request, self.first.precision, usual)
        expected.kernel = self.kernel
        return expected

    def oracle_of(self, request: Request, phase: str) -> Oracle:
        # Which oracle draws the kernel's random numbers depends on the mode.
        oracle = self.oracles["forward" if request.example.evaluation else phase]
        if request.order > 1 and oracle.differenced:
            return Oracle.without_reference(oracle.gradients)
        return oracle

    def for_the_truth(self, request: Request) -> Request:
        """The truth is computed as training computes it, to expose a no-grad path that differs."""
        return replace(request, record="backward" in self.first.phases)

    # Checking an example

    def check(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None = None,
        *,
        order: int = 1,
        measure_power: bool = False,
    ) -> ExampleSummary:
        """Check an example, and raise `Fault`, `Discard` or `Refusal` unless it passes.

        `outcomes` are the kernel's, by phase, if it has run on the example already.
        """
        try:
            return self._check_once(example, outcomes, order, measure_power)
        except Fault as fault:
            return self.confirm(fault, example, order, measure_power)

    def confirm(
        self, fault: Fault, example: Example, order: int = 1, measure_power: bool = False
    ) -> ExampleSummary:
        """Raise `fault` unless it is doubtful and other values clear the kernel."""
        if fault.must_repeat and self.passes(example, order):
            # The values are not to blame, since they pass now: the kernel's answer varies.
            raise fault

        def attempt(other: Example) -> retries.Attempt[ExampleSummary]:
            try:
                return retries.Attempt(self._check_once(other, None, order, measure_power))
            except Fault as again:
                return retries.Attempt(faults=[again])
            except (Discard, Refusal):
                return retries.Attempt()

        with suppress(Fault):
            return retries.confirm([fault], example, attempt, retries.KERNEL)
        # The first fault is the one to report, since the message describes its example.
        raise fault

    def passes(self, example: Example, order: int = 1) -> bool:
        try:
            self._check_once(example, None, order, measure_power=False)
        except (Fault, Discard, Refusal):
            return False
        return True

    def _check_once(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None,
        order: int,
        measure_power: bool,
    ) -> ExampleSummary:
        values = self.values(example)
        if example.regime == examples.CONFIDENT:
            dtype = self.case.cell.dtype
            values = confident.agreeing(self.case.arguments, example.sizes, values, dtype)
        requests = self.requests(example, order)
        # The kernel goes first, or a buffer that it never writes could hold the reference's answer.
        if not outcomes:
            outcomes = {
                phase: self._run_kernel(values, requests[phase], phase) for phase in requests
            }
        expectations = self.expectations(values, requests)
        overwrites.require_declared((expectations[phase], outcomes[phase]) for phase in requests)
        summary = ExampleSummary()
        for phase in requests:
            expected = expectations[phase]
            summary.errors[phase] = compare(expected, outcomes[phase], closely=measure_power)
            summary.sizes |= {(phase, name): size for name, size in expected.sizes.items()}
        backward = expectations.get("backward")
        if backward and backward.request.sources and not example.frozen:
            summary.power = confirm_gradients(backward, measure_power)
        return summary

    def requests(self, example: Example, order: int = 1) -> dict[str, Request]:
        """What is asked of the kernel on an example, by phase."""
        is_about_gradients = order > 1 or example.evaluation or example.frozen
        phases = ["backward"] if is_about_gradients else self.phases
        return {phase: replace(self.first.request(example, phase), order=order) for phase in phases}

    def expectations(
        self, values: Values, requests: Mapping[str, Request]
    ) -> dict[str, Expectation]:
        """One for each phase. Without modes, the backward pass's serves the forward pass too."""
        found: dict[str, Expectation] = {}
        for phase in reversed(list(requests)):
            if "backward" in found and not self.case.has_modes:
                found[phase] = found["backward"]
            else:
                found[phase] = self.expectation(values, requests[phase], phase)
        return found

    def _run_kernel(self, values: Values, request: Request, phase: str) -> Outcome:
        try:
            outcome = self.kernel.run(values, request)
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            failure = error
        else:
            if outcome.fault:
                raise outcome.fault
            return outcome
        self._excuse_exception(values, request, phase)
        raise raised(failure, phase, self._advice_on_exception(request))

    def _excuse_exception(self, values: Values, request: Request, phase: str) -> None:
        """Raise `Refusal` or `Discard` if the kernel had a right to raise on this request."""
        example = request.example
        has_reference = self.oracles[phase].has_reference
        unusual_values = example.regime != examples.PLAIN
        if example.evaluation:
            raise Refusal("a backward pass in evaluation mode")
        if has_reference:
            # This raises `Discard` if the reference raises too.
            expected = self.expectation(values, request, phase)
            if unusual_values and not expected.reference_at_precision and request.order == 1:
                raise Discard(f"the reference raises in {self.case.cell.dtype} too")
        if example.frozen:
            raise Refusal(f"{' and '.join(example.frozen)} frozen")
        if example.layouts:
            raise Refusal(", ".join(f"{name} {layout}" for name, layout in example.layouts.items()))
        if unusual_values and not has_reference:
            raise Refusal(example.regime)

    def _advice_on_exception(self, request: Request) -> str:
        if request.order > 1:
            return "Fix it, or leave out order=2."
        if request.example.sizes == self.case.timed.sizes:
            return "Fix it, or narrow the Input's range."
        return (
            "If it does not take this size, say so with Dim(min=, multiple_of=), "
            "or give a fixed dimension as a plain int."
        )

    # Finding the oracles

    def _find_probe(self) -> tuple[Example, Oracle]:
        phase = self.first.phases[-1]
        discards = []
        for sizes in examples.fallback_sizes(self.case.arguments):
            probe = Example(sizes, self.seed)
            request = self.first.request(probe, phase)
            try:
                values = self.values(probe)
                if sizes == self.case.timed.sizes and not self.case.timed.on_device:
                    outcome = self.first.outcomes[phase]
                else:
                    outcome = self.case.kernel.run(values, request)
            except Exception as error:
                if is_out_of_memory(self.case.adapter, error):
                    raise
                continue  # The drawn examples will come to this size, and check it.
            try:
                return probe, self._best_oracle(values, request, outcome)
            except Discard as discard:
                discards.append(discard)
        raise discards[-1]

    def _best_oracle(self, values: Values, request: Request, outcome: Outcome) -> Oracle:
        oracle = self._finder.best(values, request, outcome)
        if self._has_all_its_gradients(oracle, values, request):
            return oracle
        return self._finder.best(values, request, outcome, numpy_only=True)

    def _has_all_its_gradients(self, oracle: Oracle, values: Values, request: Request) -> bool:
        """TensorFlow lets NumPy code run on its tensors, and then differentiates only the rest."""
        trusts_reference = request.sources and not oracle.differenced
        if trusts_reference and self._finder.reference_takes_arrays(values, request):
            tested = replace(oracle, differenced=oracle.outputs)
            try:
                expected = Expectation(self.case, tested, values, request, "fp32", usual={})
                KernelGradientCheck(expected).verify()
            except Fault:
                return False
        return True

    def _oracle_for(self, phase: str) -> Oracle:
        """The best oracle that draws the same random numbers as the kernel, if that draws any."""
        if not self._is_random(phase):
            return self._best
        self.random_phases.add(phase)
        # Two dtypes may share a stream for whole vectors and not for a tail, which the probe has.
        calls = [
            (self.values(example), self.first.request(example, phase))
            for example in (self.probe, self.case.timed_on_host)
        ]
        candidates = [self._best, *self._finder.from_kernel(*calls[0])]
        for candidate in candidates:
            if all(
                randomness.draw_the_same(self.case.kernel, candidate.outputs, *c) for c in calls
            ):
                return candidate
        return candidates[-1]

    def _is_random(self, phase: str) -> bool:
        """A dropout of a few in a thousand shows only in more elements than the probe has."""
        case = self.case
        tried = [self.probe]
        sizes = examples.halved_to(case.arguments, case.timed.sizes, _ELEMENTS_FOR_RARE_DRAWS)
        is_cheap = examples.element_count(case.arguments, sizes) <= _ELEMENTS_FOR_RARE_DRAWS
        would_compile = case.adapter.compiles_each_shape and sizes != case.timed.sizes
        if is_cheap and sizes != self.probe.sizes and not would_compile:
            tried.append(replace(self.probe, sizes=sizes))
        for example in tried:
            request = self.first.request(example, phase)
            try:
                if randomness.follows_seed(
                    case, self.values(example), request, self.first.precision
                ):
                    return True
            except Exception:
                if example is self.probe:
                    raise
                # What it does at other sizes is for the drawn examples to judge.
        return False

    def _hold_caches_constant(self) -> None:
        """What the kernel alone stores would add a term to its gradients and not to the truth's."""
        timed = self.case.timed_on_host
        request = self.first.request(timed, "backward")
        stored = set(filter(is_write, request.outputs)) - request.constant
        if not stored:
            return
        with suppress(Discard):  # The check of the timed shape will say why.
            truth = self.expectation(self.values(timed), request, "backward").truth
            if caches := stored - truth.keys():
                self.first.hold_constant(caches)

    # The usual sizes, which show when a drawn example's tensor has cancelled

    def calibrate(self) -> None:
        """Note how large each tensor is in the probe. `note_timed` adds the timed shape."""
        values = self.values(self.probe)
        for phase in self.first.phases:
            with suppress(Discard):
                expected = self.expectation(values, self.first.request(self.probe, phase), phase)
                self._note_probe(phase, expected)

    def calibrate_second_order(self) -> None:
        request = replace(self.first.request(self.probe, "backward"), order=2)
        with suppress(Discard):
            expected = self.expectation(self.values(self.probe), request, "backward")
            self._note_probe(_SECOND_ORDER, expected)

    def note_timed(self, summary: ExampleSummary) -> None:
        for (phase, name), size in summary.sizes.items():
            usual = self._usual.setdefault(phase, {})
            usual[name] = UsualSizes(small=usual[name].small if name in usual else size, timed=size)

    def _note_probe(self, mode: str, expected: Expectation) -> None:
        usual = self._usual.setdefault(mode, {})
        usual |= {name: UsualSizes(size, size) for name, size in expected.sizes.items()}

    # Evaluation mode

    def calibrate_evaluation(self) -> list[str]:
        """Set `first.in_evaluation` if that mode has gradients. Return notes on those it lacks."""
        case = self.case
        probe = replace(self.probe, evaluation=True)
        values = self.values(probe)
        asked = self.first.request(probe, "backward")
        run_kernel = partial(self.kernel.run, values)
        request = evaluation_mode.with_available_gradients(case.adapter, run_kernel, asked)
        if not request.sources:
            return evaluation_mode.notes(asked, request)
        if "forward" not in self.oracles:
            self.oracles["forward"] = self._oracle_for("forward")
            self.first.seeded |= bool(self.random_phases)
            self.random_phases.discard("forward")
            if self.reference and not self._forward_agrees(values):
                return ["the reference does not describe evaluation mode"]
        run_oracle = partial(self.oracles["forward"].evaluate, values)
        request = evaluation_mode.with_available_gradients(case.adapter, run_oracle, request)
        if request.sources:
            self.first.in_evaluation = request
            self._note_probe(_EVALUATION, self.expectation(values, request, "backward"))
        return evaluation_mode.notes(asked, request)

    def _forward_agrees(self, values: Values) -> bool:
        """A test that declares only `backward` may have a reference for training mode alone."""
        request = self.first.request(self.probe, "forward")
        try:
            expected = self.expectation(values, request, "forward")
            compare(expected, self._run_kernel(values, request, "forward"))
        except (Fault, Discard):
            return False
        return True

    def modes_differ(self) -> bool:
        """Whether evaluation mode changes any bit of the probe's outputs or gradients."""
        values = self.values(self.probe)

        def tensors(example: Example) -> Values:
            request = self.first.request(example, "backward")
            return request.tensors(self.kernel.run(values, request))

        training = tensors(self.probe)
        evaluation = tensors(replace(self.probe, evaluation=True))
        if training.keys() != evaluation.keys():
            return True
        return any(not np.array_equal(training[name], evaluation[name]) for name in training)


def confirm_gradients(expected: Expectation, measure_power: bool) -> dict[str, float]:
    """Raise `Fault` if the oracle's gradients are wrong. Returns the power, if asked to."""
    by_differences = _confirm_own_gradients(expected)
    return power.by_source(expected, by_differences) if measure_power else {}


def _confirm_own_gradients(expected: Expectation) -> dict[str, float]:
    """If the oracle's gradients are the kernel's own, hold them against finite differences.

    Returns the power of those, by source.
    """
    if not _suits_finite_differences(expected):
        return {}
    by_differences = KernelGradientCheck(expected).verify()
    at_kinks = expected.example.regime in (examples.WHOLE, examples.ZEROS)
    if at_kinks and expected.request.order == 1:
        with expected.case.constants_held(partial(expected.truth_at, expected.values)):
            subgradients.require_between_slopes(expected, trust_truth=False)
    return by_differences


def _suits_finite_differences(expected: Expectation) -> bool:
    oracle = expected.oracle
    example = expected.example
    has_tiny_slopes = example.regime in (examples.TINY, examples.CONFIDENT)
    if oracle.differenced is None or example.layouts or has_tiny_slopes:
        return False
    in_fp64 = oracle.differenced.dtype == oracle.gradients.dtype == "fp64"
    if expected.is_extreme and not in_fp64:
        return False
    undefined = expected.undefined.keys() & expected.gradient_sources.keys()
    return all(map(expected.has_only_poles, undefined))
