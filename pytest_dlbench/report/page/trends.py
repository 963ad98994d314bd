"""Each benchmark over commits, and the list of what changed."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from itertools import pairwise

from pytest_dlbench.compare.trends import LIMIT, Changes
from pytest_dlbench.report import units
from pytest_dlbench.report.page import charts
from pytest_dlbench.report.page.charts import BLUE, GREEN, GREY, RED, Chart, Spec, mark, rounded
from pytest_dlbench.results.series import History, Origin, Series

# Beyond this many runs, a mark for each would only hide the line.
_MOST_DOTS = 120


@dataclass(frozen=True)
class Change:
    """A row of the first view. `chart` is the position of its trend."""

    kind: str
    size: str
    name: str
    note: str
    when: str
    times: str
    chart: int | None
    rank: tuple[int, float]


def date(run: Origin) -> str:
    return f"{datetime.fromtimestamp(run.when, timezone.utc):%Y-%m-%d %H:%M}"


def commit(run: Origin) -> str:
    return f"{run.commit[:7]}{'+' * run.dirty}" if run.commit else date(run)[5:]


def runs(history: History) -> list[Spec]:
    """Shared by every trend, which refers to them by position."""
    return [
        {"run": at, "commit": commit(run), "date": date(run)} for at, run in enumerate(history.runs)
    ]


def upgrades(series: Series) -> dict[int, str]:
    """By point, the libraries and drivers that differ from the point before."""
    found: dict[int, str] = {}
    for at, (before, after) in enumerate(pairwise(p.versions for p in series.points), 1):
        if before is not after:
            changed = [
                f"{name} {now}" for name, now in after.items() if before.get(name, now) != now
            ]
            found |= {at: ", ".join(changed)} if changed else {}
    return found


def _percent(ratio: float) -> str:
    return f"{ratio - 1:+.0%}" if ratio < 3 else f"{ratio:.1f}×"


def chart(series: Series, found: Changes, places: Mapping[Origin, int]) -> Chart:
    points, count = series.points, len(series.points)
    unit, scale = charts.time_unit(statistics.median(point.seconds for point in points))
    figures = zip(*((p.seconds, p.low, p.high) for p in points), strict=True)
    columns: Spec = {"run": [places[point.run] for point in points]}
    for key, values in zip(("time", "low", "high"), figures, strict=True):
        columns[key] = [rounded(value and value / scale) for value in values]
    # A few wild intervals must not flatten the line.
    times = [point.seconds / scale for point in points]
    reach = statistics.median((p.high - p.low) / scale if p.high and p.low else 0 for p in points)
    # The axis spans a quarter of the time at least, so that noise looks as small as it is.
    span = max(times) - min(times)
    pad = max(0.12 * span, reach, (0.25 * max(times) - span) / 2.6)
    y = charts.number("time", f"time per call ({unit})")
    y["scale"] = {"domain": [max(min(times) - pad, 0), max(times) + 1.6 * pad], "nice": False}
    ticks = sorted({round(at * (count - 1) / 7) for at in range(8)})
    labels = [commit(points[at].run) for at in ticks]
    dated = any(point.run.commit for point in points)
    x: Spec = {"field": "at", "type": "quantitative", "title": "commit" if dated else "run (UTC)"}
    x["scale"] = {"domain": [-0.02 * count, 1.02 * count - 1], "nice": False}
    x["axis"] = {
        "values": ticks,
        "labelExpr": "labels[indexof(ticks, datum.value)]",
        "grid": False,
        "labelOverlap": True,
    }
    tips = [{"field": "commit"}, {"field": "date"}]
    tips += [{"field": key, "title": f"{key} ({unit})"} for key in ("time", "low", "high")]
    band = {"y": {**y, "field": "low"}, "y2": {"field": "high"}}
    layers = [
        mark("area", band, color=BLUE, opacity=0.22, clip=True, tooltip=None),
        mark(
            "line",
            {"y": y},
            color=BLUE,
            strokeWidth=1.5 if count <= _MOST_DOTS else 0.8,
            tooltip=None,
        ),
        mark(
            "circle",
            {"y": y, "tooltip": tips},
            color=BLUE,
            size=28,
            opacity=int(count <= _MOST_DOTS),
        ),
        *_marks(series, found, times, y),
    ]
    spec = charts.spec([columns], *layers, x=x)
    spec["params"] = [{"name": "ticks", "value": ticks}, {"name": "labels", "value": labels}]
    lookup = {"data": {"name": "runs"}, "key": "run", "fields": ["commit", "date"]}
    spec["transform"] = [
        {"flatten": list(columns)},
        {"window": [{"op": "row_number", "as": "row"}]},
        {"calculate": "datum.row - 1", "as": "at"},
        {"lookup": "run", "from": lookup},
    ]
    return Chart(charts.short(series.name), charts.where(series), spec)


def _marks(series: Series, found: Changes, times: Sequence[float], y: Spec) -> Iterator[Spec]:
    def noted(at: float, text: str, colour: str, top: bool, **rule: object) -> Iterator[Spec]:
        data, left = {"data": {"values": [{"at": at, "text": text}]}}, at < len(times) * 0.75
        yield data | mark("rule", {"tooltip": {"field": "text"}}, color=colour, **rule)
        place: Spec = {"align": "left" if left else "right", "dx": 4 if left else -4}
        place |= {"y": 8, "fontWeight": "bold"} if top else {"y": {"expr": "height - 8"}}
        yield data | mark("text", {"text": {"field": "text"}}, limit=170, tooltip=None, **place)

    changed = upgrades(series)
    for at, text in changed.items():
        yield from noted(
            at - 0.5, text if len(changed) <= 6 else "", GREY, False, strokeDash=[3, 3]
        )
    for step in found.steps:
        yield from noted(
            step.at - 0.5,
            _percent(step.ratio),
            RED if step.ratio > 1 else GREEN,
            True,
            strokeWidth=2,
        )
    if recent := found.recent:
        yield from noted(recent.at - 0.5, f"{_percent(recent.ratio)}?", RED, True, opacity=0.5)
    if creep := found.creep:
        # Its slope, drawn through the longest part of it that has no step.
        inside = (step.at for step in found.steps if creep.start < step.at <= creep.end)
        first, after = max(
            pairwise([creep.start, *inside, creep.end + 1]), key=lambda p: p[1] - p[0]
        )
        rise = math.log(creep.ratio) * (after - 1 - first) / (creep.end - creep.start) / 2
        middle = statistics.median(times[first:after])
        ends = [
            {"at": at, "time": middle * math.exp(s * rise)}
            for at, s in ((first, -1), (after - 1, 1))
        ]
        yield {"data": {"values": ends}} | mark(
            "line", {"y": y}, color=RED, strokeDash=[6, 3], clip=True, tooltip=None
        )
        words = {"y": y, "text": {"value": f"creep {_percent(creep.ratio)}"}}
        yield {"data": {"values": ends[1:]}} | mark(
            "text", words, align="right", dy=-22, fontWeight="bold", tooltip=None
        )


def _when(series: Series, at: int, runs: Sequence[Origin]) -> str:
    """`runs` are all of the history's, with those that left this benchmark out."""
    before, after = (point.run for point in series.points[at - 1 : at + 1])
    between = {run.commit for run in runs[runs.index(before) : runs.index(after)]}
    text = f"at {commit(after)}"
    if between - {before.commit, after.commit, None}:
        text = f"after {commit(before)}, by {commit(after)}"
    elif after.commit and after.commit == before.commit and not (after.dirty or before.dirty):
        text += ", with no change of commit"
    if after.branch and after.branch != before.branch:
        text += f", on {after.branch}"
    return text + (f", with {new}" if (new := upgrades(series).get(at)) else "")


