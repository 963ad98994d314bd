"""The kernel's first calls at the timed shape, which show what it returns and differentiates."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

from pytest_dlbench.adapter import FLOATS, is_out_of_memory
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, summary
from pytest_dlbench.checks.precision import FORMATS, coarsest
from pytest_dlbench.checks.request import Outcome, Request
from pytest_dlbench.checks.tensor_names import write_name
from pytest_dlbench.errors import CannotRun, DlbenchError

# Each try is a call that may have to be compiled.
_TRIED_ONE_BY_ONE = 8


class FirstCalls:
    """Attributes:
    outcomes: By phase.
    sources: What the check differentiates. It includes given tensors that have a gradient
        although the user did not ask for it; `timed_sources` does not.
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
        self._names: tuple[str, ...] = ()
        self._constant: frozenset[str] = frozenset()
        self.outcomes = self._first_outcomes()
        self.seconds = {p: o.seconds[p] for p, o in self.outcomes.items() if p in o.seconds}
        if "backward" in self.outcomes:
            self._settle_gradients()
        last = self.outcomes[self.phases[-1]]
        self._names = tuple(last.outputs)
        self.infos = last.infos
        self.overwritten = {name for o in self.outcomes.values() for name in o.changed}
        # An object that is set up once has no need of new tensors, but these still do.
        self.written = self.overwritten | case.arguments.inplace
        case.arguments.note_overwritten(self.overwritten | case.arguments.inplace)
        self.overwritten |= case.arguments.overwritten
        self.in_objects = last.in_objects
        for outcome in self.outcomes.values():
            _require_true_label(
                case, outcome, output_dtype or ("bf16" if case.kernel.mixed else None)
            )
        # A kept table is the same on every side, so it adds no rounding unless it is written to.
        pinned = [
            slot.dtype
            for slot in case.arguments.slots
            if slot.dtype and (not slot.is_kept or slot.name in self.overwritten)
        ]
        self.precision = coarsest(case.cell.precision, output_dtype or "fp64", *pinned)

    @property
    def has_backward(self) -> bool:
        return "backward" in self.seconds

    def request(self, example: Example, phase: str) -> Request:
        backward = phase == "backward"
        request = Request(
            example,
            self._case.cell.dtype,
            training=backward and not example.evaluation,
            record=backward,
            sources=self.sources if backward else (),
            outputs=self._names,
            constant=self._constant,
            seeded=self.seeded,
            upstream_scale=self._case.upstream_scale,
        )
        if example.evaluation and self.in_evaluation:
            reach = self.in_evaluation
            return replace(request, sources=reach.sources, constant=reach.constant)
        return request

    def _required(self) -> tuple[str, ...]:
        return self._case.differentiated

    def _first_outcomes(self) -> dict[str, Outcome]:
        """With the first choice of dtypes for the tensors in objects that the call accepts."""
        errors: list[Exception] = []
        for kept in _tables_to_keep(self._case):
            self._case.arguments.keep_dtypes(kept)
            self.sources = self.timed_sources = self._required()
            try:
                return {phase: self._call(phase) for phase in self.phases}
            except (Fault, CannotRun) as error:
                errors.append(error)
        raise errors[0]

    def _call(self, phase: str) -> Outcome:
        case = self._case
        with explaining(case, phase):
            return case.kernel.run(case.values(case.timed), self.request(case.timed, phase))

    def _settle_gradients(self) -> None:
        case, outcome = self._case, self.outcomes["backward"]
        if outcome.unknown_parameters:
            # Parameters that only the call itself revealed. Without them, both the check and the
            # timed backward pass would leave out their gradients.
            case.adopt(
                {f"#{index + 1}": leaf for index, leaf in enumerate(outcome.unknown_parameters)}
            )
            self.sources = self.timed_sources = self._required()
            outcome = self.outcomes["backward"] = self._call("backward")
            self.seconds |= {"backward": outcome.seconds["backward"]} if outcome.tracked else {}
        self._constant = self._state(outcome)
        if self._constant & outcome.tracked:
            outcome = self.outcomes["backward"] = self._call("backward")
        extra = [name for name in case.arguments.unasked if name not in self.sources]
        if extra:
            self.sources = (*self.timed_sources, *extra)
            try:
                wider = self._call("backward")
            except Fault:  # Such as batch norm, which refuses to differentiate its statistics.
                self.sources = self.timed_sources
            else:
                kept = [name for name in extra if name not in wider.missing | set(wider.changed)]
                self.sources = (*self.timed_sources, *kept)
                outcome = self.outcomes["backward"] = self._call("backward")
        if outcome.tracked:
            self._constant |= frozenset(outcome.outputs) - outcome.tracked

    def _state(self, outcome: Outcome) -> frozenset[str]:
        """Outputs in objects whose gradient leads only to earlier state, as a running mean's does.

        Such code stops the gradient on purpose, which finite differences would call a fault.
        """
        if not outcome.tracked - outcome.in_objects:
            return frozenset()
        renewed = {
            write_name(name) for name in self._case.arguments.unflagged if name in self.sources
        }
        return frozenset(
            outcome.outputs.keys() & ((outcome.in_objects - outcome.tracked) | renewed)
        )

    def hold_constant(self, names: Collection[str]) -> None:
        """From now on, no gradient flows back from these outputs."""
        self._constant |= frozenset(names)
        self.outcomes["backward"] = self._call("backward")

    def timed_request(self, example: Example, phase: str) -> Request:
        request = self.request(example, phase)
        return replace(request, sources=self.timed_sources) if request.sources else request


