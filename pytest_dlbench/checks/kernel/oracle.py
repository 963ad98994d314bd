"""Where the right answer comes from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Discard, summary
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.numpy_reference import NumPyReference
from pytest_dlbench.checks.precision import wider_first
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values


@dataclass(frozen=True)
class Oracle:
    """Attributes:
    outputs: Gives the right outputs.
    gradients: Gives the gradients to compare with, element by element.
    slopes: If those gradients are the kernel's own: the function whose finite differences
        have to vouch for them.
    rounded: The reference at the timed precision, whose own error sets the tolerance.
    """

    outputs: Evaluator
    gradients: Evaluator
    slopes: Evaluator | None
    rounded: Evaluator | None
    has_reference: bool

    def evaluate(self, values: Values, request: Request) -> Outcome:
        if request.order > 1:
            return self.gradients.run(values, request)
        if self.gradients is self.outputs or not request.sources:
            return self.outputs.run(values, request)
        own = self.gradients.run(values, request)
        outcome = self.outputs.run(values, replace(request, sources=()))
        return replace(outcome, gradients=own.gradients, missing=own.missing)

    def describe(self, backward: bool) -> str:
        side = self.outputs.side if isinstance(self.outputs, WithoutGradients) else self.outputs
        kind = "NumPy reference" if isinstance(side, NumPyReference) else "reference"
        text = f"{kind if self.has_reference else 'itself'} in {self.outputs.dtype}"
        return f"{text}, finite differences" if self.slopes and backward else text


class Oracles:
    """Works out, by trying, what a kernel and its reference accept."""

    def __init__(self, case: Case, reference: Callable[..., Any] | None) -> None:
        self._case = case
        self._reference = reference
        self._native: Implementation | None = None
        self.followed = set(case.trainable)
        if reference is not None:
            self._native, self.followed = case.native_reference(reference)

    def own(self, values: Values, request: Request) -> list[Oracle]:
        """The kernel itself in each dtype that it takes, widest first."""
        sides = [self._own_side(dtype) for dtype in wider_first(self._case.cell.dtype)]
        accepted = [side for side in sides[:-1] if self._try(side, values, request)[0]]
        return [Oracle(side, side, side, None, False) for side in (*accepted, sides[-1])]

    def best(
        self, values: Values, request: Request, kernel: Outcome, numpy: bool = False
    ) -> Oracle:
        """Raises `Discard` if the reference cannot be run on these values."""
        if self._native is None:
            return self.own(values, request)[0]
        side, outcome = self._working_reference(self._native, values, request, numpy)
        rounded = replace(side, dtype=self._case.cell.dtype)
        trainable, reached = set(self._case.trainable), set(outcome.gradients) - outcome.missing
        if isinstance(side, NumPyReference):
            self.followed = trainable if side.parameters is not None else set()
        else:
            self.followed |= trainable & reached
        unfollowed = (trainable & set(request.sources)) - kernel.missing - self.followed
        if not request.sources or (reached and not unfollowed):
            return Oracle(side, side, None, rounded, True)
        own, plain = self.own(values, request)[0].gradients, WithoutGradients(side)
        return Oracle(plain, own, own if unfollowed else plain, WithoutGradients(rounded), True)

    def takes_arrays(self, values: Values, request: Request) -> bool:
        """Whether the reference works as NumPy code."""
        if self._reference is None or self._case.adapter.is_module(self._reference):
            return False
        outcome, _ = self._try(self._case.numpy_reference(self._reference), values, request)
        return bool(outcome and outcome.outputs)

    def _working_reference(
        self, native: Implementation, values: Values, request: Request, numpy_only: bool
    ) -> tuple[Implementation | NumPyReference, Outcome]:
        numpy = self._case.numpy_reference(native.fn)
        natives = [replace(native, dtype=dtype) for dtype in wider_first(self._case.cell.dtype)]
        bare = replace(request, sources=(), record=False)
        attempts: list[tuple[Implementation | NumPyReference, Request]] = [(numpy, request)]
        if not (numpy_only or numpy.is_certain):
            # Recording comes first, since torch then refuses to let NumPy code use its tensors.
            attempts.insert(0, (natives[0], request))
            attempts += [(side, request) for side in natives[1:]]
            attempts += [(side, bare) for side in natives if request.record]
        errors = []
        for side, asked in attempts:
            outcome, error = self._try(side, values, asked)
            if outcome and outcome.outputs and (outcome.infos or side is numpy):
                return side, outcome
            errors += [error] if error else []
        if not errors:
            raise Discard("the reference returned no tensor", for_shape=True)
        raise Discard(f"the reference raised {summary(errors[0])}", for_shape=True) from errors[0]

    def _own_side(self, dtype: str) -> Implementation:
        return replace(self._case.kernel, dtype=dtype, under_test=False)

    def _try(
        self, side: Evaluator, values: Values, request: Request
    ) -> tuple[Outcome | None, Exception | None]:
        try:
            return side.run(values, request), None
        except Exception as error:
            if is_out_of_memory(self._case.adapter, error):
                raise
            return None, error


@dataclass(frozen=True)
class WithoutGradients:
    """A reference that gives outputs only, and may not even tolerate being recorded."""

    side: Evaluator

    @property
    def dtype(self) -> str:
        return self.side.dtype

    def run(self, values: Values, request: Request) -> Outcome:
        return self.side.run(values, replace(request, sources=(), record=False))
