"""The chart of one benchmark over commits, with its steps, creep and upgrades marked."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from pytest_dlbench.compare.trends import Creep, Trend
from pytest_dlbench.report import labels, units
from pytest_dlbench.report.page import vega
from pytest_dlbench.report.page.charts import Chart, run_date, run_label, series_note
from pytest_dlbench.report.page.vega import BLUE, GREEN, GREY, RED, Spec, mark, rounded
from pytest_dlbench.results.series import History, RunInfo, Series, SeriesPoint

# Beyond this many runs, a mark for each would only hide the line.
_MOST_DOTS = 120
_MOST_UPGRADES_NAMED = 6
_TICKS = 8


def with_trends(history: History) -> list[Series]:
    """The series that have more than one point."""
    return [series for series in history.series if len(series.points) > 1]


def run_positions(history: History) -> dict[RunInfo, int]:
    return {run: position for position, run in enumerate(history.runs)}


def runs_dataset(history: History) -> list[Spec]:
    """The data set "runs", which every trend's chart shares and refers to by position."""
    return [
        {"run": position, "commit": run_label(run), "date": run_date(run)}
        for position, run in enumerate(history.runs)
    ]


def upgrades(series: Series) -> dict[int, str]:
    """By point, the libraries and drivers that differ from the point before."""
    found = {}
    for at, (before, after) in enumerate(pairwise(point.versions for point in series.points), 1):
        if before is after:
            continue
        changed = [f"{name} {now}" for name, now in after.items() if before.get(name, now) != now]
        if changed:
            found[at] = ", ".join(changed)
    return found


def change_size(ratio: float) -> str:
    return f"{ratio - 1:+.0%}" if ratio < 3 else f"{ratio:.1f}×"


def chart(series: Series, trend: Trend, positions: Mapping[RunInfo, int]) -> Chart:
    points = series.points
    unit, scale = units.time_unit(statistics.median(point.seconds for point in points))
    times = [point.seconds / scale for point in points]
    y = vega.quantity("time", f"time per call ({unit})")
    y["scale"] = {"domain": _time_range(points, times, scale), "nice": False}
    ticks = sorted({round(tick * (len(points) - 1) / (_TICKS - 1)) for tick in range(_TICKS)})
    layers = [*_line_and_band(len(points), unit, y), *_annotations(series, trend, times, y)]

    # The points are stored as columns, which is far smaller, and Vega turns them into rows.
    columns = _columns(points, positions, scale)
    spec = vega.layered([columns], *layers, x=_run_axis(points, ticks))
    spec["params"] = [
        {"name": "ticks", "value": ticks},
        {"name": "labels", "value": [run_label(points[at].run) for at in ticks]},
    ]
    lookup = {"data": {"name": "runs"}, "key": "run", "fields": ["commit", "date"]}
    spec["transform"] = [
        {"flatten": list(columns)},
        {"window": [{"op": "row_number", "as": "row"}]},
        {"calculate": "datum.row - 1", "as": "at"},
        {"lookup": "run", "from": lookup},
    ]
    return Chart(labels.without_file(series.name), series_note(series), spec)


def _columns(points: Sequence[SeriesPoint], positions: Mapping[RunInfo, int], scale: float) -> Spec:
    def scaled(seconds: float | None) -> float | None:
        return None if seconds is None else rounded(seconds / scale)

    return {
        "run": [positions[point.run] for point in points],
        "time": [scaled(point.seconds) for point in points],
        "low": [scaled(point.low) for point in points],
        "high": [scaled(point.high) for point in points],
    }


def _time_range(points: Sequence[SeriesPoint], times: Sequence[float], scale: float) -> list[float]:
    # It allows for the usual interval only, since a few wild ones would flatten the line.
    usual_interval = statistics.median(
        (point.high - point.low) / scale if point.high and point.low else 0 for point in points
    )
    # The axis spans a quarter of the time at least, so that noise looks as small as it is.
    span = max(times) - min(times)
    padding = max(0.12 * span, usual_interval, (0.25 * max(times) - span) / 2.6)
    return [max(min(times) - padding, 0), max(times) + 1.6 * padding]