def _tables_to_keep(case: Case) -> list[frozenset[str]]:
    """Which tensors in objects may be meant to keep their dtypes, the likeliest choice first.

    fp32 is what a tensor has if nobody chose, so it is cast if the call allows. Any other dtype
    was chosen, and is kept if the call allows.
    """
    floats = [slot for slot in case.arguments.slots if slot.floating or slot.is_kept]
    tables = [
        slot
        for slot in floats
        if slot.is_held and not slot.flagged and slot.given_dtype != case.cell.dtype
    ]
    if len(tables) == len(floats) and not case.initial:
        return [frozenset()]  # Nothing else would have the test's precision.
    chosen = frozenset(slot.name for slot in tables if slot.given_dtype != "fp32")
    choices = [chosen, frozenset(), frozenset(slot.name for slot in tables)]
    if len(tables) <= _TRIED_ONE_BY_ONE:
        choices += [chosen ^ {slot.name} for slot in tables]
    return list(dict.fromkeys(choices))


@contextmanager
def explaining(case: Case, phase: str) -> Iterator[None]:
    """Around a call that has to work: turns what it raises into a fault, or a reason to skip."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DlbenchError | Fault | Discard) or is_out_of_memory(
            case.adapter, error
        ):
            raise
        cell = case.cell
        if cell.precision != "fp32" and case.adapter.classify(error) == "dtype":
            reason = f"{cell.framework} lacks a {cell.precision} kernel on {cell.device}"
            raise CannotRun(f"{reason} ({summary(error)[:120]})") from error
        raise raised(error, phase) from error


def raised(error: Exception, phase: str, advice: str = "") -> Fault:
    text = str(error)
    if "in-place" in text or "inplace" in text:
        advice = "If it overwrites an argument on purpose, declare that with inplace=."
    elif isinstance(error, NotImplementedError) and phase == "backward":
        advice = "If it has no gradient, declare phases=['forward'], or give check gradients=False."
    elif re.search(r"dtype|scalar type", text) and not advice:
        advice = "A tensor that it closes over is not cast. Pass that as an argument."
    fault = Fault("the call raised", summary(error).rstrip("."), advice=advice)
    fault.__cause__ = error
    return fault


def _require_true_label(case: Case, outcome: Outcome, output_dtype: str | None) -> None:
    """A result must not say bf16 or cuda0 of work that was done in fp32 or on the CPU."""
    cell = case.cell
    devices = {info.device for info in outcome.infos.values()}
    if devices and cell.device not in devices:
        raise DlbenchError(
            f"The test is labelled {cell.device}, but the call returned tensors on "
            f"{', '.join(sorted(devices))}. Leave the device to dlbench, or use dl_device.native."
        )
    # An object may keep a table or a statistic in any dtype.
    infos = [info for name, info in outcome.infos.items() if name not in outcome.in_objects]
    floats = [info for info in infos or outcome.infos.values() if info.dtype in FLOATS]
    follows = [s.shape(case.timed.sizes) for s in case.arguments.slots if s.dtype is None]
    follows += [array.shape for array in case.initial.values() if array.dtype.kind == "f"]
    if not follows and cell.dtype != "fp32" and all(info.dtype != cell.dtype for info in floats):
        raise DlbenchError(
            f"The test is labelled {cell.dtype}, but no argument, parameter or output is. "
            "Pass the tensors as arguments, so that dlbench can cast them."
        )
    largest = max((math.prod(shape) for shape in follows), default=0)
    some_match = any(info.dtype in (cell.dtype, output_dtype) for info in floats)
    for info in floats:
        # A loss or a statistic is often returned in a wider type than it was computed from.
        wider = FORMATS[info.dtype].epsilon < FORMATS[cell.dtype].epsilon
        reduced = bool(follows) and (math.prod(info.shape) * 2 <= largest or not info.shape)
        if info.dtype not in (cell.dtype, output_dtype) and not (wider and (some_match or reduced)):
            raise DlbenchError(
                f"The test is labelled {cell.dtype}, but the call returned {info.dtype}. Remove "
                f"the cast, or pass output_dtype={info.dtype!r} if it is part of the operator."
            )
