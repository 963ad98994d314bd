"""What the check allows a quantised layer: the rounding of its weights, and of its input."""

import math
from collections.abc import Mapping

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.quantisation import PackedWeight

# Rounding moves a value by half a step, and a scale that clips the largest by as much again.
_MOST_STEPS = 1.25
# Rounding errors have random signs, and this many standard deviations of their mean are allowed.
_BIAS_DEVIATIONS = 5


def rounded_alike(
    packed: Mapping[str, PackedWeight], reference: Mapping[str, Array]
) -> dict[str, Array]:
    """The packed weights' values, each by the name of the reference's weight that it rounds.

    Given those, a reference shows an error in the kernel that is far smaller than their rounding.
    Given any others, it would share a fault in the packing or in a scale, and that would pass.
    """
    found: dict[str, Array] = {}
    for name, weight in packed.items():
        values = weight.values()
        if values is None:
            continue
        # The two may be held under other names, so every weight of that shape is a candidate.
        for theirs in sorted(reference.keys() - found.keys(), key=lambda other: other != name):
            own = reference[theirs]
            if own.shape == values.shape and _is_rounding(values, np.asarray(own), weight.step):
                found[theirs] = values
                break
    return found


def _is_rounding(values: Array, original: Array, step: float) -> bool:
    error = values - original
    size = tolerance.rms(original)
    # A scale may be kept in half precision.
    of_scale = FORMATS["bf16"].epsilon
    reach = (_MOST_STEPS * step + of_scale) * tolerance.abs_max(original)
    if not (size and tolerance.abs_max(error) <= reach):
        return False
    bias = tolerance.dot_in_fp64(error, original) / (size**2 * original.size)
    noise = tolerance.rms(error - bias * original) / size
    # Rounding shrinks the values by up to the square of its noise.
    return abs(bias) <= noise**2 + _BIAS_DEVIATIONS * noise / math.sqrt(original.size) + of_scale


def with_quantising_noise(array: Array, step: float, rng: np.random.Generator) -> Array:
    """A perturbation whose effect, times its margin, is a reference's margin on such rounding."""
    half_step = step * tolerance.abs_max(tolerance.finite_part(array)) / 2
    reach = half_step * tolerance.REFERENCE_MARGIN / tolerance.PERTURBATION_MARGIN
    return np.asarray(array + rng.uniform(-reach, reach, array.shape))
