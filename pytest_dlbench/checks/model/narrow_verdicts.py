"""Judges the slopes that were measured in a narrow part against those that it predicts."""

import math
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.model.narrow_record import (
    Source,
)

# The slope is read where this many steps in a row agree best, and may be off by this many times
# their range. Both are empirical.
STEPS_IN_A_ROW = 3
RANGE_MARGIN = 2
# Steps can agree by chance on a wrong slope, so a fault has to show along this many directions.
DIRECTIONS_FOR_A_FAULT = 3
# A tensor whose slope is this small beside a part's largest has a gradient of zero, up to fp32's
# rounding. Empirical.
_ZERO_SLOPE = 1e-5


@dataclass(frozen=True)
class PartDirection:
    """A step for each of one part's sources, and the slopes that its gradients predict."""

    steps: dict[Source, Array]
    slopes: dict[Source, float]

    @property
    def predicted(self) -> float:
        return sum(self.slopes.values())

    @property
    def real_slopes(self) -> dict[Source, float]:
        zero = _ZERO_SLOPE * max(self.slopes.values())
        return {source: slope for source, slope in self.slopes.items() if slope > zero}


@dataclass(frozen=True)
class SlopeVerdict:
    """The slope along a direction, less the predicted one, and how large that may be."""

    direction: PartDirection
    residual: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return abs(self.residual) <= self.allowed

    @property
    def powers(self) -> dict[Source, float]:
        unseen = self.allowed + abs(self.residual)
        return {source: unseen / slope for source, slope in self.direction.real_slopes.items()}


@dataclass(frozen=True)
class RandomVerdict:
    """As `SlopeVerdict`, with root mean squares over several random directions.

    Attributes:
        usual: The slope that the gradient's size leads one to expect.
        error: The residual over the measured slope.
    """

    residual: float
    allowed: float
    usual: float
    error: float

    @classmethod
    def of(cls, measured: Array, predicted: Array, least: Array, usual: float) -> "RandomVerdict":
        """`measured` is by direction and step, and `least` is what each step is always allowed."""
        best = cls(0.0, math.inf, usual, 0.0)
        for end in range(STEPS_IN_A_ROW, len(least) + 1):
            in_a_row = measured[:, end - STEPS_IN_A_ROW : end]
            usable = np.isfinite(in_a_row).all(axis=1)
            if usable.sum() < DIRECTIONS_FOR_A_FAULT:
                continue
            noise = RANGE_MARGIN * tolerance.rms(np.ptp(in_a_row[usable], axis=1))
            allowed = float(least[end - 1]) + noise
            if allowed < best.allowed:
                slopes = np.median(in_a_row[usable], axis=1)
                residual = tolerance.rms(slopes - predicted[usable])
                size = tolerance.rms(slopes) or residual or 1.0
                best = cls(residual, allowed, usual, residual / size)
        return best

    @property
    def agrees(self) -> bool:
        return self.residual <= self.allowed
