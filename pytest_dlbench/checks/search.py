"""Hypothesis draws the sizes of examples, and shrinks one that fails.

It takes a second to import, so this module is loaded only when a check draws.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from random import Random
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from pytest_dlbench.checks import nesting
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.examples import PLAIN, Example
from pytest_dlbench.inputs import Dim

T = TypeVar("T")

SHRINK_SECONDS = 5
_MOST_SHRINK_EXAMPLES = 200
# Simple segments have up to so many weights, each up to so much.
_MOST_WEIGHT = 4

# Hypothesis draws this many numbers at a time, of this many bits each.
_BATCH = 64
_BITS = 4


def _settings(phases: Sequence[hypothesis.Phase], max_examples: int) -> hypothesis.settings:
    """Everything that a user's profile, or Hypothesis's own for CI, could otherwise change."""
    return hypothesis.settings(
        backend="hypothesis",
        database=None,
        deadline=None,
        derandomize=False,
        max_examples=max_examples,
        phases=phases,
        print_blob=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )


@lru_cache(maxsize=64)
@nesting.apart()
def draws(count: int, seed: int) -> tuple[int, ...]:
    """At least `count` numbers below 16.

    They are built from booleans because Hypothesis mixes constants from whichever modules are
    loaded into the integers that it draws, and a replay of one test loads fewer than a full run.
    """
    drawn: list[list[bool]] = []
    size = _BATCH * _BITS

    @hypothesis.seed(seed)
    @_settings([hypothesis.Phase.generate], max_examples=2)  # The first is always all false.
    @hypothesis.given(st.lists(st.booleans(), min_size=size, max_size=size))
    def collect(bits: list[bool]) -> None:
        drawn.append(bits)

    collect()
    numbers = tuple(
        sum(bit << place for place, bit in enumerate(drawn[-1][start : start + _BITS]))
        for start in range(0, size, _BITS)
    )
    if count > _BATCH:
        numbers += draws(count - _BATCH, seed + 1)
    return numbers


@nesting.apart()
def shrink(
    arguments: Arguments, failing: Example, fault: T, attempt: Callable[[Example], T | None]
) -> tuple[Example, T]:
    """The simplest example near `failing` for which `attempt` still returns a fault."""
    dims = arguments.dims
    deadline = time.monotonic() + SHRINK_SECONDS
    tried: dict[str, T | None] = {repr(failing): fault}

    def fails(example: Example) -> bool:
        if repr(example) not in tried and time.monotonic() < deadline:
            tried[repr(example)] = attempt(example)
        return tried.get(repr(example)) is not None

    def size_of(dim: Dim) -> st.SearchStrategy[int]:
        # Half of the range maps to the failing size, so that generation soon comes upon it.
        steps = (failing.sizes[dim.name] - dim.nearest(1)) // dim.multiple_of
        return st.integers(0, 2 * steps).map(
            lambda step: dim.nearest(1) + min(step, steps) * dim.multiple_of
        )

    start = failing
    for plainer in (replace(failing, regime=PLAIN), replace(failing, layouts={})):
        if plainer != failing and fails(plainer):
            start = plainer

    def nearby_example(sizes: tuple[int, ...], weights: tuple[tuple[int, ...], ...]) -> Example:
        named = {dim.name: size for dim, size in zip(dims, sizes, strict=True)}
        segments = dict(zip(start.segments, weights, strict=True))
        return replace(start, sizes=arguments.possible(named), segments=segments)

    few_weights = st.lists(st.integers(0, _MOST_WEIGHT), min_size=1, max_size=_MOST_WEIGHT)
    weights = (few_weights.map(tuple) | st.just(own) for own in start.segments.values())
    nearby = st.builds(nearby_example, st.tuples(*map(size_of, dims)), st.tuples(*weights))
    phases = [hypothesis.Phase.generate, hypothesis.Phase.shrink]
    settings = _settings(phases, _MOST_SHRINK_EXAMPLES)
    simplest = start
    with suppress(hypothesis.errors.NoSuchExample):
        simplest = hypothesis.find(nearby, fails, settings=settings, random=Random(failing.seed))
    found = tried[repr(simplest)]
    assert found is not None
    return simplest, found
