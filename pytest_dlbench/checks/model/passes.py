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
        self._is_given_state = bool(case.arguments.changed or case.arguments.copied)
        self._callers: list[Part | None] = [None]
        self._count = 0

    def __call__(self, part: Part, entering: bool, held: Any) -> Any:
        if entering:
            parent = self._callers[-1]
            self._callers.append(part)
        else:
            self._callers.pop()
            parent = self._callers[-1]
        tapped: dict[int, Tensor] = {}

        def tap(path: str, leaf: Any) -> Any:
            if not self._is_float_tensor(leaf):
                return leaf
            # A tensor that is passed twice stays one tensor.
            if id(leaf) not in tapped:
                tapped[id(leaf)] = self._tap(leaf, Boundary(self._count, part, parent, entering))
            return tapped[id(leaf)]

        if not self._is_given_state:
            return tree.replace(held, tap)
        # A layer has to write into the very cache that the model was given, and not into a copy. So
        # only tuples and the dict of keyword arguments are rebuilt.
        keywords = held[-1] if entering and held and type(held[-1]) is dict else None
        return tree.replace(held, tap, lambda node: isinstance(node, tuple) or node is keywords)

    def _is_float_tensor(self, leaf: Any) -> bool:
        return self._adapter.is_tensor(leaf) and self._adapter.describe(leaf).dtype in FLOATS

    def _tap(self, tensor: Tensor, boundary: Boundary) -> Tensor:
        self._count += 1
        return self._adapter.tap(
            tensor, partial(self._on_value, boundary), partial(self._on_gradient, boundary)
        )


def name_of(part: Part | None) -> str:
    """A part as a message names it."""
    if part is None:
        return "the code around the layers"
    if not part.name:
        return f"the model's own code ({part.kind})"
    return f"layer {part.name} ({part.kind})"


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
        phase = "backward" if request.sources else "forward"
        with explaining(self.case, phase), model.context(request.example), ExitStack() as stack:
            for modules in model.modules:
                stack.enter_context(modules.watched(hook or _unwatched, model.dtype))
            return model.execute(model.stage(values, request.example), request)

    def owner(self, source: str) -> Part | None:
        """The part that holds a variable, or None if the source is not a part's variable."""
        key = next((v.key for name, v in self.as_timed.variables if name == source), None)
        return next((part for part in self.case.parts if key in part.variables), None)


def _unwatched(part: Part, entering: bool, held: Any) -> Any:
    return held
