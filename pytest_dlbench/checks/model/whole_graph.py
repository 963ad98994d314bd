"""The check of a model in a framework that runs whole graphs, with no float64 and no gradients."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Following, GraphReference, GraphStep
from pytest_dlbench.checks import examples, tolerance
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallCheckSettings
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.model.base import BaseModelChecker, Comparison
from pytest_dlbench.checks.model.graph_distance import ComparedTensors, distance, paired
from pytest_dlbench.checks.precision import FORMATS, coarsest
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tolerance import Errors
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import LARGEST_TOLERANCE

# The outputs carry the rounding of every layer. Independent errors add as a square root, so this
# many times one operator's tolerance allows for 64 of them.
_GRAPH_MARGIN = 8
# A value of up to this many steps, with a relative error e, is rounded the other way with a
# probability of at most this times e.
_QUANTISATION_STEPS = 256

_FOLLOWED: dict[Following, str] = {
    "decisions": "compared in stages, which end where rounding can change a decision",
    "operators": "compared operator by operator, since the graph amplifies rounding",
}
_DISAGREEMENT = (
    "The runtime and the reference had the same inputs to this operator, so one of them has a "
    "fault in it. Try another release of each."
)
_OPTIMISED = (
    "Each operator is right when it runs alone, so the fault is in the session that is timed, "
    "as in a fusion. Try another release of the runtime."
)


class WholeGraphChecker(BaseModelChecker):
    """Compares a graph's outputs with a NumPy reference.

    Two right answers may differ by more than the tolerance, where a graph amplifies rounding. A
    `GraphReference` then follows the runtime: it compares a value inside the graph, and goes on
    from the runtime's. The timed outputs must match the end of that chain.
    """

    def __init__(self, case: Case, settings: CallCheckSettings) -> None:
        super().__init__(case, settings)
        reference = settings.reference
        self._graph = reference if isinstance(reference, GraphReference) else None
        self._worst_error = 0.0
        self._widest_allowed = 0.0

    def check(self) -> Check:
        self._require_first_order()
        self._settings.progress("checking the outputs")
        example = self._survey.example
        given = self.case.values(example)
        request = self.first.request(example, "forward")
        with self._comparing(example), explaining(self.case, "forward"):
            self._compare(given, request, self.case.kernel.run(given, request).outputs)
        if self._widest_allowed:
            self._notes.append(f"rounding widens the tolerance to {percent(self._widest_allowed)}")
        record = self._record([], [example.regime, examples.PLAIN], self._worst_error)
        if self._graph is None:
            return record
        # A summary shows `left_out`, and what limits a file's check limits its time too.
        return replace(record, against=self._graph.description, left_out=self._graph.notes)

    def _comparison_for(
        self, given: Values, request: Request, checked: Tensors | None = None
    ) -> Comparison:
        return partial(self._compare, given, request)

    @property
    def _floor(self) -> float:
        precision = coarsest(self.first.precision, self._graph.precision if self._graph else "")
        return max(FORMATS[precision].floor * _GRAPH_MARGIN, self.case.tolerance)

    @property
    def _allowed(self) -> Errors:
        return tolerance.allowance(self._floor, Errors())

    def _compare(self, given: Values, request: Request, got: Tensors) -> None:
        if self._reference is None:
            raise Discard("it has no reference, and no wider precision to be compared with")
        if not any(array.size for array in got.values()):
            advice = self._graph.advice if self._graph else "Give it other inputs."
            raise DlbenchError(
                "On these inputs every output is empty, so there is nothing to compare.\n" + advice
            )
        if self._graph is None:
            errors = self._require_close(
                paired(got, self._reference.truth_for(got, given, request))
            )
        else:
            errors = self._compare_with_graph(given, request, got)
        self._worst_error = max([self._worst_error, *errors])
        self._example_count += 1

    def _require_close(self, pairs: Sequence[ComparedTensors]) -> list[float]:
        """Returns the L2 error of each."""
        errors = [distance(pair.got, pair.truth) for pair in pairs]
        for pair, error in zip(pairs, errors, strict=True):
            if error.excess(self._allowed) > 1:
                raise pair.fault(error, self._allowed, "")
        return [error.l2 for error in errors]

    def _compare_with_graph(self, given: Values, request: Request, got: Tensors) -> list[float]:
        evaluate = partial(self._evaluate, given, request, got)
        # A saturated softmax gives the same output whatever went wrong before it.
        shows_little = all(a.size > 1 and (a == a.flat[0]).all() for a in got.values())
        truth = None
        if not shows_little:
            truth, _ = evaluate("nothing")
            with suppress(Fault):
                return self._require_close(paired(got, truth))
        for following, note in _FOLLOWED.items():
            try:
                followed, errors = evaluate(following)
            except Fault:
                if following == "operators":
                    raise
                continue
            with suppress(Fault):
                of_outputs = self._require_close(paired(got, followed))
                if errors:
                    self._notes.append(note)
                return errors + of_outputs
        self._notes.append(_FOLLOWED["operators"])
        truth = truth or evaluate("nothing")[0]
        pairs = zip(paired(got, truth), paired(followed, truth), strict=True)
        return [self._require_as_close(ours, unfused) for ours, unfused in pairs]

    def _evaluate(
        self, given: Values, request: Request, got: Tensors, following: Following
    ) -> tuple[Tensors, list[float]]:
        """The reference's outputs, and the errors of the values that it followed."""
        assert self._graph is not None
        errors: list[float] = []

        def compare(step: GraphStep) -> None:
            errors.append(self._require_right_step(step, following == "operators"))

        fn = partial(self._graph, got=got, following=following, compare=compare)
        outcome = self.case.numpy_reference(fn).run(given, replace(request, outputs=()))
        return outcome.outputs, errors

    def _require_right_step(self, step: GraphStep, is_one_operator: bool) -> float:
        errors, allowed = distance(step.got, step.truth), self._allowed
        if errors.excess(allowed) <= 1:
            return errors.l2
        if step.is_quantised and self._differs_by_rounding(step):
            return 0.0
        if is_one_operator and math.isfinite(errors.l2):
            # Its terms may cancel, and leave little but their rounding.
            noise = distance(step.perturbed(), step.truth)
            allowed = self._widened(noise, tolerance.PERTURBATION_MARGIN)
            if errors.excess(allowed) <= 1:
                self._accept_widening(step.name, noise, allowed)
                return errors.l2
        raise ComparedTensors(step.name, step.got, step.truth).fault(errors, allowed, _DISAGREEMENT)

    def _differs_by_rounding(self, step: GraphStep) -> bool:
        if step.got.shape != step.truth.shape or step.truth.dtype.kind not in "iu":
            return False
        steps = np.abs(step.got.astype(np.int64) - step.truth)
        # Half of them would differ if it rounded down, whatever the precision.
        share = min(self._floor * _QUANTISATION_STEPS, 0.25)
        return bool(steps.max() <= 1 and steps.sum() <= math.ceil(steps.size * share))

    def _require_as_close(self, ours: ComparedTensors, unfused: ComparedTensors) -> float:
        """`unfused` is right operator by operator, so its error is what rounding does."""
        errors, noise = distance(ours.got, ours.truth), distance(unfused.got, unfused.truth)
        if errors.excess(self._allowed) <= 1:
            return errors.l2
        allowed = self._widened(noise, tolerance.REFERENCE_MARGIN)
        if math.isfinite(noise.l2) and errors.excess(allowed) > 1:
            raise ours.fault(errors, allowed, _OPTIMISED)
        self._accept_widening(ours.name, noise, allowed)
        return errors.l2

    def _widened(self, noise: Errors, margin: float) -> Errors:
        # Noise may happen to lie along the truth, so the bias is allowed as much as the norm.
        noise = replace(noise, bias=max(noise.bias, noise.l2))
        return tolerance.allowance(self._floor, Errors().at_least(noise, margin))

    def _accept_widening(self, name: str, noise: Errors, allowed: Errors) -> None:
        assert self._graph is not None
        if allowed.l2 > LARGEST_TOLERANCE:
            amount = f" by {percent(noise.l2)}" if math.isfinite(noise.l2) else ""
            raise DlbenchError(
                f"The graph is ill-conditioned on these inputs: rounding alone changes {name}"
                f"{amount}, so a wrong answer cannot be told from a right one.\n"
                f"{self._graph.advice}"
            )
        self._widest_allowed = max(self._widest_allowed, allowed.l2)
