"""What the two checkers of models share: the calls at the timed shape, and the record."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallChecker, CallCheckSettings
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault, percent
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.model.narrow import OUTSIDE
from pytest_dlbench.checks.model.passes import name_of
from pytest_dlbench.checks.model.reference import ModelReference
from pytest_dlbench.checks.model.shared_code import SharedCode
from pytest_dlbench.checks.model.survey import Survey
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import gradient_name
from pytest_dlbench.results.records import Check

# A loss's gradient is far smaller than a standard normal one, which can overflow fp16 on its way
# back through a deep network. A power of two adds no rounding.
_FP16_UPSTREAM_SCALE = 2**-5
_ADVICE = "Change the model or its inputs, or check its parts one by one"

# Raises `Fault` or `Discard` unless it is given the right answer.
Comparison = Callable[[Tensors], None]


class BaseModelChecker(CallChecker):
    """Compares the timed callable's answers at the timed shape: at first, and after timing.

    Unless it `recognises_answers`, `check_first_calls` comes next, and then `check`.
    """

    _survey: Survey

    def __init__(self, case: Case, settings: CallCheckSettings) -> None:
        self.case = case
        self._settings = settings
        self._seed = settings.seed
        self._reporter = FailureReporter(case.cell.precision, settings.seed)
        self._started = time.perf_counter()
        self._notes: list[str] = []
        self._example_count = 0
        if case.cell.dtype == "fp16":
            case.upstream_scale = _FP16_UPSTREAM_SCALE
        case.kernel = replace(case.kernel, reports_first_call=settings.timed)
        with self._comparing(case.timed):
            self.first = FirstCalls(case, settings.own_passes, settings.output_dtype)
        self._reference = ModelReference.of(case, settings.reference)
        self._shared = SharedCode()
        self._other_values = Example(case.timed.sizes, self._seed + 2)
        # By phase, the answer to those values, if an earlier process has checked it.
        self._recognised: dict[str, Tensors] = {}

    def recognises_answers(self) -> bool:
        """Whether the timed callable gives the very bits that an earlier process has checked.

        It is tried on other values too, since the timed weights may hide a fault, as zeros do.
        """
        digests = self._settings.digests
        if not digests.are_kept:
            return False
        case = self.case
        example = self._other_values
        are_known = []
        on_other_values = {}
        for phase in self.first.phases:
            first = self.first.timed_request(case.timed, phase).tensors(self.first.outcomes[phase])
            are_known.append(digests.recognise(f"first {phase}", first))
            with self._comparing(example, "as it is timed"), explaining(case, phase):
                given, request = self._as_timed(example, phase)
                on_other_values[phase] = request.tensors(case.kernel.run(given, request))
            are_known.append(digests.recognise(f"second {phase}", on_other_values[phase]))
        if not all(are_known):
            return False
        self.first.outcomes.clear()
        self._recognised = {p: got for p, got in on_other_values.items() if p == case.cell.phase}
        return True

    def check_first_calls(self, survey: Survey) -> None:
        self._survey = survey
        timed = self.case.timed
        for phase in self.first.phases:
            with self._comparing(timed, "as it is timed"):
                given, request = self._as_timed(timed, phase)
                compare = self._comparison_for(given, request)
                compare(request.tensors(self.first.outcomes.pop(phase)))

    def stage_for_timing(self, phase: str) -> StagedTensors:
        with self._comparing(self._other_values):
            given, request = self._as_timed(self._other_values, phase)
            compare = self._comparison_for(given, request, self._recognised.pop(phase, None))
            self._second_check = phase, given, request, compare
        self._timed_tensors = self.case.stage_timed_values()
        return self._timed_tensors

    def check_again(self) -> None:
        phase, given, request, compare = self._second_check
        kernel = self.case.kernel
        with self._comparing(request.example, "after timing"), explaining(self.case, phase):
            kernel.refill(self._timed_tensors, given)
            got = request.tensors(kernel.execute(self._timed_tensors, request))
            if not self._settings.digests.recognise(f"{phase} after timing", got):
                compare(got)

    def record_of_recognition(self) -> Check:
        return Check.of_recognised_answers(self._seed, time.perf_counter() - self._started)

    def with_own_notes(self, earlier: Check | None) -> Check | None:
        """Another phase's record, with what this phase's first calls have added."""
        if earlier is None:
            return None
        return replace(earlier, notes=list(dict.fromkeys([*earlier.notes, *self._notes])))

    @abstractmethod
    def _comparison_for(
        self, given: Values, request: Request, checked: Tensors | None = None
    ) -> Comparison:
        """What the timed callable's answer to these values is put through.

        `checked` is an answer to them that is known to be right.
        """

    @contextmanager
    def _comparing(self, example: Example, when: str = "") -> Iterator[None]:
        with self._reporter.comparing(example, when, _ADVICE):
            try:
                yield
            except Fault as fault:
                if any(gradient_name(name) in (fault.tensor or "") for name in self.case.sketches):
                    fault.evidence = lambda: None  # A sketch's elements are not the gradient's.
                raise

    def _as_timed(self, example: Example, phase: str) -> tuple[Values, Request]:
        request = replace(self.first.timed_request(example, phase), state_only=True)
        return self.case.values(example, self._seed), request

    def _require_first_order(self) -> None:
        if self._settings.order > 1:
            self._reporter.give_up("a model is checked to first order", "Pass model=False")

    @property
    def _has_real_reference(self) -> bool:
        return self._reference is not None and not self._shared.is_copy

    def _notes_on_narrow_parts(self) -> list[str]:
        names: dict[str, list[str]] = defaultdict(list)
        own = {OUTSIDE, *self.case.parts}
        for part, dtype in self.case.narrow_parts.items():
            if part in own:
                names[dtype].append(name_of(part))
        notes = [
            f"checked as kernels in {dtype}, since they refuse float64: {', '.join(parts)}"
            for dtype, parts in names.items()
        ]
        if unseen := self.case.unseen_in_narrow_parts:
            notes.append(
                "power is for a wrong scale: in half precision, another error in those parts' "
                f"gradients may go unseen up to {percent(unseen)} of the L2 norm"
            )
        has_other_evidence = self._has_real_reference or "backward" in self._settings.passes
        if self.case.cell.precision in names and not has_other_evidence:
            notes.append("with no reference and no gradient, nothing vouches for those parts")
        return notes

    def _record(
        self,
        against: list[str],
        regimes: list[str],
        worst_error: float = 0.0,
        power: float | None = None,
    ) -> Check:
        """`against` is what it was compared with, other than its reference."""
        if self._reference and self._has_real_reference:
            against = [self._reference.description, *against]
        notes = list(dict.fromkeys(self._notes))
        notes += self._notes_on_narrow_parts() + self._shared.notes
        if self.case.tolerance:
            notes.append(f"tolerance raised to {percent(self.case.tolerance)}")
        if not power:
            notes.append("no power: only outputs were checked")
        has_backward = "backward" in self._settings.passes
        sketched = len(self.case.sketches.keys() & self.case.trainable)
        if has_backward and sketched:
            notes.append(f"the gradients of {sketched} large weights were compared as sketches")
        return Check(
            against=", ".join(against),
            seed=self._seed,
            examples=self._example_count,
            discarded=0,
            regimes=list(dict.fromkeys(regimes)),
            layouts=[],
            refused=[],
            gradients=list(self.case.differentiated) if has_backward else [],
            order=1,
            worst_error=worst_error,
            power=power,
            seconds=time.perf_counter() - self._started,
            notes=notes,
        )
