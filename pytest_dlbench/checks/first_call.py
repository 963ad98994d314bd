"""The kernel's first calls at the timed shape, which show what it returns and differentiates."""

from collections.abc import Collection
from dataclasses import replace

from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.labels import require_true_label, returned_dtype
from pytest_dlbench.checks.precision import coarsest
from pytest_dlbench.checks.request import Outcome, Request
from pytest_dlbench.checks.tensor_names import write_name
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.inputs import FP8_DTYPES

# With more tables than this, they are not tried one by one. Each try may have to be compiled.
_MOST_TABLES_TRIED_SINGLY = 8


class FirstCalls:
    """Makes the kernel's first calls, and holds what they showed.

    Attributes:
        outcomes, seconds: By phase.
        sources: What the check differentiates. It includes given tensors that have a gradient
            although the user did not ask for it; `timed_sources` does not.
        written: The tensors that a call overwrites, or is declared to.
        overwritten: The tensors that a call overwrites, or that lie in an object that it changes.
        in_objects: The outputs that were found in ordinary objects, returned or given.
        in_evaluation: Once it is known, what can be differentiated in evaluation mode.
        precision: The coarsest that the call is meant to involve, which sets the tolerance.
    """

    def __init__(self, case: Case, phases: Collection[str], output_dtype: str | None) -> None:
        self._case = case
        self.phases = [phase for phase in ("forward", "backward") if phase in phases]
        self.seeded = True
        self.in_evaluation: Request | None = None
        self.sources: tuple[str, ...] = ()
        self.timed_sources: tuple[str, ...] = ()
        self._output_names: tuple[str, ...] = ()
        self._constant: frozenset[str] = frozenset()

        self.outcomes = self._first_outcomes()
        self.seconds = {
            phase: outcome.seconds[phase]
            for phase, outcome in self.outcomes.items()
            if phase in outcome.seconds
        }
        if "backward" in self.outcomes:
            self._settle_gradients()
        last = self.outcomes[self.phases[-1]]
        self._output_names = tuple(last.outputs)
        self.infos = last.infos
        self.in_objects = last.in_objects

        changed = {name for outcome in self.outcomes.values() for name in outcome.changed}
        self.written = changed | case.arguments.inplace
        case.arguments.note_overwritten(self.written)
        self.overwritten = changed | case.arguments.overwritten

        case.stored_in_fp8 = self._stored_in_fp8()

        for outcome in self.outcomes.values():
            require_true_label(case, outcome, output_dtype)
        infos = [info for outcome in self.outcomes.values() for info in outcome.infos.values()]
        returned = returned_dtype(output_dtype, infos)
        self.precision = coarsest(case.cell.precision, returned, *self._own_dtypes())

    @property
    def has_backward(self) -> bool:
        return "backward" in self.seconds

    def request(self, example: Example, phase: str) -> Request:
        """What the check asks of the kernel and its reference on this example."""
        backward = phase == "backward"
        sources = tuple(name for name in self.sources if name not in example.frozen)
        request = Request(
            example,
            self._case.cell.dtype,
            training=backward and not example.evaluation,
            record=backward,
            sources=sources if backward else (),
            outputs=self._output_names,
            constant=self._constant,
            seeded=self.seeded,
            upstream_scale=self._case.upstream_scale,
            sketches=self._case.sketches,
        )
        if example.evaluation and self.in_evaluation:
            known = self.in_evaluation
            return replace(request, sources=known.sources, constant=known.constant)
        return request

    def timed_request(self, example: Example, phase: str) -> Request:
        """The same, for only those gradients that are timed."""
        request = self.request(example, phase)
        return replace(request, sources=self.timed_sources) if request.sources else request

    def overwritten_in_use(self, warmed_arguments: Collection[str]) -> set[str]:
        """The tensors that each call needs copies of, once these arguments are set up."""
        arguments = self._case.arguments
        if warmed_arguments and arguments.changed <= set(warmed_arguments):
            return {name for name in self.written if arguments.owner(name) not in warmed_arguments}
        return self.overwritten | arguments.inplace

    def hold_constant(self, names: Collection[str]) -> None:
        """From now on, no gradient flows back from these outputs."""
        self._constant |= frozenset(names)
        self._repeat_backward()

    def _stored_in_fp8(self) -> dict[str, str]:
        dtypes = {name: info.dtype for name, info in self.infos.items()}
        dtypes |= {write_name(slot.name): slot.dtype or "" for slot in self._case.arguments.slots}
        return {name: dtype for name, dtype in dtypes.items() if dtype in FP8_DTYPES}

    def _own_dtypes(self) -> list[str]:
        """The dtypes of the arguments that do not follow the test's precision."""
        # A kept table is the same for the reference, so it adds no rounding unless it is written.
        return [
            slot.dtype
            for slot in self._case.arguments.slots
            if slot.dtype and (not slot.is_kept or slot.name in self.overwritten)
        ]

    def _first_outcomes(self) -> dict[str, Outcome]:
        """Call each phase, with the first choice of dtypes for tables that the kernel accepts."""
        errors: list[Exception] = []
        for kept in _tables_to_keep(self._case):
            self._case.arguments.keep_dtypes(kept)
            self.sources = self.timed_sources = self._case.differentiated
            try:
                return {phase: self._call(phase) for phase in self.phases}
            except (Fault, CannotRun) as error:
                errors.append(error)
        raise errors[0]

    def _call(self, phase: str) -> Outcome:
        case = self._case
        with explaining(case, phase):
            return case.run_timed_values(self.request(case.timed, phase))

    def _repeat_backward(self) -> Outcome:
        """After a change to what is differentiated, replace the backward phase's outcome."""
        self.outcomes["backward"] = self._call("backward")
        return self.outcomes["backward"]

    def _settle_gradients(self) -> None:
        """Decide what is differentiated, and which outputs are held constant."""
        self._adopt_unknown_parameters()
        self._constant = self._state_outputs(self.outcomes["backward"])
        if self._constant & self.outcomes["backward"].tracked:
            self._repeat_backward()
        self._add_unasked_sources()
        outcome = self.outcomes["backward"]
        if outcome.tracked:
            self._constant |= frozenset(outcome.outputs) - outcome.tracked
        self._constant |= {name for name, info in outcome.infos.items() if info.dtype in FP8_DTYPES}

    def _adopt_unknown_parameters(self) -> None:
        """Without them, both the check and the timed pass would leave out their gradients."""
        unknown = self.outcomes["backward"].unknown_parameters
        if not unknown:
            return
        self._case.adopt({f"#{number}": leaf for number, leaf in enumerate(unknown, 1)})
        self.sources = self.timed_sources = self._case.differentiated
        outcome = self._repeat_backward()
        if outcome.tracked:
            self.seconds["backward"] = outcome.seconds["backward"]

    def _add_unasked_sources(self) -> None:
        """Also check the gradients that nobody asked for, where the kernel has them."""
        unasked = [name for name in self._case.arguments.unasked if name not in self.sources]
        if not unasked:
            return
        self.sources = (*self.timed_sources, *unasked)
        try:
            outcome = self._call("backward")
        except Fault:  # Such as batch norm, which refuses to differentiate its statistics.
            self.sources = self.timed_sources
            return
        unusable = outcome.missing | set(outcome.changed)
        self.sources = (*self.timed_sources, *(name for name in unasked if name not in unusable))
        self._repeat_backward()

    def _state_outputs(self, outcome: Outcome) -> frozenset[str]:
        """Outputs in objects whose gradient leads only to earlier state, as a running mean's does.

        Such code stops the gradient on purpose, which finite differences would call a fault.
        """
        if not outcome.tracked - outcome.in_objects:
            return frozenset()
        untracked = outcome.in_objects - outcome.tracked
        renewed = {
            write_name(name) for name in self._case.arguments.unflagged if name in self.sources
        }
        return frozenset(outcome.outputs.keys() & (untracked | renewed))


def _is_table(slot: Slot) -> bool:
    return slot.is_held and not (slot.flagged or slot.is_derived)


def _tables_to_keep(case: Case) -> list[frozenset[str]]:
    """Which tensors in objects may be meant to keep their dtypes, the likeliest choice first.

    fp32 is what a tensor has if nobody chose, so it is cast if the call allows. Any other dtype
    was chosen, and is kept if the call allows.
    """
    floats = [slot for slot in case.arguments.slots if slot.floating or slot.is_kept]
    tables = [slot for slot in floats if _is_table(slot) and slot.given_dtype != case.cell.dtype]
    if len(tables) == len(floats) and not case.initial:
        return [frozenset()]  # Nothing else would have the test's precision.
    chosen = frozenset(slot.name for slot in tables if slot.given_dtype != "fp32")
    choices = [chosen, frozenset(), frozenset(slot.name for slot in tables)]
    if len(tables) <= _MOST_TABLES_TRIED_SINGLY:
        choices += [chosen ^ {slot.name} for slot in tables]
    return list(dict.fromkeys(choices))
