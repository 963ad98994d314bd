"""Verdicts from numbers that were taken at different times.

What separates two runs of unchanged code is the machine's drift, which no run can see in its own
samples. It is learned from the history, and taken to be large until there is one.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

from pytest_dlbench.records import Figure, Run, Verdict
from pytest_dlbench.regression import verdicts
from pytest_dlbench.settings import Limits

METHOD = "stored numbers"
# Enough to outlast the slow spells of a shared machine, which go on for some ten seconds.
MOST_PROCESSES = 5
# Standard deviations of the log ratio of two runs: without a history, and the least with one.
UNKNOWN_DRIFT, _LEAST_DRIFT = 0.10, 0.05
_WEIGHT_OF_UNKNOWN = 4
DISTURBED = "other processes held up nearly every sample"
# As much as sharing a core with two others can explain.
_MOST_DISTURBANCE = 3
_NORMAL = statistics.NormalDist()


def _fastest(figures: Sequence[Figure]) -> tuple[float, float]:
    """The fastest process's median and its relative standard error. Noise mostly adds time."""
    found = [(figure.seconds, 0.0) for figure in figures if figure.timing is None]
    for timing in filter(None, (figure.timing for figure in figures)):
        for samples in (measurement.samples for measurement in timing.measurements):
            low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
            found.append((median, 0.93 * (high - low) / median / math.sqrt(len(samples))))
    return min(found)


def drift(name: str, figure: Figure, history: Iterable[Run]) -> float:
    """From the steps between one benchmark's successive runs under the same conditions."""
    past = [run.figures[name] for run in history if name in run.figures]
    times = [_fastest([run])[0] for run in past if verdicts.incomparable(run, figure) is None]
    steps = [abs(math.log(b / a)) for a, b in pairwise(times)]
    # A real change is one large step, and must not teach that anything goes.
    ceiling = 3 * statistics.median([UNKNOWN_DRIFT / 2, UNKNOWN_DRIFT / 2, *steps])
    squares = sum(min(step, ceiling) ** 2 for step in steps) + _WEIGHT_OF_UNKNOWN * UNKNOWN_DRIFT**2
    return max(math.sqrt(squares / (len(steps) + _WEIGHT_OF_UNKNOWN)), _LEAST_DRIFT)


def verdict(
    old: Figure, new: Sequence[Figure], drift: float, limits: Limits, suite_size: int
) -> Verdict:
    """`new` has one figure for each process, or one for them all."""
    if refused := verdicts.incomparable(old, new[0]):
        return refused
    (before, after), within = zip(_fastest([old]), _fastest(new), strict=True)
    spread = math.hypot(drift, *(min(part, drift) for part in within))
    # Unless a limit was asked for, it is the tightest that this drift lets a run decide.
    limit = limits.time or math.ceil(100 * math.expm1(3 * drift)) / 100
    found = verdicts.decide(
        METHOD,
        math.log(after / before),
        spread * _NORMAL.inv_cdf(0.95),
        spread * _NORMAL.inv_cdf(1 - verdicts.SUITE_FALSE_ALARMS / suite_size),
        limit,
        [figure.seconds / before for figure in new],
    )
    found = verdicts.annotated(found, [old], new, limits.memory)
    disturbed = all(figure.timing and figure.timing.disturbed for figure in new)
    if found.outcome == "slower" and disturbed and after < _MOST_DISTURBANCE * before:
        return replace(found, outcome="inconclusive", reason=DISTURBED)
    return found


def between(old: Run, new: Run, history: Sequence[Run], limits: Limits) -> dict[str, Verdict]:
    # The step that is being judged must not count as drift.
    others = [run for run in history if run.figures != new.figures]
    found = {name: Verdict("missing") for name in old.figures if name not in new.figures}
    found |= dict.fromkeys(new.failed, Verdict("missing", reason="it failed its check"))
    for name, figure in new.figures.items():
        if name in old.figures:
            known = drift(name, old.figures[name], others)
            found[name] = verdict(old.figures[name], [figure], known, limits, len(new.figures))
        else:
            found[name] = Verdict("new")
    return found
