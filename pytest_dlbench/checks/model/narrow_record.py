"""What crosses into and out of a model's narrow parts in one backward pass."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook, SupportsAutograd, Tensor, require
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Discard
from pytest_dlbench.checks.model.narrow import Crossing, CrossingHandler, Narrowing
from pytest_dlbench.checks.model.passes import Passes, name_of
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.tolerance import dot_in_fp64

# A tensor that enters a narrow part, or the name of a weight that it reads.
Source = Crossing | str


@dataclass
class CrossingRecord:
    """The tensors that crossed in one backward pass, and the gradients of those that had any."""

    request: Request
    values: dict[Crossing, Array] = field(default_factory=dict)
    gradients: dict[Crossing, Array] = field(default_factory=dict)
    weights: dict[Part, list[str]] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)

    @classmethod
    def of(
        cls,
        passes: Passes,
        dtypes: Mapping[Part, str],
        given: Values,
        request: Request,
        hook: PartHook | None = None,
    ) -> "CrossingRecord":
        record = cls(request)
        adapter = require(passes.case.adapter, SupportsAutograd)

        def keep(kept: dict[Crossing, Array], crossing: Crossing, tensor: Tensor) -> Tensor:
            kept[crossing] = adapter.to_numpy(tensor)
            return adapter.copy(tensor)

        def tap(crossing: Crossing, tensor: Tensor) -> Tensor:
            on_value = partial(keep, record.values, crossing)
            return adapter.tap(tensor, on_value, partial(keep, record.gradients, crossing))

        narrowing = Narrowing(passes.case, dtypes, hook, tap)
        record.outcome = passes.run_narrowed(passes.in_fp64, given, request, narrowing)
        names = {v.key: name for name, v in passes.in_fp64.variables if name in request.sources}
        for part, keys in narrowing.weights.items():
            record.weights[part] = [name for key, name in names.items() if key in keys]
        return record

    @property
    def reached(self) -> set[Part]:
        """The parts that were given a gradient."""
        return {c.part for c, gradient in self.gradients.items() if not c.inward and gradient.any()}

    @property
    def cut_off(self) -> set[Crossing]:
        """What parts passed on without getting a gradient back, as for a mask or after a detach."""
        return {crossing for crossing in self.values.keys() - self.gradients if not crossing.inward}

    def sources_of(
        self, parts: Collection[Part], moved: Collection[Crossing]
    ) -> dict[Part, list[Source]]:
        """What each part should pass a gradient on to.

        `moved` are inputs that depend on the model's sources, whether or not they got a gradient.
        """
        sources: dict[Part, list[Source]] = {
            part: list(self.weights.get(part, ())) for part in parts
        }
        for crossing in self._inputs(moved):
            if crossing.part in sources:
                sources[crossing.part].append(crossing)
        return {part: own for part, own in sources.items() if own}

    def _inputs(self, moved: Collection[Crossing]) -> list[Crossing]:
        inputs = [c for c, array in self.values.items() if c.inward and array.size]
        return [crossing for crossing in inputs if crossing in self.gradients or crossing in moved]

    def value_at(self, crossing: Crossing, array: Array) -> Array:
        """What crossed in the place of `array`. Raises `Discard` if this pass went another way."""
        recorded = self.values.get(crossing)
        if recorded is None or recorded.shape != array.shape:
            raise Discard(f"{name_of(crossing.part)} takes another path after a small step")
        return recorded

    def rise(self, crossing: Crossing, array: Array) -> float:
        """What the loss gains, to first order, if `array` crosses in the place of the record."""
        change = tolerance.finite_part(array - self.value_at(crossing, array))
        return dot_in_fp64(self.gradients[crossing], change) if crossing in self.gradients else 0.0


def replacing(passes: Passes, change: Callable[[Crossing, Array], Array]) -> CrossingHandler:
    """Gives each tensor that crosses the values that `change` makes of its own."""
    adapter = require(passes.case.adapter, SupportsAutograd)

    def refilled(crossing: Crossing, tensor: Tensor) -> Tensor:
        return adapter.refill(adapter.copy(tensor), change(crossing, adapter.to_numpy(tensor)))

    def tap(crossing: Crossing, tensor: Tensor) -> Tensor:
        return adapter.tap(tensor, partial(refilled, crossing), lambda gradient: gradient)

    return tap


def movable(activations: Array) -> Array:
    """Zeros stay, since they may be at a kink or tied, unless there is nothing else."""
    return np.asarray((activations != 0) | (not activations.any()))


def name_of_source(source: Source) -> str:
    if isinstance(source, str):
        return source
    direction = "enters" if source.inward else "leaves"
    return f"tensor {source.index} that {direction} {name_of(source.part)}"
