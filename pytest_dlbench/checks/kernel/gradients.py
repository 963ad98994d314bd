"""Checks gradients against finite differences, along a few directions instead of every axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array, is_out_of_memory
from pytest_dlbench.checks import examples, tolerance, values
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.kernel.comparison import missing_gradient
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.request import Values

Direction = Mapping[str, Array]

TIED_REGIMES = (examples.TIES, examples.WHOLE, examples.ZEROS)

_QUICK_STEP = 2.0**-26
_STEPS = {
    "fp64": [2.0**-k for k in range(3, 34, 2)],
    "fp32": [2.0**-k for k in range(3, 16, 2)],
    "fp16": [2.0**-k for k in range(1, 9)],
    "bf16": [2.0**-k for k in range(1, 7)],
}
_LARGEST_FULL_GRADIENT = 512


@dataclass(frozen=True)
class _Slope:
    """Attributes:
    residual: The finite difference less what the gradient predicts.
    uncertainty: How far curvature, kinks and rounding could have moved the finite difference.
    """

    measured: float
    residual: float
    uncertainty: float
    step: float


class KernelGradientCheck:
    """Finite differences of `trial.oracle.slopes`, held against the oracle's gradients."""

    def __init__(self, trial: Expectation) -> None:
        assert trial.oracle.slopes is not None
        self._trial, self._side = trial, trial.oracle.slopes
        self._request = (
            replace(trial.request, sources=()) if trial.request.order == 1 else trial.request
        )
        self._rng = values.generator(trial.request.example.seed, "directions")
        self._specs = {slot.name: slot.spec for slot in trial.case.arguments.slots}
        self._tied = trial.request.example.regime in TIED_REGIMES
        self._exact = trial.oracle.gradients.dtype == "fp64"
        # A backward pass meant for half precision may approximate even when it is run in float64.
        own = FORMATS[trial.oracle.gradients.dtype].floor
        self._floor = max(own, FORMATS[trial.precision].floor / 8, trial.case.tolerance)
        self._floor = max(self._floor, 0.01) if trial.extreme else self._floor
        self._point, self._gradients = trial.values, trial.outcome.gradients
        if self._exact and not self._tied and trial.case.cell.dtype != "fp32":
            # Half-precision values tie by accident. Step off the ties, and ask for gradients there.
            self._point = trial.moved(trial.nudges("dither", 2**-12))
            self._gradients = trial.oracle.gradients.run(self._point, trial.request).gradients
        self._centre = self._outputs(self._point)

    def verify(self) -> dict[str, float]:
        """Raises `Fault`. Or returns, by source, the smallest error that would have shown."""
        sources = [name for name, gradient in self._gradients.items() if gradient.size]
        if self._tied:
            self._verify(sources, self._keeping_ties(sources))
            return {}
        return self._bisect(sources)

    def _bisect(self, sources: Sequence[str]) -> dict[str, float]:
        if len(sources) == 1:
            power = math.inf
            if self._side.dtype in ("fp64", "fp32"):
                power = self._verify(sources, self._direction(sources, aligned=False))
            if power > 0.01:
                power = min(power, self._verify(sources, self._direction(sources, aligned=True)))
            return {sources[0]: power}
        # One joint direction vouches for all of them, unless it cannot, and then they are split.
        direction = self._direction(sources, aligned=False)
        if sources and self._quickly_agrees(sources, direction):
            return dict.fromkeys(sources, self._floor * 4)
        half = len(sources) // 2
        return {**self._bisect(sources[:half]), **self._bisect(sources[half:])} if sources else {}

    def _norm(self, source: str) -> float:
        """The length that errors in this gradient are measured against."""
        trial = self._trial
        name = trial.request.gradient_name(source)
        size = trial.scale(name)
        # The kernel's own word that a gradient vanishes earns it no allowance for cancellation.
        if max(trial.sizes[name], *trial.usual.get(name, [0])) <= 1e-10 * trial.gradient_size:
            size = 1e-4 * trial.gradient_size
        return size * math.sqrt(self._gradients[source].size)

    def _direction(self, sources: Sequence[str], aligned: bool) -> Direction:
        reach = {s: min(max(tolerance.rms(self._point[s]), 2**-6), 1.0) for s in sources}
        weakest = min((self._norm(s) * reach[s] for s in sources), default=1.0)
        direction = {}
        for source in sources:
            gradient = self._gradients[source]
            step = self._rng.standard_normal(gradient.shape)
            size = tolerance.rms(gradient)
            if size:
                # A part along the gradient, so that a wrong factor cannot cancel by chance.
                # Aligned, that part dominates, which lifts the signal above coarse rounding.
                along = 1.0 if aligned else min(1.0, 3 / math.sqrt(gradient.size))
                along *= np.sign(float(np.vdot(step, gradient))) or 1.0
                step = step / (4 if aligned else 1) + np.clip(gradient * (along / size), -3, 3)
            # Each tensor gets the same say in the sum, as far as steps of a sane size allow.
            weight = max(weakest / self._norm(source), reach[source] / 64)
            direction[source] = np.asarray(step * weight)
        return direction

    def _keeping_ties(self, sources: Sequence[str]) -> Direction:
        """Equal values move equally and zeros stay, so the function is smooth along it."""
        frequency, phase = self._rng.uniform(50, 500), self._rng.uniform(0, math.tau)
        points = {source: self._point[source].astype(np.float64) for source in sources}
        return {s: np.sign(x) * np.sin(frequency * np.abs(x) + phase) for s, x in points.items()}

    def _lengths(self, direction: Direction) -> list[float]:
        return [self._norm(source) * tolerance.rms(step) for source, step in direction.items()]

    def _quickly_agrees(self, sources: Sequence[str], direction: Direction) -> bool:
        if self._side.dtype != "fp64":
            return False
        slope = self._slope(direction, _QUICK_STEP, curvature=False)
        lengths = self._lengths(direction)
        allowed = self._floor * (max(lengths) if self._tied else min(lengths)) * 4
        # No change at all may only mean that the code rounds its inputs, which larger steps show.
        return bool(slope and slope.measured and abs(slope.residual) <= allowed)

    def _verify(self, sources: Sequence[str], direction: Direction) -> float:
        if not sources or self._quickly_agrees(sources, direction):
            return self._floor * 4
        slope = self._best_slope(direction)
        if slope is None:
            return math.inf
        length = math.hypot(*self._lengths(direction))
        predicted = abs(slope.measured - slope.residual)
        allowed = 2 * slope.uncertainty + self._floor * (4 * length + predicted)
        # A gradient that should vanish comes out as the rounding error of its terms.
        reach = math.hypot(*(float(np.linalg.norm(step)) for step in direction.values()))
        epsilon = FORMATS[self._trial.oracle.gradients.dtype].epsilon
        if abs(slope.measured) <= 2 * slope.uncertainty + predicted / 100:
            allowed += min(predicted, 16 * epsilon * self._trial.gradient_size * reach)
        if abs(slope.residual) <= allowed:
            true_zero = not slope.measured and not slope.residual
            return 0.0 if true_zero else (allowed + abs(slope.residual)) / (predicted or length)
        names = [self._trial.request.gradient_name(source) for source in sources]
        evidence = (
            (lambda: self._full_gradient(sources[0], slope.step))
            if len(sources) == 1
            else lambda: None
        )
        if len(sources) == 1 and sources[0] in self._trial.outcome.missing:
            fault = missing_gradient(names[0], self._gradients[sources[0]], None)
            fault.evidence = evidence
            raise fault
        size = abs(slope.measured) or predicted
        fault = Fault(
            f"{names[0] if len(names) == 1 else 'gradient of ' + ' or '.join(sources)} is wrong",
            beyond(abs(slope.residual) / size, allowed / size, " from finite differences"),
            tensor=names[0],
            evidence=evidence,
            # Code that rounds inside can look smooth by chance, and then seem slightly off.
            doubtful=abs(slope.residual) < max(16 * allowed, length / 100),
        )
        if not self._trial.oracle.has_reference:
            fault.advice = (
                "If it is not meant to be the derivative, pass another function as reference=."
            )
        raise fault

    def _best_slope(self, direction: Direction) -> _Slope | None:
        """Walk from large steps to small ones while the answer keeps getting sharper.

        Large steps suffer from curvature and kinks, and small ones from rounding. Past the best
        step the walk has to stop: code that rounds inside looks smooth again, and wrong, once a
        step is too small to change what is rounded.
        """
        best = previous = None
        for step in _STEPS[self._side.dtype]:
            slope = self._slope(direction, step, curvature=True)
            if slope and previous:
                spread = slope.uncertainty + abs(slope.residual - previous.residual)
                current = replace(slope, uncertainty=spread)
                if best is None:
                    best = current
                elif spread > 8 * best.uncertainty:
                    break
                elif spread <= best.uncertainty:
                    gap = abs(current.residual - best.residual)
                    best = current if gap <= 2 * (best.uncertainty + spread) else best
                if best.uncertainty < self._floor * min(self._lengths(direction)) / 4:
                    break
            previous = slope
        return best

    def _slope(self, direction: Direction, step: float, curvature: bool) -> _Slope | None:
        ends = [self._shifted(direction, sign * step) for sign in (1, -1)]
        above, below = map(self._outputs, ends)
        if above is None or below is None or self._centre is None:
            return None
        predicted = sum(
            float(np.vdot(self._gradients[name], np.nan_to_num(ends[0][name] - ends[1][name])))
            for name in direction
        )
        measured = uncertainty = 0.0
        for name, centre in self._centre.items():
            weights = self._request.upstream(name, centre.shape)
            measured += float(np.vdot(weights, above[name] - below[name]))
            if curvature:
                bend = above[name] + below[name] - 2 * centre
                rounding = FORMATS[self._side.dtype].epsilon * np.linalg.norm(weights * centre)
                uncertainty += float(np.abs(weights * bend).sum() + rounding)
        span = 2 * step
        slope = _Slope(measured / span, (measured - predicted) / span, uncertainty / span, step)
        return slope if math.isfinite(slope.residual + slope.uncertainty) else None

    def _shifted(self, direction: Direction, step: float) -> Values:
        """Rounded as the function will see them, so that the prediction uses the real step."""
        dtype, moved = self._side.dtype, {}
        for name, along in direction.items():
            point = rounded(self._point[name] + step * along, dtype)
            moved[name] = np.asarray(
                values.clipped(point, self._specs.get(name), dtype), np.float64
            )
        return {**self._point, **moved}

    def _outputs(self, point: Values) -> dict[str, Array] | None:
        trial = self._trial
        if point is trial.values and trial.oracle.outputs is self._side:
            outputs = trial.outcome.outputs
        else:
            try:
                outputs = self._side.run(point, self._request).outputs
            except Exception as error:
                if is_out_of_memory(trial.case.adapter, error):
                    raise
                return None
        known = trial.outcome.outputs
        if any(name not in outputs or outputs[name].shape != known[name].shape for name in known):
            return None
        return {
            name: trial.defined(name, outputs[name]).astype(np.float64, copy=False)
            for name, array in known.items()
            if array.dtype.kind == "f" and name not in self._request.constant
        }

    def _full_gradient(self, source: str, step: float) -> tuple[Array, Array] | None:
        """Element by element, which a shrunk example can afford."""
        gradient = self._gradients[source]
        if gradient.size > _LARGEST_FULL_GRADIENT:
            return None
        axes = np.eye(gradient.size).reshape(gradient.size, *gradient.shape)
        slopes = [self._slope({source: axis}, step, curvature=False) for axis in axes]
        numeric = [slope.measured if slope else math.nan for slope in slopes]
        return gradient, np.reshape(numeric, gradient.shape)
