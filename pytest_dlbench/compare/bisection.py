"""Finds the commit at which a slowdown begins.

`whole` is always the bad commit's time over the good one's.
"""

import math
from collections.abc import Callable, Mapping, Sequence

from pytest_dlbench.results.records import Estimate

# Halving can end on a slowdown that was later undone, so this many later commits are tried too.
_PROBES = 3


def threshold(whole: float) -> float:
    """The ratio above which a commit counts as slow, since it is nearer to the bad one."""
    return math.sqrt(whole)


def search(
    commits: Sequence[str], whole: float, ratio_at: Callable[[str], float | None]
) -> list[str]:
    """The commits that may be the first slow one. There are several if some gave no time.

    Args:
        commits: Oldest first, from the good one to the bad one.
        ratio_at: Times a commit against the good one. It returns None if that gave no time.
    """
    last = len(commits) - 1
    is_slow: dict[int, bool | None] = {0: False, last: True}
    probes_left = _PROBES
    while True:
        good, bad = _bracket(is_slow)
        untried = [index for index in range(good, last) if index not in is_slow]
        if between := [index for index in untried if index < bad]:
            chosen = min(between, key=lambda index: abs(2 * index - good - bad))
        elif untried and probes_left:
            probes_left -= 1
            chosen = max(untried, key=lambda index: (_distance(index, is_slow), index))
        else:
            return list(commits[good + 1 : bad + 1])
        ratio = ratio_at(commits[chosen])
        is_slow[chosen] = None if ratio is None else ratio > threshold(whole)


def _bracket(is_slow: Mapping[int, bool | None]) -> tuple[int, int]:
    """The last commit that is known to be fast, and the first slow one after it."""
    good = max(index for index, slow in is_slow.items() if slow is False)
    bad = min(index for index, slow in is_slow.items() if slow and index > good)
    return good, bad


def _distance(index: int, tried: Mapping[int, object]) -> int:
    return min(abs(index - other) for other in tried)


def is_a_cause(against_parent: Estimate, whole: float) -> bool:
    """Whether a commit is surely slower than its parent, by a third of the slowdown or more."""
    return against_parent.low > 1 and against_parent.value > whole ** (1 / 3)


def is_only_a_part(against_parent: Estimate, whole: float) -> bool:
    """Whether other commits must have added to the slowdown too."""
    from pytest_dlbench.compare import trends  # It loads SciPy, which no other command needs.

    return against_parent.high * (1 + trends.LIMIT) < whole
