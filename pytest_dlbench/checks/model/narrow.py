"""Runs a model in float64, but for its narrow parts: those whose own code refuses that dtype.

Tensors are converted as they cross into and out of such code, and so are the weights that it reads.
The layers that it calls stay in float64, unless they are narrow too.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from pytest_dlbench.adapter import (
    FLOATS,
    Modules,
    Part,
    PartHook,
    SupportsAutograd,
    SupportsNarrowParts,
    Tensor,
    require,
)
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.implementation import Implementation

# Stands for the code that calls the outermost layers.
OUTSIDE = Part("", "function", frozenset())
# Each refusal costs a pass. Once so many parts of one kind have refused, the rest are not asked.
_REFUSALS_OF_A_KIND = 3


def map_floats(case: Case, held: Any, entering: bool, change: Callable[[Tensor], Tensor]) -> Any:
    """A part's arguments or result, with `change` applied to each floating-point tensor."""
    adapter = case.adapter
    changed: dict[int, Tensor] = {}

    def visit(path: str, leaf: Any) -> Any:
        if not (adapter.is_tensor(leaf) and adapter.describe(leaf).dtype in FLOATS):
            return leaf
        # A tensor that is passed twice stays one tensor.
        if id(leaf) not in changed:
            changed[id(leaf)] = change(leaf)
        return changed[id(leaf)]

    if not (case.arguments.changed or case.arguments.copied or case.fills_containers):
        return tree.replace(held, visit)
    return tree.replace_around_part(held, entering, visit)


@dataclass(frozen=True)
class Crossing:
    """The place at which one tensor enters or leaves a narrow part's own code.

    Attributes:
        index: Counts the crossings in the order of the forward pass.
        is_result: The part returns the tensor, as opposed to passing it to a layer.
    """

    index: int
    part: Part
    inward: bool
    is_result: bool


# Given a tensor in float64 at a crossing. Returns its stand-in.
CrossingHandler = Callable[[Crossing, Tensor], Tensor]


