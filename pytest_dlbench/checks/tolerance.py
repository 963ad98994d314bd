"""How far a tensor is from the truth, and how far it may be.

The checks reduce whole arrays to numbers through the functions at the top of this module. The
constants that several checks share are here too. In the comments of `checks`, a name such as
`wide_softmax` is an entry of `experiments/catalogue`. Code "needs" a constant if it is rejected
without it. "Empirical" marks a value that has no derivation, and works on the catalogue.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.faults import beyond
from pytest_dlbench.checks.precision import FORMATS

# Correct code may be this many times further from float64 than other correct code at the same
# precision, since two orders of operations round differently. Empirical.
REFERENCE_MARGIN = 4
# The error may be this many times the truth's movement when the inputs are perturbed. A kernel's
# perturbation is two thirds of one rounding, and unfused code rounds several intermediate results.
PERTURBATION_MARGIN = 12
# Below this many elements, a tensor can be far smaller than usual by chance. Empirical.
FEW_ELEMENTS = 64
# A float64 result this small beside its terms is only their rounding error. It leaves room for
# 450,000 float64 epsilons, and is a thousand times below one fp32 epsilon.
# `batch_norm_of_two_samples` needs it.
CANCELLED_IN_FP64 = 1e-10
# Beside the largest gradient, one this small counts as zero. It is empirical, and
# `batch_norm_after_a_bias` needs it.
VANISHING_GRADIENT = 1e-4
# Finite differences of a whole model, or of a function on ranks, allow at least this error. In
# float64 a correct ResNet-50 is 8e-8 off, and one with a layer that is 5% wrong is 2e-3 off.
LEAST_SLOPE_TOLERANCE = 1e-3

# The floor of the worst element and of the L2 norm, in floors of the precision. They are wide
# enough for a sum of a hundred terms kept in half precision, as atomic additions keep theirs.
_WORST_FLOORS = 4
_L2_FLOORS = 1.5
# However long a sum of equal terms is, an error above this is reported. Empirical.
_MOST_FOR_EQUAL_TERMS = 0.05
# A tensor below this share of its usual size is taken to have cancelled. Empirical.
_CANCELLED_BESIDE_USUAL = 0.03
# Small enough for the temporaries to stay in cache, so time and memory are linear in the size.
_CHUNK = 2**15


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def finite_part(array: Array) -> Array:
    """`array` with zeros in place of NaNs and infinities."""
    return np.nan_to_num(array, posinf=0, neginf=0)


def all_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


def count_different(one: Array, other: Array) -> int:
    return int(np.count_nonzero(one != other))


def density(array: Array) -> float:
    """The share of elements that are not zero, or 1 if all of them are zero."""
    return np.count_nonzero(array) / max(array.size, 1) or 1.0


def abs_max(array: Array) -> float:
    return float(np.abs(array).max())


def abs_sum(array: Array) -> float:
    return float(np.abs(array).sum())


def norm(array: Array) -> float:
    """The L2 norm, in the array's own dtype."""
    return float(np.linalg.norm(array))


def rms(array: Array) -> float:
    """The root mean square, in float64. The checks call it the tensor's size."""
    squares = sum(float(chunk @ chunk) for _, chunk in _chunks_in_fp64(array))
    return math.sqrt(squares / max(array.size, 1))


def dot(one: Array, other: Array) -> float:
    """The sum of the elements' products, in the wider of the two dtypes."""
    return float(np.vdot(one, other))


def dot_in_fp64(one: Array, other: Array) -> float:
    """The sum of the elements' products in float64, without a float64 copy of either array."""
    return float(np.einsum("i,i", one.reshape(-1), other.reshape(-1), dtype=np.float64))


def _chunks_in_fp64(array: Array) -> Iterator[tuple[slice, Array]]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _CHUNK):
        where = slice(start, start + _CHUNK)
        yield where, flat[where].astype(np.float64, copy=False)


@dataclass(frozen=True)
class Errors:
    """Three measures of a difference, or the limits on them, each relative to the tensor's scale.

    Attributes:
        worst: The largest over elements, each against its own size plus the scale.
        l2: The root mean square.
        bias: The part that lies along the truth. Rounding averages out of it; a wrong factor stays.
    """

    worst: float = 0.0
    l2: float = 0.0
    bias: float = 0.0

    def at_least(self, other: "Errors", times: float) -> "Errors":
        return Errors(
            max(self.worst, times * other.worst),
            max(self.l2, times * other.l2),
            max(self.bias, times * other.bias),
        )

    def at_most(self, other: "Errors") -> "Errors":
        return Errors(
            min(self.worst, other.worst), min(self.l2, other.l2), min(self.bias, other.bias)
        )

    def excess(self, allowed: "Errors") -> float:
        """The largest ratio of an error to its limit. Above 1, the tensor is wrong."""
        error, limit = self._furthest_over(allowed)
        return error / limit

    def to_report(self, allowed: "Errors") -> tuple[float, float]:
        """The error and limit to quote. The L2 norm is preferred, as the easiest to read."""
        if self.l2 > allowed.l2:
            return self.l2, allowed.l2
        return self._furthest_over(allowed)

    def describe(self, allowed: "Errors", l2_factor: float = 1.0) -> str:
        """Such as "off by 5%, allowed 2.7%". `l2_factor` converts an L2 error to another scale."""
        if self.l2 > allowed.l2:
            return beyond(self.l2 * l2_factor, allowed.l2 * l2_factor)
        error, limit = self._furthest_over(allowed)
        if error == self.worst and error != self.l2:
            return beyond(error, limit, " in its worst element")
        return beyond(error, limit)

    def _furthest_over(self, allowed: "Errors") -> tuple[float, float]:
        pairs = [(self.worst, allowed.worst), (self.l2, allowed.l2), (self.bias, allowed.bias)]
        return max(pairs, key=lambda pair: pair[0] / pair[1])


