"""Verdicts from numbers that were taken at different times.

What separates two runs of unchanged code is the machine's drift, which no run can see in its own
samples. It is learned from the history, and taken to be large until there is one.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from pytest_dlbench.compare import verdicts
from pytest_dlbench.results.records import BenchmarkTime, Measurement, Run, Verdict
from pytest_dlbench.settings import Limits

METHOD = "stored numbers"
# Enough to outlast the slow spells of a shared machine, which go on for some ten seconds.
MOST_PROCESSES = 5
# Standard deviations of the log ratio of two runs: without a history, and the least with one.
UNKNOWN_DRIFT, _LEAST_DRIFT = 0.10, 0.05
# The unknown drift counts as much as this many steps of the history.
_WEIGHT_OF_UNKNOWN = 4
# The largest ratio that sharing a core with two other processes can explain.
_MOST_DISTURBANCE = 3
# Larger steps in a history are changes to the code. They must not widen the limit past that ratio.
_MOST_DRIFT = math.log(_MOST_DISTURBANCE) / 3
# A stall's share of a call does not drift with the machine, so it gets a tighter limit. Half of
# 40%, because a call of microseconds that is timed alone shows only about two thirds of its share.
_STALL_LIMIT = 0.2
_NORMAL = statistics.NormalDist()

FAILED_CHECK = Verdict("missing", reason="it failed its check")
_DISTURBED = "other processes held up nearly every sample"
_MOSTLY_SLOW = "most processes were past the limit, and only the fastest were not"


class StoredVerdict(NamedTuple):
    """A verdict, and whether it would have been "slower" had other processes not been running."""

    verdict: Verdict
    blames_disturbance: bool = False


class _ProcessTime(NamedTuple):
    """One process's seconds per call, and their relative standard error."""

    seconds: float
    error: float


def between(old: Run, new: Run, history: Sequence[Run], limits: Limits) -> dict[str, Verdict]:
    """A verdict for each benchmark of either run, and for each test of `lost_tests`."""
    # The step that is being judged must not count as drift.
    others = [run for run in history if run.benchmarks != new.benchmarks]
    found = {name: Verdict("missing") for name in old.benchmarks if name not in new.benchmarks}
    found |= dict.fromkeys(new.failed_checks, FAILED_CHECK)
    for name, time in new.benchmarks.items():
        if before := old.benchmarks.get(name):
            known_drift = drift(name, before, others)
            found[name] = verdict(before, [time], known_drift, limits, len(new.benchmarks))
        else:
            found[name] = Verdict("new")
    for name, reason in lost_tests(old, new).items():
        found[name] = Verdict("not compared", reason=reason)
    return found


def lost_tests(old: Run, new: Run) -> dict[str, str]:
    """Why each test has no time in `new`, unless it was deleted, deselected or marked to skip."""
    lost = dict(new.failure_reasons)
    for name in old.benchmarks:
        if name in new.benchmarks or name in lost:
            continue
        if name in new.untimed_reasons:
            lost[name] = new.untimed_reasons[name]
        elif not new.finished:
            lost[name] = "the run was killed or stopped before its last test"
    return lost


def needs_another_process(found: Verdict, processes: int) -> bool:
    """A bad reading is tried again, and a good one after it has to be seen twice."""
    if processes >= MOST_PROCESSES:
        return False
    return found.regressed or found.outcome == "inconclusive" or processes == 2


def drift(name: str, baseline: BenchmarkTime, history: Iterable[Run]) -> float:
    """The deviation of the log ratio of a benchmark's successive runs under equal conditions."""
    past = [run.benchmarks[name] for run in history if name in run.benchmarks]
    comparable = [time for time in past if verdicts.incomparable(time, baseline) is None]
    fastest = [_process_times([time])[0].seconds for time in comparable]
    steps = [abs(math.log(later / earlier)) for earlier, later in pairwise(fastest)]
    # A real change is one large step, which must not make the drift look large.
    ceiling = 3 * statistics.median([UNKNOWN_DRIFT / 2, UNKNOWN_DRIFT / 2, *steps])
    squares = sum(min(step, ceiling) ** 2 for step in steps) + _WEIGHT_OF_UNKNOWN * UNKNOWN_DRIFT**2
    learned = math.sqrt(squares / (len(steps) + _WEIGHT_OF_UNKNOWN))
    return min(max(learned, _LEAST_DRIFT), _MOST_DRIFT)


def verdict(
    old: BenchmarkTime, new: Sequence[BenchmarkTime], drift: float, limits: Limits, suite_size: int
) -> Verdict:
    """`new` has one time for each process, or one for them all."""
    return judge(old, new, drift, limits, suite_size).verdict


