"""The whole model's gradient in float64, against finite differences along one joint direction.

If they disagree, `blame` finds the part that is wrong.
"""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from pytest_dlbench.adapter import Array, PartHook
from pytest_dlbench.checks import finite_differences, tolerance
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.finite_differences import ALONG_GRADIENT, MOST_REWEIGHTING, Differences
from pytest_dlbench.checks.model.blame import Movement, PartFinder
from pytest_dlbench.checks.model.passes import Passes, name_of
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.sketches import Sketch
from pytest_dlbench.checks.stopped_gradients import HeldValues
from pytest_dlbench.checks.tolerance import dot_in_fp64

# A large step crosses kinks, and a small one drowns in rounding. A real fault stays at every step.
# For 20 conv-BN-ReLU blocks the error was 1e-1 at 1e-4, 4e-3 at 1e-6, 2e-7 at 1e-8 and 8e-6 at
# 1e-10, so the search starts at 1e-8.
_STEPS = (1e-8, 1e-9, 1e-7, 1e-10, 1e-6, 1e-5, 1e-4, 1e-3)
# A backward pass meant for half precision may approximate even when it is run in float64, by this
# share of that precision's floor. Empirical.
_APPROXIMATION = 1 / 4

# The constants of this block are empirical. They guard against rejecting a model that rounds to
# fp32 inside, like that of `test_a_model_that_rounds_inside_passes_unless_it_is_wrong`. A rounded
# tensor does not move at all in the tiny step, and does in the larger ones. That shows as an error
# that is `_ROUNDING_RATIO` times larger at the tiny step.
_TINY_STEP = 1e-9
_STEPS_THAT_MOVE_FP32 = (1e-6, 1e-5)
_ROUNDING_RATIO = 4
# Two steps can agree by chance, so these multiples of the best step are tried as well.
_STEP_MULTIPLES = (1.3, 1.7, 2.3, 3.1)
# The noise is the gap to the next step or the range over those multiples, each times its margin.
_GAP_MARGIN = 4
_RANGE_MARGIN = 2

# A tensor whose slope is this small beside the largest has a gradient of zero, up to rounding. One
# that is this small beside its intended share is left out of the power. Both are empirical.
_ZERO_SLOPE = 1e-9
_NO_SHARE = 1e-6
# A tensor that could not be given its share gets a second direction, if it could be further off
# than this unseen. Its slope is nearer to float64's rounding, so the steps are larger. A fault has
# to be the same at all of them, to within this share. All are empirical.
_GOOD_POWER = 0.01
_FAINT_STEPS = (1e-7, 1e-6, 1e-5)
_STEADY_RESIDUAL = 0.1
# Noise repeats with this prime period, since drawing 100 million numbers takes longer than a pass.
_NOISE_PERIOD = 65_537


def slope_floor(case: Case) -> float:
    """The relative error in a slope that is always allowed."""
    approximation = FORMATS[case.cell.precision].floor * _APPROXIMATION
    return max(tolerance.LEAST_SLOPE_TOLERANCE, approximation, case.tolerance)


class MovedValues(Mapping[str, Array]):
    """Values a step along a direction, made one at a time: together they may be gigabytes."""

    def __init__(
        self, start: Values, direction: Values, step: float, sketches: Mapping[str, Sketch]
    ) -> None:
        self._sketches = sketches
        self._start = start
        self._direction = direction
        self._step = step

    def __getitem__(self, name: str) -> Array:
        if name not in self._direction:
            return self._start[name]
        moved = np.array(self._direction[name], np.float64)
        moved *= self._step
        if sketch := self._sketches.get(name):
            return sketch.moved(self._start[name], moved * sketch.norm_ratio)
        moved += self._start[name]
        return moved

    def __contains__(self, name: object) -> bool:
        return name in self._start

    def __iter__(self) -> Iterator[str]:
        return iter(self._start)

    def __len__(self) -> int:
        return len(self._start)


