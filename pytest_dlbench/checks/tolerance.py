"""How far a tensor is from the truth, and how far it may be."""

import math
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.precision import FORMATS

# Small enough for the temporaries to stay in cache, so time and memory are linear in the size.
_CHUNK = 2**15
# Below this many elements, a tensor can be far smaller than usual by chance.
_FEW = 64


@dataclass(frozen=True)
class Errors:
    """Three views of a difference, each relative to the tensor's scale.

    Attributes:
        worst: The largest over elements, each against its own size plus the scale.
        l2: The root mean square.
        bias: The part that lies along the truth. Rounding averages out of it; a wrong factor stays.
    """

    worst: float = 0.0
    l2: float = 0.0
    bias: float = 0.0

    def parts(self) -> tuple[float, float, float]:
        return self.worst, self.l2, self.bias

    def at_least(self, other: "Errors", times: float) -> "Errors":
        return Errors(
            *(max(a, times * b) for a, b in zip(self.parts(), other.parts(), strict=True))
        )

    def over(self, allowed: "Errors") -> tuple[float, float]:
        """The error and the allowance of the view in which the error exceeds it most."""
        return max(zip(self.parts(), allowed.parts(), strict=True), key=lambda p: p[0] / p[1])


def rms(array: Array) -> float:
    flat = array.reshape(-1)
    parts = (
        flat[at : at + _CHUNK].astype(np.float64, copy=False) for at in range(0, flat.size, _CHUNK)
    )
    return math.sqrt(sum(float(part @ part) for part in parts) / max(flat.size, 1))


def measure(got: Array, truth: Array, scale: float, density: float = 1.0) -> Errors:
    """`density` is the truth's share of non-zero elements, which alone set an element's scale."""
    got, truth = got.reshape(-1), truth.reshape(-1)
    worst = squares = along = 0.0
    for at in range(0, truth.size, _CHUNK):
        right = truth[at : at + _CHUNK].astype(np.float64, copy=False)
        difference = got[at : at + _CHUNK] - right
        squares += float(difference @ difference)
        along += float(difference @ right)
        size = np.abs(right)
        size += scale / math.sqrt(density)
        difference /= size
        worst = max(worst, float(difference.max()), -float(difference.min()))
    if not math.isfinite(squares):
        return Errors(math.inf, math.inf, math.inf)
    count = max(truth.size, 1)
    return Errors(worst, math.sqrt(squares / count) / scale, abs(along) / count / scale**2)


def floor(precision: str, terms: float) -> float:
    """The error that is always allowed, for elements that may each be a sum of `terms` numbers."""
    return max(FORMATS[precision].floor, FORMATS["fp32"].epsilon * math.sqrt(terms))


def of_equal_terms(terms: float) -> float:
    """Adding one number again and again rounds the same way each time, as a bias's gradient may."""
    return min(FORMATS["fp32"].epsilon * terms / 2, 0.05)


def allowance(floor: float, noise: Errors) -> Errors:
    # Wide enough for a sum of a hundred terms kept in half precision, as atomics keep theirs.
    floors = (4 * floor, 1.5 * floor, floor)
    return Errors(*map(math.hypot, floors, noise.parts()))


def scale(
    size: float, count: int, precision: str, usual: tuple[float, float] | None, others: float
) -> float:
    """The magnitude that errors in a tensor are measured against. As a rule it is its own.

    Args:
        size: The tensor's root mean square.
        usual: The same tensor's in a small example and at the timed shape, for a drawn example.
        others: The magnitude of the terms that it is made from.
    """
    number = FORMATS[precision]
    # What is left when large terms cancel is their rounding error, and no measure of anything.
    cancelled = math.sqrt(number.floor)
    candidates = [size, 2 * number.smallest / number.floor]
    if usual and size < 0.03 * min(usual):
        candidates.append(usual[0] / cancelled)
    if size <= 1e-10 * others:
        candidates.append(others / cancelled)
    if usual and count < _FEW:
        candidates.append(usual[0])
    return max(candidates)