def judge(
    old: BenchmarkTime, new: Sequence[BenchmarkTime], drift: float, limits: Limits, suite_size: int
) -> StoredVerdict:
    """`verdict`, for a caller that also has to know whether other processes were blamed."""
    if refused := verdicts.incomparable(old, new[0]):
        return StoredVerdict(refused)
    with_stalls = any(measurement.stall for measurement in _measurements([old, *new]))
    new_processes = _process_times(new, with_stalls)
    # Noise mostly adds time, so the fastest process of each side counts.
    before = _process_times([old], with_stalls)[0]
    after = new_processes[0]
    ratio = after.seconds / before.seconds
    spread = math.hypot(drift, min(before.error, drift), min(after.error, drift))
    # Unless a limit was asked for, it is the tightest that this drift lets a run decide.
    limit = limits.time or math.ceil(100 * math.expm1(3 * drift)) / 100
    found = verdicts.decide(
        METHOD,
        centre=math.log(ratio),
        reach=spread * _NORMAL.inv_cdf(0.95),
        suite_reach=spread * _NORMAL.inv_cdf(1 - verdicts.SUITE_FALSE_ALARMS / suite_size),
        limit=limit,
        ratios=[time.seconds / before.seconds for time in new],
    )
    found = verdicts.annotated(found, [old], new, limits.memory)

    if found.outcome == "slower":
        if _all_disturbed(new) and after.seconds < _MOST_DISTURBANCE * before.seconds:
            excused = replace(found, outcome="inconclusive", reason=_DISTURBED)
            return StoredVerdict(excused, blames_disturbance=True)
        return StoredVerdict(found)
    if stalled := _slower_by_stalls(found, _added_by_stalls(old, new), ratio, limits):
        return StoredVerdict(stalled)
    usual = statistics.median_low(process.seconds for process in new_processes)
    if found.outcome in ("same", "faster") and usual > before.seconds * (1 + limit):
        return StoredVerdict(replace(found, outcome="inconclusive", reason=_MOSTLY_SLOW))
    return StoredVerdict(found)


def _measurements(times: Sequence[BenchmarkTime]) -> list[Measurement]:
    return [
        measurement for time in times if time.timing for measurement in time.timing.measurements
    ]


def _all_disturbed(times: Sequence[BenchmarkTime]) -> bool:
    return all(time.timing and time.timing.disturbed for time in times)


def _process_times(times: Sequence[BenchmarkTime], with_stalls: bool = False) -> list[_ProcessTime]:
    """The fastest comes first. `with_stalls`, one whose median leaves stalls out gives its mean."""
    found = [_ProcessTime(time.seconds, 0.0) for time in times if time.timing is None]
    for measurement in _measurements(times):
        samples, stall = measurement.samples, measurement.stall
        low, median, high = _quartiles(samples)
        # The standard error of the median of normal samples, from their interquartile range.
        error = 0.93 * (high - low) / median / math.sqrt(len(samples))
        median_has_stalls = stall is not None and measurement.calls_per_sample >= stall.every
        seconds = statistics.fmean(samples) if with_stalls and not median_has_stalls else median
        found.append(_ProcessTime(seconds, error))
    return sorted(found)


def _quartiles(samples: Sequence[float]) -> list[float]:
    if len(samples) == 1:
        return [samples[0]] * 3
    return statistics.quantiles(samples, method="inclusive")


def _slower_by_stalls(found: Verdict, added: float, ratio: float, limits: Limits) -> Verdict | None:
    """`found` as "slower", if both the new stalls and the whole time pass the limit for stalls."""
    limit = max(limits.time or 0, _STALL_LIMIT)
    if min(added, ratio - 1) <= limit:
        return None
    stalled = f"new stalls add {added:.0%} to a call, which no drift explains"
    reason = f"{found.reason}; {stalled}" if found.reason else stalled
    return replace(found, outcome="slower", limit=limit, detectable=limit, reason=reason)


def _added_by_stalls(old: BenchmarkTime, new: Sequence[BenchmarkTime]) -> float:
    """The share of a call that stalls add in the usual new process, beyond the usual old one's."""
    before = [_old_stall_share(measurement) for measurement in _measurements([old])]
    after = [_stall_share(measurement) for measurement in _measurements(new)]
    if not before or not after:
        return 0.0
    return (1 + statistics.median_low(after)) / (1 + statistics.median_high(before)) - 1


def _stall_share(measurement: Measurement) -> float:
    return measurement.stall.share if measurement.stall else 0.0


def _old_stall_share(measurement: Measurement) -> float:
    if measurement.longest_period is not None:
        return _stall_share(measurement)
    # An earlier release did not look for stalls, so its samples have to tell.
    samples = measurement.samples
    return max(statistics.fmean(samples) / statistics.median(samples) - 1, 0.0)