class Narrowing:
    """A `PartHook` for one pass in float64, which runs some parts' own code in other dtypes.

    Args:
        hook: Sees each part's arguments and results in float64.

    Attributes:
        weights: For each narrow part, the keys of the variables that its own code has read.
        has_returned: Whether the forward pass is over.
    """

    def __init__(
        self,
        case: Case,
        dtypes: Mapping[Part, str],
        hook: PartHook | None = None,
        on_crossing: CrossingHandler | None = None,
    ) -> None:
        self.weights: dict[Part, set[int]] = {}
        self._case = case
        self._adapter = require(case.adapter, SupportsNarrowParts)
        self._dtypes = dtypes
        self._hook = hook
        self._on_crossing = on_crossing
        self._count = 0
        self._callers = [OUTSIDE]
        self._last_callers: dict[Part, Part] = {}
        self.has_returned = False
        self._modules_of: dict[Part, Modules] = {}
        self._narrowed = ExitStack()

    @contextmanager
    def applied(self, model: Implementation) -> Iterator[Implementation]:
        """Around the pass. Gives the model to run."""
        self._modules_of = {part: modules for modules in model.modules for part in modules.parts}
        self._modules_of[OUTSIDE] = model.modules[0]

        def outermost(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._enter(OUTSIDE, (args, kwargs), are_arguments=True)
            result = self._leave(OUTSIDE, fn(*args, **kwargs), are_arguments=False)
            self.has_returned = True
            return result

        with self._adapter.with_narrow_parts(), self._narrowed:
            yield replace(model, around=outermost)

    def __call__(self, part: Part, entering: bool, held: Any) -> Any:
        caller = self._caller(part, entering)
        source, target = (caller, part) if entering else (part, caller)
        held = self._leave(source, held, are_arguments=entering)
        if self._hook:
            held = self._hook(part, entering, held)
        return self._enter(target, held, are_arguments=entering)

    def _caller(self, part: Part, entering: bool) -> Part:
        if self.has_returned:  # A checkpoint is computed again, without the calls that led to it.
            return self._last_callers.get(part, OUTSIDE)
        if entering:
            self._last_callers[part] = self._callers[-1]
            self._callers.append(part)
            return self._callers[-2]
        self._callers.pop()
        return self._callers[-1]

    def _leave(self, part: Part, held: Any, are_arguments: bool) -> Any:
        self._narrowed.close()
        if part not in self._dtypes:
            return held

        def widen(tensor: Tensor) -> Tensor:
            wide = self._adapter.converted(tensor, "fp64")
            return self._cross(wide, part, inward=False, is_result=not are_arguments)

        return map_floats(self._case, held, are_arguments, widen)

    def _enter(self, part: Part, held: Any, are_arguments: bool) -> Any:
        if part not in self._dtypes:
            return held
        dtype = self._dtypes[part]

        def narrow(tensor: Tensor) -> Tensor:
            if self._adapter.describe(tensor).dtype != "fp64":
                return tensor
            wide = self._cross(tensor, part, inward=True, is_result=False)
            return self._adapter.converted(wide, dtype)

        held = map_floats(self._case, held, are_arguments, narrow)
        on_read = self.weights.setdefault(part, set()).add
        modules = self._modules_of[part]
        self._narrowed.enter_context(self._adapter.narrowed(modules, part, dtype, on_read))
        return held

    def _cross(self, tensor: Tensor, part: Part, inward: bool, is_result: bool) -> Tensor:
        if self._on_crossing is None:
            return tensor
        self._count += 1
        return self._on_crossing(Crossing(self._count, part, inward, is_result), tensor)


class PartTracker(Narrowing):
    """Also follows whose own code is running, in the forward and the backward pass."""

    running = OUTSIDE

    def suspects(self) -> list[Part]:
        """The part that was running, and its callers.

        A gradient is not seen to leave a part whose inputs need none, so a caller may be to blame.
        """
        found = [self.running]
        while (caller := self._last_callers.get(found[-1], OUTSIDE)) not in found:
            found.append(caller)
        return found

    def _leave(self, part: Part, held: Any, are_arguments: bool) -> Any:
        adapter = require(self._case.adapter, SupportsAutograd)

        def on_gradient(gradient: Tensor) -> Tensor:
            self.running = part
            return gradient

        def tap(tensor: Tensor) -> Tensor:
            return adapter.tap(tensor, adapter.copy, on_gradient)

        held = super()._leave(part, held, are_arguments)
        return map_floats(self._case, held, are_arguments, tap)

    def _enter(self, part: Part, held: Any, are_arguments: bool) -> Any:
        self.running = part
        return super()._enter(part, held, are_arguments)


def find_narrow_parts(
    case: Case, model: Implementation, runs: Callable[[PartTracker], bool]
) -> dict[Part, str] | None:
    """The dtypes in which its parts let the model run, or None. `runs` tries one pass."""
    timed = "bf16" if case.cell.precision == "autocast" else case.cell.dtype
    dtypes = dict(case.narrow_parts)
    parts = [part for modules in model.modules for part in modules.parts]
    in_vain: set[Part] = set()
    while not runs(tracker := PartTracker(case, dtypes)):
        part = next((part for part in tracker.suspects() if part not in in_vain), None)
        if part is None:
            return None
        if part not in dtypes:
            dtypes[part] = "fp32"
            dtypes |= dict.fromkeys(_likely_to_refuse(parts, dtypes, part.kind), "fp32")
        elif dtypes[part] != timed:
            dtypes[part] = timed
        else:
            dtypes[part] = "fp32"
            in_vain.add(part)
    return dtypes


def _likely_to_refuse(parts: Sequence[Part], refused: Collection[Part], kind: str) -> list[Part]:
    if sum(part.kind == kind for part in refused) < _REFUSALS_OF_A_KIND:
        return []
    return [part for part in parts if part.kind == kind and part not in refused]
