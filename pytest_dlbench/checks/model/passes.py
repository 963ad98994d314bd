"""Runs a model part by part, and shows what flows between the parts."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_dlbench.adapter import FLOATS, Part, PartHook, SupportsAutograd, Tensor, require
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.call_errors import explaining
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.request import Outcome, Request, Values


@dataclass(frozen=True)
class Boundary:
    """A tensor that enters or leaves `part`, which `parent` called. None is outside all parts."""

    index: int
    part: Part
    parent: Part | None
    entering: bool

    @property
    def before(self) -> Part | None:
        """Whose own code computed the tensor."""
        return self.parent if self.entering else self.part

    @property
    def after(self) -> Part | None:
        """Whose own code uses the tensor, and so computes its gradient."""
        return self.part if self.entering else self.parent


Handler = Callable[[Boundary, Tensor], Tensor]


class BoundaryHook:
    """A `PartHook` that puts each floating-point tensor, and its gradient, through a handler."""

    def __init__(self, case: Case, on_value: Handler, on_gradient: Handler) -> None:
        self._adapter = require(case.adapter, SupportsAutograd)
        self._on_value, self._on_gradient = on_value, on_gradient
        self._is_given_state = bool(case.arguments.changed or case.arguments.copied)
        self._stack: list[Part | None] = [None]
        self._count = 0

    def __call__(self, part: Part, entering: bool, held: Any) -> Any:
        if not entering:
            self._stack.pop()
        adapter, parent, made = self._adapter, self._stack[-1], {}

        def tap(_: str, leaf: Any) -> Any:
            if not adapter.is_tensor(leaf) or adapter.describe(leaf).dtype not in FLOATS:
                return leaf
            if id(leaf) not in made:
                point = Boundary(self._count, part, parent, entering)
                self._count += 1
                handlers = partial(self._on_value, point), partial(self._on_gradient, point)
                made[id(leaf)] = adapter.tap(leaf, *handlers)
            return made[id(leaf)]

        if entering:
            self._stack.append(part)
        if not self._is_given_state:
            return tree.replace(held, tap)
        # A layer has to write into the very cache that the model was given, and not into a copy.
        keywords = held[-1] if entering and held and type(held[-1]) is dict else None
        return tree.replace(held, tap, lambda part: isinstance(part, tuple) or part is keywords)


def untouched(_: Boundary, tensor: Tensor) -> Tensor:
    return tensor


def name_of(part: Part | None) -> str:
    if part is None:
        return "the code around the layers"
    return (
        f"layer {part.name} ({part.kind})" if part.name else f"the model's own code ({part.kind})"
    )


class Passes:
    """The model, run part by part: `narrow` as timed, and `wide` in float64."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.as_timed = replace(case.kernel, mode=None)
        self.in_fp64 = replace(self.as_timed, dtype="fp64", under_test=False)

    def request(self, example: Example, phase: str) -> Request:
        case, backward = self.case, phase != "forward"
        return Request(
            example,
            case.cell.dtype,
            training=backward and not example.evaluation,
            record=backward,
            sources=case.differentiated if backward else (),
            upstream_scale=case.upstream_scale,
            state_only=True,
        )

    def run(
        self, side: Implementation, values: Values, request: Request, watch: PartHook | None = None
    ) -> Outcome:
        phase = "backward" if request.sources else "forward"
        with explaining(self.case, phase), side.context(request.example), ExitStack() as stack:
            for modules in side.modules:
                stack.enter_context(modules.watched(watch or _unwatched, side.dtype))
            return side.execute(side.stage(values, request.example), request)

    def owner(self, source: str) -> Part | None:
        """The part that holds a variable."""
        key = next((v.key for name, v in self.as_timed.variables if name == source), None)
        return next((part for part in self.case.parts if key in part.variables), None)


def _unwatched(part: Part, entering: bool, held: Any) -> Any:
    return held
