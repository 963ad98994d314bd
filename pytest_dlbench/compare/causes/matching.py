"""Pairs the baseline's operators with today's, from the most alike to the least."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_dlbench.compare.causes.profiles import OperatorUse

# Counts are divided by the calls in a batch, so equal ones may differ by rounding.
_NO_RUNS = 1e-6

Rounds = NDArray[np.float64]


@dataclass(frozen=True)
class Portion:
    """Some of the runs of one use."""

    use: OperatorUse
    runs: float

    @property
    def seconds(self) -> Rounds:
        share = self.runs / self.use.runs
        return np.array([seconds * share for seconds in self.use.seconds])


@dataclass(frozen=True)
class Matching:
    """Pairs of the baseline's runs and today's, and the runs that only one side has."""

    same: list[tuple[Portion, Portion]]
    changed: list[tuple[Portion, Portion]]
    removed: list[Portion]
    added: list[Portion]


def match(old: Sequence[OperatorUse], new: Sequence[OperatorUse]) -> Matching:
    before = [Portion(use, use.runs) for use in old]
    now = [Portion(use, use.runs) for use in new]
    same, changed = [], []
    for key in (_at_its_line, _in_its_layer, _work):
        pairs, before, now = _pair(before, now, key)
        same += pairs
    for key in (_shapes_in_its_layer, _shapes):
        pairs, before, now = _pair(before, now, key)
        changed += pairs
    # One large run that became many small ones is no change of shape.
    runs_before, runs_now = runs_by_name(before), runs_by_name(now)

    def if_as_often(use: OperatorUse) -> Hashable:
        is_as_often = abs(runs_before[use.name] - runs_now[use.name]) < _NO_RUNS
        return (use.name, use.role) if is_as_often else id(use)

    pairs, before, now = _pair(before, now, if_as_often)
    return Matching(same, changed + pairs, before, now)


def runs_by_name(portions: Iterable[Portion]) -> dict[str, float]:
    runs: dict[str, float] = defaultdict(float)
    for portion in portions:
        runs[portion.use.name] += portion.runs
    return runs


def _pair(
    before: Sequence[Portion], now: Sequence[Portion], key: Callable[[OperatorUse], Hashable]
) -> tuple[list[tuple[Portion, Portion]], list[Portion], list[Portion]]:
    """The pairs with equal keys, and what is left of each side."""
    waiting: dict[Hashable, deque[Portion]] = defaultdict(deque)
    for portion in before:
        waiting[key(portion.use)].append(portion)
    pairs, unpaired = [], []
    for portion in now:
        alike, left = waiting[key(portion.use)], portion.runs
        while alike and left > _NO_RUNS:
            old = alike.popleft()
            runs = min(old.runs, left)
            pairs.append((Portion(old.use, runs), Portion(portion.use, runs)))
            left -= runs
            if old.runs - runs > _NO_RUNS:
                alike.appendleft(Portion(old.use, old.runs - runs))
        if left > _NO_RUNS:
            unpaired.append(Portion(portion.use, left))
    return pairs, [portion for alike in waiting.values() for portion in alike], unpaired


def _work(use: OperatorUse) -> Hashable:
    return use.name, use.role, use.operands, use.inner


def _in_its_layer(use: OperatorUse) -> Hashable:
    return _work(use), use.layer


def _at_its_line(use: OperatorUse) -> Hashable:
    return _in_its_layer(use), use.place and use.place.key


def _shapes(use: OperatorUse) -> Hashable:
    return use.name, use.role, tuple(operand.shape for operand in use.operands)


def _shapes_in_its_layer(use: OperatorUse) -> Hashable:
    return _shapes(use), use.layer
