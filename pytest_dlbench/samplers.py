"""Orders in which to visit samples. A sampler takes their count and a NumPy generator."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy.random import Generator

Sampler = Callable[[int, "Generator"], Iterable[int]]


def shuffled(count: int, rng: "Generator") -> Iterable[int]:
    """Every sample once, in a new order in each epoch."""
    return rng.permutation(count)


def in_order(count: int, rng: "Generator") -> Iterable[int]:
    """Every sample once, in the order of the data set."""
    return range(count)


def with_replacement(count: int, rng: "Generator") -> Iterable[int]:
    """As many draws as there are samples, so some come twice and some not at all."""
    return rng.integers(count, size=count)
