"""Checks a kernel's gradients against finite differences, along a few directions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, is_out_of_memory
from pytest_dlbench.checks import examples, finite_differences, tolerance, values
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.finite_differences import MOST_REWEIGHTING, Differences
from pytest_dlbench.checks.kernel.comparison import missing_gradient
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.precision import FORMATS, coarsest, rounded
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.stopped_gradients import HeldValues
from pytest_dlbench.checks.tensor_names import gradient_name

Direction = Mapping[str, Array]

_TIED_REGIMES = (examples.TIES, examples.WHOLE, examples.ZEROS)

# The square root of float64's epsilon. It is tried first, and settles most examples in two calls.
_QUICK_STEP = 2.0**-26
# Otherwise these are tried in turn. The smallest in half precision is still some epsilons.
_STEPS = {
    "fp64": [2.0**-k for k in range(3, 34, 2)],
    "fp32": [2.0**-k for k in range(3, 16, 2)],
    "fp16": [2.0**-k for k in range(1, 9)],
    "bf16": [2.0**-k for k in range(1, 7)],
}
# The search for a step ends when the uncertainty has grown to this many times the least, or when
# it is below this share of the floor. Both are empirical.
_PAST_THE_BEST_STEP = 8
_PRECISE_ENOUGH = 1 / 4

# A backward pass meant for half precision may approximate even when it is run in float64, by this
# share of that precision's floor. Empirical.
_APPROXIMATION = 1 / 8
# The floor at extreme scales, where much correct code loses digits. Empirical.
_EXTREME_FLOOR = 0.01
# An error in the gradient moves the slope along a random direction by a normal amount. This many
# standard deviations of an error as large as the floor are allowed.
_DEVIATIONS = 4
# A finite difference may be off by this many times its estimated uncertainty. Empirical.
_UNCERTAINTY_MARGIN = 2
# If the measured slope is under this share of the predicted one, the gradient should vanish, and
# may be this many epsilons of its terms. Both are empirical.
_VANISHING_SLOPE = 100
_VANISHING_EPSILONS = 16
# Code that rounds inside can look smooth by chance, and then seem slightly off. An error counts at
# once only beyond this many tolerances, and beyond one part in so many of the slope's usual size.
# Both are empirical.
_DOUBTFUL_EXCESS = 16
_DOUBTFUL_ONE_IN = 100

# Half-precision values tie by accident. A relative step of a quarter of an fp16 epsilon parts them.
_OFF_THE_TIES = 2**-12
# If a random direction cannot show an error this small, an aligned one is tried too. Empirical.
_GOOD_POWER = 0.01
# A direction that keeps ties is a sine of the values. A frequency in this range makes the steps of
# unequal values as good as unrelated.
_FREQUENCIES = (50, 500)
# The evidence for a fault costs two calls for each element, so a larger gradient gets none.
_LARGEST_FULL_GRADIENT = 512


@dataclass(frozen=True)
class _Slope:
    """One finite difference, beside what the gradient predicts.

    Attributes:
        residual: The measured slope less the predicted one.
        uncertainty: How far curvature, kinks and rounding could have moved the measured slope.
    """

    measured: float
    residual: float
    uncertainty: float
    step: float

    @property
    def predicted_size(self) -> float:
        return abs(self.measured - self.residual)


class KernelGradientCheck:
    """Holds the oracle's gradients against finite differences of `oracle.differenced`."""

    def __init__(self, expected: Expectation) -> None:
        oracle = expected.oracle
        assert oracle.differenced is not None
        self._expected = expected
        self._function = oracle.differenced
        self._request = expected.request
        if expected.request.order == 1:
            self._request = replace(expected.request, sources=())
        self._rng = finite_differences.direction_generator(expected.example.seed)
        self._specs = {slot.name: slot.spec for slot in expected.case.arguments.slots}
        self._has_ties = expected.example.regime in _TIED_REGIMES
        self._floor = _floor(expected)
        self._point = expected.values
        self._gradients = expected.outcome.gradients
        # No step is taken from an element with an infinite gradient, since it may leave the domain.
        self._poles = {
            source: expected.undefined[name]
            for name, source in expected.gradient_sources.items()
            if name in expected.undefined
        }
        request = _without_infinite_outputs(expected)
        may_tie_by_accident = expected.case.cell.dtype != "fp32" and not self._has_ties
        if may_tie_by_accident and oracle.gradients.dtype == "fp64":
            dither = expected.perturbation("dither", _OFF_THE_TIES)
            self._point = expected.moved(self._without_poles(dither))
        if self._point is not expected.values or request is not expected.request:
            self._gradients = oracle.gradients.run(self._point, request).gradients
        self._gradients = self._without_poles(self._gradients)
        self._held = HeldValues(expected.case.adapter)
        self._centre = self._outputs(self._point)

    def _without_poles(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {
            source: np.where(self._poles[source], 0, array) if source in self._poles else array
            for source, array in arrays.items()
        }

    def _dtype_of(self, output: str) -> str:
        """Code may return a narrower dtype than it is run in, and then rounds to that."""
        info = self._expected.outcome.infos.get(output)
        return coarsest(self._function.dtype, info.dtype if info else "fp64")

    def verify(self) -> dict[str, float]:
        """Return, by source, the smallest error that would have shown, or raise `Fault`."""
        try:
            return self._verify_all()
        except Fault:
            # Few kernels stop a gradient, so only one that has failed is watched for that.
            with self._held.recording():
                self._function.run(self._point, self._request)
            if not self._held.found:
                raise
        return self._verify_all()

    def _verify_all(self) -> dict[str, float]:
        sources = [name for name, gradient in self._gradients.items() if gradient.size]
        if not sources:
            return {}
        # For the example's own values, `_outputs` would run nothing.
        with self._expected.case.constants_held(partial(self._outputs, dict(self._point))):
            if self._has_ties:
                self._verify_along(self._direction_that_keeps_ties(sources))
                return {}
            return self._verify_together(sources)

    def _verify_together(self, sources: Sequence[str]) -> dict[str, float]:
        """One joint direction confirms all the sources. If it cannot, they are split in two."""
        if len(sources) == 1:
            return {sources[0]: self._verify_alone(sources[0])}
        if self._quickly_agrees(self._random_direction(sources, aligned=False)):
            return dict.fromkeys(sources, self._floor * _DEVIATIONS)
        half = len(sources) // 2
        return self._verify_together(sources[:half]) | self._verify_together(sources[half:])

    def _verify_alone(self, source: str) -> float:
        power = math.inf
        if self._function.dtype in ("fp64", "fp32"):
            power = self._verify_along(self._random_direction([source], aligned=False))
        if power > _GOOD_POWER:
            power = min(power, self._verify_along(self._random_direction([source], aligned=True)))
        return power

    def _verify_along(self, direction: Direction) -> float:
        """Return the smallest relative error that this direction would show, or raise `Fault`."""
        if self._quickly_agrees(direction):
            return self._floor * _DEVIATIONS
        slope = self._best_slope(direction)
        if slope is None:
            return math.inf
        usual = math.hypot(*self._usual_slopes(direction))
        allowed = self._allowed_residual(direction, slope, usual)
        if not abs(slope.residual) <= allowed:
            raise self._fault(list(direction), slope, allowed, usual)
        if slope.measured == 0 and slope.residual == 0:
            return 0.0
        return (allowed + abs(slope.residual)) / (slope.predicted_size or usual)

    def _quickly_agrees(self, direction: Direction) -> bool:
        if self._function.dtype != "fp64":
            return False
        slope = self._slope(direction, _QUICK_STEP, with_uncertainty=False)
        # No change at all may only mean that the code rounds its inputs, which larger steps show.
        if slope is None or slope.measured == 0:
            return False
        usual_slopes = self._usual_slopes(direction)
        usual = max(usual_slopes) if self._has_ties else min(usual_slopes)
        return abs(slope.residual) <= self._floor * usual * _DEVIATIONS

    def _allowed_residual(self, direction: Direction, slope: _Slope, usual: float) -> float:
        uncertainty = _UNCERTAINTY_MARGIN * slope.uncertainty
        predicted = slope.predicted_size
        allowed = uncertainty + self._floor * (_DEVIATIONS * usual + predicted)
        if abs(slope.measured) <= uncertainty + predicted / _VANISHING_SLOPE:
            # A gradient that should vanish comes out as the rounding error of its terms.
            epsilon = FORMATS[self._expected.oracle.gradients.dtype].epsilon
            length = math.hypot(*(tolerance.norm(step) for step in direction.values()))
            rounding = _VANISHING_EPSILONS * epsilon * self._expected.gradient_size * length
            allowed += min(predicted, rounding)
        return allowed

    # Directions

    def _random_direction(self, sources: Sequence[str], aligned: bool) -> Direction:
        """Each source adds as much to the slope as the others, as far as sane steps allow."""
        scales = {source: finite_differences.step_scale(self._point[source]) for source in sources}
        weakest = min(self._gradient_norm(source) * scales[source] for source in sources)
        direction = {}
        for source in sources:
            weight = max(weakest / self._gradient_norm(source), scales[source] / MOST_REWEIGHTING)
            step = finite_differences.random_step(self._gradients[source], self._rng, aligned)
            direction[source] = np.asarray(step * weight)
        return direction

    def _direction_that_keeps_ties(self, sources: Sequence[str]) -> Direction:
        """Equal values move equally and zeros stay, so the function is smooth along it."""
        frequency = self._rng.uniform(*_FREQUENCIES)
        phase = self._rng.uniform(0, math.tau)
        points = {source: self._point[source].astype(np.float64) for source in sources}
        return {s: np.sign(x) * np.sin(frequency * np.abs(x) + phase) for s, x in points.items()}

    def _gradient_norm(self, source: str) -> float:
        """The L2 norm that errors in this gradient are measured against."""
        expected = self._expected
        name = expected.request.gradient_name(source)
        scale = expected.scale(name)
        largest_seen = max(expected.sizes[name], *expected.usual.get(name, [0]))
        # The kernel's own word that a gradient vanishes earns it no allowance for cancellation.
        if largest_seen <= tolerance.CANCELLED_IN_FP64 * expected.gradient_size:
            scale = tolerance.VANISHING_GRADIENT * expected.gradient_size
        return scale * math.sqrt(self._gradients[source].size)

    def _usual_slopes(self, direction: Direction) -> list[float]:
        """For each source, the standard deviation of its slope along a random step of this size."""
        return [self._gradient_norm(s) * tolerance.rms(step) for s, step in direction.items()]

    # Slopes

    def _best_slope(self, direction: Direction) -> _Slope | None:
        """Go from large steps to small ones while the answer keeps getting more certain.

        Large steps suffer from curvature and kinks, and small ones from rounding. Past the best
        step the search has to stop: code that rounds inside looks smooth again, and wrong, once a
        step is too small to change what is rounded.
        """
        precise_enough = self._floor * min(self._usual_slopes(direction)) * _PRECISE_ENOUGH
        best = previous = None
        dtype = coarsest(self._function.dtype, *map(self._dtype_of, self._centre or ()))
        for step in _STEPS.get(dtype, _STEPS["bf16"]):
            slope = self._slope(direction, step, with_uncertainty=True)
            if slope and previous:
                # How far two steps disagree adds to the uncertainty.
                uncertainty = slope.uncertainty + abs(slope.residual - previous.residual)
                current = replace(slope, uncertainty=uncertainty)
                if best and uncertainty > _PAST_THE_BEST_STEP * best.uncertainty:
                    break
                if best is None or _improves_on(current, best):
                    best = current
                if best.uncertainty < precise_enough:
                    break
            previous = slope
        return best

    def _slope(self, direction: Direction, step: float, with_uncertainty: bool) -> _Slope | None:
        """The central difference at this step, or None if the function gives no finite one."""
        upper, lower = finite_differences.either_side(partial(self._moved, direction), step)
        above = self._outputs(upper)
        below = self._outputs(lower)
        if above is None or below is None or self._centre is None:
            return None
        predicted = sum(
            tolerance.dot(self._gradients[source], np.nan_to_num(upper[source] - lower[source]))
            for source in direction
        )
        differences = Differences(above, below)
        measured = uncertainty = 0.0
        for name, centre in self._centre.items():
            upstream = self._request.upstream(name, centre.shape)
            measured += tolerance.dot(upstream, differences.central(name))
            if with_uncertainty:
                curvature = tolerance.abs_sum(upstream * differences.second(name, centre))
                epsilon = FORMATS[self._dtype_of(name)].epsilon
                uncertainty += curvature + epsilon * tolerance.norm(upstream * centre)
        slope = _Slope(
            measured=finite_differences.slope(measured, step),
            residual=finite_differences.slope(measured - predicted, step),
            uncertainty=finite_differences.slope(uncertainty, step),
            step=step,
        )
        return slope if math.isfinite(slope.residual + slope.uncertainty) else None

    def _moved(self, direction: Direction, step: float) -> Values:
        """The point, rounded as the function will see it, so the prediction uses the real step."""
        dtype = self._function.dtype
        moved = dict(self._point)
        for source, along in self._without_poles(direction).items():
            array = rounded(self._point[source] + step * along, dtype)
            array = values.clipped(array, self._specs.get(source), dtype)
            moved[source] = np.asarray(array, np.float64)
        return moved

    def _outputs(self, point: Values) -> dict[str, Array] | None:
        """The differentiable outputs in float64, or None if the function refuses this point."""
        expected = self._expected
        known = expected.outcome.outputs
        outputs = known
        if point is not expected.values or self._function is not expected.oracle.outputs:
            try:
                with self._held.holding():
                    outputs = self._function.run(point, self._request).outputs
            except Exception as error:
                if is_out_of_memory(expected.case.adapter, error):
                    raise
                return None
        if any(name not in outputs or outputs[name].shape != known[name].shape for name in known):
            return None
        return {
            name: expected.where_defined(name, outputs[name]).astype(np.float64, copy=False)
            for name, array in known.items()
            if tolerance.is_float(array) and name not in self._request.constant
        }

    # Faults

    def _fault(self, sources: Sequence[str], slope: _Slope, allowed: float, usual: float) -> Fault:
        expected = self._expected
        first = sources[0]
        name = expected.request.gradient_name(first)
        error = abs(slope.residual)
        if len(sources) == 1 and first in expected.outcome.missing:
            fault = missing_gradient(name, self._gradients[first], None)
        else:
            subject = name if len(sources) == 1 else gradient_name(" or ".join(sources))
            size = abs(slope.measured) or slope.predicted_size
            fault = Fault(
                f"{subject} is wrong",
                beyond(error / size, allowed / size, " from finite differences"),
                tensor=name,
                doubtful=error < max(_DOUBTFUL_EXCESS * allowed, usual / _DOUBTFUL_ONE_IN),
            )
            if not expected.oracle.has_reference:
                fault.advice = (
                    "If it is not meant to be the derivative, pass another function as reference=."
                )
        if len(sources) == 1:
            fault.evidence = partial(self._full_gradient, first, slope.step)
        return fault

    def _full_gradient(self, source: str, step: float) -> tuple[Array, Array] | None:
        """The gradient and its finite differences by element, which a shrunk example can afford."""
        gradient = self._gradients[source]
        if gradient.size > _LARGEST_FULL_GRADIENT:
            return None
        axes = np.eye(gradient.size).reshape(gradient.size, *gradient.shape)
        slopes = [self._slope({source: axis}, step, with_uncertainty=False) for axis in axes]
        measured = [slope.measured if slope else math.nan for slope in slopes]
        return gradient, np.reshape(measured, gradient.shape)


def _without_infinite_outputs(expected: Expectation) -> Request:
    """A masked score has no slope, though an additive mask passes its gradient on."""
    request = expected.request
    masked = {name: a for name, a in expected.outcome.outputs.items() if name in expected.undefined}
    if not masked:
        return request
    drawn = dict(request.drawn)
    for name, array in masked.items():
        drawn[name, array.shape] = expected.where_defined(name, request.upstream(name, array.shape))
    return replace(request, drawn=drawn)


def _floor(expected: Expectation) -> float:
    """The relative error in a gradient that is always allowed."""
    floor = max(
        FORMATS[expected.oracle.gradients.dtype].floor,
        FORMATS[expected.precision].floor * _APPROXIMATION,
        expected.case.tolerance,
    )
    return max(floor, _EXTREME_FLOOR) if expected.is_extreme else floor


def _improves_on(slope: _Slope, best: _Slope) -> bool:
    """Whether a slope is at least as certain as the best so far, and consistent with it."""
    gap = abs(slope.residual - best.residual)
    consistent = gap <= _UNCERTAINTY_MARGIN * (best.uncertainty + slope.uncertainty)
    return slope.uncertainty <= best.uncertainty and consistent
