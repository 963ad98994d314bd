"""Charts of each benchmark's last result on one device, and of the checks that failed."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np

from pytest_dlbench.report import labels, units
from pytest_dlbench.report.page import vega
from pytest_dlbench.report.page.charts import (
    Chart,
    LastResult,
    chart_of_group,
    on_same_hardware,
    series_note,
)
from pytest_dlbench.report.page.vega import BLUE, GREY, RED, Spec, category, mark, quantity, rounded
from pytest_dlbench.results.records import Identity, Roofline
from pytest_dlbench.results.series import FailedTest, Series

_MOST_BINS = 36
_LEAST_SAMPLES = 5


def _with_card(text: str, identity: Identity) -> str:
    return text if identity.device == "cpu" else f"{text} {identity.device}"


def side_by_side(every: Sequence[LastResult]) -> Iterator[Chart]:
    """For each test that ran in several frameworks, modes or precisions, or on several devices."""

    def key(one: LastResult) -> Hashable:
        identity = one.result.identity
        return (one.series.group, identity.size, identity.cache) if one.series.group else None

    def order(one: LastResult) -> tuple[int, tuple[bool, str]]:
        return labels.phase_order(one.result.identity), labels.precision_order(one.result.identity)

    for group in on_same_hardware(every, key):
        identities = [one.result.identity for one in group]
        if len({(i.device, i.precision, i.framework, i.mode) for i in identities}) > 1:
            ordered = sorted(group, key=order)
            title = labels.without_file(str(group[0].series.group))
            yield chart_of_group(title, ordered, _side_by_side(ordered))


def _side_by_side(group: Sequence[LastResult]) -> Spec:
    unit, scale = units.time_unit(min(one.timing.median.value for one in group))
    rows: list[Spec] = []
    for _, result, timing in group:
        identity = result.identity
        rows.append(
            {
                "case": _with_card(f"{identity.phase} {identity.precision}", identity),
                "framework": identity.framework,
                "engine": labels.framework_and_mode(identity),
                "value": rounded(timing.median.value / scale),
                "low": rounded(timing.median.low / scale),
                "high": rounded(timing.median.high / scale),
            }
        )
    times = [row["value"] for row in rows]
    x = quantity("value", f"time per call ({unit})", log=max(times) > 8 * min(times), zero=True)
    colours = vega.framework_colours(rows)
    has_modes = _distinct(rows, "engine") > _distinct(rows, "framework")
    shape = category("engine") if has_modes else vega.shapes_for(colours)
    interval = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
    return vega.layered(
        rows,
        mark("rule", interval, strokeWidth=2, clip=True),
        mark("point", {"x": x, "shape": shape}, filled=True, size=80, opacity=1),
        height=26 * _distinct(rows, "case"),
        y=category("case", axis={"grid": True}),
        color=colours,
    )


def _distinct(rows: Sequence[Spec], field: str) -> int:
    return len({row[field] for row in rows})


def histograms(every: Iterable[Series]) -> Iterator[Chart]:
    for series in every:
        if len(series.samples) >= _LEAST_SAMPLES:
            yield _histogram(series)


def _histogram(series: Series) -> Chart:
    median = series.points[-1].seconds
    unit, scale = units.time_unit(median)
    samples = np.array(series.samples) / scale
    # A few very slow ones would squeeze the rest into one bar.
    low, high = np.percentile(samples, [25, 75])
    shown = samples[samples <= max(high + 6 * (high - low), 1.05 * median / scale)]
    span = min(shown.min(), 0.995 * median / scale), max(shown.max(), 1.005 * median / scale)
    counts, edges = np.histogram(shown, min(_MOST_BINS, max(len(shown) // 3, 5)), span)
    rows: list[Spec] = [
        {"from": float(f"{start:.6g}"), "to": float(f"{end:.6g}"), "samples": int(count)}
        for start, end, count in zip(edges, edges[1:], counts, strict=False)
        if count
    ]
    x = quantity("from", f"time per call ({unit})")
    y = quantity("samples", "samples (count)", zero=True, number_format="d")
    y["axis"]["tickMinStep"] = 1
    bars = mark("rect", {"x": x, "x2": {"field": "to"}, "y": y, "y2": {"datum": 0}}, color=BLUE)
    line = vega.with_rows(
        [{"median": median / scale}],
        mark("rule", {"x": x | {"field": "median"}}, color=RED, strokeWidth=2),
    )
    note = series_note(series)
    if beyond := len(samples) - len(shown):
        note = f"{beyond} more up to {samples.max():.3g} {unit} · {note}"
    return Chart(labels.without_file(series.name), note, vega.layered(rows, bars, line, height=140))


def rooflines(every: Sequence[LastResult]) -> Iterator[Chart]:
    """For each device and precision: the roofline, and each benchmark's share of it."""

    def key(one: LastResult) -> Hashable:
        identity = one.result.identity
        return (identity.device, identity.precision) if one.result.roofline else None

    for group in on_same_hardware(every, key):
        roofs = [one.result.roofline for one in group if one.result.roofline]
        rows = [_roofline_row(one, roof) for one, roof in zip(group, roofs, strict=True)]
        colours = vega.framework_colours(rows)
        encoding = {"color": colours, "shape": vega.shapes_for(colours)}
        dots = mark("point", encoding, filled=True, size=70, opacity=0.9)
        identity = group[0].result.identity
        where = f"{identity.device} in {identity.precision}"
        if roofline := _roofline(rows, roofs, dots):
            yield chart_of_group(f"Roofline of {where}", group, roofline)
        yield chart_of_group(f"Each benchmark's share on {where}", group, _shares(rows, dots))


