"""The page's first view, which lists what changed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_dlbench.compare.changes import ChangeKind, TimeChange, changes_in
from pytest_dlbench.compare.trends import Trend
from pytest_dlbench.report import labels, units
from pytest_dlbench.report.page.charts import run_label, series_note
from pytest_dlbench.report.page.result_charts import failure_note
from pytest_dlbench.report.page.trend_charts import change_size, upgrades, with_trends
from pytest_dlbench.results.series import FailedTest, History, RunInfo, Series

# Worst first: what is wrong, what is slower now, what is unsure or undone, and what got faster.
_FAILED_TIER = 0
_TIERS = {
    ChangeKind.SLOWER: 1,
    ChangeKind.PARTLY_UNDONE: 1,
    ChangeKind.CREEP: 1,
    ChangeKind.UNDONE: 2,
    ChangeKind.RECENT: 2,
    ChangeKind.FASTER: 3,
}
_WORDS = {
    ChangeKind.SLOWER: "slower",
    ChangeKind.PARTLY_UNDONE: "slower, partly undone",
    ChangeKind.CREEP: "creeping",
    ChangeKind.UNDONE: "slower, since undone",
    ChangeKind.FASTER: "faster",
}


@dataclass(frozen=True)
class ChangeRow:
    """A row of the list, as page.js reads it.

    Attributes:
        chart: The position of its trend's chart, if it has one.
        rank: Its tier and then its size, by which the worst comes first.
    """

    kind: str
    size: str
    name: str
    note: str
    when: str
    times: str
    chart: int | None
    rank: tuple[int, float]


def rows(history: History, trends: Mapping[Series, Trend]) -> list[ChangeRow]:
    found = [_failure_row(test) for test in history.failed]
    for chart, series in enumerate(with_trends(history)):
        found += _series_rows(series, trends[series], chart, history.runs)
    return sorted(found, key=lambda row: row.rank)


def _failure_row(test: FailedTest) -> ChangeRow:
    return ChangeRow(
        kind="failed its check",
        size="",
        name=labels.without_file(test.name),
        note=failure_note(test),
        when=f"at {run_label(test.run)}",
        times="",
        chart=None,
        rank=(_FAILED_TIER, 0),
    )


def _series_rows(
    series: Series, trend: Trend, chart: int, runs: Sequence[RunInfo]
) -> Iterator[ChangeRow]:
    """`runs` are all of the history's, including those that left this benchmark out."""
    note = series_note(series)
    last_run = series.points[-1].run
    if last_run.commit != runs[-1].commit:
        note += f" · last run at {run_label(last_run)}"
    for change in changes_in([point.seconds for point in series.points], trend):
        if change.kind is ChangeKind.CREEP and trend.creep:
            length = trend.creep.end - trend.creep.start + 1
            when = f"over {length} runs, from {run_label(series.points[change.at].run)}"
        else:
            when = _when(series, change.at, runs)
        before, after = change.before, change.before * change.ratio
        yield ChangeRow(
            kind=_kind(series, change),
            size=change_size(change.ratio),
            name=labels.without_file(series.name),
            note=note,
            when=when,
            times=f"{units.seconds(before, 3)} → {units.seconds(after, 3)}",
            chart=chart,
            rank=(_TIERS[change.kind], -abs(math.log(change.ratio))),
        )


def _kind(series: Series, change: TimeChange) -> str:
    if change.kind is not ChangeKind.RECENT:
        return _WORDS[change.kind]
    words = "last run only" if change.at == len(series.points) - 1 else "last two runs"
    if series.result and series.result.timing and series.result.timing.disturbed:
        words += ", disturbed"
    return words


def _when(series: Series, at: int, runs: Sequence[RunInfo]) -> str:
    """Which commit, branch or upgrade lies between the point `at` and the one before it."""
    before, after = series.points[at - 1].run, series.points[at].run
    between = {run.commit for run in runs[runs.index(before) : runs.index(after)]}
    if between - {before.commit, after.commit, None}:
        text = f"after {run_label(before)}, by {run_label(after)}"
    elif after.commit and after.commit == before.commit and not (after.dirty or before.dirty):
        text = f"at {run_label(after)}, with no change of commit"
    else:
        text = f"at {run_label(after)}"
    if after.branch and after.branch != before.branch:
        text += f", on {after.branch}"
    if libraries := upgrades(series).get(at):
        text += f", with {libraries}"
    return text
