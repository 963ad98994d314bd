"""Weighs the differences between two profiles, and keeps the largest that are no noise.

That an operator was added is a fact, while that it is slower is a measurement. So a difference of
time alone has to be larger to count, and gets only what the structural ones leave.
"""

import statistics
from dataclasses import replace

import numpy as np

from pytest_dlbench.compare.causes import findings
from pytest_dlbench.compare.causes.findings import Finding
from pytest_dlbench.compare.causes.matching import Matching, Rounds, match
from pytest_dlbench.compare.causes.profiles import SideProfile
from pytest_dlbench.compare.causes.wording import Wording
from pytest_dlbench.results.records import (
    Cause,
    CauseKind,
    Explanation,
    Total,
)

_MOST_CAUSES = 3
# The share of the rounds in which a cause must cost time. Chance gives 9 of 11 in 3% of cases.
_LEAST_ROUNDS = 0.8
# The least shares of the slowdown for a structural cause, and for one of time alone. Empirical.
_LEAST_STRUCTURAL, _LEAST_TIMED = 0.03, 0.2
# Where its buffers lie can change an operator's time by 10% or 20%, but not by this factor.
_SURELY_SLOWER = 1.5
# The most seconds that Python and a framework take around one operator. Empirical.
_MOST_DISPATCH = 1e-5
_OF_OTHER_OPERATORS = ("added", "replaced", "lost fusion", "more calls")
_ONLY_PYTHON = "no framework's profiler saw it, so operators count as Python's time"


def explain(times: Explanation, old: SideProfile, new: SideProfile) -> Explanation:
    """Add the causes to `times`. The two profiles have the same number of rounds."""
    assert times.old_seconds is not None
    assert times.new_seconds is not None
    slowdown = times.new_seconds - times.old_seconds
    # The machine may have been faster or slower during the gate than it is now, and a profiler
    # slows what it watches.
    parts = sum((np.array(use.seconds) for use in new.operators or ()), np.array(new.outside))
    usual_call = times.new_seconds - sum(cause.seconds for cause in times.causes)
    scale = usual_call / float(np.median(parts))
    found = [
        replace(cause, seconds=min(cause.seconds * scale, usual_call))
        for cause in _causes(old, new, slowdown / scale)
    ]
    causes = sorted([*times.causes, *found], key=lambda cause: -cause.seconds)[:_MOST_CAUSES]
    return replace(
        times,
        causes=causes,
        accounted=min(sum(cause.seconds for cause in causes) / slowdown, 1.0),
        totals=_totals(old, new),
        old_trace=old.trace,
        new_trace=new.trace,
        reason=_ONLY_PYTHON if new.operators is None else None,
    )


def _causes(old: SideProfile, new: SideProfile, slowdown: float) -> list[Cause]:
    matching = match(old.operators or [], new.operators or [])
    structural, slower = _findings(matching, old, new, slowdown)
    outside = np.array(new.outside) - np.array(old.outside)
    python = outside - _share_out(structural, max(float(np.median(outside)), 0.0), old, new)
    wording = Wording(old, new)
    causes = [
        wording.cause(finding, finding.seconds)
        for finding in structural
        if _stands_out(finding.growth, _LEAST_STRUCTURAL * slowdown)
    ]
    left = slowdown - sum(cause.seconds for cause in causes)
    for finding in slower:
        seconds = _credible(finding.growth, findings.usual(finding.old), left)
        if seconds >= _LEAST_TIMED * slowdown:
            causes.append(wording.cause(finding, seconds))
    seconds = _credible(python, statistics.median(old.outside), left)
    if _stands_out(python, 0.0) and seconds >= _LEAST_TIMED * slowdown:
        differ = matching.changed or matching.added or matching.removed
        causes.append(wording.python(seconds, bool(matching.same) and not differ))
    return causes


def _findings(
    matching: Matching, old: SideProfile, new: SideProfile, slowdown: float
) -> tuple[list[Finding], list[Finding]]:
    """The differences in what runs, and those of time alone."""
    structural = findings.structural(matching, {use.name for use in old.operators or ()})
    slower = _slower_operators(matching, slowdown)
    if kind := _change_in_compiling(old, new):
        uncompiled = [finding for finding in slower if finding.new[0].use.role != "compiled"]
        return _blamed_on_compiling(kind, structural, matching), uncompiled
    if old.threads != new.threads and slower:
        return [*structural, _merged("threads", slower)], []
    return structural, slower


