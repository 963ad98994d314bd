"""Verdicts from numbers that were taken at different times.

What separates two runs of unchanged code is the machine's drift, which no run can see in its own
samples. It is learned from the history, and taken to be large until there is one.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pytest_dlbench.compare import verdicts
from pytest_dlbench.results.records import BenchmarkTime, Measurement, Run, Verdict
from pytest_dlbench.settings import Limits

METHOD = "stored numbers"
# Enough to outlast the slow spells of a shared machine, which go on for some ten seconds.
MOST_PROCESSES = 5
# Standard deviations of the log ratio of two runs: without a history, and the least with one.
UNKNOWN_DRIFT, _LEAST_DRIFT = 0.10, 0.05
_WEIGHT_OF_UNKNOWN = 4
DISTURBED = "other processes held up nearly every sample"
_MOSTLY_SLOW = "most processes were past the limit, and only the fastest were not"
# As much as sharing a core with two others can explain.
_MOST_DISTURBANCE = 3
# A stall's share of a call does not drift with the machine, so it gets a tighter limit. Half of
# 40%, because a call of microseconds that is timed alone shows only about two thirds of its share.
_STALL_LIMIT = 0.2
_NORMAL = statistics.NormalDist()


def _measurements(figures: Sequence[BenchmarkTime]) -> list[Measurement]:
    return [one for figure in figures if figure.timing for one in figure.timing.measurements]


def _readings(figures: Sequence[BenchmarkTime], stalls: bool = False) -> list[tuple[float, float]]:
    """Each process's time and its relative standard error, the fastest first.

    With `stalls`, a process whose median would leave them out counts with its mean.
    """
    found = [(figure.seconds, 0.0) for figure in figures if figure.timing is None]
    for one in _measurements(figures):
        low, median, high = map(float, np.percentile(one.samples, [25, 50, 75]))
        error = 0.93 * (high - low) / median / math.sqrt(len(one.samples))
        in_median = one.stall is not None and one.calls_per_sample >= one.stall.every
        seconds = statistics.fmean(one.samples) if stalls and not in_median else median
        found.append((seconds, error))
    return sorted(found)


def _stall_share(measurement: Measurement) -> float:
    if measurement.longest_period is None:
        # An earlier release did not look for stalls, so its samples have to tell.
        samples = measurement.samples
        return max(statistics.fmean(samples) / statistics.median(samples) - 1, 0.0)
    return measurement.stall.share if measurement.stall else 0.0


def _added_by_stalls(old: BenchmarkTime, new: Sequence[BenchmarkTime]) -> float:
    """The share of a call that stalls add in the usual new process, beyond the usual old one's."""
    before = [_stall_share(one) for one in _measurements([old])]
    after = [one.stall.share if one.stall else 0.0 for one in _measurements(new)]
    if not before or not after:
        return 0.0
    return (1 + statistics.median_low(after)) / (1 + statistics.median_high(before)) - 1


def needs_another_process(found: Verdict, processes: int) -> bool:
    """A bad reading is tried again, and a good one after it has to be seen twice."""
    if processes >= MOST_PROCESSES:
        return False
    return found.regressed or found.outcome == "inconclusive" or processes == 2


def drift(name: str, figure: BenchmarkTime, history: Iterable[Run]) -> float:
    """From the steps between one benchmark's successive runs under the same conditions."""
    past = [run.benchmarks[name] for run in history if name in run.benchmarks]
    times = [_readings([run])[0][0] for run in past if verdicts.incomparable(run, figure) is None]
    steps = [abs(math.log(b / a)) for a, b in pairwise(times)]
    # A real change is one large step, and must not teach that anything goes.
    ceiling = 3 * statistics.median([UNKNOWN_DRIFT / 2, UNKNOWN_DRIFT / 2, *steps])
    squares = sum(min(step, ceiling) ** 2 for step in steps) + _WEIGHT_OF_UNKNOWN * UNKNOWN_DRIFT**2
    return max(math.sqrt(squares / (len(steps) + _WEIGHT_OF_UNKNOWN)), _LEAST_DRIFT)


def verdict(
    old: BenchmarkTime, new: Sequence[BenchmarkTime], drift: float, limits: Limits, suite_size: int
) -> Verdict:
    """`new` has one figure for each process, or one for them all."""
    if refused := verdicts.incomparable(old, new[0]):
        return refused
    stalls = any(one.stall for one in _measurements([old, *new]))
    theirs, ours = _readings([old], stalls), _readings(new, stalls)
    # Noise mostly adds time, so the fastest process counts.
    (before, after), within = zip(theirs[0], ours[0], strict=True)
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
    added, stall_limit = _added_by_stalls(old, new), max(limits.time or 0, _STALL_LIMIT)
    if found.outcome != "slower" and min(added, after / before - 1) > stall_limit:
        stalled = f"new stalls add {added:.0%} to a call, which no drift explains"
        reason = "; ".join(filter(None, (found.reason, stalled)))
        return replace(
            found, outcome="slower", limit=stall_limit, detectable=stall_limit, reason=reason
        )
    usual = statistics.median_low(seconds for seconds, _ in ours)
    if found.outcome in ("same", "faster") and usual > before * (1 + limit):
        return replace(found, outcome="inconclusive", reason=_MOSTLY_SLOW)
    disturbed = all(figure.timing and figure.timing.disturbed for figure in new)
    if found.outcome == "slower" and disturbed and after < _MOST_DISTURBANCE * before:
        return replace(found, outcome="inconclusive", reason=DISTURBED)
    return found


def between(old: Run, new: Run, history: Sequence[Run], limits: Limits) -> dict[str, Verdict]:
    # The step that is being judged must not count as drift.
    others = [run for run in history if run.benchmarks != new.benchmarks]
    found = {name: Verdict("missing") for name in old.benchmarks if name not in new.benchmarks}
    found |= dict.fromkeys(new.failed, Verdict("missing", reason="it failed its check"))
    for name, figure in new.benchmarks.items():
        if name in old.benchmarks:
            known = drift(name, old.benchmarks[name], others)
            found[name] = verdict(
                old.benchmarks[name], [figure], known, limits, len(new.benchmarks)
            )
        else:
            found[name] = Verdict("new")
    return found
