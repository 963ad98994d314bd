"""Finite differences along one direction, for the checks of kernels, models and ranks.

A gradient predicts the slope of the loss along any direction, where the loss is the outputs times
the upstream gradient. One direction costs two calls whatever the size, while `gradcheck` makes two
for each element. Each check chooses its own directions, steps and tolerance.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.request import Values

T = TypeVar("T")

# A random direction can be almost at right angles to the gradient, and then a wrong factor does not
# show. So it gets a part along the gradient, of this many standard deviations of the random part.
ALONG_GRADIENT = 3
# A direction is weighted so that every tensor adds as much to the slope as the others. No tensor's
# step changes by more than this factor, beyond which it meets curvature or rounding. Empirical.
MOST_REWEIGHTING = 64
# In an aligned direction the random part is this many times smaller, so the part along the
# gradient lifts the slope above coarse rounding. Empirical.
_ALIGNED_NOISE = 4
# No element of the part along the gradient is larger, so that an outlier meets no more curvature
# than the random part does. Empirical.
_MOST_ALONG = 3
# The step scale of a tensor of tiny values or of zeros, which has to move too. Empirical.
_LEAST_STEP_SCALE = 2**-6


def direction_generator(seed: int) -> np.random.Generator:
    return values.generator(seed, "directions")


def step_scale(point: Array) -> float:
    """How far a unit step moves a tensor: by its size, up to the 1 on which activations bend."""
    return min(max(tolerance.rms(point), _LEAST_STEP_SCALE), 1.0)


def random_step(gradient: Array, rng: np.random.Generator, aligned: bool) -> Array:
    """Noise plus a part along the gradient. If `aligned`, that part dominates."""
    noise = rng.standard_normal(gradient.shape)
    size = tolerance.rms(gradient)
    if not size:
        return noise
    # The part along the gradient takes the side that the noise leans to, so they cannot cancel.
    along = np.sign(tolerance.dot(noise, gradient)) or 1.0
    if aligned:
        noise = noise / _ALIGNED_NOISE
    else:
        along *= min(1.0, ALONG_GRADIENT / math.sqrt(gradient.size))
    return np.asarray(noise + np.clip(gradient * (along / size), -_MOST_ALONG, _MOST_ALONG))


def either_side(evaluate: Callable[[float], T], step: float) -> tuple[T, T]:
    """What `evaluate` gives a step above the point, and then a step below it."""
    return evaluate(step), evaluate(-step)


def slope(rise: float, step: float) -> float:
    """The slope of a quantity that gains `rise` from a step below a point to a step above it."""
    return rise / (2 * step)


def central_slope(loss_at: Callable[[float], float], step: float) -> float:
    """The slope of a scalar function of the distance along a direction."""
    above, below = either_side(loss_at, step)
    return slope(above - below, step)


@dataclass(frozen=True)
class Differences:
    """A function's tensors a step above and a step below a point, along one direction."""

    above: Values
    below: Values

    @classmethod
    def of(cls, tensors_at: Callable[[float], Values], step: float) -> "Differences":
        return cls(*either_side(tensors_at, step))

    @property
    def sides(self) -> tuple[Values, Values]:
        return self.above, self.below

    def has(self, name: str) -> bool:
        """Whether the function gave this tensor on both sides."""
        return name in self.above and name in self.below

    def central(self, name: str) -> Array:
        """The central difference, which a gradient predicts.

        It is taken before the sum over elements, where a tiny step would lose its digits.
        """
        return np.asarray(self.above[name] - self.below[name])

    def one_sided(self, centre: Values) -> Iterator[dict[str, Array]]:
        """The change from the point to each side. It stays large at a jump, for any step."""
        for side in self.sides:
            yield {name: side[name] - array for name, array in centre.items() if name in side}

    def second(self, name: str, centre: Array) -> Array:
        """The second difference, which is zero on a straight line and shows curvature or a kink."""
        # The factor turns integers and booleans into floats before they are added.
        return np.asarray(1.0 * self.above[name] + self.below[name] - 2 * centre)
