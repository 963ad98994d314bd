"""What both methods of comparison share: how an outcome is decided, and what fails a gate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_dlbench.compare import differences, memory
from pytest_dlbench.results.records import BenchmarkTime, Estimate, Verdict, VerdictOutcome

# The chance that an unchanged suite has any benchmark called slower, however many it has.
SUITE_FALSE_ALARMS = 0.01
_DECIDED = ("same", "faster", "slower")


def decide(
    method: str,
    centre: float,
    reach: float,
    suite_reach: float,
    limit: float,
    ratios: Sequence[float],
) -> Verdict:
    """The verdict on the log ratio `centre`, whose interval has the half-width `reach`.

    To be slower, a benchmark has to be past the limit by its own interval, and distinguishable
    from unchanged code even as the worst of the whole suite, which takes `suite_reach`.
    """
    allowed = math.log1p(limit)
    threshold = max(allowed + reach, suite_reach)
    outcome: VerdictOutcome
    if centre > threshold:
        outcome = "slower"
    elif centre < -allowed:
        outcome = "faster" if centre + reach < 0 else "inconclusive"
    else:
        outcome = "same" if centre + reach < allowed else "inconclusive"
    # A few wild pairs can give bounds that no float holds.
    low, high, threshold = (min(x, 50.0) for x in (centre - reach, centre + reach, threshold))
    ratio = Estimate(math.exp(centre), math.exp(low), math.exp(high))
    return Verdict(outcome, method, ratio, limit, math.expm1(threshold), list(ratios))


def incomparable(old: BenchmarkTime, new: BenchmarkTime) -> Verdict | None:
    """The verdict, if they are not the same benchmark on the same machine."""
    if change := differences.in_settings(old, new) or differences.in_hardware(old, new):
        return Verdict("not comparable", reason=change)
    if change := differences.in_benchmark(old, new):
        return Verdict("new", reason=f"it is another benchmark than the baseline's: {change}")
    return None


def annotated(
    verdict: Verdict,
    old: Sequence[BenchmarkTime],
    new: Sequence[BenchmarkTime],
    memory_limit: float | None,
) -> Verdict:
    """Adds the verdict on memory, and notes for a reader. Each side has a time for each process."""
    notes = differences.chosen_by_code(old[0], new[0])
    if any(side[0].result and side[0].result.check is None for side in (old, new)):
        notes.append("UNCHECKED")
    growth = memory.growth(old, new, memory_limit)
    return replace(verdict, reason="; ".join(notes) or None, memory=growth)


def fails_gate(verdict: Verdict, strict: bool) -> bool:
    """A `strict` gate also fails whatever it could not decide, unless the benchmark is new."""
    if verdict.regressed or verdict.unproven or verdict.outcome == "not compared":
        return True
    return strict and verdict.outcome not in (*_DECIDED, "new")


def gate_objection(verdicts: Mapping[str, Verdict]) -> str | None:
    """Why the gate cannot pass, even if no benchmark is slower."""
    outcomes = {verdict.outcome for verdict in verdicts.values()}
    if outcomes & set(_DECIDED):
        return None
    if detectable := [v.detectable for v in verdicts.values() if v.detectable is not None]:
        least = min(detectable)
        return (
            f"The gate decided nothing: every comparison was inconclusive, and the smallest "
            f"slowdown that could have been detected was {least:.0%}. Raise the limit, use a "
            "quieter machine, or compare with a commit, which can be run side by side."
        )
    found = "nothing was timed"
    if outcomes:
        found = f"every benchmark was {' or '.join(sorted(outcomes))}"
    return (
        f"The gate compared nothing: {found}. See any failures above, and check the selection. "
        "If the benchmarks changed on purpose, move the baseline forward."
    )
