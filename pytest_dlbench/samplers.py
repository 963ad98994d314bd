"""Orders in which to visit samples. A sampler takes their count and a NumPy generator."""

from collections.abc import Callable, Iterable
from typing import Any

Sampler = Callable[[int, Any], Iterable[int]]


def shuffled(count: int, rng: Any) -> Iterable[int]:
    indices: Iterable[int] = rng.permutation(count)
    return indices


def in_order(count: int, rng: Any) -> Iterable[int]:
    return range(count)


def with_replacement(count: int, rng: Any) -> Iterable[int]:
    indices: Iterable[int] = rng.integers(count, size=count)
    return indices
