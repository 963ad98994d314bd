"""Finds the part whose backward pass makes a model's gradient disagree with finite differences.

Along a direction, the slope that flows out of a correct part equals the slope that flows in through
its inputs and its weights. So a part at which they differ is a suspect. It may be innocent, since
slope also flows where no boundary sees it: into a returned cache, or out of another part's weight.
A backward pass through that part alone shows which. A part that is handed a detached tensor is
innocent too, and the blame goes back to the part that detached it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook, Tensor
from pytest_dlbench.checks import finite_differences, tolerance
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Handler, Passes
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.stopped_gradients import HeldValues
from pytest_dlbench.checks.tolerance import dot_in_fp64

# A part whose imbalance is under this share of the whole model's is no suspect. Empirical.
_LEAST_SHARE = 1e-3
# A value below this is a mask. It does not move, and would swamp the other terms of a sum.
_MASKED = -1e30


@dataclass(frozen=True)
class Movement:
    """A step along one direction, on which a model's gradient and finite differences disagree.

    Attributes:
        measure: The loss's finite difference. Hooks watch its two passes, by their signed step.
        predict: The slope that each source's gradient predicts. It may rescale them.
        predicted: That, for the model's own gradients.
        held: What stays still in every pass.
    """

    step: float
    measure: Callable[[Mapping[float, PartHook]], float]
    predict: Callable[[dict[str, Array]], dict[str, float]]
    predicted: Mapping[str, float]
    held: HeldValues


@dataclass(frozen=True)
class Balance:
    """The slope that flows out of a part, and that less the slope that flows in."""

    part: Part | None
    outflow: float
    imbalance: float


class _NotingHook(BoundaryHook):
    """Also notes, for each boundary, whether its tensor says that it wants a gradient."""

    def __init__(self, case: Case, on_value: Handler, on_gradient: Handler) -> None:
        super().__init__(case, on_value, on_gradient)
        self.wants_gradient: dict[Boundary, bool] = {}

    def _tap(self, tensor: Tensor, boundary: Boundary) -> Tensor:
        tapped = super()._tap(tensor, boundary)
        self.wants_gradient[boundary] = self._adapter.describe(tapped).wants_gradient
        return tapped


class PartFinder:
    """Holds the gradient at each boundary of a model in float64, and finds the wrong part."""

    def __init__(self, passes: Passes, given: Values, request: Request, movement: Movement) -> None:
        self._passes = passes
        self._adapter = passes.case.adapter
        self._values = given
        self._request = request
        self._movement = movement
        self._detached: list[Boundary] = []
        self._gradients, _ = self._backward(request, lambda _, gradient: gradient)

    def wrong_part(self) -> Balance:
        balances = self._balances()
        residual = sum(balance.imbalance for balance in balances)
        suspects = [b for b in balances if abs(b.imbalance) > _LEAST_SHARE * abs(residual)]
        # If one part is wrong, its imbalance is the whole model's.
        suspects.sort(key=lambda balance: abs(balance.imbalance - residual))
        for suspect in suspects:
            if suspect.part is not None:
                alone = replace(suspect, imbalance=suspect.outflow - self._inflow(suspect.part))
                # Together the wrong parts explain the residual, so one has at least this much.
                if abs(alone.imbalance) > abs(residual) / (len(suspects) + 1):
                    return replace(alone, part=self._origin(suspect.part, residual))
        return replace(balances[0], part=self._origin(None, residual), imbalance=residual)

    def _origin(self, part: Part | None, residual: float) -> Part | None:
        """The part that detached a tensor which this one uses, or else this one."""
        least = _LEAST_SHARE * abs(residual)
        slope = self._slope_with_still(None)
        for boundary in reversed(self._detached):
            if boundary.used_by is part and abs(self._slope_with_still(boundary) - slope) > least:
                part = boundary.computed_by
        return part

    def _slope_with_still(self, still: Boundary | None) -> float:
        """The loss's slope when the tensor at this boundary does not move."""
        step = self._movement.step
        first: dict[Boundary, Array] = {}

        def hold(boundary: Boundary, tensor: Tensor) -> Tensor:
            copy = self._adapter.copy(tensor)
            if boundary != still:
                return copy
            array = self._adapter.to_numpy(tensor)
            held = first.setdefault(boundary, array)
            return self._adapter.refill(copy, held) if held.shape == array.shape else copy

        case = self._passes.case
        hooks = {s: BoundaryHook(case, hold, lambda _, gradient: gradient) for s in (step, -step)}
        return self._movement.measure(hooks)

    def _balances(self) -> list[Balance]:
        """Each part's as the boundaries show it. The first is that of the code around them."""
        total, slopes = self._slopes(self._gradients)
        outflows: dict[Part | None, float] = defaultdict(float, {None: total})
        inflows: dict[Part | None, float] = defaultdict(float)
        for boundary, slope in slopes.items():
            outflows[boundary.computed_by] += slope
            inflows[boundary.used_by] += slope
        called = {boundary.part.name: boundary.part for boundary in slopes}
        for source, slope in self._movement.predicted.items():
            inflows[self._part_that_uses(source, called)] += slope
        parts = list(outflows | inflows)
        return [Balance(part, outflows[part], outflows[part] - inflows[part]) for part in parts]

    def _part_that_uses(self, source: str, called: Mapping[str, Part]) -> Part | None:
        """A part that is never called, such as an attention's projection, is its parent's work."""
        owner = self._passes.owner(source)
        if owner is None:
            return None
        name = owner.name
        while name and name not in called:
            name = name.rpartition(".")[0]
        return called.get(name)

    def _inflow(self, part: Part) -> float:
        """The slope of all that the part's own backward pass gives a gradient to."""

        def only_the_parts_own(boundary: Boundary, gradient: Tensor) -> Tensor:
            onward = np.zeros(self._adapter.describe(gradient).shape)
            if boundary.computed_by is part:
                onward = self._gradients.get(boundary, onward)
            return self._adapter.refill(self._adapter.copy(gradient), onward)

        no_loss = replace(self._request, upstream_scale=0.0, drawn={})
        at_boundaries, of_sources = self._backward(no_loss, only_the_parts_own)
        _, slopes = self._slopes(at_boundaries)
        return sum(slopes.values()) + sum(self._movement.predict(of_sources).values())

    def _backward(
        self, request: Request, onward: Callable[[Boundary, Tensor], Tensor]
    ) -> tuple[dict[Boundary, Array], dict[str, Array]]:
        """The gradients that reach the boundaries, unless they are zero, and the sources'."""
        passes = self._passes
        reached = {}

        def keep(boundary: Boundary, gradient: Tensor) -> Tensor:
            array = self._adapter.to_numpy(gradient)
            if array.any():
                reached[boundary] = array
            return onward(boundary, gradient)

        hook = _NotingHook(passes.case, lambda _, tensor: self._adapter.copy(tensor), keep)
        with self._movement.held.holding():
            gradients = passes.run(passes.in_fp64, self._values, request, hook).gradients
        if any(hook.wants_gradient.values()):  # In some frameworks no activation says so.
            self._detached = [b for b, wants in hook.wants_gradient.items() if not wants]
        return reached, gradients

    def _slopes(self, gradients: Mapping[Boundary, Array]) -> tuple[float, dict[Boundary, float]]:
        """The loss's slope, and at each boundary its gradient times its tensor's own slope."""
        step = self._movement.step
        slopes: dict[Boundary, float] = defaultdict(float)

        def hook(sign: int) -> PartHook:
            def add(boundary: Boundary, tensor: Tensor) -> Tensor:
                if boundary in gradients:
                    array = tolerance.finite_part(self._adapter.to_numpy(tensor))
                    array = np.where(array < _MASKED, 0, array)
                    if gradients[boundary].shape == array.shape:
                        rise = sign * dot_in_fp64(gradients[boundary], array)
                        slopes[boundary] += finite_differences.slope(rise, step)
                return self._adapter.copy(tensor)

            return BoundaryHook(self._passes.case, add, on_gradient=lambda _, gradient: gradient)

        return self._movement.measure({step: hook(1), -step: hook(-1)}), slopes
