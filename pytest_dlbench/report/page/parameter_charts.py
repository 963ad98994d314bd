"""Plots of a table's figures against one of its parameters, with a line for each column."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_dlbench.report import labels, units
from pytest_dlbench.report.page import vega
from pytest_dlbench.report.page.charts import Chart
from pytest_dlbench.report.page.vega import Spec, category, mark, quantity, rounded
from pytest_dlbench.report.tables import text
from pytest_dlbench.report.tables.pivots import (
    Column,
    Pivot,
    PivotCell,
    PivotRow,
    grouped,
)
from pytest_dlbench.results.param_values import is_number
from pytest_dlbench.results.records import Estimate, Identity
from pytest_dlbench.settings import PLOTS

# An axis is logarithmic if its values span more than this factor.
_LINEAR_SPAN = 8
_NAME_OF_A_LONE_LINE = "this code"


@dataclass(frozen=True)
class _Sweep:
    """Rows that differ in one way.

    Attributes:
        axis: What they differ in.
        places: Each row's value of that: numbers, or else the rows' labels.
        fixed: The other parameters, in words.
    """

    rows: list[PivotRow]
    axis: str
    places: list[object]
    fixed: str = ""


@dataclass(frozen=True)
class _Figure:
    """What a plot shows: its axis's title, and by row the value of each column that has one."""

    name: str
    title: str
    values: list[dict[Column, Estimate]]
    number_format: str = ""
    may_be_log: bool = True


def charts(pivot: Pivot, names: dict[str, str], hardware: str) -> Iterator[tuple[str, Chart]]:
    """Each with its kind, which is one of `PLOTS`."""
    for section in pivot.sections:
        for function, rows in grouped(section.rows, lambda row: row.function).items():
            failed = sum(labels.without_parameters(test) == function for test in pivot.left_out)
            lost = f"{units.counted(failed, 'failed test')} left out" if failed else None
            for sweep in _sweeps(rows):
                setting = labels.joined(" ", pivot.words, section.words)
                note = labels.joined(" · ", lost, *_warnings(sweep), setting, sweep.fixed, hardware)
                figures = _time(sweep), _throughput(sweep), _speedup(sweep, pivot), _memory(sweep)
                for kind, figure in zip(PLOTS, figures, strict=True):
                    if figure and any(figure.values):
                        title = f"{names[function]}: {figure.name} by {sweep.axis}"
                        words = " ".join([function, *map(text.column_name, pivot.columns)])
                        yield kind, Chart(title, note, _spec(sweep, figure, pivot), words)


def _sweeps(rows: Sequence[PivotRow]) -> list[_Sweep]:
    """Along each numeric parameter. Shapes, and sizes that move together, go in their own order."""
    values = [row.parametrization.values for row in rows]
    found: list[_Sweep] = []
    for name in values[0]:
        if all(is_number(own.get(name)) for own in values):
            found += _along(rows, name)
    plotted = {id(row) for sweep in found for row in sweep.rows}
    are_sizes = any(is_number(value) or "×" in str(value) for value in values[0].values())
    if len(plotted) < len(rows) > 1 and are_sizes:
        axis = ", ".join(rows[0].parametrization.labels)
        places = [", ".join(row.parametrization.labels.values()) for row in rows]
        if len(set(places)) == len(rows):
            found.append(_Sweep(list(rows), axis, list(places)))
    return found


def _along(rows: Sequence[PivotRow], name: str) -> Iterator[_Sweep]:
    def others(row: PivotRow) -> str:
        values = row.parametrization.values
        return ", ".join(f"{other}={value}" for other, value in values.items() if other != name)

    for fixed, alike in grouped(rows, others).items():
        places: list[object] = [row.parametrization.values[name] for row in alike]
        if len(set(places)) == len(alike) > 1:
            yield _Sweep(alike, name, places, fixed)


def _warnings(sweep: _Sweep) -> list[str]:
    """A line that stops short has to say why, since a picture travels without its table."""
    cells = [cell for row in sweep.rows for cell in row.cells.values()]
    found = ["has UNCHECKED results"] if any(not c.test.result.check for c in cells) else []
    untimed = (rival for row in sweep.rows for rival in row.untimed.values())
    for (name, outcome), alike in grouped(untimed, lambda one: (one.name, one.outcome)).items():
        where = f" at {len(alike)} of {len(sweep.rows)}" if len(alike) < len(sweep.rows) else ""
        found.append(f"{name}: {outcome}{where}")
    return found


