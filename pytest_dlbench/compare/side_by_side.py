"""Verdicts from pairs of live processes.

Each process has a bias of its own that no amount of sampling removes, so a pair gives one ratio,
and the pairs are the sample.
"""

import math
import statistics
from collections.abc import Sequence

from scipy.special import stdtrit

from pytest_dlbench.compare import verdicts
from pytest_dlbench.results.records import Verdict

METHOD = "side by side"
DEFAULT_LIMIT = 0.05
LEAST_PAIRS, MOST_PAIRS = 3, 12
# For a test that is inconclusive and looks slower, where stopping could mean a wrong red or green.
_MOST_PAIRS_IF_SUSPECT = 24
# Short pairs are rougher and cheaper, so while a test may be past twice the limit, it goes on
# beyond those counts for this long.
_PATIENCE_SECONDS, _MOST_SHORT_PAIRS = 10.0, 60
_CONFIDENCE = 0.99
# Three pairs can agree by chance far better than processes ever do.
_LEAST_SPREAD = 0.003


def verdict(
    ratios: Sequence[float], limit: float | None, suite_size: int, disturbed: bool = False
) -> Verdict:
    """The verdict on two or more pairs' ratios of the new time to the old.

    A sixth of the pairs is set aside at each end. If wild ones still leave the question open, the
    middle third decides it. That may always show a slowdown, but clears the code only if other
    processes `disturbed` the pairs: on a quiet machine, a slow process is the code's own doing.
    """
    count = len(ratios)
    usual = _trimmed(ratios, count // 6, limit, suite_size)
    if usual.outcome != "inconclusive" or count < 2 * LEAST_PAIRS:
        return usual
    middle = _trimmed(ratios, min(count // 3, (count - LEAST_PAIRS) // 2), limit, suite_size)
    if disturbed or middle.regressed or middle.unproven:
        return middle
    return usual


def _trimmed(ratios: Sequence[float], cut: int, limit: float | None, suite_size: int) -> Verdict:
    """The verdict by Yuen's trimmed mean, which leaves out the `cut` lowest and highest."""
    logs = sorted(map(math.log, ratios))
    kept = logs[cut : len(logs) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    spread = max(statistics.stdev(winsorised), _LEAST_SPREAD)
    error = spread * math.sqrt((len(logs) - 1) / (len(kept) * (len(kept) - 1)))
    # Every look at the data is another chance of a false alarm.
    rare = verdicts.SUITE_FALSE_ALARMS / suite_size / 2
    reach = error * float(stdtrit(len(kept) - 1, _CONFIDENCE))
    suite_reach = error * float(stdtrit(len(kept) - 1, 1 - rare))
    centre = statistics.fmean(kept)
    return verdicts.decide(METHOD, centre, reach, suite_reach, limit or DEFAULT_LIMIT, ratios)


def is_settled(
    ratios: Sequence[float],
    limit: float | None,
    suite_size: int,
    disturbed: bool = False,
    seconds: float = math.inf,
) -> bool:
    """Whether the verdict is decided, or more pairs are not worth it. These took `seconds`."""
    if len(ratios) < LEAST_PAIRS:
        return False
    found = verdict(ratios, limit, suite_size, disturbed)
    if found.outcome != "inconclusive":
        return True
    limit = limit or DEFAULT_LIMIT
    suspect = found.unproven or statistics.median(ratios) > 1 + limit
    may_be_far_past = found.ratio is not None and found.ratio.high > 1 + 2 * limit
    if (suspect or may_be_far_past) and seconds < _PATIENCE_SECONDS:
        return len(ratios) >= _MOST_SHORT_PAIRS
    if found.unproven and not disturbed and min(ratios) > 1 - limit:
        return len(ratios) >= MOST_PAIRS  # Noise would have made it look faster at times.
    return len(ratios) >= (_MOST_PAIRS_IF_SUSPECT if suspect else MOST_PAIRS)