def changes(
    series: Series, found: Changes, position: int, runs: Sequence[Origin]
) -> Iterator[Change]:
    """Worst first is: what is slower now, what is unsure or undone, and what got faster."""
    points, note = series.points, charts.where(series)
    if points[-1].run.commit != runs[-1].commit:
        note += f" · last run at {commit(points[-1].run)}"

    def level(start: int, end: int | None) -> float:
        return statistics.median(point.seconds for point in points[max(start, 0) : end])

    def row(kind: str, ratio: float, when: str, before: float, tier: int) -> Change:
        times = f"{units.seconds(before, 3)} → {units.seconds(before * ratio, 3)}"
        name, rank = charts.short(series.name), (tier, -abs(math.log(ratio)))
        return Change(kind, _percent(ratio), name, note, when, times, position, rank)

    edges = [0, *(step.at for step in found.steps)]
    for step, start in zip(found.steps, edges, strict=False):
        before, when = level(max(step.at - 20, start), step.at), _when(series, step.at, runs)
        left = level(max(len(points) - 5, edges[-1]), None) / before
        if step.ratio < 1:
            yield row("faster", step.ratio, when, before, 3)
        elif not any(later.at > step.at and later.ratio < 1 for later in found.steps):
            yield row("slower", step.ratio, when, before, 1)
        elif left < 1 + LIMIT:
            yield row("slower, since undone", step.ratio, when, before, 2)
        else:
            yield row("slower, partly undone", min(left, step.ratio), when, before, 1)
    if creep := found.creep:
        when = f"over {creep.end - creep.start + 1} runs, from {commit(points[creep.start].run)}"
        yield row("creeping", creep.ratio, when, level(creep.start - 2, creep.start + 2), 1)
    if recent := found.recent:
        kind = "last two runs" if points[recent.at + 1 :] else "last run only"
        if series.result and series.result.timing and series.result.timing.disturbed:
            kind += ", disturbed"
        before = level(recent.at, None) / recent.ratio
        yield row(kind, recent.ratio, _when(series, recent.at, runs), before, 2)


def failures(history: History) -> Iterator[Change]:
    for one in history.failed:
        said, when = one.failure.message.partition("\n")[0], f"at {commit(one.run)}"
        yield Change(
            "failed its check",
            "",
            charts.short(one.name),
            f"{said} · {one.hardware}",
            when,
            "",
            None,
            (0, 0),
        )
