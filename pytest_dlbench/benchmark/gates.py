"""Chooses the check that suits a callable, and takes it through its stages."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from pytest_dlbench.benchmark import memory_limits
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.gate import Gate
from pytest_dlbench.checks.model import survey
from pytest_dlbench.checks.model.checker import ModelGate
from pytest_dlbench.results.records import Check


@dataclass(frozen=True)
class Passed:
    """What a test's first phase leaves for its others."""

    check: Check | None
    first_calls: dict[str, float]


def is_model(case: Case, call: Call) -> bool:
    return survey.is_deep(case) if call.model is None else call.model


@dataclass(frozen=True)
class Gates:
    """Attributes:
    passes: Those that the test declares. They are checked together, whichever one is timed.
    own: Those for which no other test will call the timed callable.
    timed: Whether timing, and so a second check, will follow.
    full_check: False if another process has tried the kernel's drawn examples.
    """

    passes: Collection[str]
    own: Collection[str]
    seed: int
    timed: bool
    progress: Callable[[str], None]
    full_check: bool

    def admit(
        self, case: Case, call: Call, reference: Callable[..., Any] | None, earlier: Passed | None
    ) -> tuple[Gate | ModelGate, Passed]:
        """Raises `CheckFailed`. `earlier` is what another phase of the same test has shown."""
        if call.check and is_model(case, call):
            memory_limits.require_for_parameters(case)
            # One that refuses float64 is left to the kernel's check, which can do without.
            if found := survey.take(case, self.seed):
                return self._model(case, call, reference, earlier, found)
        gate = Gate(
            case, reference, self.own if earlier else self.passes, self.seed, call.output_dtype
        )
        if earlier or not call.check:
            return gate, earlier or Passed(None, gate.first.seconds)
        if not self.full_check:
            return gate, Passed(gate.verify_timed_shape(), gate.first.seconds)
        check = gate.verify(call.order, self.progress)
        # The timed phase gets this after its timing. A wrong gradient has to fail the others too.
        for phase in gate.first.phases:
            if not self.timed or (phase == "backward" and case.cell.phase != phase):
                gate.recheck_untimed(phase)
        return gate, Passed(check, gate.first.seconds)

    def _model(
        self,
        case: Case,
        call: Call,
        reference: Callable[..., Any] | None,
        earlier: Passed | None,
        found: survey.Survey,
    ) -> tuple[ModelGate, Passed]:
        roomy = memory_limits.for_activations(case, found, case.cell.phase)
        self.progress("making the first call")
        gate = ModelGate(
            case, found, reference, self.passes, self.own, self.seed, call.output_dtype
        )
        gate.check_first_calls()
        check = earlier.check if earlier else gate.verify(call.order, self.progress)
        if roomy and not earlier:
            gate.check_timed_shape()
        return gate, Passed(check, gate.first.seconds)

    def admit_rival(
        self, case: Case, call: Call, reference: Callable[..., Any]
    ) -> Gate | ModelGate:
        """A kernel's rival is checked at the timed shape only."""
        if call.check and is_model(case, call):
            return self.admit(case, call, reference, None)[0]
        gate = Gate(case, reference, self.own, self.seed, call.output_dtype)
        if call.check:
            gate.verify(drawn=False)
        return gate
