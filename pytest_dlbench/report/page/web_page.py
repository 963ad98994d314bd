"""The history as one HTML file that opens offline."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.resources import files

from pytest_dlbench.compare.trends import Trend
from pytest_dlbench.report import units
from pytest_dlbench.report.page import (
    change_list,
    gate_list,
    loss_charts,
    rank_charts,
    result_charts,
    result_list,
    trend_charts,
    vega,
)
from pytest_dlbench.report.page.charts import Chart, last_results, run_day
from pytest_dlbench.results.records import to_json
from pytest_dlbench.results.series import History, Series


@dataclass(frozen=True)
class _View:
    """A tab of the page, as page.js reads it."""

    name: str
    about: str
    charts: list[Chart]


def html(history: History, trends: Mapping[Series, Trend]) -> str:
    import vl_convert

    data = {
        "about": _about(history),
        "damaged": history.damaged,
        "gate": gate_list.of(history.gate) if history.gate else None,
        "changes": change_list.rows(history, trends),
        "results": list(result_list.sheets(history)),
        "failed": result_list.failed_in_last_run(history),
        "opens_on_results": not (history.gate or trend_charts.with_trends(history)),
        "views": [view for view in _views(history, trends) if view.charts],
        "runs": trend_charts.runs_dataset(history),
        "themes": vega.THEMES,
    }
    # With no "<" in it, nothing that a user has named can end the script that holds it.
    text = json.dumps(to_json(data), separators=(",", ":")).replace("<", "\\u003c")
    library = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;")
    library = library.replace("</script", "<\\/script")
    scripts = [
        f'<script type="application/json" id="data">{text}</script>',
        f"<script>{library}</script>",
        f"<script>{_resource('page.js')}</script>",
    ]
    head, tail = _resource("page.html").split("<!-- scripts -->")
    return head + "\n".join(scripts) + tail


def _resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _about(history: History) -> str:
    runs = units.counted(len(history.runs), "run")
    benchmarks = units.counted(len({series.name for series in history.series}), "benchmark")
    first = run_day(min(history.runs, key=lambda run: run.when))
    last = run_day(max(history.runs, key=lambda run: run.when))
    days = first if first == last else f"{first} to {last}"
    return f"{runs} · {benchmarks} · {days}"


def _current_series(history: History) -> list[Series]:
    """Of the series that one test has on one machine, the one that ran last."""
    positions = trend_charts.run_positions(history)
    newest = {}
    for series in sorted(history.series, key=lambda series: positions[series.points[-1].run]):
        newest[series.name, series.hardware] = series
    current = set(newest.values())
    return [series for series in history.series if series in current]


def _trend_charts(history: History, trends: Mapping[Series, Trend]) -> Iterable[Chart]:
    positions = trend_charts.run_positions(history)
    for series in trend_charts.with_trends(history):
        yield trend_charts.chart(series, trends[series], positions)


def _views(history: History, trends: Mapping[Series, Trend]) -> list[_View]:
    current = _current_series(history)
    results = last_results(current)
    return [
        _View(
            "Trends",
            "The median and its 95% interval in each run. An upright line is a step, or if "
            "it is grey, a new library or driver. A sloping one is creep.",
            list(_trend_charts(history, trends)),
        ),
        _View(
            "Side by side",
            "Each benchmark's last result, with its 95% interval. Further left is faster.",
            list(result_charts.side_by_side(results)),
        ),
        _View(
            "Samples",
            "The samples of each benchmark's last timed run. The line is their median.",
            list(result_charts.histograms(current)),
        ),
        _View(
            "Roofline",
            "Against the ceilings that were measured on each device.",
            list(result_charts.rooflines(results)),
        ),
        _View(
            "Scaling",
            "With the batch, with the ranks, and with time under load.",
            [
                *result_charts.batch_scaling(results),
                *rank_charts.scaling(results),
                *result_charts.sustained_load(results),
            ],
        ),
        _View(
            "Bandwidth",
            "Each collective, by the size of its message.",
            list(rank_charts.bandwidths(results)),
        ),
        _View(
            "Rank to rank",
            "Each pair of ranks in turn, while the others wait.",
            list(rank_charts.matrices(results)),
        ),
        _View(
            "Loss",
            "The first seed of each training run: its first batch, and then each epoch's mean.",
            list(loss_charts.losses(results)),
        ),
        _View(
            "Failed checks",
            "Where in the tensor the errors lie. A red cell is not finite.",
            list(result_charts.error_maps(history.failed)),
        ),
    ]
