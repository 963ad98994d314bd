"""Runs one example in every mode, and says whether the kernel got it right."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import evaluation_mode, examples
from pytest_dlbench.checks.call_errors import raised
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, Refusal
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.kernel import kinks, randomness
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.kernel.gradients import KernelGradientCheck
from pytest_dlbench.checks.kernel.oracle import Oracle, Oracles
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import is_write

_RETRIALS = 4
_SECOND = "second order"
_EVALUATION = "evaluation mode"
_SHAPE_ADVICE = (
    "If it does not take this size, say so with Dim(min=, multiple_of=), "
    "or give a fixed dimension as a plain int."
)


@dataclass
class ExampleSummary:
    """What a passed example showed.

    Attributes:
        power: By source, the smallest relative error in its gradient that would have failed.
            Gradients that are truly zero are left out.
    """

    error: float = 0.0
    sizes: dict[tuple[str, str], float] = field(default_factory=dict)
    power: dict[str, float] = field(default_factory=dict)


class ExampleChecker:
    """Attributes:
    probe: A small example that both sides accept, or else the timed one.
    random: The phases in which the kernel draws random numbers.
    usual: By phase and tensor, its magnitude in the probe and at the timed shape.
    """

    def __init__(
        self, case: Case, first: FirstCalls, reference: Callable[..., Any] | None, seed: int
    ) -> None:
        self.case, self.first, self.seed = case, first, seed
        self.usual: dict[tuple[str, str], tuple[float, float]] = {}
        self.random_phases: set[str] = set()
        self._oracles = Oracles(case, None if reference is case.kernel.fn else reference)
        self.probe, best = self._find_probe()
        self.reference = best.outputs if best.has_reference else None
        self.oracles = {phase: self._allow_for_randomness(phase, best) for phase in first.phases}
        first.seeded = bool(self.random_phases) or case.adapter.seeds_cheaply
        self._best = best
        case.varied = self._oracles.followed
        if best.has_reference and first.has_backward:
            self._leave_out_memos()
        if not best.has_reference:
            # Running statistics of zero and one would hide an evaluation mode that ignores them.
            case.varied |= {name for name in first.overwritten if case.is_statistic(name)}

    def _leave_out_memos(self) -> None:
        """What the kernel alone stores would add a term to its gradients and not to the truth's."""
        request = self.first.request(self.case.timed, "backward")
        stored = set(filter(is_write, request.outputs)) - request.constant
        if not stored:
            return
        with suppress(Discard):  # The check of the timed shape will say why.
            truth = self.expectation(self.values(self.case.timed), request, "backward").truth
            if memos := stored - truth.keys():
                self.first.hold_constant(memos)

    def values(self, example: Example) -> Values:
        return self.case.values(example, self.seed)

    def expectation(self, values: Values, request: Request, phase: str) -> Expectation:
        kind = _SECOND if request.order > 1 else phase
        oracle = self.oracles[phase]
        if request.example.evaluation:
            # Which side draws the kernel's random numbers depends on the mode.
            kind, oracle = _EVALUATION, self.oracles["forward"]
        usual = {name: sizes for (of, name), sizes in self.usual.items() if of == kind}
        if request.order > 1 and oracle.slopes:
            oracle = Oracle(oracle.gradients, oracle.gradients, oracle.gradients, None, False)
        # The truth is computed as training computes it, to expose a no-grad path that differs.
        request = replace(request, record="backward" in self.first.phases)
        drawn = not request.example.timed_values
        return Expectation(
            self.case, oracle, values, request, self.first.precision, usual if drawn else {}
        )

    def check(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None = None,
        *,
        order: int = 1,
        measure_power: bool = False,
    ) -> ExampleSummary:
        """Raises `Fault`, `Discard` or `Refusal`. `outcomes` are the kernel's, if it has run."""
        try:
            return self._judge(example, outcomes, order, measure_power)
        except Fault as fault:
            return self.confirm(fault, example, order, measure_power)

    def confirm(
        self, fault: Fault, example: Example, order: int = 1, measure_power: bool = False
    ) -> ExampleSummary:
        """Raise `fault` unless it is doubtful and other values clear the kernel."""
        if not fault.doubtful:
            raise fault
        if fault.must_repeat and self.passes(example, order):
            raise fault
        cleared = []
        for retrial in range(1, _RETRIALS + 1):
            other = replace(example, seed=example.seed + 7919 * retrial, timed_values=False)
            try:
                cleared.append(self._judge(other, None, order, measure_power))
            except Fault as again:
                if not again.doubtful:
                    raise fault from None
                if retrial - len(cleared) > _RETRIALS - 2:
                    break
            except (Discard, Refusal):
                continue
            if len(cleared) == 2:
                return cleared[0]
        raise fault

    def passes(self, example: Example, order: int = 1) -> bool:
        try:
            self._judge(example, None, order, False)
        except (Fault, Discard, Refusal):
            return False
        return True

    def _judge(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None,
        order: int,
        measure_power: bool,
    ) -> ExampleSummary:
        values, finding = self.values(example), ExampleSummary()
        phases = self.first.phases if order == 1 and not example.evaluation else ["backward"]
        requests = {p: replace(self.first.request(example, p), order=order) for p in phases}
        # The kernel goes first, or a buffer that it never writes could hold the reference's answer.
        outcomes = outcomes or {p: self._run(values, requests[p], p) for p in phases}
        trials: dict[str, Expectation] = {}
        for phase in reversed(phases):
            shared = None if self.case.has_modes else trials.get("backward")
            trials[phase] = shared or self.expectation(values, requests[phase], phase)
        for phase in phases:
            finding.error = max(finding.error, compare(trials[phase], outcomes[phase]))
            finding.sizes |= {(phase, name): size for name, size in trials[phase].sizes.items()}
        if "backward" in trials and trials["backward"].request.sources:
            finding.power = _examine_gradients(trials["backward"], measure_power)
        return finding

    def _run(self, values: Values, request: Request, phase: str) -> Outcome:
        try:
            return self.case.kernel.run(values, request)
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            failure = error
        example, oracle = request.example, self.oracles[phase]
        if example.evaluation:
            raise Refusal("a backward pass in evaluation mode")
        if oracle.has_reference:
            trial = self.expectation(
                values, request, phase
            )  # Discards if the reference raises too.
            if example.regime != examples.PLAIN and not trial.rounded and request.order == 1:
                raise Discard(f"the reference raises in {self.case.cell.dtype} too")
        if example.layouts:
            raise Refusal(", ".join(f"{name} {layout}" for name, layout in example.layouts.items()))
        if example.regime != examples.PLAIN and not oracle.has_reference:
            raise Refusal(example.regime)
        advice = (
            _SHAPE_ADVICE
            if example.sizes != self.case.timed.sizes
            else "Fix it, or narrow the Input's range."
        )
        raise raised(
            failure, phase, "Fix it, or leave out order=2." if request.order > 1 else advice
        )

    def _find_probe(self) -> tuple[Example, Oracle]:
        phase, refusals = self.first.phases[-1], []
        for sizes in examples.fallback_sizes(self.case.arguments):
            probe = Example(sizes, self.seed)
            values, request = self.values(probe), self.first.request(probe, phase)
            try:
                outcome = self.first.outcomes[phase]
                if sizes != self.case.timed.sizes:
                    outcome = self.case.kernel.run(values, request)
            except Exception as error:
                if is_out_of_memory(self.case.adapter, error):
                    raise
                continue  # The drawn examples will come to this size, and judge it.
            try:
                return probe, self._trusted(values, request, outcome)
            except Discard as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def _trusted(self, values: Values, request: Request, outcome: Outcome) -> Oracle:
        oracle = self._oracles.best(values, request, outcome)
        if request.sources and not oracle.slopes and self._oracles.takes_arrays(values, request):
            # TensorFlow lets NumPy code run on its tensors, and then differentiates only the rest.
            tested = replace(oracle, slopes=oracle.outputs)
            try:
                KernelGradientCheck(
                    Expectation(self.case, tested, values, request, "fp32", {})
                ).verify()
            except Fault:
                return self._oracles.best(values, request, outcome, numpy=True)
        return oracle

    def _allow_for_randomness(self, phase: str, best: Oracle) -> Oracle:
        kernel, noise = self.case.kernel, FORMATS[self.first.precision].floor
        values, request = self.values(self.probe), self.first.request(self.probe, phase)

        def draw(offset: int) -> Outcome:
            return kernel.run(values, randomness.reseeded(request, offset))

        # A few elements can be dropped alike by chance, so small probes get more seeds.
        start = draw(0)
        few = max((array.size for array in start.outputs.values()), default=0) < 1000
        spread = max(randomness.distance(start, draw(k)) for k in range(1, 5 if few else 2))
        if spread <= noise and not self.case.adapter.seeds_cheaply:
            # A traced graph keeps the seed that it was traced with. Seeding only rewinds it.
            onward = kernel.run(values, replace(randomness.reseeded(request, 0), seeded=False))
            spread = randomness.distance(start, onward)
        if spread <= noise or randomness.distance(start, draw(0)) > noise:
            return best
        self.random_phases.add(phase)
        candidates = [best, *self._oracles.own(values, request)]
        values, request = self.values(self.case.timed), self.first.request(self.case.timed, phase)
        agreeing = (c for c in candidates if randomness.alike(kernel, c.outputs, values, request))
        return next(agreeing, candidates[-1])

    def calibrate(self) -> None:
        """Note how large each tensor is in the probe. `note_timed` adds the timed shape."""
        values = self.values(self.probe)
        for phase in self.first.phases:
            with suppress(Discard):
                sizes = self.expectation(values, self.first.request(self.probe, phase), phase).sizes
                self.usual |= {(phase, name): (size, size) for name, size in sizes.items()}

    def calibrate_second_order(self) -> None:
        request = replace(self.first.request(self.probe, "backward"), order=2)
        with suppress(Discard):
            sizes = self.expectation(self.values(self.probe), request, "backward").sizes
            self.usual |= {(_SECOND, name): (size, size) for name, size in sizes.items()}

    def calibrate_evaluation(self) -> list[str]:
        """Sets `first.in_evaluation` if there are gradients to check. Returns notes on the rest."""
        case, first = self.case, self.first
        probe = replace(self.probe, evaluation=True)
        values, asked = self.values(probe), first.request(probe, "backward")
        request = evaluation_mode.with_available_gradients(
            case.adapter, partial(case.kernel.run, values), asked
        )
        if not request.sources:
            return evaluation_mode.notes(asked, request)
        if "forward" not in self.oracles:
            self.oracles["forward"] = self._allow_for_randomness("forward", self._best)
            first.seeded |= bool(self.random_phases)
            self.random_phases.discard("forward")
            if self.reference and not self._forward_agrees(values):
                return ["the reference does not describe evaluation mode"]
        truth = partial(self.oracles["forward"].evaluate, values)
        request = evaluation_mode.with_available_gradients(case.adapter, truth, request)
        if request.sources:
            first.in_evaluation = request
            sizes = self.expectation(values, request, "backward").sizes
            self.usual |= {(_EVALUATION, name): (size, size) for name, size in sizes.items()}
        return evaluation_mode.notes(asked, request)

    def _forward_agrees(self, values: Values) -> bool:
        """A test that declares only `backward` may have a reference for training mode alone."""
        request = self.first.request(self.probe, "forward")
        try:
            compare(
                self.expectation(values, request, "forward"), self._run(values, request, "forward")
            )
        except (Fault, Discard):
            return False
        return True

    def modes_differ(self) -> bool:
        """Whether evaluation mode changes any bit of the probe's outputs or gradients."""
        values, probes = self.values(self.probe), (self.probe, replace(self.probe, evaluation=True))
        requests = [self.first.request(probe, "backward") for probe in probes]
        one, other = (r.tensors(self.case.kernel.run(values, r)) for r in requests)
        return one.keys() != other.keys() or any(not np.array_equal(one[n], other[n]) for n in one)

    def note_timed(self, finding: ExampleSummary) -> None:
        for key, size in finding.sizes.items():
            self.usual[key] = (self.usual.get(key, (size,))[0], size)


