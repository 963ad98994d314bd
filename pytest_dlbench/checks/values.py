"""Fills tensors from an example's seed, within the ranges that the test declares."""

import zlib

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, layouts
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import rounded, scalar_type
from pytest_dlbench.inputs import Dim, Input

# Every precision holds these exactly, and no activation has a kink at one of them.
_TIE_LEVELS = np.array([-0.6875, 0.40625, 1.3125], np.float32)


def generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def argument(slot: Slot, example: Example, dtype: str) -> Array:
    if slot.spec is None:
        assert slot.given is not None
        return rounded(slot.given, dtype) if slot.floating else slot.given
    spec, shape, rng = slot.spec, slot.shape(example.sizes), generator(example.seed, slot.name)
    if spec.mask:
        array = _mask(rng, shape, example.regime)
    elif spec.integers is not None:
        array = _indices(rng, shape, spec, example).astype(slot.dtype)
    else:
        dtype = slot.dtype or dtype
        array = rounded(_floats(rng, shape, spec, example.regime), dtype)
        array = clipped(array, spec, dtype)
    return layouts.conform(example.layouts.get(slot.name, slot.layout), np.asarray(array))


def clipped(array: Array, spec: Input | None, dtype: str = "fp64") -> Array:
    """Inside the declared range, whose ends `dtype` may not be able to hold."""
    if spec is None or (spec.low is None and spec.high is None):
        return array
    kind = scalar_type(dtype)
    ends = []
    for bound, inward in ((spec.low, np.inf), (spec.high, -np.inf)):
        end = kind(-inward if bound is None else bound)
        if bound is not None and (float(end) < bound if inward > 0 else float(end) > bound):
            end = np.nextafter(end, kind(inward))
        ends.append(float(end))
    return np.asarray(np.clip(array, ends[0], ends[1]))


def upstream(example: Example, name: str, shape: tuple[int, ...], dtype: str) -> Array:
    rng = generator(example.seed, f"upstream {name}")
    return rounded(rng.standard_normal(shape, np.float32), dtype)


def varied(parameter: Array, seed: int, name: str) -> Array:
    """Other values of the same sign and size. Initial ones and zeros hide a missing factor."""
    noise = generator(seed, name).random(parameter.shape, np.float32) - 0.5
    return np.asarray(parameter * (1 + noise) if parameter.any() else noise / 4)


def _floats(rng: np.random.Generator, shape: tuple[int, ...], spec: Input, regime: str) -> Array:
    low, high = spec.low, spec.high
    if low is not None and high is not None:
        share: Array = np.asarray(rng.random(shape, np.float32))
        if regime == examples.TIES:
            share = np.floor(share * 3) * 0.3125 + 0.15625
        elif regime in (examples.OFFSET, examples.NEGATIVE):
            share = (share + (2 if regime == examples.OFFSET else 0)) / 3
        array = low + (high - low) * share
    else:
        array = _unbounded(rng, shape, regime)
        if low is not None:
            array = low + np.abs(array)
        elif high is not None:
            array = high - np.abs(array)
    array = np.array(array)
    if regime == examples.WHOLE and (low is None or high is None or high - low > 2):
        array = np.asarray(np.round(array) + 0.0)  # Adding zero turns -0.0 into 0.0.
    if regime == examples.ZEROS and (low or 0) <= 0 <= (high or 0):
        array[rng.random(shape) < 0.3] = 0
        if array.ndim > 1:
            array[rng.integers(len(array))] = 0
    return array


def _unbounded(rng: np.random.Generator, shape: tuple[int, ...], regime: str) -> Array:
    if regime == examples.TIES:
        return np.asarray(rng.choice(_TIE_LEVELS, shape))
    normal = np.asarray(rng.standard_normal(shape, np.float32))
    if regime == examples.OFFSET:
        return normal + 1
    if regime == examples.NEGATIVE:
        return -0.25 - np.abs(normal)
    if regime == examples.WHOLE:
        return normal * 2
    return normal * examples.SCALES.get(regime, 1)


def _indices(
    rng: np.random.Generator, shape: tuple[int, ...], spec: Input, example: Example
) -> Array:
    count = example.sizes[spec.integers.name] if isinstance(spec.integers, Dim) else spec.integers
    assert count is not None
    if example.regime == examples.TIES:
        array = rng.choice(rng.integers(count, size=2), shape)
    elif example.regime == examples.ZEROS:
        array = rng.choice([0, count - 1], shape)
    else:
        array = rng.integers(count, size=shape)
    array = np.array(array)
    if spec.ignore is not None and example.regime != examples.PLAIN and array.size > 1:
        ignored = rng.random(array.size) < 0.3
        ignored[:2] = False, True
        array.reshape(-1)[ignored] = spec.ignore
    return array


def _mask(rng: np.random.Generator, shape: tuple[int, ...], regime: str) -> Array:
    mask = np.array(rng.random(shape) < 0.5)
    if not shape or shape[-1] == 1:
        return mask
    # Some code hides what is true and some what is false, so every row has one of each.
    rows = mask.reshape(-1, shape[-1])
    every, column = np.arange(len(rows)), rng.integers(shape[-1], size=len(rows))
    rows[every, column], rows[every, column - 1] = True, False
    if regime == examples.MASKED:
        # Left padding, right padding and windows hide whole blocks.
        cut = rng.integers(max(shape[-1] // 2, 1), shape[-1], size=(len(rows), 1))
        rows[:] = (np.arange(shape[-1]) < cut) ^ (every % 2 == 1)[:, None]
        rows[every % 4 >= 2] = rows[every % 4 >= 2, ::-1]
    if regime == examples.ZEROS:
        rows[0], rows[-1] = rng.permutation([True, False])
    return mask
