"""What can be shown of compiled code that draws other random numbers than the eager model.

`agreement` compares every element of a second compilation, which draws the eager model's numbers.
That leaves the way in which the timed code draws its own. Its outputs have to have the eager
model's distribution, and its gradient has to belong to the numbers that its forward pass drew.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import finite_differences, tolerance
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.kernel.randomness import require_same_distribution
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tolerance import dot_in_fp64

NOTE = (
    "compiled, it draws its own random numbers: those were checked in distribution, and the rest "
    "on a second compilation that draws the eager model's"
)

# Steps relative to each tensor's size. The one that serves the eager model best is used.
_STEPS = [2.0**-k for k in range(4, 17, 2)]
# A slope may be off by this much, or by this many floors of the precision. A backward pass with a
# mask of its own is off by about the rate of the dropout. Both are empirical.
_LEAST_TOLERANCE = 0.005
_FLOORS = 2
# Kinks and rounding differ from draw to draw, so a fault has to show in this many.
_DRAWS_FOR_A_FAULT = 3


def require_sound_draws(
    passes: Passes, compiled: Implementation, given: Values, request: Request, precision: str
) -> None:
    """Raise `Fault` unless the compiled model's own draws are as good as the eager model's."""
    eager = _Eager(passes)
    require_same_distribution(compiled, eager, given, request, precision)
    # A sketch is no direction to move in. The smaller tensors lie all over a model anyway.
    moved = [name for name in request.sources if name not in passes.case.sketches]
    if not moved:
        return
    floor = max(_LEAST_TOLERANCE, _FLOORS * FORMATS[precision].floor, passes.case.tolerance)
    request = replace(request, sketches=passes.case.sketches)
    for offset in range(_DRAWS_FOR_A_FAULT):
        example = replace(request.example, seed=request.example.seed + offset, timed_values=False)
        drawn = replace(request, example=example, drawn={})
        step, usual = _Slope(eager, given, drawn, moved).best_step(floor)
        error = _Slope(compiled, given, drawn, moved).error(step)
        allowed = max(floor, tolerance.REFERENCE_MARGIN * usual)
        if error <= allowed:
            return
    raise Fault(
        "the compiled backward pass is wrong",
        f"it is {beyond(error, allowed, ' from finite differences')}",
        advice="It may not use the random numbers that its forward pass drew.",
    )


@dataclass(frozen=True)
class _Eager:
    """The model with nothing compiled, not even what the user has compiled."""

    passes: Passes

    @property
    def dtype(self) -> str:
        return self.passes.as_timed.dtype

    def run(self, values: Values, request: Request) -> Outcome:
        return self.passes.run(self.passes.as_timed, values, request)


class _Slope:
    """One draw's loss at the timed precision, along that draw's own gradient."""

    def __init__(self, model: Evaluator, given: Values, request: Request, moved: list[str]) -> None:
        self._model = model
        self._values = given
        self._request = request
        outcome = model.run(given, request)
        self._tracked = outcome.tracked - request.constant
        sizes = {name: tolerance.rms(outcome.gradients[name]) for name in moved}
        zero = tolerance.VANISHING_GRADIENT * max(sizes.values())
        self._gradients = {name: outcome.gradients[name] for name in moved if sizes[name] > zero}
        rng = finite_differences.direction_generator(request.example.seed)
        self._direction = {
            name: finite_differences.random_step(gradient, rng, aligned=True).astype(np.float32)
            * finite_differences.step_scale(given[name])
            for name, gradient in self._gradients.items()
        }

    def best_step(self, floor: float) -> tuple[float, float]:
        """The step with the least error, and that error."""
        errors = {}
        for step in _STEPS:
            errors[step] = self.error(step)
            if tolerance.REFERENCE_MARGIN * errors[step] <= floor:
                break
        return min(errors.items(), key=lambda pair: pair[1])

    def error(self, step: float) -> float:
        """How far the finite difference is from what the gradient predicts, relative to that."""
        (above, upper), (below, lower) = finite_differences.either_side(self._loss, step)
        predicted = sum(dot_in_fp64(g, upper[n] - lower[n]) for n, g in self._gradients.items())
        error = abs((above - below) / predicted - 1) if predicted else math.inf
        return error if math.isfinite(error) else math.inf

    def _loss(self, step: float) -> tuple[float, dict[str, Array]]:
        """The loss a step away, and the point as it was rounded."""
        point = {
            name: rounded(self._values[name] + step * along, self._model.dtype)
            for name, along in self._direction.items()
        }
        # Its inputs still ask for gradients, or other code would be compiled.
        forward = replace(self._request, constant=self._request.constant | self._tracked)
        outputs = self._model.run({**self._values, **point}, forward).outputs
        loss = sum(
            dot_in_fp64(self._request.upstream(name, outputs[name].shape), outputs[name])
            for name in self._tracked
        )
        return loss, point