class ModelGradientCheck:
    """Runs a model's backward pass in float64, and holds the gradient against finite differences.

    Attributes:
        outputs: The outputs of that pass.
        changed: The names of the state that it changed.
    """

    def __init__(
        self, passes: Passes, given: Values, request: Request, held: HeldValues | None = None
    ) -> None:
        """Raises `Discard` if a gradient is not finite. `held` is for a pass made earlier."""
        self._passes = passes
        self._values = given
        self._request = request
        self._held = held or HeldValues(passes.case.adapter)
        with self._held.recording():
            outcome = passes.run(passes.in_fp64, given, request)
        self.outputs = outcome.outputs
        self.changed = set(outcome.changed)
        self._tracked = [n for n in outcome.outputs if n in outcome.tracked - request.constant]
        self._direction: dict[str, Array] = {}
        self._predicted: dict[str, float] = {}
        self._rescale_sketches(outcome.gradients)
        self._share = self._choose_direction(outcome.gradients)

    def verify(self) -> dict[str, float]:
        """Return, by source, the smallest error that would have shown, or raise `Fault`."""
        passes = self._passes
        forward = replace(self._request, sources=())
        with passes.case.constants_held(lambda: passes.run(passes.in_fp64, self._values, forward)):
            return self._verified_powers()

    def _verified_powers(self) -> dict[str, float]:
        allowed = self._require_agreement()
        slopes = {n: s for n, s in self._predicted.items() if s > _NO_SHARE * self._share}
        powers = {source: allowed / slope for source, slope in slopes.items()}
        faint = {
            source: slope
            for source, slope in slopes.items()
            if slope < self._share and powers[source] > _GOOD_POWER
        }
        # Code that rounds inside has left noise, in which a faint slope would drown.
        if faint and allowed == slope_floor(self._passes.case) * self._share:
            powers |= self._verify_faint(faint)
        return powers

    def _verify_faint(self, slopes: Mapping[str, float]) -> dict[str, float]:
        """Move only the sources that could not be given their share, so that none is drowned."""
        self._share = max(min(slopes.values()), max(slopes.values()) / MOST_REWEIGHTING)
        factors = {source: min(self._share / slope, 1.0) for source, slope in slopes.items()}
        self._direction = {name: self._direction[name] * factors[name] for name in slopes}
        self._predicted = {name: slopes[name] * factors[name] for name in slopes}
        allowed = slope_floor(self._passes.case) * self._share
        residuals = []
        for step in _FAINT_STEPS:
            residuals.append(self._residual(step))
            if abs(residuals[-1]) <= allowed:
                return {source: allowed / slope for source, slope in self._predicted.items()}
        # Rounding, kinks and curvature change with the step. They only leave the power as it was.
        if np.ptp(residuals) < abs(residuals[0]) * _STEADY_RESIDUAL:
            raise self._fault(_FAINT_STEPS[0])
        return {}

    def _rescale_sketches(self, gradients: dict[str, Array]) -> None:
        """With the gradient's own norm, a sketch gets a direction that moves the weight as far."""
        for name in self._request.sketches.keys() & gradients.keys():
            gradients[name] *= self._request.sketches[name].norm_ratio

    def _choose_direction(self, gradients: dict[str, Array]) -> float:
        """Give each tensor an equal share of the slope, so that none can hide. Returns the share.

        This empties `gradients` as it goes, to keep one copy of the model's size in memory.
        """
        scales = {name: finite_differences.step_scale(self._values[name]) for name in gradients}
        norms = {name: tolerance.rms(g) * math.sqrt(g.size) for name, g in gradients.items()}
        for name, norm in norms.items():
            if not math.isfinite(norm):
                raise Discard(f"the gradient of {name} is not finite even in float64")
        slopes = {name: norms[name] * scales[name] for name in gradients}
        zero = _ZERO_SLOPE * max(slopes.values(), default=0.0)
        usual = statistics.median([slope for slope in slopes.values() if slope > zero] or [1.0])
        rng = finite_differences.direction_generator(self._request.example.seed)
        for name in list(gradients):
            gradient = gradients.pop(name)
            noise = rng.standard_normal(min(gradient.size, _NOISE_PERIOD), np.float32)
            step = np.resize(noise, gradient.shape)
            weight = scales[name]
            if slopes[name] > zero:
                # The part along the gradient takes the side that the noise leans to, and the weight
                # turns the sum uphill, so that no two tensors' slopes cancel.
                along = math.copysign(ALONG_GRADIENT / norms[name], dot_in_fp64(step, gradient))
                np.add(step, gradient * along, out=step, casting="same_kind")
                weight *= math.copysign(min(usual / slopes[name], MOST_REWEIGHTING), along)
            step *= weight
            self._direction[name] = step
            self._predicted[name] = dot_in_fp64(step, gradient)
        return ALONG_GRADIENT * usual

    def _require_agreement(self) -> float:
        """Return the error in the slope that would have gone unseen, or raise `Fault`."""
        allowed = slope_floor(self._passes.case) * self._share
        residuals = {}
        for step in _STEPS:
            residuals[step] = self._residual(step)
            if abs(residuals[step]) <= allowed:
                return allowed
        step, noise = self._steadiest_step(residuals)
        allowed += noise
        if not abs(residuals[step]) <= allowed:
            raise self._fault(step)
        return allowed + abs(residuals[step])

    def _steadiest_step(self, residuals: Mapping[float, float]) -> tuple[float, float]:
        """The best step for code that rounds inside, and so has no exact one, and its noise."""
        no_slope_at_all = -sum(self._predicted.values())
        usable = sorted(
            step
            for step, residual in residuals.items()
            if math.isfinite(residual) and residual != no_slope_at_all
        )
        # Tiny steps that move no rounded tensor agree with each other, on a wrong slope.
        at_larger_steps = max(abs(residuals[step]) for step in _STEPS_THAT_MOVE_FP32)
        if at_larger_steps < abs(residuals[_TINY_STEP]) / _ROUNDING_RATIO:
            usable = [step for step in usable if step >= min(_STEPS_THAT_MOVE_FP32)]
        gaps = [(abs(residuals[a] - residuals[b]), a) for a, b in pairwise(usable)]
        gap, step = min(gaps, default=(0.0, _STEPS[0]))
        nearby = [self._residual(step * multiple) for multiple in _STEP_MULTIPLES]
        spread = float(np.ptp([residuals[step], *filter(math.isfinite, nearby)]))
        return step, max(_GAP_MARGIN * gap, _RANGE_MARGIN * spread)

    def _residual(self, step: float) -> float:
        return self._slope(step) - sum(self._predicted.values())

    def _slope(self, step: float, hooks: Mapping[float, PartHook] | None = None) -> float:
        """The central difference of the loss. `hooks` watch the passes, by their signed step."""
        passes = self._passes
        request = replace(self._request, sources=())

        def outputs_at(signed_step: float) -> Values:
            moved = MovedValues(self._values, self._direction, signed_step, request.sketches)
            hook = hooks[signed_step] if hooks else None
            with self._held.holding():
                return passes.run(passes.in_fp64, moved, request, hook).outputs

        differences = Differences.of(outputs_at, step)
        shapes = {name: self.outputs[name].shape for name in self._tracked}
        if any(side[name].shape != shapes[name] for side in differences.sides for name in shapes):
            return math.nan
        rise = sum(
            dot_in_fp64(request.upstream(name, shape), differences.central(name))
            for name, shape in shapes.items()
        )
        return finite_differences.slope(rise, step)

    def _fault(self, step: float) -> Fault:
        movement = Movement(
            step, partial(self._slope, step), self._predict, self._predicted, self._held
        )
        wrong = PartFinder(self._passes, self._values, self._request, movement).wrong_part()
        error = abs(wrong.imbalance) / (abs(wrong.outflow) or self._share)
        return Fault(
            f"the backward pass of {name_of(wrong.part)} is wrong",
            f"in float64 it is {percent(error)} off finite differences",
            tensor=name_of(wrong.part),
            advice="If it is not meant to be the derivative, pass as reference= a model that "
            "computes it with other code. A copy does not count.",
        )

    def _predict(self, gradients: dict[str, Array]) -> dict[str, float]:
        """The slopes that other gradients of the same sources predict along the direction."""
        self._rescale_sketches(gradients)
        moved = self._direction.keys() & gradients.keys()
        return {name: dot_in_fp64(self._direction[name], gradients[name]) for name in moved}
