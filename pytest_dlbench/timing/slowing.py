"""Tells a call that gets slower with every use from a machine that gets slower with time."""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import combinations

# Less than this over a whole measurement is inside a gate's usual limit.
_SUSPECT_RISE = 1.05
# Each round makes calls for long enough to expect this rise, if that takes only so many seconds.
_RISE_PER_ROUND, _LONGEST_ROUND = 0.1, 0.25
# Reading the time takes calls too. They are this share of a round's, so they add little.
_READING_SHARE = 1 / 8
_FEWEST_SAMPLES = 4
# Noise wins a round one time in three at most, and so eight of ten about one time in 300. It
# also puts ten readings this nearly in order about one time in 500.
_WINS, _LOSSES, _IN_ORDER = 8, 2, 0.85
_LEAST_RISE_PER_ROUND, _LEAST_RISE = 1.005, 1.1


def is_suspect(samples: Sequence[float]) -> bool:
    """Whether each third of the samples is slower than the one before."""
    first, middle, last = _thirds(samples)
    return first < middle < last and last > _SUSPECT_RISE * first


def rise_with_use(
    samples: Sequence[float],
    calls: int,
    sample: Callable[[], float],
    idle: Callable[[float], None],
) -> float | None:
    """How many times slower a call became, if it is the calls that slow it and not the clock.

    Rounds of calls alternate with equally long rests. A machine drifts in both alike.
    `sample` takes one more like `samples`, of `calls` calls, and `idle` keeps a core busy.
    """
    if not is_suspect(samples):
        return None
    first, _, last = _thirds(samples)
    rise_per_sample = (1 - first / last) / (len(samples) * 2 / 3)
    count = min(_RISE_PER_ROUND / rise_per_sample, _LONGEST_ROUND / (last * calls))
    count = max(math.ceil(count), _FEWEST_SAMPLES)

    def reading() -> float:
        return min(sample() for _ in range(math.ceil(count * _READING_SHARE)))

    before, wins, losses = reading(), 0, 0
    readings = [before]
    while wins < _WINS:
        busy = calls * sum(sample() for _ in range(count))
        after = reading()
        readings.append(after)
        rise, won = after / before, False
        before = after
        if rise > _LEAST_RISE_PER_ROUND:
            idle(busy)
            before = reading()
            # What rose with heat falls in a rest, and what rose with the clock goes on rising.
            won = abs(math.log(before / after)) < 0.7 * math.log(rise)
        wins, losses = wins + won, losses + (not won)
        if losses > _LOSSES or (losses == _LOSSES and not wins):
            return None
    in_order = statistics.fmean(early < late for early, late in combinations(readings, 2))
    if in_order < _IN_ORDER or readings[-1] < _LEAST_RISE * readings[0]:
        return None
    return readings[-1] / first


def _thirds(samples: Sequence[float]) -> tuple[float, float, float]:
    third = max(len(samples) // 3, 1)
    middle = samples[third:-third] or samples
    first, last = samples[:third], samples[-third:]
    return statistics.median(first), statistics.median(middle), statistics.median(last)