def _run_axis(points: Sequence[SeriesPoint], ticks: list[int]) -> Spec:
    return {
        "field": "at",
        "type": "quantitative",
        "title": "commit" if any(point.run.commit for point in points) else "run (UTC)",
        "scale": {"domain": [-0.02 * len(points), 1.02 * len(points) - 1], "nice": False},
        "axis": {
            "values": ticks,
            "labelExpr": "labels[indexof(ticks, datum.value)]",
            "grid": False,
            "labelOverlap": True,
        },
    }


def _line_and_band(count: int, unit: str, y: Spec) -> list[Spec]:
    """Dots that are hidden stay in the chart, for their tooltips."""
    line_width, dot_opacity = (1.5, 1) if count <= _MOST_DOTS else (0.8, 0)
    tooltip = [{"field": "commit"}, {"field": "date"}]
    tooltip += [{"field": name, "title": f"{name} ({unit})"} for name in ("time", "low", "high")]
    band = {"y": {**y, "field": "low"}, "y2": {"field": "high"}}
    return [
        mark("area", band, color=BLUE, opacity=0.22, clip=True, tooltip=None),
        mark("line", {"y": y}, color=BLUE, strokeWidth=line_width, tooltip=None),
        mark("circle", {"y": y, "tooltip": tooltip}, color=BLUE, size=28, opacity=dot_opacity),
    ]


def _annotations(series: Series, trend: Trend, times: Sequence[float], y: Spec) -> Iterator[Spec]:
    count = len(times)
    changed = upgrades(series)
    for at, libraries in changed.items():
        text = libraries if len(changed) <= _MOST_UPGRADES_NAMED else ""
        yield from _rule_before(at, count, text, at_top=False, color=GREY, strokeDash=[3, 3])
    for step in trend.steps:
        text = change_size(step.ratio)
        colour = RED if step.ratio > 1 else GREEN
        yield from _rule_before(step.at, count, text, at_top=True, color=colour, strokeWidth=2)
    if recent := trend.recent:
        text = f"{change_size(recent.ratio)}?"
        yield from _rule_before(recent.at, count, text, at_top=True, color=RED, opacity=0.5)
    if trend.creep:
        yield from _slope(trend.creep, [step.at for step in trend.steps], times, y)


def _rule_before(point: int, count: int, text: str, at_top: bool, **style: object) -> list[Spec]:
    """An upright line just before one of `count` points, and its label."""
    at = point - 0.5
    has_space_on_the_right = at < count * 0.75
    place: Spec = (
        {"align": "left", "dx": 4} if has_space_on_the_right else {"align": "right", "dx": -4}
    )
    place |= {"y": 8, "fontWeight": "bold"} if at_top else {"y": {"expr": "height - 8"}}
    rows = [{"at": at, "text": text}]
    rule = mark("rule", {"tooltip": {"field": "text"}}, **style)
    label = mark("text", {"text": {"field": "text"}}, limit=170, tooltip=None, **place)
    return [vega.with_rows(rows, rule), vega.with_rows(rows, label)]


def _slope(creep: Creep, steps: Sequence[int], times: Sequence[float], y: Spec) -> list[Spec]:
    """Creep's slope and its label, drawn through the longest part of it that has no step."""
    inside = [at for at in steps if creep.start < at <= creep.end]
    parts = pairwise([creep.start, *inside, creep.end + 1])
    first, after = max(parts, key=lambda part: part[1] - part[0])
    half_rise = math.log(creep.ratio) * (after - 1 - first) / (creep.end - creep.start) / 2
    middle = statistics.median(times[first:after])
    start = {"at": first, "time": middle * math.exp(-half_rise)}
    end = {"at": after - 1, "time": middle * math.exp(half_rise)}
    line = mark("line", {"y": y}, color=RED, strokeDash=[6, 3], clip=True, tooltip=None)
    words = {"y": y, "text": {"value": f"creep {change_size(creep.ratio)}"}}
    label = mark("text", words, align="right", dy=-22, fontWeight="bold", tooltip=None)
    return [vega.with_rows([start, end], line), vega.with_rows([end], label)]
