"""Fills tensors from an example's seed, within the ranges that the test declares."""

import math
import zlib
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, layouts, segments
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import FORMATS, rounded, scalar_type
from pytest_dlbench.dims import size_at
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import FP8_DTYPES, Input, Offsets

# Every precision holds these exactly, and no activation has a kink at one of them.
_TIE_LEVELS = np.array([-0.6875, 0.40625, 1.3125], np.float32)
# Between two bounds, the three levels lie this share of the range apart, and miss its middle.
_TIE_SPACING = 0.3125
# The share of elements that are zero in that regime, and of labels that are ignored.
_SPECIAL_SHARE = 0.3

# A NumPy array, or a tensor of any framework.
Numbers = Any


def generator(seed: int, name: str) -> np.random.Generator:
    """A stream of its own for each name, so that one tensor's values do not depend on another's."""
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def argument(slot: Slot, example: Example, dtype: str) -> Array:
    """One argument tensor's values in this example. A given tensor keeps its own."""
    spec = slot.spec
    if spec is None:
        assert slot.given is not None
        return rounded(slot.given, slot.dtype or dtype) if slot.floating else slot.given
    shape = slot.shape(example.sizes)
    rng = generator(example.seed, slot.name)
    if isinstance(spec, Offsets):
        lengths = segments.lengths(spec, example.sizes, example.segments.get(spec, ()))
        array = np.cumsum([0, *lengths], dtype=np.int32)
    elif spec.mask:
        array = _mask(rng, shape, example.regime)
    elif spec.integers is not None:
        array = _indices(
            rng, shape, spec, example, spec.distinct or slot.name in example.distinct
        ).astype(slot.dtype)
    else:
        dtype = slot.dtype or dtype
        array = rounded(_floats(rng, shape, spec, example.regime), dtype)
        array = clipped(array, spec, dtype)
    return layouts.conform(example.layouts.get(slot.name, slot.layout), np.asarray(array))


def clipped(array: Array, spec: Input | None, dtype: str = "fp64") -> Array:
    """`array` inside the declared range, between ends that `dtype` can hold."""
    ends = bounds(spec, dtype) if spec else None
    return np.asarray(np.clip(array, *ends)) if ends else array


def bounds(spec: Input, dtype: str) -> tuple[float, float] | None:
    """The ends of the declared range, rounded inwards to `dtype`. None if it has neither."""
    limit = FORMATS[dtype].largest if dtype in FP8_DTYPES else math.inf
    if spec.low is None and spec.high is None and limit == math.inf:
        return None
    low = -limit if spec.low is None else _rounded_up(max(spec.low, -limit), dtype)
    high = limit if spec.high is None else -_rounded_up(-min(float(spec.high), limit), dtype)
    if not low <= high or max(spec.low or 0, -(spec.high or 0)) > limit:
        raise DlbenchError(
            f"Input(low={spec.low}, high={spec.high}) has no value that {dtype} can hold. "
            "Widen the range, or use another dtype."
        )
    return low, high


def _rounded_up(bound: float, dtype: str) -> float:
    scalar = scalar_type(dtype)
    nearest = scalar(bound)
    if float(nearest) < bound:
        nearest = np.nextafter(nearest, scalar(FORMATS[dtype].largest))
    return float(nearest)


def upstream(example: Example, name: str, shape: tuple[int, ...], dtype: str) -> Array:
    """The random upstream gradient of one output."""
    rng = generator(example.seed, f"upstream {name}")
    return rounded(rng.standard_normal(shape, np.float32), dtype)


def varied(parameter: Array, seed: int, name: str) -> Array:
    """Other values of the same sign and size. Initial ones and zeros hide a missing factor."""
    noise = generator(seed, name).random(parameter.shape, np.float32) - 0.5
    return np.asarray(parameter * (1 + noise) if parameter.any() else noise / 4)


def _floats(rng: np.random.Generator, shape: tuple[int, ...], spec: Input, regime: str) -> Array:
    low = -math.inf if spec.low is None else spec.low
    high = math.inf if spec.high is None else spec.high
    array = np.array(_in_range(rng, shape, spec, regime))
    # A narrower range holds too few whole numbers.
    if regime == examples.WHOLE and high - low > 2:
        array = np.asarray(np.round(array) + 0.0)  # Adding zero turns -0.0 into 0.0.
    if regime == examples.ZEROS and low <= 0 <= high:
        array[rng.random(shape) < _SPECIAL_SHARE] = 0
        if array.ndim > 1:
            array[rng.integers(len(array))] = 0
    return array


