"""Statistics of one series of samples: its median, its percentiles and how it drifts."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import bdtr, stdtrit

from pytest_dlbench.results.records import Estimate, Measurement

_BLOCKS = 8
# The fewest single calls that percentiles are given for.
FOR_PERCENTILES = 100


def median(samples: Sequence[float]) -> Estimate:
    """The median of two or more positive samples, in the order taken, with a 95% interval.

    That is the wider of two. The one from order statistics assumes independent samples. Timings
    drift, so the other takes its spread from the medians of consecutive blocks.
    """
    values = np.asarray(samples)
    centre = float(np.median(values))
    count = len(values)
    chances = bdtr(np.arange(count), count, 0.5)
    rank = max(int(np.searchsorted(chances, 0.025, side="right")) - 1, 0)
    ordered = np.sort(values)
    blocks = np.log([np.median(block) for block in np.array_split(values, min(count, _BLOCKS))])
    reach = math.exp(stdtrit(len(blocks) - 1, 0.975) * blocks.std(ddof=1) / math.sqrt(len(blocks)))
    low = min(ordered[rank], centre / reach)
    high = max(ordered[-1 - rank], centre * reach)
    return Estimate(centre, float(low), float(high))


def percentiles(measurements: Sequence[Measurement]) -> dict[str, float] | None:
    """p50, p90 and p99 of the samples that are single calls. None if there are too few."""
    calls = [s for one in measurements if one.calls_per_sample == 1 for s in one.samples]
    if len(calls) < FOR_PERCENTILES:
        return None
    return {f"p{rank}": float(np.percentile(calls, rank)) for rank in (50, 90, 99)}


def trend(samples: Sequence[float]) -> float:
    """The last quarter's median over the first quarter's, or 1 if their ranges mostly overlap."""
    quarter = len(samples) // 4
    if quarter < 2:
        return 1.0
    first_low, first_median, first_high = np.percentile(samples[:quarter], [10, 50, 90])
    last_low, last_median, last_high = np.percentile(samples[-quarter:], [10, 50, 90])
    if last_high < first_low or last_low > first_high:
        return float(last_median / first_median)
    return 1.0


def slow_start(samples: Sequence[float]) -> int:
    """How many of the first samples, without a break, are slower than the later half ever is."""
    if len(samples) < 12:
        return 0
    ceiling = 1.05 * np.percentile(samples[len(samples) // 2 :], 95)
    return int(np.argmax(np.asarray(samples) <= ceiling))