def _exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def _scaled(estimate: Estimate, scale: float) -> Estimate:
    return Estimate(estimate.value / scale, estimate.low / scale, estimate.high / scale)


def _time(sweep: _Sweep) -> _Figure:
    longest = max(cell.median.value for row in sweep.rows for cell in row.cells.values())
    unit, scale = units.time_unit(longest)
    values = [
        {column: _scaled(cell.median, scale) for column, cell in row.cells.items()}
        for row in sweep.rows
    ]
    return _Figure("time", f"time per call ({unit})", values, "~r")


def _throughput(sweep: _Sweep) -> _Figure | None:
    """A rival does the same work. If none was declared, the inputs' elements stand for it."""
    cells = [cell for row in sweep.rows for cell in row.cells.values()]
    declared, *other_units = {cell.work[1] if cell.work else None for cell in cells}
    if other_units:
        declared = None

    def rate_of(cell: PivotCell) -> Estimate:
        if declared and cell.work:
            work, _ = cell.work
        else:
            work = sum(map(math.prod, Identity.shapes(cell.test.result.identity.inputs)))
        return Estimate(work / cell.median.value, work / cell.median.high, work / cell.median.low)

    if not (declared or all(cell.test.result.identity.inputs for cell in cells)):
        return None
    values = [{column: rate_of(cell) for column, cell in row.cells.items()} for row in sweep.rows]
    title = f"throughput ({declared or 'input elements/s'})"
    return _Figure("throughput", title, values, "~s", may_be_log=False)


def _speedup(sweep: _Sweep, pivot: Pivot) -> _Figure | None:
    first, *others = pivot.columns
    if not any(row.ratio(column, first) for row in sweep.rows for column in others):
        return None
    values = [
        {
            column: cell.speedup or _exactly(ratio)
            for column, cell in row.cells.items()
            if (ratio := row.ratio(column, first))
        }
        for row in sweep.rows
    ]
    return _Figure("speed-up", f"speed-up of {text.column_name(first)} over each (×)", values, "~r")


def _memory(sweep: _Sweep) -> _Figure:
    values = [
        {column: _exactly(size) for column, cell in row.cells.items() if (size := cell.peak_memory)}
        for row in sweep.rows
    ]
    return _Figure("memory", "peak memory (bytes)", values, "~s")


def _spec(sweep: _Sweep, figure: _Figure, pivot: Pivot) -> Spec:
    rows: list[Spec] = [
        {
            "at": place,
            "line": _line_name(column),
            "value": rounded(estimate.value),
            "low": rounded(estimate.low),
            "high": rounded(estimate.high),
        }
        for place, values in zip(sweep.places, figure.values, strict=True)
        for column, estimate in values.items()
    ]
    is_log = figure.may_be_log and _spans_widely([row["value"] for row in rows])
    # A point with no value breaks its line.
    rows += [
        {"at": place, "line": _line_name(column), "value": None}
        for place, row in zip(sweep.places, sweep.rows, strict=True)
        for column in row.untimed
        if any(column in values for values in figure.values)
    ]
    y = quantity("value", figure.title, is_log, zero=True, number_format=figure.number_format)
    # A column keeps its colour in every plot of its table.
    every = [c for c in pivot.columns if any(c in row.cells for row in pivot.rows)]
    spec = vega.lines(rows, _x(sweep), y, list(map(_line_name, every)))
    colour = spec["layer"][0]["encoding"]["color"]
    interval = {"y": y | {"field": "low"}, "y2": {"field": "high"}, "color": colour}
    spec["layer"].insert(0, mark("rule", interval, strokeWidth=1.5))
    return spec


def _x(sweep: _Sweep) -> Spec:
    numbers = [place for place in sweep.places if isinstance(place, int | float)]
    if not numbers:
        fits = sum(len(str(place)) + 2 for place in sweep.places) < 64
        axis = {"labelAngle": 0 if fits else -30}
        return category("at", sweep.axis, axis=axis, scale={"domain": sweep.places})
    x = quantity("at", sweep.axis, log=_spans_widely(numbers), number_format="~r")
    x["axis"]["values"] = sorted(numbers)
    x["scale"] |= {"nice": False, "padding": 14}
    return x


def _spans_widely(values: Sequence[float]) -> bool:
    return min(values) > 0 and max(values) >= _LINEAR_SPAN * min(values)


def _line_name(column: Column) -> str:
    return text.column_name(column) or _NAME_OF_A_LONE_LINE
