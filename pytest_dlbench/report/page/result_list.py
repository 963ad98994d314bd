"""The page's view of the latest results: each table, with its plots."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from pytest_dlbench.report import labels
from pytest_dlbench.report.page import parameter_charts, trend_charts
from pytest_dlbench.report.page.charts import Chart, LastResult, last_results, run_label
from pytest_dlbench.report.tables import provenance, text
from pytest_dlbench.report.tables.pivots import TimedTest, grouped, pivots
from pytest_dlbench.report.tables.text import TextGrid
from pytest_dlbench.results.series import History


@dataclass(frozen=True)
class ResultSheet:
    """One table as page.js reads it. The filter searches `title`, `note` and `words` too.

    Attributes:
        plots: Each with its kind.
    """

    title: str
    note: str
    words: str
    grids: list[TextGrid]
    notes: list[str]
    small_print: list[str]
    plots: list[tuple[str, Chart]]


def sheets(history: History) -> Iterator[ResultSheet]:
    for results in grouped(_latest(history), lambda one: one.series.hardware).values():
        tests = [TimedTest(_group(one), one.result, one.timing) for one in results]
        runs = {id(one.result): one.series.points[-1].run for one in results}
        every = pivots(tests, _left_out(results))
        names = text.short_names(every)
        for pivot in every:
            table = text.table(pivot, names)
            hardware = provenance.hardware(pivot.tests)
            when = ", ".join(dict.fromkeys(run_label(runs[id(t.result)]) for t in pivot.tests))
            yield ResultSheet(
                title=table.title,
                note=labels.joined(" · ", hardware, provenance.versions(pivot.tests), when),
                words=" ".join(pivot.functions),
                grids=table.grids,
                notes=[*text.details(table), *table.notes],
                small_print=[" ".join(table.legend), *provenance.checks(pivot)],
                plots=list(parameter_charts.charts(pivot, names, hardware)),
            )


def _latest(history: History) -> list[LastResult]:
    """From the last run of each test function in each setting, so that no line mixes two codes."""
    positions = trend_charts.run_positions(history)

    def setting(one: LastResult) -> Hashable:
        identity = one.result.identity
        cell = labels.framework_and_mode(identity), identity.device, identity.precision
        return one.series.hardware, one.function, *cell, identity.phase

    def position(one: LastResult) -> int:
        return positions[one.series.points[-1].run]

    every = last_results(history.series)
    last = {key: max(map(position, own)) for key, own in grouped(every, setting).items()}
    failed_at = {(run.host, test): positions[run] for run in history.runs for test in run.left_out}

    def has_failed_since(one: LastResult) -> bool:
        return failed_at.get((one.series.points[-1].run.host, one.series.name), -1) > position(one)

    return [
        one for one in every if position(one) == last[setting(one)] and not has_failed_since(one)
    ]


def _left_out(results: Sequence[LastResult]) -> dict[str, str]:
    """The tests of the same functions that gave no time in the same runs."""
    timed = {one.series.name for one in results}
    sources = dict.fromkeys((one.series.points[-1].run, one.function) for one in results)
    return {
        test: reason
        for run, function in sources
        for test, reason in run.left_out.items()
        if labels.without_parameters(test) == function and test not in timed
    }


def failed_in_last_run(history: History) -> list[str]:
    """Those that failed, or did not fit in memory, when benchmarks were last run."""
    return list(map(labels.without_file, history.runs[-1].left_out))


def _group(one: LastResult) -> str:
    """A test may have named a group of its own for pytest-benchmark."""
    group = one.series.group or ""
    return group if labels.without_parameters(group) == one.function else one.series.name
