"""The two sides' times, and the one cause that the gate's own samples show: a few slow calls.

A profile is too short to hold such a call.
"""

import statistics
from collections.abc import Sequence

from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.results.records import (
    BenchmarkTime,
    Cause,
    Explanation,
    Measurement,
    Result,
    Verdict,
)

# The medians of the two sides cannot drift so far from their ratio, so it is one of means.
_RATIO_OF_MEANS = 1.25
# Of the slowdown. A stall that both sides have differs by less. Empirical.
_LEAST_SHARE = 0.2


def before_profiling(verdict: Verdict, evidence: Evidence) -> Explanation:
    """One side's time follows from the other's and the ratio, which drift does not affect."""
    assert verdict.ratio is not None
    if launches := evidence.slower_launches:
        return Explanation(statistics.median(launches.old), statistics.median(launches.new))
    ratio = verdict.ratio.value
    new = _median(evidence.new)
    if not evidence.old:  # Stored numbers stand for the baseline.
        return Explanation(new / ratio, new)
    old = _median(evidence.old)
    worst = max((one.spikes.worst_seconds for one in _taken(evidence.new) if one.spikes), default=0)
    if worst and ratio > _RATIO_OF_MEANS * new / old:
        text = f"A few calls take far longer than the rest, by up to {1e3 * worst:,.1f} ms."
        return Explanation(old, old * ratio, [Cause("stall", text, old * ratio - new)])
    added = _stall_seconds(evidence.new) - _stall_seconds(evidence.old)
    if added < _LEAST_SHARE * (new - new / ratio):
        return Explanation(new / ratio, new)
    stall = next(one.stall for one in _taken(evidence.new) if one.stall)
    text = f"One call in {stall.every} stalls for {1e3 * stall.seconds:,.3g} ms."
    return Explanation(new / ratio, new, [Cause("stall", text, min(added, new - new / ratio))])


def _median(results: Sequence[Result]) -> float:
    return statistics.median(BenchmarkTime.of(result).seconds for result in results)


def _taken(results: Sequence[Result]) -> list[Measurement]:
    return [result.timing.measurements[0] for result in results if result.timing]


def _stall_seconds(results: Sequence[Result]) -> float:
    """What a stall adds to the mean call in most of a side's processes."""
    stalls = [one.stall for one in _taken(results)]
    return statistics.median_low([s.seconds / s.every if s else 0.0 for s in stalls] or [0.0])
