"""Verdicts as text: for a failed test, a terminal and a pull request."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Mapping

from pytest_dlbench.compare.qualification import Qualification
from pytest_dlbench.compare.verdicts import fails_gate
from pytest_dlbench.report.terminal import WIDTH
from pytest_dlbench.results.records import Verdict

_UNPROVEN = "not shown to be within the limit"
_ORDER = (
    "slower",
    "not compared",
    "inconclusive",
    "not comparable",
    "missing",
    "new",
    "faster",
    "within limit",
    "same",
)


def word(verdict: Verdict) -> str:
    """Its outcome for a reader, to whom a change that is certain but small is not "same"."""
    ratio = verdict.ratio
    if verdict.outcome == "same" and ratio and not ratio.low <= 1 <= ratio.high:
        return "within limit"
    return verdict.outcome


def percent_change(ratio: float) -> str:
    """With enough digits that a large speed-up still shows what is left of the time."""
    change = 100 * (ratio - 1)
    if change > 999:
        return f"{ratio:.0f}×" if ratio < 1e5 else ">10000×"
    if ratio < 1e-6:
        return "<-99.9999%"
    decimals = 1 if abs(change) < 20 else max(-1 - math.floor(math.log10(ratio)), 0)
    return f"{change:+.{decimals}f}%"


def _figures(verdict: Verdict) -> list[str]:
    ratio = verdict.ratio
    if ratio is None or verdict.limit is None or verdict.detectable is None:
        return [""] * 4
    interval = f"{percent_change(ratio.low)} to {percent_change(ratio.high)}"
    return [
        percent_change(ratio.value),
        interval,
        f"{100 * verdict.limit:.3g}%",
        percent_change(1 + verdict.detectable),
    ]


def _remarks(verdict: Verdict) -> list[str]:
    remarks = [_UNPROVEN if verdict.unproven else None, verdict.reason, verdict.memory]
    if verdict.stale and verdict.ratio:
        remarks.append(
            f"{1 / verdict.ratio.value:,.1f} times as fast, so the baseline is stale: save a new "
            "one, or a later slowdown will go unseen"
        )
    return [text for text in remarks if text]


def sentence(verdict: Verdict, baseline: str) -> str:
    """Why a test fails, or counts as skipped."""
    change, interval, limit, _ = _figures(verdict)
    lines = [f"Against {baseline}, {verdict.memory}."] if verdict.memory else []
    if verdict.ratio is None:
        reason = f": {verdict.reason.rstrip('.')}" if verdict.reason else ""
        return f"Against {baseline}, this is {verdict.outcome}{reason}."
    figures = (
        f"{verdict.ratio.value:.2f}× the time, or {change} (interval {interval}), and the limit "
        f"is {limit}. Method: {verdict.method}."
    )
    if verdict.outcome == "slower":
        lines.append(f"Slower than {baseline}: {figures}")
    elif verdict.unproven:
        lines.append(f"Against {baseline}, this is {_UNPROVEN}: about {figures}")
    elif not lines:
        lines.append(f"Against {baseline}, this is {verdict.outcome}: about {figures}")
    if verdict.reason:
        lines.append(f"Note: {verdict.reason}.")
    return "\n".join(lines)


def _worst_first(verdicts: Mapping[str, Verdict]) -> list[tuple[str, Verdict]]:
    def rank(pair: tuple[str, Verdict]) -> tuple[bool, int, float]:
        verdict = pair[1]
        return (
            not fails_gate(verdict, strict=False),
            _ORDER.index(word(verdict)),
            -(verdict.ratio.value if verdict.ratio else 0),
        )

    return sorted(verdicts.items(), key=rank)


def _tally(verdicts: Mapping[str, Verdict]) -> str:
    counts = Counter(map(word, verdicts.values()))
    parts = [f"{counts[outcome]} {outcome}" for outcome in _ORDER if counts[outcome]]
    if unproven := sum(verdict.unproven for verdict in verdicts.values()):
        parts.append(f"{unproven} {_UNPROVEN}")
    if grown := sum(verdict.memory is not None for verdict in verdicts.values()):
        parts.append(f"{grown} over the memory limit")
    return ", ".join(parts) or "no verdicts"


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def terminal(verdicts: Mapping[str, Verdict], heading: str, objection: str | None) -> list[str]:
    def row(outcome: str, change: str, interval: str, limit: str, detects: str) -> str:
        return f"  {outcome:<14} {change:>7} {interval:>18} {limit:>6} {detects:>8}  "

    lines = textwrap.wrap(heading, WIDTH)
    lines += [row("", "change", "interval", "limit", "detects").rstrip()] if verdicts else []
    short = Counter(name.partition("::")[2] for name in verdicts)
    for name, verdict in _worst_first(verdicts):
        start, tail = row(word(verdict), *_figures(verdict)), name.partition("::")[2]
        label = _printable(tail if tail and short[tail] == 1 else name)
        fits = len(start + label) <= WIDTH
        lines.append(start + label if fits else start.rstrip())
        for text in ([] if fits else [label]) + _remarks(verdict):
            lines += textwrap.wrap(
                _printable(text), WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6
            )
    closing = [
        f"{_tally(verdicts)}. detects: the smallest slowdown that would have failed.",
        objection,
    ]
    return lines + [line for text in closing if text for line in textwrap.wrap(text, WIDTH)]


def qualification(found: Qualification, most: int | None) -> list[str]:
    """One verdict, the `most` worst rows, and what differs between the set-ups."""
    lines = [
        "NOT QUALIFIED" if found.objections else "INCONCLUSIVE" if found.doubts else "QUALIFIED"
    ]
    lines += [f"  {_printable(objection)}." for objection in found.objections]
    if found.doubts:
        lines.append(
            "  Other processes were running. Stop them, or add --dl-processes 3, and run again:"
        )
        lines += [f"    {_printable(doubt)}." for doubt in found.doubts]
    lines += [
        f"  {device}: {ratio:.2f} times the trusted machine's time, overall."
        for device, ratio in found.overall.items()
    ]

    def badness(name: str) -> tuple[bool, float]:
        verdict = found.verdicts[name]
        return verdict.outcome == "new", -(verdict.ratio.value if verdict.ratio else math.inf)

    names = sorted(found.verdicts, key=badness)
    lines += ["", f"Worst first, of {len(names)}:"]
    for name in names[:most]:
        verdict = found.verdicts[name]
        change = percent_change(verdict.ratio.value) if verdict.ratio else verdict.outcome
        mark = "!" if verdict.outcome in ("slower", "missing", "not comparable") else " "
        lines.append(f"{mark} {change:>7}  {_printable(name.partition('::')[2] or name)}")
        lines += [f"{'':11}{_printable(verdict.reason)}"] if verdict.reason else []
    lines += [
        "",
        "What differs, trusted first:" if found.differences else "The set-ups do not differ.",
    ]
    return lines + [_printable(f"  {key}: {a} | {b}") for key, (a, b) in found.differences.items()]


def _literal(text: str) -> str:
    """Names and reasons come from users' files, and stay text: no markup, links or mentions."""
    return re.sub(
        r"[^\w ,.:;()%+=/×-]|_|(?<=:)/|(?<=www)\.", lambda m: f"&#{ord(m[0])};", _printable(text)
    ).replace("&#64;", "&#64;&#8203;")


def markdown(verdicts: Mapping[str, Verdict], heading: str, objection: str | None) -> str:
    lines = [f"### dlbench: {_tally(verdicts)}", "", _literal(heading), ""]
    lines += [f"**{_literal(objection)}**", ""] if objection else []
    lines += [
        "| Benchmark | Verdict | Change | Interval | Limit | Detects | Notes |",
        "|---|---|--:|--:|--:|--:|---|",
    ]
    for name, verdict in _worst_first(verdicts):
        outcome = f"**{word(verdict)}**" if fails_gate(verdict, strict=False) else word(verdict)
        cells = [
            _literal(name),
            outcome,
            *map(_literal, _figures(verdict)),
            _literal("; ".join(_remarks(verdict))),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
