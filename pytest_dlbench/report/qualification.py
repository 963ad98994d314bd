"""What `dlbench qualify` prints."""

import math
from collections.abc import Iterator, Mapping

from pytest_dlbench.compare.qualification import DISQUALIFYING, Qualification
from pytest_dlbench.report import labels, units
from pytest_dlbench.report.escaping import for_terminal
from pytest_dlbench.results.records import Verdict


def summary(found: Qualification, most_rows: int | None) -> list[str]:
    """One verdict, the worst benchmarks, and what differs between the set-ups."""
    lines = [
        *_verdict(found),
        "",
        *_worst_benchmarks(found.verdicts, most_rows),
        "",
        *_differences(found.differences),
    ]
    return [for_terminal(line) for line in lines]


def _verdict(found: Qualification) -> Iterator[str]:
    if found.objections:
        yield "NOT QUALIFIED"
    elif found.doubts:
        yield "INCONCLUSIVE"
    else:
        yield "QUALIFIED"
    for objection in found.objections:
        yield f"  {objection}."
    if found.doubts:
        yield "  Other processes were running. Stop them, or add --dl-processes 3, and run again:"
    for doubt in found.doubts:
        yield f"    {doubt}."
    for device, ratio in found.overall.items():
        yield f"  {device}: {ratio:.2f} times the trusted machine's time, overall."


def _worst_benchmarks(verdicts: Mapping[str, Verdict], most_rows: int | None) -> Iterator[str]:
    def order(test_id: str) -> tuple[bool, float]:
        """One that has no ratio is the worst, unless it is merely new."""
        verdict = verdicts[test_id]
        return verdict.outcome == "new", -(verdict.ratio.value if verdict.ratio else math.inf)

    yield f"Worst first, of {len(verdicts)}:"
    for test_id in sorted(verdicts, key=order)[:most_rows]:
        verdict = verdicts[test_id]
        change = units.percent_change(verdict.ratio.value) if verdict.ratio else verdict.outcome
        mark = "!" if verdict.outcome in DISQUALIFYING else " "
        yield f"{mark} {change:>7}  {labels.without_file(test_id)}"
        if verdict.reason:
            yield " " * 11 + verdict.reason


def _differences(differences: Mapping[str, tuple[str, str]]) -> Iterator[str]:
    yield "What differs, trusted first:" if differences else "The set-ups do not differ."
    for label, (trusted, new) in differences.items():
        yield f"  {label}: {trusted} | {new}"
