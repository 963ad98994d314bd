"""Verdicts as text: for a failed test, a terminal and a pull request."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pytest_dlbench.compare.verdicts import fails_gate
from pytest_dlbench.report import causes, labels
from pytest_dlbench.report.escaping import for_markdown, for_terminal
from pytest_dlbench.report.units import percent_change
from pytest_dlbench.report.wrapping import WIDTH, wrapped
from pytest_dlbench.results.records import Verdict

_UNPROVEN = "not shown to be within the limit"
_WITHIN_LIMIT = "within limit"
# What `word` gives, worst first.
_WORDS = (
    "slower",
    "not compared",
    "inconclusive",
    "not comparable",
    "missing",
    "new",
    "faster",
    _WITHIN_LIMIT,
    "same",
)


class _Numbers(NamedTuple):
    """A verdict's numbers as text. They are empty if no times were compared."""

    change: str = ""
    interval: str = ""
    limit: str = ""
    detects: str = ""


def word(verdict: Verdict) -> str:
    """Its outcome for a reader, to whom a change that is certain but small is not "same"."""
    ratio = verdict.ratio
    if verdict.outcome == "same" and ratio and not ratio.low <= 1 <= ratio.high:
        return _WITHIN_LIMIT
    return verdict.outcome


def sentence(verdict: Verdict, baseline: str) -> str:
    """Why a test fails, or counts as skipped."""
    if verdict.ratio is None:
        reason = f": {verdict.reason.rstrip('.')}" if verdict.reason else ""
        return f"Against {baseline}, this is {verdict.outcome}{reason}."
    numbers = _numbers(verdict)
    times = (
        f"{verdict.ratio.value:.2f}× the time, or {numbers.change} (interval {numbers.interval}), "
        f"and the limit is {numbers.limit}. Method: {verdict.method}."
    )
    lines = []
    if verdict.memory:
        lines.append(f"Against {baseline}, {verdict.memory}.")
    if verdict.outcome == "slower":
        lines.append(f"Slower than {baseline}: {times}")
    elif verdict.unproven:
        lines.append(f"Against {baseline}, this is {_UNPROVEN}: about {times}")
    elif not verdict.memory:
        lines.append(f"Against {baseline}, this is {verdict.outcome}: about {times}")
    if verdict.reason:
        lines.append(f"Note: {verdict.reason}.")
    if verdict.explanation:
        lines += causes.for_failure(verdict.explanation)
    return "\n".join(lines)


def one_line(test_id: str, verdict: Verdict) -> str:
    """For the moment at which it is reached."""
    numbers = _numbers(verdict)
    change = f" {numbers.change} ({numbers.interval})" if numbers.change else ""
    return f"{for_terminal(test_id.partition('::')[2] or test_id)}: {word(verdict)}{change}"


def terminal(verdicts: Mapping[str, Verdict], heading: str, objection: str | None) -> list[str]:
    lines = wrapped([heading])
    if verdicts:
        lines.append(_columns("", _Numbers("change", "interval", "limit", "detects")))
    names = labels.shortened(verdicts)
    for test_id, verdict in worst_first(verdicts):
        columns = _columns(word(verdict), _numbers(verdict))
        name = for_terminal(names[test_id])
        below = [for_terminal(remark) for remark in remarks(verdict)]
        if len(row := f"{columns}  {name}") > WIDTH:
            row = columns.rstrip()
            below.insert(0, name)
        lines += [row, *wrapped(below, indent=" " * 6)]
    ending = f"{tally(verdicts)}. detects: the smallest slowdown that would have failed."
    return lines + wrapped([ending, objection] if objection else [ending])


def _columns(outcome: str, numbers: _Numbers) -> str:
    change, interval, limit, detects = numbers
    return f"  {outcome:<14} {change:>7} {interval:>18} {limit:>6} {detects:>8}"


def markdown(verdicts: Mapping[str, Verdict], heading: str, objection: str | None) -> str:
    lines = [f"### dlbench: {tally(verdicts)}", "", for_markdown(heading), ""]
    if objection:
        lines += [f"**{for_markdown(objection)}**", ""]
    lines += [
        "| Benchmark | Verdict | Change | Interval | Limit | Detects | Notes |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for test_id, verdict in worst_first(verdicts):
        outcome = f"**{word(verdict)}**" if fails_gate(verdict, strict=False) else word(verdict)
        cells = [
            for_markdown(test_id),
            outcome,
            *map(for_markdown, _numbers(verdict)),
            for_markdown("; ".join(remarks(verdict))),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    for test_id, verdict in worst_first(verdicts):
        if verdict.explanation:
            lines += causes.markdown(test_id, verdict.explanation)
    return "\n".join(lines) + "\n"


def _numbers(verdict: Verdict) -> _Numbers:
    ratio = verdict.ratio
    if ratio is None or verdict.limit is None or verdict.detectable is None:
        return _Numbers()
    return _Numbers(
        change=percent_change(ratio.value),
        interval=f"{percent_change(ratio.low)} to {percent_change(ratio.high)}",
        limit=f"{100 * verdict.limit:.3g}%",
        detects=percent_change(1 + verdict.detectable),
    )


def remarks(verdict: Verdict) -> list[str]:
    texts = [_UNPROVEN if verdict.unproven else None, verdict.reason, verdict.memory]
    if verdict.stale and verdict.ratio:
        texts.append(
            f"{1 / verdict.ratio.value:,.1f} times as fast, so the baseline is stale: save a new "
            "one, or a later slowdown will go unseen"
        )
    return [text for text in texts if text]


def worst_first(verdicts: Mapping[str, Verdict]) -> list[tuple[str, Verdict]]:
    def rank(item: tuple[str, Verdict]) -> tuple[bool, int, float]:
        _, verdict = item
        return (
            not fails_gate(verdict, strict=False),
            _WORDS.index(word(verdict)),
            -(verdict.ratio.value if verdict.ratio else 0),
        )

    return sorted(verdicts.items(), key=rank)


def tally(verdicts: Mapping[str, Verdict]) -> str:
    counts = Counter(map(word, verdicts.values()))
    parts = [f"{counts[outcome]} {outcome}" for outcome in _WORDS if counts[outcome]]
    if unproven := sum(verdict.unproven for verdict in verdicts.values()):
        parts.append(f"{unproven} {_UNPROVEN}")
    if grown := sum(verdict.memory is not None for verdict in verdicts.values()):
        parts.append(f"{grown} over the memory limit")
    return ", ".join(parts) or "no verdicts"