def measure(got: Array, truth: Array, scale: float, density: float = 1.0) -> Errors:
    """How far `got` is from `truth`.

    `density` is the truth's share of non-zero elements, which alone set an element's scale.
    """
    flat = got.reshape(-1)
    pairs = ((flat[where], right) for where, right in _chunks_in_fp64(truth))
    return measure_pieces(pairs, truth.size, scale, density)


def measure_pieces(
    pairs: Iterable[tuple[Any, Any]], count: int, scale: float, density: float, arrays: Any = np
) -> Errors:
    """The same, from flat pieces of the two, with the truth's in float64.

    The pieces may be tensors on a device, and `arrays` is then their framework's namespace.
    """
    worst = squares = along = 0.0
    for got, right in pairs:
        difference = got - right
        squares += float(arrays.vdot(difference, difference))
        along += float(arrays.vdot(difference, right))
        size = arrays.abs(right)
        size += scale / math.sqrt(density)
        difference /= size
        worst = max(worst, float(arrays.max(arrays.abs(difference))))
    if not math.isfinite(squares):
        return Errors(math.inf, math.inf, math.inf)
    count = max(count, 1)
    return Errors(worst, math.sqrt(squares / count) / scale, abs(along) / count / scale**2)


def floor(precision: str, terms: float) -> float:
    """The error that is always allowed, for elements that may each be a sum of `terms` numbers.

    Sums are kept in fp32 at best, and independent rounding errors grow with the square root.
    """
    return max(FORMATS[precision].floor, FORMATS["fp32"].epsilon * math.sqrt(terms))


def floor_for_equal_terms(terms: float) -> float:
    """The floor for a sum of one repeated number, whose additions can all round the same way.

    torch's own convolution needs it, for its bias gradient under an expanded upstream gradient.
    """
    return min(FORMATS["fp32"].epsilon * terms / 2, _MOST_FOR_EQUAL_TERMS)


def allowance(floor: float, noise: Errors) -> Errors:
    """The limits on the three errors: the floors and the measured noise, added in quadrature."""
    return Errors(
        math.hypot(_WORST_FLOORS * floor, noise.worst),
        math.hypot(_L2_FLOORS * floor, noise.l2),
        math.hypot(floor, noise.bias),
    )


def power(allowed: Errors, scale_over_size: float) -> float:
    """The smallest relative error in a tensor's scale that would exceed these limits."""
    return min(allowed.l2 * scale_over_size, allowed.bias * scale_over_size**2)


def least_scale(precision: str) -> float:
    """The scale at which the floor is two of the smallest steps, so underflow stays inside it."""
    number = FORMATS[precision]
    return 2 * number.smallest / number.floor


def overflow_limit(precision: str) -> float:
    """Above this, correct code may overflow: adding two such numbers does."""
    return FORMATS[precision].largest / 2


class UsualSizes(NamedTuple):
    """One tensor's root mean square under standard values, at two shapes."""

    small: float
    timed: float


def scale(
    size: float, count: int, precision: str, usual: UsualSizes | None, term_size: float
) -> float:
    """The magnitude that errors in a tensor are measured against. As a rule it is its own size.

    Args:
        size: The tensor's root mean square.
        count: Its number of elements.
        usual: The same tensor's usual sizes, if this is a drawn example.
        term_size: The magnitude of the terms that it is made from.
    """
    # When large terms cancel, only their rounding error is left, so errors are measured against
    # the terms. Dividing by this allows half of the digits that the floor asks for.
    half_the_digits = math.sqrt(FORMATS[precision].floor)
    candidates = [size, least_scale(precision)]
    if usual and size < _CANCELLED_BESIDE_USUAL * min(usual):
        candidates.append(usual.small / half_the_digits)
    if size <= CANCELLED_IN_FP64 * term_size:
        candidates.append(term_size / half_the_digits)
    if usual and count < FEW_ELEMENTS:
        candidates.append(usual.small)
    return max(candidates)
