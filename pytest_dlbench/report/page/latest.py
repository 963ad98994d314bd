"""Views of each benchmark's last result, on one device."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from pytest_dlbench.report.page import charts
from pytest_dlbench.report.page.charts import (
    BLUE,
    GREY,
    RED,
    Chart,
    Spec,
    label,
    mark,
    number,
    rounded,
)
from pytest_dlbench.results.records import Identity, Result, Timing
from pytest_dlbench.results.series import Failed, Series
from pytest_dlbench.settings import PHASES

Timed = tuple[Series, Result, Timing]
_BINS = 36


def timed(every: Iterable[Series]) -> list[Timed]:
    return [(s, s.result, s.result.timing) for s in every if s.result and s.result.timing]


def grouped(
    every: Iterable[Timed], key: Callable[[Series, Result], Hashable]
) -> Iterator[list[Timed]]:
    """Hardware is always part of the key. A key of None leaves a result out."""
    groups: dict[Hashable, list[Timed]] = {}
    for one in every:
        if (own := key(one[0], one[1])) is not None:
            groups.setdefault((one[0].hardware, own), []).append(one)
    yield from groups.values()


def chart_of(title: str, group: Sequence[Timed], spec: Spec, note: str = "") -> Chart:
    unchecked = "has UNCHECKED results" * any(result.check is None for _, result, _ in group)
    note = " · ".join(filter(None, (unchecked, note, group[0][0].hardware)))
    return Chart(title, note, spec, charts.names(series for series, _, _ in group))


def function(series: Series) -> str:
    return series.name.partition("[")[0]


def engine(identity: Identity) -> str:
    return " ".join(filter(None, (identity.framework, identity.mode)))


def _card(identity: Identity) -> str:
    return "" if identity.device == "cpu" else f" {identity.device}"


def _shapes(colour: Spec) -> Spec:
    return colour | {"scale": {"domain": colour["scale"]["domain"]}}


def side_by_side(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        return series.group and (series.group, result.identity.size, result.identity.cache)

    for group in grouped(every, key):
        if (
            len(
                {(r.identity.device, r.identity.precision, engine(r.identity)) for _, r, _ in group}
            )
            < 2
        ):
            continue
        unit, scale = charts.time_unit(min(timing.median.value for _, _, timing in group))
        group.sort(
            key=lambda one: (
                PHASES.index(one[1].identity.phase),
                one[1].identity.precision[2:] != "32",
                one[1].identity.precision,
            )
        )
        rows: list[Spec] = [
            {
                "case": f"{(one := result.identity).phase} {one.precision}{_card(one)}",
                "framework": one.framework,
                "engine": engine(one),
                **{key: rounded(value / scale) for key, value in vars(timing.median).items()},
            }
            for _, result, timing in group
        ]
        times = [row["value"] for row in rows]
        x = number("value", f"time per call ({unit})", log=max(times) > 8 * min(times), zero=True)
        several = len({row["engine"] for row in rows}) > len({row["framework"] for row in rows})
        shape = label("engine") if several else _shapes(charts.by_framework(rows))
        layers = (
            mark(
                "rule",
                {"x": x | {"field": "low"}, "x2": {"field": "high"}},
                strokeWidth=2,
                clip=True,
            ),
            mark("point", {"x": x, "shape": shape}, filled=True, size=80, opacity=1),
        )
        y = label("case", axis={"grid": True})
        spec = charts.spec(
            rows,
            *layers,
            height=26 * len({row["case"] for row in rows}),
            y=y,
            color=charts.by_framework(rows),
        )
        yield chart_of(charts.short(str(group[0][0].group)), group, spec)


def distributions(every: Iterable[Series]) -> Iterator[Chart]:
    for series in (series for series in every if len(series.samples) >= 5):
        unit, scale = charts.time_unit(median := series.points[-1].seconds)
        samples = np.array(series.samples) / scale
        # A few very slow ones would squeeze the rest into one bar.
        low, high = np.percentile(samples, [25, 75])
        shown = samples[samples <= max(high + 6 * (high - low), 1.05 * median / scale)]
        span = min(shown.min(), 0.995 * median / scale), max(shown.max(), 1.005 * median / scale)
        counts, edges = np.histogram(shown, min(_BINS, max(len(shown) // 3, 5)), span)
        rows: list[Spec] = [
            {"from": float(f"{a:.6g}"), "to": float(f"{b:.6g}"), "samples": int(count)}
            for a, b, count in zip(edges, edges[1:], counts, strict=False)
            if count
        ]
        x, y = (
            number("from", f"time per call ({unit})"),
            number("samples", "samples (count)", zero=True, form="d"),
        )
        y["axis"]["tickMinStep"] = 1
        bars = mark("rect", {"x": x, "x2": {"field": "to"}, "y": y, "y2": {"datum": 0}}, color=BLUE)
        line = {"data": {"values": [{"median": median / scale}]}}
        line |= mark("rule", {"x": x | {"field": "median"}}, color=RED, strokeWidth=2)
        note = charts.where(series)
        if beyond := len(samples) - len(shown):
            note = f"{beyond} more up to {samples.max():.3g} {unit} · {note}"
        yield Chart(charts.short(series.name), note, charts.spec(rows, bars, line, height=140))


def rooflines(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        return (result.identity.device, result.identity.precision) if result.roofline else None

    for group in grouped(every, key):
        one, roofs = (
            group[0][1].identity,
            [result.roofline for _, result, _ in group if result.roofline],
        )
        rows: list[Spec] = [
            {
                "benchmark": f"{charts.short(series.group or series.name)} {result.identity.phase}",
                "framework": result.identity.framework,
                "rate": (flops := timing.flops_per_second),
                "intensity": rounded(
                    flops and timing.bytes_per_second and flops / timing.bytes_per_second
                ),
                "share": rounded(roof.share),
                "bound": roof.bound + ", faster than possible" * roof.impossible,
            }
            for (series, result, timing), roof in zip(group, roofs, strict=True)
        ]
        colour = charts.by_framework(rows)
        dots = mark(
            "point",
            {"color": colour, "shape": _shapes(colour)},
            filled=True,
            size=70,
            opacity=0.9,
        )
        streams = [roof.bandwidth_ceiling for roof in roofs if roof.bandwidth_ceiling]
        if streams and (placed := [row for row in rows if row["intensity"]]):
            peak = max(roof.flops_ceiling or 0 for roof in roofs)
            reach = [row["intensity"] for row in placed]
            roof_rows = [
                {"intensity": at, "rate": min(peak, at * stream), "roof": name}
                for name, stream in {
                    "from cache": max(streams),
                    "from memory": min(streams),
                }.items()
                for at in (
                    min(*reach, peak / stream) / 2,
                    peak / stream,
                    2 * max(*reach, peak / min(streams)),
                )
            ]
            roof = {"data": {"values": roof_rows}} | mark(
                "line", {"strokeDash": label("roof")}, color=GREY
            )
            x = number("intensity", "arithmetic intensity (FLOP/byte)", log=True)
            y = number("rate", "rate (FLOP/s)", log=True, form="~s")
            yield chart_of(
                f"Roofline of {one.device} in {one.precision}",
                group,
                charts.spec(placed, roof, dots, height=280, x=x, y=y),
            )
        rows.sort(key=lambda row: -row["share"])
        x, y = (
            number("share", "share of its ceiling (%)", zero=True, form=".0%"),
            label("benchmark", axis={"grid": True}),
        )
        x["axis"]["orient"] = "top"
        spec = charts.spec(
            rows, dots, height=15 * len({row["benchmark"] for row in rows}), x=x, y=y
        )
        yield chart_of(f"Each benchmark's share on {one.device} in {one.precision}", group, spec)


def _batch(result: Result) -> int:
    timing = result.timing
    return round((timing.items_per_second or 0) * timing.median.value) if timing else 0


def _sample(result: Result) -> Hashable:
    """The shapes without the batch, in any layout. Calls that differ in more are no sweep."""
    one, batch = result.identity, _batch(result)
    shapes = Identity.shapes(one.inputs) + Identity.shapes(one.outputs)
    return tuple(tuple(sorted(shape[shape[:1] == [batch] :])) for shape in shapes)


def batch_scaling(every: Sequence[Timed]) -> Iterator[Chart]:
    def key(series: Series, result: Result) -> Hashable:
        one = result.identity
        same = function(series), one.model, one.device, one.size, one.cache, result.parameters
        return None if one.ranks else (*same, _sample(result))

    for group in grouped((one for one in every if one[2].items_per_second), key):
        rows: list[Spec] = [
            {
                "batch": _batch(result),
                "rate": rounded(timing.items_per_second),
                "line": f"{engine(one := result.identity)} {one.precision} {one.phase}",
            }
            for _, result, timing in group
        ]
        points = len({(row["line"], row["batch"]) for row in rows})
        if len(rows) == points > len({row["line"] for row in rows}):
            x = number("batch", "batch (samples)", log=True, form="d")
            x["axis"]["values"] = sorted({row["batch"] for row in rows})
            spec = charts.lines(
                rows, x, number("rate", "throughput (samples/s)", zero=True, form="~s")
            )
            name = group[0][1].identity.model or charts.short(function(group[0][0]))
            yield chart_of(f"{name} by batch", group, spec)


def sustained(every: Sequence[Timed]) -> Iterator[Chart]:
    for group in grouped(
        every, lambda _, result: result.timing and result.timing.sustained and "all"
    ):
        rows: list[Spec] = [
            {
                "at": rounded(long.seconds * n / len(long.medians)),
                "ratio": rounded(median / long.medians[0]),
                "line": f"{result.identity.framework}{_card(result.identity)}",
            }
            for _, result, timing in group
            if (long := timing.sustained)
            for n, median in enumerate(long.medians, 1)
        ]
        x, y = (
            number("at", "time under load (s)", zero=True),
            number("ratio", "time per call (% of the first)", form=".0%"),
        )
        yield chart_of("Sustained load", group, charts.lines(rows, x, y))


def error_maps(failed: Iterable[Failed]) -> Iterator[Chart]:
    for one in failed:
        grid, shape = one.failure.error_map, one.failure.shape or [1]
        if not grid:
            continue
        height, width = math.prod(shape[:-1]), shape[-1]
        rows: list[Spec] = [
            {"row": r * height // len(grid), "column": c * width // len(row), "error": cell}
            for r, row in enumerate(grid)
            for c, cell in enumerate(row)
        ]
        colour: Spec = {"field": "error", "type": "quantitative", "title": "largest absolute error"}
        colour |= {
            "scale": {"scheme": "cividis", "domainMin": 0},
            "legend": {"orient": "right", "titleOrient": "right"},
        }
        infinite = {"condition": {"test": "!isValid(datum.error)", "value": RED}}
        x, y = (
            label("column", "column (index)", axis={"labelAngle": 0}),
            label("row", "row (index)"),
        )
        cells = mark("rect", invalid=None)
        spec = charts.spec(
            rows, cells, height=min(max(22 * len(grid), 90), 260), x=x, y=y, color=colour | infinite
        )
        said = one.failure.message.partition("\n")[0]
        yield Chart(charts.short(one.name), f"{said} · {one.hardware}", spec, one.name)