def _examine_gradients(trial: Expectation, measure_power: bool) -> dict[str, float]:
    oracle, example = trial.oracle, trial.request.example
    by_differences: dict[str, float] = {}
    exact = oracle.slopes and oracle.slopes.dtype == oracle.gradients.dtype == "fp64"
    too_coarse = example.regime == examples.TINY or (trial.extreme and not exact)
    if oracle.slopes and not (too_coarse or example.layouts or _undefined_gradient(trial)):
        by_differences = KernelGradientCheck(trial).verify()
        if example.regime in (examples.WHOLE, examples.ZEROS) and trial.request.order == 1:
            kinks.require_between_slopes(trial, trust_truth=False)
    if not measure_power:
        return {}
    while trial.widen():
        pass
    power: dict[str, float] = {}
    largest = max(trial.sizes[name] for name in trial.gradient_names)
    for name, source in trial.gradient_names.items():
        unmeasured = by_differences.get(source, math.inf if oracle.slopes else 0.0)
        if trial.sizes[name] <= 1e-4 * largest or not trial.sizes[name]:
            # Nothing to take a percentage of. It only has to be known to vanish.
            power |= {source: math.inf} if unmeasured == math.inf else {}
            continue
        allowed, ratio = trial.allowed(name), trial.scale(name) / trial.sizes[name]
        independent = oracle.slopes is None or oracle.gradients.dtype != trial.case.cell.dtype
        by_elements = min(allowed.l2 * ratio, allowed.bias * ratio**2) if independent else 0.0
        power[source] = max(by_elements, unmeasured)
    return power


def _undefined_gradient(trial: Expectation) -> bool:
    return bool(trial.undefined.keys() & trial.gradient_names.keys())
