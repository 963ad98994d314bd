"""Runs a model part by part, and shows what flows between the parts."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from pytest_dlbench.adapter import (
    Part,
    PartHook,
    SupportsAutograd,
    SupportsNarrowParts,
    Tensor,
    require,
    supports,
)
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.narrow import OUTSIDE, Narrowing, find_narrow_parts, map_floats
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.errors import CannotRun

T = TypeVar("T")


@dataclass(frozen=True)
class Boundary:
    """The place at which one tensor enters or leaves a part.

    Attributes:
        index: Counts the boundaries in the order in which the forward pass crosses them.
        parent: The part that called `part`, or None for the code outside all parts.
    """

    index: int
    part: Part
    parent: Part | None
    entering: bool

    @property
    def computed_by(self) -> Part | None:
        """The part whose own code computed the tensor."""
        return self.parent if self.entering else self.part

    @property
    def used_by(self) -> Part | None:
        """The part whose own code uses the tensor, and so computes its gradient."""
        return self.part if self.entering else self.parent


Handler = Callable[[Boundary, Tensor], Tensor]


class BoundaryHook:
    """A `PartHook` that puts each floating-point tensor, and its gradient, through a handler."""

    def __init__(self, case: Case, on_value: Handler, on_gradient: Handler) -> None:
        self._adapter = require(case.adapter, SupportsAutograd)
        self._on_value = on_value
        self._on_gradient = on_gradient
        self._case = case
        self._callers: list[Part | None] = [None]
        self._count = 0

    def __call__(self, part: Part, entering: bool, held: Any) -> Any:
        if entering:
            parent = self._callers[-1]
            self._callers.append(part)
        else:
            self._callers.pop()
            parent = self._callers[-1]

        def tap(tensor: Tensor) -> Tensor:
            return self._tap(tensor, Boundary(self._count, part, parent, entering))

        return map_floats(self._case, held, entering, tap)

    def _tap(self, tensor: Tensor, boundary: Boundary) -> Tensor:
        self._count += 1
        return self._adapter.tap(
            tensor, partial(self._on_value, boundary), partial(self._on_gradient, boundary)
        )


def name_of(part: Part | None) -> str:
    """A part as a message names it."""
    if part is None or part is OUTSIDE:
        return "the code around the layers"
    if not part.name:
        return f"the model's own code ({part.kind})"
    return f"layer {part.name} ({part.kind})"


class FoundNarrowParts(Fault):
    """A pass in float64 raised, and will not if it is made again."""


def again_if_narrowed(attempt: Callable[[], T]) -> T:
    """For what watches a pass in float64, and starts afresh each time."""
    while True:
        with suppress(FoundNarrowParts):
            return attempt()


class Passes:
    """Runs a model's forward and backward passes eagerly, so that a hook can watch its parts.

    Attributes:
        as_timed: The model at the timed precision, but never compiled.
        in_fp64: The same model in float64.
    """

    def __init__(self, case: Case) -> None:
        self.case = case
        self.as_timed = replace(case.kernel, mode=None)
        self.in_fp64 = replace(self.as_timed, dtype="fp64", under_test=False, widens_on_use=True)

    def request(self, example: Example, phase: str) -> Request:
        case = self.case
        backward = phase != "forward"
        return Request(
            example,
            case.cell.dtype,
            training=backward and not example.evaluation,
            record=backward,
            sources=case.differentiated if backward else (),
            upstream_scale=case.upstream_scale,
            state_only=True,
            sketches=case.sketches,
        )

    def run(
        self, model: Implementation, values: Values, request: Request, hook: PartHook | None = None
    ) -> Outcome:
        """In float64, parts that refuse it are found, and then run in a narrower dtype.

        A `hook` has seen half a pass by then, so its caller gets `FoundNarrowParts`.
        """
        case = self.case
        if model.dtype != "fp64" or not (
            model.modules and supports(case.adapter, SupportsNarrowParts)
        ):
            return self._run(model, values, request, hook)
        try:
            if not case.narrow_parts:
                return self._run(model, values, request, hook)
            return self.run_narrowed(
                model, values, request, Narrowing(case, case.narrow_parts, hook)
            )
        except Fault as fault:
            has_raised = fault.__cause__ is not None
            if not (has_raised and self._find_narrow_parts(model, values, request)):
                raise
            if hook:
                raise FoundNarrowParts(fault.claim, fault.detail) from fault.__cause__
        return self.run_narrowed(model, values, request, Narrowing(case, case.narrow_parts))

    def run_narrowed(
        self, model: Implementation, values: Values, request: Request, narrowing: Narrowing
    ) -> Outcome:
        with narrowing.applied(model) as narrowed:
            return self._run(narrowed, values, request, narrowing)

    def _find_narrow_parts(self, model: Implementation, values: Values, request: Request) -> bool:
        """After an error in float64. Returns whether narrower dtypes in more parts cure it."""

        def succeeds(run: Callable[[], object]) -> bool:
            try:
                run()
            except (Fault, CannotRun):
                return False
            return True

        def runs(narrowing: Narrowing) -> bool:
            return succeeds(partial(self.run_narrowed, model, values, request, narrowing))

        as_timed = replace(model, dtype=self.case.cell.dtype, widens_on_use=False)
        if not succeeds(partial(self._run, as_timed, values, request, None)):
            return False
        found = find_narrow_parts(self.case, model, runs)
        if found is None or found == self.case.narrow_parts:
            return False
        self.case.narrow_parts = found
        return True

    def _run(
        self, model: Implementation, values: Values, request: Request, hook: PartHook | None
    ) -> Outcome:
        phase = "backward" if request.sources else "forward"
        if model.jitter and not hook:
            hook = BoundaryHook(self.case, partial(self._jittered, model), lambda _, same: same)
        with explaining(self.case, phase), model.context(request.example), ExitStack() as stack:
            for modules in model.modules:
                stack.enter_context(modules.watched(hook or _unwatched, model.dtype))
            return model.execute(model.stage(values, request.example), request)

    def _jittered(self, model: Implementation, boundary: Boundary, tensor: Tensor) -> Tensor:
        copy = self.case.adapter.copy(tensor)
        if model.jitter and boundary.part.variables and not boundary.entering:
            return model.jitter(boundary.index, copy)
        return copy

    def owner(self, source: str) -> Part | None:
        """The part that holds a variable, or None if the source is not a part's variable."""
        return next(iter(self.owners(source)), None)

    def owners(self, source: str) -> list[Part]:
        """Every part that holds it. A tied weight has several."""
        key = next((v.key for name, v in self.as_timed.variables if name == source), None)
        return [part for part in self.case.parts if key in part.variables]


def _unwatched(part: Part, entering: bool, held: Any) -> Any:
    return held
