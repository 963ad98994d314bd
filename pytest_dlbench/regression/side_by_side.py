"""Verdicts from pairs of live processes.

Each process has a bias of its own that no amount of sampling removes, so a pair gives one ratio,
and the pairs are the sample.
"""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from pytest_dlbench.records import Verdict
from pytest_dlbench.regression import verdicts

METHOD = "side by side"
DEFAULT_LIMIT = 0.05
LEAST_PAIRS, MOST_PAIRS = 3, 12
_CONFIDENCE = 0.99
# Three pairs can agree by chance far better than processes ever do.
_LEAST_SPREAD = 0.003


def verdict(ratios: Sequence[float], limit: float | None, suite_size: int) -> Verdict:
    """From two or more pairs' ratios of the new time to the old."""
    logs = sorted(map(math.log, ratios))
    # Yuen's trimmed mean, so that one unlucky process does not leave the question open for good.
    cut = len(logs) // 6
    kept = logs[cut : len(logs) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    spread = max(statistics.stdev(winsorised), _LEAST_SPREAD)
    error = spread * math.sqrt((len(logs) - 1) / (len(kept) * (len(kept) - 1)))
    # Every look at the data is another chance of a false alarm.
    rare = verdicts.SUITE_FALSE_ALARMS / suite_size / 2
    reach, suite_reach = (error * float(stdtrit(len(kept) - 1, p)) for p in (_CONFIDENCE, 1 - rare))
    centre = statistics.fmean(kept)
    return verdicts.decide(METHOD, centre, reach, suite_reach, limit or DEFAULT_LIMIT, ratios)


def is_settled(ratios: Sequence[float], limit: float | None, suite_size: int) -> bool:
    if len(ratios) < LEAST_PAIRS:
        return False
    return len(ratios) >= MOST_PAIRS or verdict(ratios, limit, suite_size).outcome != "inconclusive"
