"""The parts that charts are built from, as Vega-Lite specifications."""

from collections.abc import Sequence
from typing import Any

Spec = dict[str, Any]

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PINK = "#cc79a7"
SKY = "#56b4e9"
GREY = "#8a8f98"
_PALETTE = [BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY, "#c9bb1e"]
_FRAMEWORKS = {"torch": BLUE, "tensorflow": ORANGE, "jax": GREEN, "onnxruntime": PINK, "numpy": SKY}


def _theme(ink: str, faint: str, line: str) -> Spec:
    labels = {
        "labelColor": faint,
        "titleColor": ink,
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
    }
    return {
        "background": "transparent",
        "font": "system-ui, sans-serif",
        "view": {"stroke": None},
        "axis": {
            **labels,
            "gridColor": line,
            "domainColor": faint,
            "tickColor": faint,
            "labelLimit": 300,
        },
        "legend": {
            **labels,
            "orient": "top",
            "labelLimit": 300,
            "symbolBaseStrokeColor": faint,
            "symbolBaseFillColor": faint,
        },
        "title": {"color": ink, "subtitleColor": faint, "anchor": "start"},
        "text": {"color": ink},
        "range": {"category": _PALETTE},
    }


THEMES = {
    "light": _theme("#1c2128", "#57606a", "#e6e9ed"),
    "dark": _theme("#e6edf3", "#9da7b3", "#2b323b"),
}


def rounded(value: float | None) -> float | None:
    """Four digits are all that a chart shows, and keep the page small."""
    return float(f"{value:.4g}") if value else value


def quantity(
    field: str,
    title: str,
    log: bool = False,
    zero: bool = False,
    number_format: str = "",
    **more: Any,
) -> Spec:
    """The encoding of a numeric field. `title` has to give its unit."""
    scale = {"type": "log", "nice": False, "padding": 14} if log else {"zero": zero}
    axis: Spec = {"labelOverlap": True, "tickCount": 5}
    if number_format:
        axis["format"] = number_format
    if number_format == "~s" and not log:
        axis["labelExpr"] = "format(datum.value, '~s')"  # Otherwise zero is written as "0k".
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": scale,
        "axis": axis,
        **more,
    }


def category(field: str, title: str | None = None, **more: Any) -> Spec:
    """The encoding of a field whose values are names. They keep the order that they come in."""
    return {"field": field, "type": "nominal", "title": title, "sort": None, **more}


def framework_colours(rows: Sequence[Spec]) -> Spec:
    """A framework keeps its colour from chart to chart."""
    seen = dict.fromkeys(row["framework"] for row in rows)
    present = [name for name in {**_FRAMEWORKS, **seen} if name in seen]
    colours = [_FRAMEWORKS.get(name, GREY) for name in present]
    return category("framework", scale={"domain": present, "range": colours})


def shapes_for(colours: Spec) -> Spec:
    """A shape for each of these colours, so that the two share one legend."""
    return colours | {"scale": {"domain": colours["scale"]["domain"]}}


def heat_colours(field: str, title: str, scheme: str) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": {"scheme": scheme, "domainMin": 0},
        "legend": {"orient": "right", "titleOrient": "right"},
    }


def with_rows(rows: Sequence[Spec], layer: Spec) -> Spec:
    """A layer that has data of its own."""
    return {"data": {"values": list(rows)}} | layer


def layered(rows: Sequence[Spec], *layers: Spec, height: int = 220, **encoding: Spec) -> Spec:
    return {
        "data": {"values": list(rows)},
        "height": height,
        "encoding": encoding,
        "layer": list(layers),
    }


def mark(kind: str, encoding: Spec | None = None, **style: Any) -> Spec:
    return {
        "mark": {"type": kind, "tooltip": {"content": "data"}, **style},
        "encoding": encoding or {},
    }


def lines(rows: Sequence[Spec], x: Spec, y: Spec, names: Sequence[str] = ()) -> Spec:
    """A line for each value of the field "line", told apart by shape as well as by colour.

    `names` gives their order, if that is not the order of the rows.
    """
    every = list(names or dict.fromkeys(row["line"] for row in rows))
    columns = max(68 // (6 + max(map(len, every))), 1)
    key = category(
        "line", scale={"domain": every}, legend={"columns": columns, "columnPadding": 14}
    )
    points = mark("point", {"color": key, "shape": key}, filled=True, size=55, opacity=1)
    stroke = mark("line", {"color": key | {"legend": None}}, strokeWidth=2)
    apart = {"resolve": {"legend": {"color": "independent", "shape": "independent"}}}
    return layered(rows, stroke, points, x=x, y=y) | apart