def _stands_out(growth: Rounds, least: float) -> bool:
    return bool(np.median(growth) >= least and np.mean(growth > 0) >= _LEAST_ROUNDS)


def _credible(growth: Rounds, before: float, left: float) -> float:
    """Growth that may be a process's own bias gets no more than is `left` to explain."""
    seconds = float(np.median(growth))
    return seconds if before + seconds >= _SURELY_SLOWER * before else min(seconds, left)


def _slower_operators(matching: Matching, slowdown: float) -> list[Finding]:
    """One slower layer may not stand out among all the runs of its operator, but does alone."""
    found = []
    for groups in findings.slower(matching):
        clear = [one for one in groups if _stands_out(one.growth, _LEAST_TIMED * slowdown)]
        if clear:
            found.append(max(clear, key=lambda finding: finding.seconds))
    return found


def _change_in_compiling(old: SideProfile, new: SideProfile) -> CauseKind | None:
    if (new.compilations or 0) > (old.compilations or 0):
        return "recompilation"
    more_breaks = len(set(new.graph_breaks or ())) > len(set(old.graph_breaks or ()))
    if more_breaks or (old.graphs and (new.graphs or 0) > old.graphs and not _repeats(old, new)):
        return "graph break"
    if len(new.recompilations or ()) > len(old.recompilations or ()):
        return "recompilation"
    return None


def _repeats(old: SideProfile, new: SideProfile) -> bool:
    """Whether its further graphs are further calls: no break was seen, or none can happen."""
    return len(new.graph_breaks or ()) <= len(old.graph_breaks or ())


def _blamed_on_compiling(
    kind: CauseKind, structural: list[Finding], matching: Matching
) -> list[Finding]:
    """It takes the compiled code, and the operators that now run outside it."""
    theirs = [one for one in structural if one.kind in _OF_OTHER_OPERATORS]
    compiled = [
        Finding(kind, [old], [new]) for old, new in matching.same if new.use.role == "compiled"
    ]
    rest = [one for one in structural if one.kind not in _OF_OTHER_OPERATORS]
    return [_merged(kind, theirs + compiled), *rest]


def _merged(kind: CauseKind, parts: list[Finding]) -> Finding:
    old = [portion for part in parts for portion in part.old]
    return Finding(kind, old, [portion for part in parts for portion in part.new])


def _share_out(
    structural: list[Finding], seconds: float, old: SideProfile, new: SideProfile
) -> float:
    """Give them their part of the further `seconds` outside operators. Returns how much that is."""
    for finding in structural:
        # Compiling runs Python, and a device that was waited for stands idle.
        if finding.kind in ("graph break", "recompilation", "wait"):
            finding.outside = seconds
            return seconds
    more_runs = sum(max(finding.more_runs, 0) for finding in structural)
    if not more_runs:
        return 0.0
    # Eager Keras takes ten times as long around an operator as torch does.
    usual = statistics.median(old.outside) / max(old.runs(), 1)
    each = min(seconds / more_runs, max(_MOST_DISPATCH, usual))
    for finding in structural:
        finding.outside = each * max(finding.more_runs, 0)
    return each * more_runs


def _totals(old: SideProfile, new: SideProfile) -> list[Total]:
    before, now = _counts(old), _counts(new)
    return [
        Total(name, unit, amount, other)
        for (name, unit), amount in before.items()
        if amount is not None and (other := now.get((name, unit))) is not None
    ]


def _counts(side: SideProfile) -> dict[tuple[str, str], float | None]:
    if side.operators is None:
        return {}
    breaks, recompilations = side.graph_breaks, side.recompilations
    return {
        ("operators", "count"): side.runs(),
        ("copies", "count"): side.runs("copy"),
        ("copied", "bytes"): side.copied,
        ("allocated", "bytes"): side.allocated,
        ("waits for the device", "count"): side.runs("wait") if side.shows_waits else None,
        ("compiled graphs", "count"): side.graphs,
        ("graph breaks", "count"): None if breaks is None else len(set(breaks)),
        ("recompilations", "count"): None if recompilations is None else len(recompilations),
    }
