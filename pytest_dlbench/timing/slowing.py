"""Tells a call that gets slower with every use from a machine that gets slower with time."""

import statistics
from collections.abc import Callable, Sequence
from itertools import combinations, pairwise

from pytest_dlbench.timing import disturbance

# Less than this over a whole measurement is inside a gate's usual limit.
_SUSPECT_RISE = 1.05
# Each round makes calls for long enough to expect this rise, if that takes only so many seconds.
_RISE_PER_ROUND, _LONGEST_ROUND, _FEWEST_SAMPLES = 0.15, 0.3, 4
# A round wins if it is this much slower than the one before. Noise wins one time in three, so it
# gets this far ahead, before it falls this far behind, about one time in 200.
_WINNING_RISE, _AHEAD, _BEHIND, _MOST_ROUNDS = 1.01, 7, 2, 20
# The share of all pairs of rounds in which the later one has to be the slower.
_IN_ORDER = 0.85
# Rests are slow, so they begin at this score, which most false leads never reach.
_RESTS_FROM = 2
# From a round's first quarter to its last, the time rises by 3/4 of a round's worth. From there
# to the next round's first quarter it rises by 1/4 if calls cause it, and with a rest of two
# rounds, by 9/4 if the clock does. The ratios are 1/3 and 3, and the line between them is at 1.
_REST = 2
# With less than a quarter of its time its own, a sample says little of the code.
_CROWDED = 0.75

# Returns the seconds for a call, and the share of them that was spent waiting for a core.
Sample = Callable[[], tuple[float, float]]


def rise_with_use(
    samples: Sequence[float],
    calls: int,
    sample: Sample,
    idle: Callable[[float], None],
) -> float | None:
    """How many times slower a call became, if it is the calls that slow it and not the clock.

    If `samples` end slower than they began, rounds of further ones alternate with rests.
    `sample` takes one more, of `calls` calls, and `idle` keeps a core busy.
    """
    third = max(len(samples) // 3, 1)
    first, last = _level(samples[:third]), _level(samples[-third:])
    if last <= _SUSPECT_RISE * first:
        return None
    added_per_sample = (last - first) / (len(samples) - third)
    levels = [last]
    score = 0
    after_rests: list[list[float]] = []
    while score < _AHEAD:
        wanted = _RISE_PER_ROUND * levels[-1] / added_per_sample
        taken = _round(sample, calls, wanted)
        if taken is None:
            return None
        levels.append(_level(taken))
        score += 1 if levels[-1] > _WINNING_RISE * levels[-2] else -1
        if score <= -_BEHIND or len(levels) > _MOST_ROUNDS or levels[-1] <= _SUSPECT_RISE * first:
            return None
        if after_rests or score >= _RESTS_FROM:
            after_rests.append(taken)
            if score < _AHEAD:
                idle(_REST * calls * sum(taken))
    in_order = statistics.fmean(early < late for early, late in combinations(levels, 2))
    if in_order < _IN_ORDER or not _rises_in_calls_alone(after_rests):
        return None
    return levels[-1] / first


def _round(sample: Sample, calls: int, wanted: float) -> list[float] | None:
    """About `wanted` samples, less their waits. None if other processes have the cores."""
    taken = [sample() for _ in range(_FEWEST_SAMPLES)]
    spent = calls * sum(seconds for seconds, _ in taken)
    while len(taken) < wanted and spent < _LONGEST_ROUND:
        taken.append(sample())
        spent += calls * taken[-1][0]
    if statistics.median(waited for _, waited in taken) > _CROWDED:
        return None
    return [disturbance.without_waits(*one) for one in taken]


def _rises_in_calls_alone(rounds: Sequence[Sequence[float]]) -> bool:
    """Whether the time rises more within `rounds` than in the rests between them."""
    ends = []
    for taken in rounds:
        quarter = len(taken) // 4
        ends.append((_level(taken[:quarter]), _level(taken[-quarter:])))
    in_calls = statistics.median(end - start for start, end in ends)
    in_rests = statistics.median(start - end for (_, end), (start, _) in pairwise(ends))
    return in_calls > max(in_rests, 0)


def _level(samples: Sequence[float]) -> float:
    """The lower quartile, since noise adds time."""
    return sorted(samples)[len(samples) // 4]
