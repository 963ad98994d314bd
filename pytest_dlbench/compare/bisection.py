"""Finds the commit at which a slowdown begins."""

import math
from collections.abc import Callable, Sequence

# Halving can end on a slowdown that was later undone, so this many later commits are tried too.
_PROBES = 3


def search(
    commits: Sequence[str], whole: float, ratio_at: Callable[[str], float | None]
) -> list[str]:
    """The commits that may be the first slow one. There are several if some gave no time.

    Args:
        commits: Oldest first, from the good one to the bad one.
        whole: The bad one's time over the good one's. A commit is slow if it is nearer to that.
    """
    last = len(commits) - 1
    slow: dict[int, bool | None] = {0: False, last: True}
    probes = _PROBES
    while True:
        good = max(at for at, found in slow.items() if found is False)
        bad = min(at for at, found in slow.items() if found and at > good)
        untried = [at for at in range(good, last) if at not in slow]
        if between := [at for at in untried if at < bad]:
            at = min(between, key=lambda at: abs(2 * at - good - bad))
        elif untried and probes:
            probes -= 1
            at = max(untried, key=lambda at: (min(abs(at - known) for known in slow), at))
        else:
            return list(commits[good + 1 : bad + 1])
        ratio = ratio_at(commits[at])
        slow[at] = None if ratio is None else ratio > math.sqrt(whole)
