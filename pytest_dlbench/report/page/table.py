"""The history as CSV, with a row for each benchmark in each run. Times are seconds.

After the fixed columns there is one for each parameter, and some for each rival.
"""

import csv
import io
from collections.abc import Mapping

from pytest_dlbench.compare.trends import Trend
from pytest_dlbench.report.escaping import for_spreadsheet
from pytest_dlbench.report.page.charts import run_date
from pytest_dlbench.results.series import RATES, History, RunInfo, Series

_SETTINGS = ("framework", "device", "precision", "phase", "mode")
_HEADINGS = (
    *("benchmark", "hardware", "variant", *_SETTINGS),
    *("date", "commit", "file"),
    *("median", "low", "high", *RATES, "checked"),
    *("versions", "step", "creep"),
)


def as_csv(history: History, trends: Mapping[Series, Trend]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    params = list(dict.fromkeys(name for series in history.series for name in series.params))
    races = (point.race for series in history.series for point in series.points if point.race)
    of_rivals = list(dict.fromkeys(name for race in races for name in race))
    taken = {*_HEADINGS, *of_rivals}
    of_params = [f"param {name}" if name in taken else name for name in params]
    writer.writerow((*_HEADINGS, *map(for_spreadsheet, (*of_params, *of_rivals))))
    # Escaping is slow beside the rest, so it is done once for what many rows share.
    run_cells = {run: _run_cells(run) for run in history.runs}
    version_cells = _version_cells(history)
    for series in history.series:
        series_cells = _series_cells(series)
        param_cells = [for_spreadsheet(series.params.get(name)) for name in params]
        trend = trends[series]
        steps = {step.at: step.ratio for step in trend.steps}
        creep = {trend.creep.end: trend.creep.ratio} if trend.creep else {}
        for at, point in enumerate(series.points):
            numbers = point.seconds, point.low, point.high, *point.rates, int(point.checked)
            changes = version_cells[id(point.versions)], steps.get(at), creep.get(at)
            race = (for_spreadsheet((point.race or {}).get(name)) for name in of_rivals)
            shared = *series_cells, *run_cells[point.run]
            writer.writerow((*shared, *numbers, *changes, *param_cells, *race))
    return out.getvalue()


def _series_cells(series: Series) -> list[object]:
    settings = [series.setting.get(name) for name in _SETTINGS]
    cells = [series.name, series.hardware, series.variant, *settings]
    return [for_spreadsheet(cell) for cell in cells]


def _run_cells(run: RunInfo) -> list[object]:
    return [for_spreadsheet(cell) for cell in (run_date(run), run.commit, run.path.name)]


def _version_cells(history: History) -> dict[int, object]:
    """By the id of the dict, since points with the same versions share one."""
    distinct = {
        id(point.versions): point.versions for series in history.series for point in series.points
    }
    return {
        key: for_spreadsheet(", ".join(f"{name} {number}" for name, number in versions.items()))
        for key, versions in distinct.items()
    }
