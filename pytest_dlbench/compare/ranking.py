"""Ranks contenders from their times in the same rounds."""

import math
import statistics
from collections.abc import Mapping, Sequence

from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Estimate, Standing

# Two processes that run the same code differ by up to this, which no number of rounds shows.
_PROCESS_BIAS = 0.03


def _ratio(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """The median ratio over the rounds, with its interval widened by the processes' bias."""
    paired = estimates.median([a / b for a, b in zip(ours, theirs, strict=True)])
    below, above = (
        math.exp(math.hypot(math.log(end / paired.value), _PROCESS_BIAS))
        for end in (paired.low, paired.high)
    )
    return Estimate(paired.value, paired.value / below, paired.value * above)


def standings(contest: str, series: Mapping[str, Sequence[float]]) -> dict[str, Standing]:
    """`series` has each contender's time in each round, by its name.

    Going from the fastest to the slowest, a contender shares the rank of the last one that began
    a rank, unless it is shown to be slower than that.
    """
    usual = [statistics.geometric_mean(times) for times in zip(*series.values(), strict=True)]
    order = sorted(series, key=lambda name: _ratio(series[name], usual).value)
    fastest = order[0]
    leader = fastest
    ranks = {}
    for name in order:
        if _ratio(series[name], series[leader]).low > 1:
            leader = name
        ranks[name] = order.index(leader) + 1
    return {
        name: Standing(
            contest,
            rank,
            tied=list(ranks.values()).count(rank) > 1,
            ratio=Estimate(1, 1, 1) if name == fastest else _ratio(series[name], series[fastest]),
        )
        for name, rank in ranks.items()
    }
