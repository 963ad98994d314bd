"""The top of the page's first view: the last gate's verdicts, and why a test is slower."""

from dataclasses import dataclass

from pytest_dlbench.compare.verdicts import fails_gate, gate_objection
from pytest_dlbench.report import causes, labels, units, verdicts
from pytest_dlbench.report.page.charts import run_date, run_label
from pytest_dlbench.results.records import Explanation, Verdict
from pytest_dlbench.results.series import GateRun


@dataclass(frozen=True)
class CauseLine:
    """One cause of a slowdown. `share` is its part of the time that was added, up to 1."""

    time: str
    text: str
    share: float | None


@dataclass(frozen=True)
class VerdictRow:
    """A test's verdict, as page.js reads it.

    Attributes:
        tone: "worse" if it fails the gate, "better" if it is faster, and otherwise empty.
        is_change: False if it was shown to be within the limit.
        remarks: What follows the causes, or stands in their place.
    """

    word: str
    tone: str
    is_change: bool
    name: str
    note: str
    ratio: str
    interval: str
    times: str
    causes: list[CauseLine]
    remarks: list[str]
    traces: list[str]


@dataclass(frozen=True)
class GateList:
    """A gate, as page.js reads it. Its worst verdict comes first."""

    title: str
    note: str
    warnings: list[str]
    rows: list[VerdictRow]


def of(gate: GateRun) -> GateList:
    methods = sorted({verdict.method for verdict in gate.verdicts.values() if verdict.method})
    commit = f"at {run_label(gate.run)}" if gate.run.commit else None
    note = labels.joined(" · ", f"{run_date(gate.run)} UTC", commit, *methods, gate.hardware)
    warnings = [gate_objection(gate.verdicts)]
    if not gate.finished:
        warnings.append("The run was stopped before its last test, so some have no verdict.")
    rows = [
        _row(test_id, verdict, gate.seconds.get(test_id))
        for test_id, verdict in verdicts.worst_first(gate.verdicts)
    ]
    title = f"Last gate: {verdicts.tally(gate.verdicts)}"
    return GateList(title, note, [text for text in warnings if text], rows)


def _row(test_id: str, verdict: Verdict, seconds: float | None) -> VerdictRow:
    tone = ""
    if fails_gate(verdict, strict=False):
        tone = "worse"
    elif verdict.outcome == "faster":
        tone = "better"
    limit = f"limit {100 * verdict.limit:.3g}%" if verdict.limit else None
    ratio = verdict.ratio
    file = test_id.partition("::")[0] if "::" in test_id else None
    explanation = verdict.explanation or Explanation()
    remarks = causes.remarks(explanation)
    if verdict.outcome == "slower" and verdict.explanation is None:
        remarks = ["This run saved no causes."]
    return VerdictRow(
        word=verdicts.word(verdict),
        tone=tone,
        is_change=verdict.outcome != "same" or bool(tone),
        name=labels.without_file(test_id),
        note=labels.joined(" · ", file, limit),
        ratio=_times_as_long(ratio.value) if ratio else "",
        interval=f"{_times_as_long(ratio.low)} to {_times_as_long(ratio.high)}" if ratio else "",
        times=_times(verdict, seconds),
        causes=_cause_lines(explanation),
        remarks=[*verdicts.remarks(verdict), *remarks],
        traces=causes.traces(explanation),
    )


def _times_as_long(ratio: float) -> str:
    return f"{ratio:.2f}×" if 0.1 <= ratio < 100 else f"{ratio:.3g}×"


def _times(verdict: Verdict, seconds: float | None) -> str:
    """Only an explanation has the baseline's time. Without one, it follows from the ratio."""
    explanation = verdict.explanation
    if explanation and explanation.old_seconds and explanation.new_seconds:
        old, new = explanation.old_seconds, explanation.new_seconds
        return f"{units.seconds(old, 3)} → {units.seconds(new, 3)}"
    if seconds is None:
        return ""
    if verdict.ratio is None:
        return units.seconds(seconds, 3)
    return f"≈ {units.seconds(seconds / verdict.ratio.value, 3)} → {units.seconds(seconds, 3)}"


def _cause_lines(explanation: Explanation) -> list[CauseLine]:
    old, new = explanation.old_seconds, explanation.new_seconds
    added = new - old if old and new and new > old else None
    return [
        CauseLine(
            time=f"+{units.seconds(cause.seconds)}",
            text=cause.text,
            share=min(cause.seconds / added, 1) if added else None,
        )
        for cause in explanation.causes
    ]
