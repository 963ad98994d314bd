"""What a trend means for the code as it is now: which of its slowdowns are still there."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from pytest_dlbench.compare.trends import LIMIT, Trend

# A level is the median of at most this many runs: those before a step, and the latest ones.
_RUNS_BEFORE, _LATEST_RUNS = 20, 5


class ChangeKind(Enum):
    """What kind of change a series had, and for a slowdown, what has become of it."""

    FASTER = auto()
    SLOWER = auto()
    UNDONE = auto()
    PARTLY_UNDONE = auto()
    CREEP = auto()
    RECENT = auto()


@dataclass(frozen=True)
class TimeChange:
    """One change in a series of times.

    Attributes:
        at: The point where it begins.
        before: The seconds of a call before it.
        ratio: The time after it over `before`. If it was partly undone, what is left of that.
    """

    kind: ChangeKind
    at: int
    before: float
    ratio: float


def changes_in(seconds: Sequence[float], trend: Trend) -> Iterator[TimeChange]:
    """`trend` is what `trends.find` gave for `seconds`."""
    yield from _steps(seconds, trend)
    if creep := trend.creep:
        before = statistics.median(seconds[max(creep.start - 2, 0) : creep.start + 2])
        yield TimeChange(ChangeKind.CREEP, creep.start, before, creep.ratio)
    if recent := trend.recent:
        before = statistics.median(seconds[recent.at :]) / recent.ratio
        yield TimeChange(ChangeKind.RECENT, recent.at, before, recent.ratio)


def _steps(seconds: Sequence[float], trend: Trend) -> Iterator[TimeChange]:
    starts = [0, *(step.at for step in trend.steps)]
    now = statistics.median(seconds[max(len(seconds) - _LATEST_RUNS, starts[-1]) :])
    for step, start in zip(trend.steps, starts, strict=False):
        before = statistics.median(seconds[max(step.at - _RUNS_BEFORE, start) : step.at])
        left = now / before
        if step.ratio < 1:
            yield TimeChange(ChangeKind.FASTER, step.at, before, step.ratio)
        elif not any(later.at > step.at and later.ratio < 1 for later in trend.steps):
            yield TimeChange(ChangeKind.SLOWER, step.at, before, step.ratio)
        elif left < 1 + LIMIT:
            yield TimeChange(ChangeKind.UNDONE, step.at, before, step.ratio)
        else:
            yield TimeChange(ChangeKind.PARTLY_UNDONE, step.at, before, min(left, step.ratio))
