"""Weights whose initial values would hide a fault, and the values that they get instead."""

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance, values

# A weight with no element above this, such as a layer scale of 1e-6, leaves too little gradient for
# finite differences to see. It is scaled up to the size that a weight of zeros is given.
_TINY_WEIGHT = 2**-9
_RAISED_WEIGHT = 1 / 8


def hides_faults(weight: Array) -> bool:
    """Initial ones hide a missing factor, and zeros or tiny values stop every gradient."""
    array = np.asarray(weight)
    if not array.size:
        return False
    lowest, highest = array.min(), array.max()
    is_constant = array.size > 1 and lowest == highest
    return bool(is_constant or max(-lowest, highest) <= _TINY_WEIGHT)


def _not_tiny(weight: Array) -> Array:
    largest = tolerance.abs_max(weight)
    return np.asarray(weight / largest * _RAISED_WEIGHT) if 0 < largest <= _TINY_WEIGHT else weight


def varied_weight(weight: Array, seed: int, name: str) -> Array:
    return _not_tiny(values.varied(weight, seed, name))
