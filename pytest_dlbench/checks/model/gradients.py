"""The whole model's gradient in float64, against finite differences along one joint direction.

If they disagree, the same passes show where. Along a direction, a correct part hands on exactly as
much slope as it takes in, so the part whose books do not balance is the wrong one.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook, Tensor
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Passes, name_of, untouched
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Request, Values

# A large step crosses kinks, and a small one drowns in rounding. A real fault stays at every step.
_STEPS = (1e-8, 1e-9, 1e-7, 1e-10, 1e-6, 1e-5, 1e-4, 1e-3)
_BETWEEN = (1.3, 1.7, 2.3, 3.1)
_LEAST_TOLERANCE = 1e-3
# The part of a direction that lies along the gradient, in standard deviations of the rest.
_ALONG = 3
_MOST_WEIGHT = 64
# Noise repeats with this prime period, since drawing 100 million numbers takes longer than a pass.
_PERIOD = 65_537


class _Moved(Mapping[str, Array]):
    """Values a step along a direction, made one at a time: together they may be gigabytes."""

    def __init__(self, start: Values, direction: Values, step: float) -> None:
        self._start, self._direction, self._step = start, direction, step

    def __getitem__(self, name: str) -> Array:
        if name not in self._direction:
            return self._start[name]
        moved = np.array(self._direction[name], np.float64)
        moved *= self._step
        moved += self._start[name]
        return moved

    def __contains__(self, name: object) -> bool:
        return name in self._start

    def __iter__(self) -> Iterator[str]:
        return iter(self._start)

    def __len__(self) -> int:
        return len(self._start)


class ModelGradientCheck:
    def __init__(self, passes: Passes, given: Values, request: Request) -> None:
        self._passes, self._values, self._request = passes, given, request
        outcome = passes.run(passes.in_fp64, given, request)
        self.outputs, self.changed = outcome.outputs, set(outcome.changed)
        self._tracked = [n for n in outcome.outputs if n in outcome.tracked - request.constant]
        self._direction: dict[str, Array] = {}
        self._predicted: dict[str, float] = {}
        self._share = self._aim(outcome.gradients)

    def _aim(self, gradients: dict[str, Array]) -> float:
        """Give each tensor an equal share of the slope, so that none can hide. Returns it."""
        reach = {n: min(max(tolerance.rms(self._values[n]), 2**-6), 1.0) for n in gradients}
        norms = {name: tolerance.rms(g) * math.sqrt(g.size) for name, g in gradients.items()}
        if not all(map(math.isfinite, norms.values())):
            name = next(name for name, norm in norms.items() if not math.isfinite(norm))
            raise Discard(f"the gradient of {name} is not finite even in float64")
        says = {name: norms[name] * reach[name] for name in gradients}
        faint = 1e-9 * max(says.values(), default=0.0)
        usual = statistics.median([say for say in says.values() if say > faint] or [1.0])
        rng = values.generator(self._request.example.seed, "directions")
        for name in list(gradients):
            gradient = gradients.pop(name)
            noise = rng.standard_normal(min(gradient.size, _PERIOD), np.float32)
            step, weight = np.resize(noise, gradient.shape), reach[name]
            if says[name] > faint:
                along = math.copysign(_ALONG / norms[name], _dot(step, gradient))
                np.add(step, gradient * along, out=step, casting="same_kind")
                weight *= math.copysign(min(usual / says[name], _MOST_WEIGHT), along)
            step *= weight
            self._direction[name], self._predicted[name] = step, _dot(step, gradient)
        return _ALONG * usual

    def verify(self) -> dict[str, float]:
        """Raises `Fault`. Or returns, by source, the smallest error that would have shown."""
        case, predicted = self._passes.case, sum(self._predicted.values())
        # A backward pass meant for half precision may approximate even when it is run in float64.
        floor = max(_LEAST_TOLERANCE, FORMATS[case.cell.precision].floor / 4, case.tolerance)
        allowed, residuals = floor * self._share, {}
        for step in _STEPS:
            residuals[step] = self._slope(step) - predicted
            if abs(residuals[step]) <= allowed:
                break
        else:
            step, noise = self._steadiest(residuals, predicted)
            allowed += noise
            if not abs(residuals[step]) <= allowed:
                raise self._blame(step)
            allowed += abs(residuals[step])
        return {n: allowed / p for n, p in self._predicted.items() if p > 1e-6 * self._share}

    def _steadiest(self, residuals: dict[float, float], predicted: float) -> tuple[float, float]:
        """Code that rounds inside has no exact step. Returns the best, and its noise."""
        usable = sorted(s for s, r in residuals.items() if math.isfinite(r) and r != -predicted)
        # A tensor that is rounded to fp32 does not move at all in a tiny step. Those steps then
        # agree on an error that the larger ones do not have.
        if max(abs(residuals[1e-6]), abs(residuals[1e-5])) < abs(residuals[1e-9]) / 4:
            usable = [step for step in usable if step >= 1e-6]
        gaps = [(abs(residuals[a] - residuals[b]), a) for a, b in pairwise(usable)]
        gap, step = min(gaps, default=(0.0, _STEPS[0]))
        # Two steps can agree by chance.
        between = (self._slope(step * factor) - predicted for factor in _BETWEEN)
        spread = np.ptp([residuals[step], *filter(math.isfinite, between)])
        return step, max(4 * gap, 2 * float(spread))

    def _slope(self, step: float, watches: tuple[PartHook | None, ...] = (None, None)) -> float:
        request, passes = replace(self._request, sources=()), self._passes
        above, below = (
            passes.run(
                passes.in_fp64, _Moved(self._values, self._direction, at), request, watch
            ).outputs
            for at, watch in zip((step, -step), watches, strict=True)
        )
        if any(
            not above[n].shape == below[n].shape == self.outputs[n].shape for n in self._tracked
        ):
            return math.nan
        rises = (
            _dot(request.upstream(name, above[name].shape), above[name] - below[name])
            for name in self._tracked
        )
        return sum(rises) / (2 * step)

    def _blame(self, step: float) -> Fault:
        handed_on, unbalanced = self._books(step)
        # Where one part uses another's weights, both seem to be off by the same amount.
        own = {
            part: amount
            for part, amount in unbalanced.items()
            if not any(abs(amount + other) < abs(amount) / 1000 for other in unbalanced.values())
        }
        part = max(own, key=lambda part: abs(own[part]), default=None)
        size = abs(unbalanced[part]) / (abs(handed_on[part]) or self._share)
        return Fault(
            f"the backward pass of {name_of(part)} is wrong",
            f"in float64 it is {percent(size)} off finite differences",
            tensor=name_of(part),
            advice="If it is not meant to be the derivative, pass a model that is as reference=.",
        )

    def _books(self, step: float) -> tuple[dict[Part | None, float], dict[Part | None, float]]:
        """For each part, the slope that it hands on, and that less the slope that it takes in."""
        passes, adapter = self._passes, self._passes.case.adapter
        gradients: dict[Boundary, Array] = {}
        flows: dict[Boundary, float] = defaultdict(float)

        def keep(point: Boundary, tensor: Tensor) -> Tensor:
            gradients[point] = adapter.to_numpy(tensor)
            return tensor

        def weigher(sign: int) -> PartHook:
            def weigh(point: Boundary, tensor: Tensor) -> Tensor:
                array = np.nan_to_num(adapter.to_numpy(tensor), posinf=0, neginf=0)
                if point in gradients and gradients[point].shape == array.shape:
                    flows[point] += sign * _dot(gradients[point], array) / (2 * step)
                return adapter.copy(tensor)

            return BoundaryHook(passes.case, weigh, untouched)

        taps = BoundaryHook(passes.case, lambda _, tensor: adapter.copy(tensor), keep)
        passes.run(passes.in_fp64, self._values, self._request, taps)
        total = self._slope(step, (weigher(1), weigher(-1)))
        handed_on: dict[Part | None, float] = defaultdict(float, {None: total})
        unbalanced: dict[Part | None, float] = defaultdict(float, {None: total})
        for point, flow in flows.items():
            handed_on[point.part] += 0.0 if point.entering else flow
            unbalanced[point.before] += flow
            unbalanced[point.after] -= flow
        called = {point.part.name: point.part for point in flows}
        for source, predicted in self._predicted.items():
            # A part that is never called, such as an attention's projection, is its parent's work.
            owner = passes.owner(source)
            name = owner.name if owner else ""
            while name and name not in called:
                name = name.rpartition(".")[0]
            unbalanced[called.get(name) if owner else None] -= predicted
        return handed_on, unbalanced


def _dot(a: Array, b: Array) -> float:
    """In float64, without a float64 copy of either."""
    return float(np.einsum("i,i", a.reshape(-1), b.reshape(-1), dtype=np.float64))