def _roofline_row(one: LastResult, roof: Roofline) -> Spec:
    flops, moved = one.timing.flops_per_second, one.timing.bytes_per_second
    name = labels.without_file(one.series.group or one.series.name)
    return {
        "benchmark": f"{name} {one.result.identity.phase}",
        "framework": one.result.identity.framework,
        "rate": flops,
        "intensity": rounded(flops / moved) if flops and moved else None,
        "share": rounded(roof.share),
        "bound": f"{roof.bound}, faster than possible" if roof.impossible else roof.bound,
    }


def _roofline(rows: Sequence[Spec], roofs: Sequence[Roofline], dots: Spec) -> Spec | None:
    """None if no benchmark's work is known in both FLOPs and bytes."""
    bandwidths = [roof.bandwidth_ceiling for roof in roofs if roof.bandwidth_ceiling]
    placed = [row for row in rows if row["intensity"]]
    if not (bandwidths and placed):
        return None
    peak = max(roof.flops_ceiling or 0 for roof in roofs)
    intensities = [row["intensity"] for row in placed]
    right_end = 2 * max(*intensities, peak / min(bandwidths))
    corners = []
    for name, bandwidth in ("from cache", max(bandwidths)), ("from memory", min(bandwidths)):
        ridge = peak / bandwidth
        for intensity in min(*intensities, ridge) / 2, ridge, right_end:
            rate = min(peak, intensity * bandwidth)
            corners.append({"intensity": intensity, "rate": rate, "roof": name})
    return vega.layered(
        placed,
        vega.with_rows(corners, mark("line", {"strokeDash": category("roof")}, color=GREY)),
        dots,
        height=280,
        x=quantity("intensity", "arithmetic intensity (FLOP/byte)", log=True),
        y=quantity("rate", "rate (FLOP/s)", log=True, number_format="~s"),
    )


def _shares(rows: Sequence[Spec], dots: Spec) -> Spec:
    x = quantity("share", "share of its ceiling (%)", zero=True, number_format=".0%")
    x["axis"]["orient"] = "top"
    y = category("benchmark", axis={"grid": True})
    ordered = sorted(rows, key=lambda row: -row["share"])
    return vega.layered(ordered, dots, height=15 * _distinct(rows, "benchmark"), x=x, y=y)


