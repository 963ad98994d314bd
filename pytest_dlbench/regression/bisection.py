"""Finds the commit at which a slowdown begins."""

import math
from collections.abc import Callable, Sequence


def search(
    commits: Sequence[str], whole: float, ratio_at: Callable[[str], float | None]
) -> list[str]:
    """The commits that may be the first slow one. There are several if some gave no time.

    Args:
        commits: Oldest first, from the good one to the bad one.
        whole: The bad one's time over the good one's. A commit is slow if it is nearer to that.
    """
    good, bad, untimed = 0, len(commits) - 1, set[int]()
    while between := [at for at in range(good + 1, bad) if at not in untimed]:
        at = min(between, key=lambda at: abs(2 * at - good - bad))
        if (ratio := ratio_at(commits[at])) is None:
            untimed.add(at)
        elif ratio > math.sqrt(whole):
            bad = at
        else:
            good = at
    return list(commits[good + 1 : bad + 1])