def _in_range(
    rng: np.random.Generator, shape: tuple[int, ...], spec: Input, regime: str
) -> Numbers:
    if is_bounded(spec):
        shares = np.asarray(rng.random(shape, np.float32))
        if regime == examples.TIES:
            return between_bounds(np.floor(shares * 3) * _TIE_SPACING + _TIE_SPACING / 2, spec)
        return between_bounds(shares_in_regime(shares, regime), spec)
    if regime == examples.TIES:
        return beyond_bound(np.asarray(rng.choice(_TIE_LEVELS, shape)), spec)
    normal = np.asarray(rng.standard_normal(shape, np.float32))
    return beyond_bound(normal_in_regime(normal, regime), spec)


def is_bounded(spec: Input) -> bool:
    return spec.low is not None and spec.high is not None


# The next four take a NumPy array or a tensor on a device alike.


def shares_in_regime(shares: Numbers, regime: str) -> Numbers:
    """From 0 to 1. The top third stands for an offset, and the bottom one for negative values."""
    if regime == examples.OFFSET:
        return (shares + 2) / 3
    if regime == examples.NEGATIVE:
        return shares / 3
    return shares


def normal_in_regime(normal: Numbers, regime: str) -> Numbers:
    if regime == examples.OFFSET:
        return normal + 1
    if regime == examples.NEGATIVE:
        return -0.25 - abs(normal)
    if regime == examples.WHOLE:
        return normal * 2
    return normal * examples.SCALES[regime] if regime in examples.SCALES else normal


def between_bounds(shares: Numbers, spec: Input) -> Numbers:
    assert spec.low is not None
    assert spec.high is not None
    return spec.low + (spec.high - spec.low) * shares


def beyond_bound(numbers: Numbers, spec: Input) -> Numbers:
    """On the allowed side of the range's one bound, if it has one."""
    if spec.low is not None:
        return spec.low + abs(numbers)
    if spec.high is not None:
        return spec.high - abs(numbers)
    return numbers


def _indices(
    rng: np.random.Generator, shape: tuple[int, ...], spec: Input, example: Example, distinct: bool
) -> Array:
    assert spec.integers is not None
    low = int(spec.low or 0)
    high = size_at(spec.integers, example.sizes)
    if distinct:
        array = low + _distinct(rng, high - low, math.prod(shape), example.regime).reshape(shape)
    elif example.regime == examples.TIES:
        array = rng.choice(rng.integers(low, high, size=2), shape)
    elif example.regime == examples.ZEROS:
        array = rng.choice([low, 0, high - 1] if low < 0 < high else [low, high - 1], shape)
    else:
        array = rng.integers(low, high, size=shape)
    array = np.array(array)
    if spec.ignore is not None and example.regime != examples.PLAIN and array.size > 1:
        ignored = rng.random(array.size) < _SPECIAL_SHARE
        ignored[:2] = False, True  # There is always one of each.
        array.reshape(-1)[ignored] = spec.ignore
    return array


def _distinct(rng: np.random.Generator, choices: int, count: int, regime: str) -> Array:
    """Neighbours in a row stand for ties, and both ends of the range for zeros."""
    if regime == examples.TIES:
        return np.asarray(rng.integers(choices - count + 1) + np.arange(count))
    if regime == examples.ZEROS:
        return rng.permutation(np.arange(-(count // 2), count - count // 2) % choices)
    return rng.choice(choices, count, replace=False)


def _mask(rng: np.random.Generator, shape: tuple[int, ...], regime: str) -> Array:
    mask = np.array(rng.random(shape) < 0.5)
    if not shape or shape[-1] == 1:
        return mask
    # Some code hides what is true and some what is false, so every row has one of each.
    rows = mask.reshape(-1, shape[-1])
    row = np.arange(len(rows))
    column = rng.integers(shape[-1], size=len(rows))
    rows[row, column] = True
    rows[row, column - 1] = False
    if regime == examples.MASKED:
        # Left padding, right padding and windows hide whole blocks.
        cut = rng.integers(max(shape[-1] // 2, 1), shape[-1], size=(len(rows), 1))
        inverted = row % 2 == 1
        mirrored = row % 4 >= 2
        rows[:] = (np.arange(shape[-1]) < cut) ^ inverted[:, None]
        rows[mirrored] = rows[mirrored, ::-1]
    if regime == examples.ZEROS:
        # One row is hidden whole, whichever value hides.
        rows[0], rows[-1] = rng.permutation([True, False])
    return mask
