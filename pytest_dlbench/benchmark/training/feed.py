"""Turns a sampler's order into batches, and measures how it skews the labels."""

import math
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.datasets import Split
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import LabelBias
from pytest_dlbench.samplers import Sampler

# Slow data is read this many batches ahead.
_AHEAD = 4
# How many fairly shuffled batches show the bias that chance alone gives.
_SHUFFLED_BATCHES = 200


class SampleOrder:
    """One endless stream of indices, so that short epochs go on where the last one stopped."""

    def __init__(self, sampler: Sampler, size: int, seed: int) -> None:
        self._sampler = sampler
        self._size = size
        self._rng = np.random.default_rng(seed)
        self._left: Array = np.empty(0, np.int64)

    def take(self, batches: int, batch: int) -> Array:
        wanted = batches * batch
        # A whole epoch starts a new pass, and its last batch is filled from the one after.
        passes = [] if wanted >= self._size else [self._left]
        held = sum(map(len, passes))
        while held < wanted:
            passes.append(self._pass())
            held += len(passes[-1])
        taken, self._left = np.split(np.concatenate(passes), [wanted])
        return taken.reshape(batches, batch)

    def _pass(self) -> Array:
        given = self._sampler(self._size, self._rng)
        indices = given if isinstance(given, np.ndarray) else np.array([*islice(given, self._size)])
        whole = indices.ndim == 1 and indices.size and indices.dtype.kind in "iu"
        if not (whole and 0 <= indices.min() <= indices.max() < self._size):
            raise DlbenchError(f"A sampler has to give single indices from 0 to {self._size - 1}.")
        return indices.astype(np.int64, copy=False)


def batches(
    split: Split, rows: Sequence[Array] | Array
) -> Generator[tuple[Array, Array], None, None]:
    """Close it, and no thread is left. For data in memory one would only be in the way."""
    if not split.slow:
        yield from map(split.read, rows)
        return
    pool = ThreadPoolExecutor(_AHEAD)
    upcoming = iter(rows)
    try:
        pending = deque(pool.submit(split.read, row) for row in islice(upcoming, _AHEAD))
        while pending:
            batch = pending.popleft().result()
            pending.extend(pool.submit(split.read, row) for row in islice(upcoming, 1))
            yield batch
    finally:
        pool.shutdown(cancel_futures=True)


def label_bias(labels: Array, rows: Array) -> LabelBias:
    """`rows` are one epoch's batches of indices."""
    shares = np.bincount(labels) / len(labels)

    def distance(indices: Array) -> float:
        served = np.bincount(labels[indices], minlength=len(shares)) / len(indices)
        return float(np.abs(served - shares).sum() / 2)

    def per_batch(rows: Array) -> float:
        return float(np.mean([distance(row) for row in rows]))

    fair = SampleOrder(lambda count, rng: rng.permutation(count), len(labels), seed=2**31)
    count, batch = rows.shape
    epochs = math.ceil(_SHUFFLED_BATCHES / count)
    shuffled = np.concatenate([fair.take(count, batch) for _ in range(epochs)])
    return LabelBias(distance(rows.reshape(-1)), per_batch(rows), per_batch(shuffled))