def batch_scaling(every: Sequence[LastResult]) -> Iterator[Chart]:
    """Throughput against the batch, for results that differ in nothing else."""

    def key(one: LastResult) -> Hashable:
        identity = one.result.identity
        if identity.ranks or not one.timing.items_per_second:
            return None
        what = one.function, identity.model, one.result.parameters, _shapes_without_batch(one)
        return what, identity.device, identity.size, identity.cache, _counted(one)

    for group in on_same_hardware(every, key):
        rows = [_batch_row(one) for one in group]
        points = len({(row["line"], row["batch"]) for row in rows})
        # No line may have two results at one batch, and some line has to have several batches.
        if points == len(rows) and points > _distinct(rows, "line"):
            x = quantity("batch", "batch (samples)", log=True, number_format="d")
            x["axis"]["values"] = sorted({row["batch"] for row in rows})
            title = f"throughput ({_counted(group[0])}/s)"
            y = quantity("rate", title, zero=True, number_format="~s")
            name = group[0].result.identity.model or labels.without_file(group[0].function)
            yield chart_of_group(f"{name} by batch", group, vega.lines(rows, x, y))


def _counted(one: LastResult) -> str:
    return "tokens" if one.result.decoding else "samples"


def _batch(one: LastResult) -> int:
    if one.result.decoding:
        return one.result.decoding.batch
    return round((one.timing.items_per_second or 0) * one.timing.median.value)


def _batch_row(one: LastResult) -> Spec:
    identity = one.result.identity
    return {
        "batch": _batch(one),
        "rate": rounded(one.timing.items_per_second),
        "line": f"{labels.framework_and_mode(identity)} {identity.precision} {identity.phase}",
    }


def _shapes_without_batch(one: LastResult) -> Hashable:
    """Each shape is sorted, so that it is the same in any layout."""
    identity, batch = one.result.identity, _batch(one)
    shapes = Identity.shapes(identity.inputs) + Identity.shapes(identity.outputs)
    samples = [shape[1:] if shape[:1] == [batch] else shape for shape in shapes]
    return tuple(tuple(sorted(shape)) for shape in samples)


def sustained_load(every: Sequence[LastResult]) -> Iterator[Chart]:
    for group in on_same_hardware(every, lambda one: True if one.timing.sustained else None):
        rows: list[Spec] = [
            {
                "at": rounded(sustained.seconds * window / len(sustained.medians)),
                "ratio": rounded(median / sustained.medians[0]),
                "line": _with_card(result.identity.framework, result.identity),
            }
            for _, result, timing in group
            if (sustained := timing.sustained)
            for window, median in enumerate(sustained.medians, 1)
        ]
        x = quantity("at", "time under load (s)", zero=True)
        y = quantity("ratio", "time per call (% of the first)", number_format=".0%")
        yield chart_of_group("Sustained load", group, vega.lines(rows, x, y))


def error_maps(failed: Iterable[FailedTest]) -> Iterator[Chart]:
    for test in failed:
        if grid := test.failure.error_map:
            spec = _error_map(grid, test.failure.shape or [1])
            yield Chart(labels.without_file(test.name), failure_note(test), spec, test.name)


def failure_note(test: FailedTest) -> str:
    first_line = test.failure.message.partition("\n")[0]
    return f"{first_line} · {test.hardware}"


def _error_map(grid: Sequence[Sequence[float | None]], shape: Sequence[int]) -> Spec:
    """Each cell of the grid is labelled with the row and column of the tensor where it begins."""
    height, width = math.prod(shape[:-1]), shape[-1]
    rows: list[Spec] = [
        {"row": row * height // len(grid), "column": column * width // len(cells), "error": error}
        for row, cells in enumerate(grid)
        for column, error in enumerate(cells)
    ]
    colours = vega.heat_colours("error", "largest absolute error", "cividis")
    not_finite = {"condition": {"test": "!isValid(datum.error)", "value": RED}}
    return vega.layered(
        rows,
        mark("rect", invalid=None),
        height=min(max(22 * len(grid), 90), 260),
        x=category("column", "column (index)", axis={"labelAngle": 0}),
        y=category("row", "row (index)"),
        color=colours | not_finite,
    )
