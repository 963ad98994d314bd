"""Moves drawn sizes to the nearest ones that a test's declarations allow."""

from bisect import bisect_left
from collections.abc import Sequence

from pytest_dlbench.checks.arguments.slots import Sizes
from pytest_dlbench.dims import Dim, dims_in, size_at
from pytest_dlbench.inputs import SizeRule

# Mending one rule can break another, so each gets this many turns.
_TURNS = 4


def nearest_possible(rules: Sequence[SizeRule], sizes: Sizes) -> Sizes | None:
    """None if none were found. A size grows where it can, so that another stays at its edge."""
    for _ in range(_TURNS * len(rules) + 1):
        broken = next((rule for rule in rules if _room(rule, sizes) < 0), None)
        if broken is None:
            return sizes
        sizes = _mended(broken, sizes)
    return None


def _room(rule: SizeRule, sizes: Sizes) -> int:
    return size_at(rule.most, sizes) - size_at(rule.least, sizes)


def _mended(rule: SizeRule, sizes: Sizes) -> Sizes:
    """With the one change that mends it, or failing that, the one that comes closest."""
    dims = list(dict.fromkeys(dims_in(rule.most, rule.least)))
    moves = [(dim, _larger(dim, sizes)) for dim in dims] + [
        (dim, _smaller(dim, sizes)) for dim in dims
    ]
    closest = sizes
    for dim, choices in moves:
        if not choices:
            continue

        def holds(size: int, name: str = dim.name) -> bool:
            return _room(rule, {**sizes, name: size}) >= 0

        if holds(choices[-1]):
            return {**sizes, dim.name: choices[bisect_left(choices, True, key=holds)]}
        furthest = {**sizes, dim.name: choices[-1]}
        if _room(rule, furthest) > _room(rule, closest):
            closest = furthest
    return closest


def _larger(dim: Dim, sizes: Sizes) -> range:
    return range(sizes[dim.name] + dim.multiple_of, dim.largest + 1, dim.multiple_of)


def _smaller(dim: Dim, sizes: Sizes) -> range:
    return range(sizes[dim.name] - dim.multiple_of, dim.min - 1, -dim.multiple_of)
