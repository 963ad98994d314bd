"""What every view's charts have in common."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_dlbench.results.series import Series

Spec = dict[str, Any]

# Okabe and Ito's colours, which stay apart under each kind of colour blindness.
BLUE, ORANGE, GREEN, RED, PINK, SKY, GREY = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#cc79a7",
    "#56b4e9",
    "#8a8f98",
)
PALETTE = [BLUE, ORANGE, GREEN, PINK, SKY, RED, GREY, "#c9bb1e"]
FRAMEWORKS = {"torch": BLUE, "tensorflow": ORANGE, "jax": GREEN, "onnxruntime": PINK, "numpy": SKY}
_TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))


def _theme(ink: str, faint: str, line: str) -> Spec:
    labels = {"labelColor": faint, "titleColor": ink, "labelFontSize": 11, "titleFontSize": 12}
    labels |= {"titleFontWeight": "normal"}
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
        "legend": {**labels, "orient": "top", "labelLimit": 300, "symbolBaseStrokeColor": faint},
        "title": {"color": ink, "subtitleColor": faint, "anchor": "start"},
        "text": {"color": ink},
        "range": {"category": PALETTE},
    }


THEMES = {
    "light": _theme("#1c2128", "#57606a", "#e6e9ed"),
    "dark": _theme("#e6edf3", "#9da7b3", "#2b323b"),
}


@dataclass(frozen=True)
class Chart:
    """The filter looks at `title`, `note` and `words`."""

    title: str
    note: str
    spec: Spec
    words: str = ""


@dataclass(frozen=True)
class View:
    name: str
    about: str
    charts: list[Chart]


def short(name: str) -> str:
    return name.partition("::")[2] or name


def where(series: Series) -> str:
    """What a title leaves out."""
    file = series.name.partition("::")[0] if "::" in series.name else ""
    unchecked = "UNCHECKED" if series.result and not series.result.check else ""
    return " · ".join(filter(None, (unchecked, file, series.hardware, series.variant)))


def names(every: Iterable[Series]) -> str:
    return " ".join(series.name for series in every)


def time_unit(seconds: float) -> tuple[str, float]:
    return next((unit for unit in _TIME_UNITS if seconds >= unit[1]), _TIME_UNITS[-1])


def rounded(value: float | None) -> float | None:
    return value and float(f"{value:.4g}")


def number(
    field: str, title: str, log: bool = False, zero: bool = False, form: str = "", **more: Any
) -> Spec:
    """An axis. A title has to give the unit."""
    scale = {"type": "log", "nice": False, "padding": 14} if log else {"zero": zero}
    axis: Spec = {"labelOverlap": True, "tickCount": 5} | ({"format": form} if form else {})
    if form == "~s" and not log:
        axis["labelExpr"] = "format(datum.value, '~s')"  # Or nothing is written as 0k.
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": scale,
        "axis": axis,
        **more,
    }


def label(field: str, title: str | None = None, **more: Any) -> Spec:
    return {"field": field, "type": "nominal", "title": title, "sort": None, **more}


def by_framework(rows: Sequence[Spec]) -> Spec:
    """A framework keeps its colour from chart to chart."""
    seen = dict.fromkeys(row["framework"] for row in rows)
    present = [name for name in {**FRAMEWORKS, **seen} if name in seen]
    colours = [FRAMEWORKS.get(name, GREY) for name in present]
    return label("framework", scale={"domain": present, "range": colours})


def spec(rows: Sequence[Spec], *layers: Spec, height: int = 220, **encoding: Spec) -> Spec:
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


def lines(rows: Sequence[Spec], x: Spec, y: Spec) -> Spec:
    """One for each value of "line", told apart by shape as well as by colour."""
    every = list(dict.fromkeys(row["line"] for row in rows))
    columns = max(68 // (6 + max(map(len, every))), 1)
    key = label("line", scale={"domain": every}, legend={"columns": columns, "columnPadding": 14})
    points = mark("point", {"color": key, "shape": key}, filled=True, size=55, opacity=1)
    stroke = mark("line", {"color": key | {"legend": None}}, strokeWidth=2)
    apart = {"resolve": {"legend": {"color": "independent", "shape": "independent"}}}
    return spec(rows, stroke, points, x=x, y=y) | apart
