"""A chart with its caption, and how results are grouped into charts."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from pytest_dlbench.report import labels
from pytest_dlbench.report.page.vega import Spec
from pytest_dlbench.report.tables.pivots import grouped
from pytest_dlbench.results.records import Result, Timing
from pytest_dlbench.results.series import RunInfo, Series


@dataclass(frozen=True)
class Chart:
    """A chart and its caption. The page's filter searches `title`, `note` and `words`."""

    title: str
    note: str
    spec: Spec
    words: str = ""


class LastResult(NamedTuple):
    """The result of a series' last point, where dlbench timed it."""

    series: Series
    result: Result
    timing: Timing

    @property
    def function(self) -> str:
        """Its test's id, without the parameters."""
        return labels.without_parameters(self.series.name)


def last_results(every: Iterable[Series]) -> list[LastResult]:
    return [
        LastResult(series, series.result, series.result.timing)
        for series in every
        if series.result and series.result.timing
    ]


def on_same_hardware(
    every: Iterable[LastResult], key: Callable[[LastResult], Hashable]
) -> list[list[LastResult]]:
    """Those that have the same hardware and the same key. A key of None leaves a result out."""
    groups = grouped(every, lambda one: (one.series.hardware, key(one)))
    return [group for (_, own), group in groups.items() if own is not None]


def chart_of_group(title: str, group: Sequence[LastResult], spec: Spec, note: str = "") -> Chart:
    warning = "has UNCHECKED results" if any(one.result.check is None for one in group) else None
    note = labels.joined(" · ", warning, note, group[0].series.hardware)
    return Chart(title, note, spec, words=" ".join(one.series.name for one in group))


def series_note(series: Series) -> str:
    """What the title of a series' chart leaves out."""
    warning = "UNCHECKED" if series.result and not series.result.check else None
    file = series.name.partition("::")[0] if "::" in series.name else None
    return labels.joined(" · ", warning, file, series.hardware, series.variant)


def run_date(run: RunInfo) -> str:
    return f"{_utc(run):%Y-%m-%d %H:%M}"


def run_day(run: RunInfo) -> str:
    return f"{_utc(run):%Y-%m-%d}"


def run_label(run: RunInfo) -> str:
    """Its short commit, with a + if the code differed from that, or else when it ran."""
    if not run.commit:
        return f"{_utc(run):%m-%d %H:%M}"
    return f"{run.commit[:7]}+" if run.dirty else run.commit[:7]


def _utc(run: RunInfo) -> datetime:
    return datetime.fromtimestamp(run.when, timezone.utc)
