"""Words a pivot's numbers, for the terminal, Markdown and the page alike."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pytest_dlbench.report import labels, remarks, units
from pytest_dlbench.report.tables.pivots import (
    Column,
    Pivot,
    PivotCell,
    PivotRow,
    geometric_mean,
    grouped,
)
from pytest_dlbench.results.records import UntimedRival

NO_VALUE = "-"
_CAVEAT, _TIE, _SOME_ROWS = "!", "=", "†"
_MOST_NAMED = 3
# Tables with more columns than this leave their ratios to the row of means.
_MOST_COLUMNS_WITH_RATIOS = 4


@dataclass(frozen=True)
class TextCell:
    """`mark` follows the text, and leads to a note."""

    text: str = ""
    mark: str = ""
    is_best: bool = False
    is_untimed: bool = False


@dataclass(frozen=True)
class TextColumn:
    """`group` is the heading that it shares with its neighbours, such as a rival's name."""

    group: str
    heading: str
    is_number: bool = True


@dataclass(frozen=True)
class TextRow:
    """A row with no cells is the heading of a section. `details` are sentences about it."""

    labels: list[str]
    cells: list[TextCell] = field(default_factory=list)
    details: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class TextGrid:
    """Rows and columns of text. `label_headings` are over the rows' labels.

    `caption` says what the numbers are, where they are no times and the headings have no room.
    """

    label_headings: list[str]
    columns: list[TextColumn]
    rows: list[TextRow]
    caption: str = ""


@dataclass(frozen=True)
class TextTable:
    """A pivot as text: a grid of times, any grids of other figures, and notes."""

    title: str
    grids: list[TextGrid]
    notes: list[str]
    legend: list[str]


def table(pivot: Pivot, names: dict[str, str]) -> TextTable:
    """`names` has the short name of each test function."""
    return _Wording(pivot, names).table()


def details(table: TextTable) -> Iterator[str]:
    """The rows' details, each with its row's name, for a layout that has no room between rows."""
    section = ""
    for row in table.grids[0].rows:
        if not row.cells:
            section = row.labels[0]
        for detail in row.details:
            yield labels.joined(": ", labels.joined(" ", *row.labels, section), detail)


def short_names(every: Sequence[Pivot]) -> dict[str, str]:
    return labels.shortened({function for pivot in every for function in pivot.functions})


def column_name(column: Column) -> str:
    return " ".join(column)


def _row_name(row: PivotRow, headings: Sequence[str]) -> str:
    """As in "rows=128, width=64". An id that the test chose stands alone."""
    values = row.parametrization.values
    return ", ".join(
        f"{heading}={label}" if label == str(values.get(heading)) else label
        for heading, label in row.parametrization.labels.items()
        if heading in headings
    )


class _Wording:
    """The text of one pivot."""

    def __init__(self, pivot: Pivot, names: dict[str, str]) -> None:
        self._pivot = pivot
        self._names = names
        self._first, *self._others = pivot.columns
        self._is_one_test = len(pivot.functions) == 1
        self._has_ratios = pivot.is_race or len(pivot.columns) <= _MOST_COLUMNS_WITH_RATIOS
        every = [row.parametrization.labels for row in pivot.rows if self._is_one_test]
        headings = list(dict.fromkeys(heading for own in every for heading in own))
        # A parameter that has one value in all rows goes in the title.
        self._headings = [one for one in headings if len({own.get(one) for own in every}) > 1]
        shared = [heading for heading in headings if heading not in self._headings]
        self._shared_labels = _row_name(pivot.rows[0], shared)

    def table(self) -> TextTable:
        pivot = self._pivot
        grids = [self._comparison() if self._others else self._list()]
        if self._others and self._is_one_test:
            grids += self._further_grids()
        name = self._names[pivot.functions[0]]
        if not self._is_one_test:
            name = units.counted(len(pivot.functions), "test")
        title = labels.joined(": ", name, labels.joined(", ", self._shared_labels, pivot.words))
        grids = [grid for grid in grids if grid.columns]
        return TextTable(title, grids, self._notes(), list(self._legend(grids)))

    def _list(self) -> TextGrid:
        """With nothing to compare, there is room for more figures."""

        def cells(row: PivotRow) -> list[TextCell]:
            cell = row.cells[self._first]
            return [_time(cell), TextCell(units.margin(cell.median)), _rate(cell), _size(cell)]

        columns = [TextColumn("", heading) for heading in ("time", "95%", "throughput", "memory")]
        return self._grid(columns, cells, with_details=True)

    def _comparison(self) -> TextGrid:
        columns = []
        for column in self._pivot.columns:
            if not self._has_ratios:
                columns.append(_narrow_column(column))
                continue
            columns.append(TextColumn(column_name(column), "time"))
            if column != self._first:
                heading = "speed-up" if self._pivot.is_race else "ratio"
                columns.append(TextColumn(column_name(column), heading))
        columns.append(TextColumn("", "fastest", is_number=False))
        return self._grid(columns, self._compared, with_details=True, means=self._means)

    def _compared(self, row: PivotRow) -> list[TextCell]:
        best, *tied = row.fastest()
        cells = []
        for column in self._pivot.columns:
            if cell := row.cells.get(column):
                cells.append(_time(cell, is_best=column == best and len(row.cells) > 1))
            else:
                cells.append(_untimed(row, column))
            if self._has_ratios and column != self._first:
                cells.append(self._ratio(row, column))
        if len(row.cells) == 1:
            return [*cells, TextCell()]
        return [*cells, TextCell(column_name(best), _TIE if tied else "")]

    def _ratio(self, row: PivotRow, column: Column) -> TextCell:
        if column in row.cells and (speedup := row.cells[column].speedup):
            return TextCell(units.short_ratio(speedup))
        ratio = row.ratio(column, self._first)
        return TextCell(units.times(ratio) if ratio else "")

    def _means(self, rows: Sequence[PivotRow]) -> list[TextCell]:
        cells = [TextCell("" if self._has_ratios else "1×")]
        for column in self._others:
            if self._has_ratios:
                cells.append(TextCell())
            cells.append(self._mean(rows, column))
        return [*cells, TextCell()]

    def _mean(self, rows: Sequence[PivotRow], column: Column) -> TextCell:
        ratios = [ratio for row in rows if (ratio := row.ratio(column, self._first))]
        if not ratios:
            return TextCell()
        mark = _SOME_ROWS if len(ratios) < len(rows) or self._pivot.left_out else ""
        cells = (row.cells[column] for row in rows if column in row.cells)
        if speedups := [cell.speedup for cell in cells if cell.speedup]:
            return TextCell(units.short_ratio(geometric_mean(speedups)), mark)
        return TextCell(units.times(statistics.geometric_mean(ratios)), mark)

    def _further_grids(self) -> list[TextGrid]:
        if self._has_ratios:
            memory = self._figures({"memory": _size, "error": _error})
            return [self._figures({"throughput": _rate}), memory]
        columns = list(map(_narrow_column, self._pivot.columns))
        return [replace(self._figures({"memory": _size}, columns), caption="memory")]

    def _figures(
        self,
        figures: Mapping[str, Callable[[PivotCell], TextCell]],
        columns: list[TextColumn] | None = None,
    ) -> TextGrid:
        """These figures of each column. By default each has its name for a heading."""
        every = self._pivot.columns

        def cells(row: PivotRow) -> list[TextCell]:
            return [
                show(row.cells[column]) if column in row.cells else TextCell(NO_VALUE)
                for column in every
                for show in figures.values()
            ]

        named = [TextColumn(column_name(one), heading) for one in every for heading in figures]
        return self._grid(columns or named, cells)

    def _grid(
        self,
        columns: list[TextColumn],
        cells: Callable[[PivotRow], list[TextCell]],
        with_details: bool = False,
        means: Callable[[Sequence[PivotRow]], list[TextCell]] | None = None,
    ) -> TextGrid:
        """Sections of one row each need no headings: their words are the rows' labels."""
        sections = self._pivot.sections
        has_headings = len(sections) > 1 and any(len(section.rows) > 1 for section in sections)
        # Rows with the very same parameters still need a column for "geomean".
        lacks_labels = self._is_one_test and not self._headings and len(self._pivot.rows) > 1
        in_labels = lacks_labels or (len(sections) > 1 and not has_headings)
        # An id that stands for several parameters is the value of none of them.
        own = ["" if ", " in heading else heading for heading in self._headings]
        label_headings = [""] * in_labels + (own if self._is_one_test else [""])
        rows = []
        for section in sections:
            if has_headings:
                rows.append(TextRow([section.words]))
            for row in section.rows:
                own_labels = [section.words] * in_labels + self._labels(row)
                details = list(self._details(row)) if with_details else []
                rows.append(TextRow(own_labels, cells(row), details))
            if means and len(section.rows) > 1:
                blank = [""] * (len(label_headings) - 1)
                rows.append(TextRow(["geomean", *blank], means(section.rows)))
        return _without_empty_columns(TextGrid(label_headings, columns, rows))

    def _labels(self, row: PivotRow) -> list[str]:
        if self._is_one_test:
            return [row.parametrization.labels.get(heading, "") for heading in self._headings]
        name = self._names[row.function].removeprefix("test_")
        in_brackets = "-".join(row.parametrization.labels.values())
        return [f"{name}[{in_brackets}]" if in_brackets else name]

    def _details(self, row: PivotRow) -> Iterator[str]:
        for column, cell in row.cells.items():
            if cell.speedup is None:
                whose = column_name(column) if self._others and not self._pivot.is_race else None
                for figure in remarks.figures(cell.test.result, cell.test.timing):
                    yield labels.joined(": ", whose, figure)

    def _notes(self) -> list[str]:
        """Each says one thing once, with the places to which it applies."""
        untimed: list[tuple[UntimedRival, str]] = []
        caveats: list[tuple[str, str]] = []
        for section in self._pivot.sections:
            for row in section.rows:
                name = _row_name(row, self._headings) if self._is_one_test else self._labels(row)[0]
                place = labels.joined(" ", name, section.words)
                untimed += [(rival, place) for rival in row.untimed.values()]
                for column, cell in row.cells.items():
                    where = place if self._pivot.is_race else f"{place} {column_name(column)}"
                    caveats += [(caveat, where.strip()) for caveat in _caveats(cell)]
        by_rival = grouped(untimed, lambda one: (one[0].name, one[0].outcome))
        return [
            *_on_left_out(self._pivot.left_out),
            *(_on_untimed(*alike[0], more=len(alike) - 1) for alike in by_rival.values()),
            *(
                labels.joined(" ", f"{_CAVEAT} {caveat}", _places([place for _, place in alike]))
                for caveat, alike in grouped(caveats, lambda one: one[0]).items()
            ),
        ]

    def _legend(self, grids: Sequence[TextGrid]) -> Iterator[str]:
        headings = {column.heading for grid in grids for column in grid.columns}
        marks = {cell.mark for grid in grids for row in grid.rows for cell in row.cells}
        if "speed-up" in headings:
            yield "speed-up: that rival's time over the first column's, and its 95% interval."
        elif self._others and not self._pivot.is_race:
            yield (
                "ratio, geomean: its time over the first column's. Columns were timed apart: "
                "there is no interval."
            )
        if "error" in headings:
            yield "error: the largest relative L2 error at the timed shape."
        if _TIE in marks:
            yield f"A name with {_TIE} is tied with another, within their intervals."
        if _SOME_ROWS in marks:
            yield f"A geomean with {_SOME_ROWS} may leave out rows that have no time."


def _narrow_column(column: Column) -> TextColumn:
    """For one figure, as when the precisions of a framework share its heading."""
    return TextColumn(column_name(column[:-1]), column[-1])


def _without_empty_columns(grid: TextGrid) -> TextGrid:
    """A rival that was never timed keeps its first column, which says why."""
    filled = [row for row in grid.rows if row.cells]
    kept = [
        at
        for at in range(len(grid.columns))
        if any(row.cells[at].text not in ("", NO_VALUE) for row in filled)
    ]
    rows = [
        TextRow(row.labels, [row.cells[at] for at in kept if row.cells], row.details)
        for row in grid.rows
    ]
    return TextGrid(grid.label_headings, [grid.columns[at] for at in kept], rows)


def _on_left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    for test, reason in list(reasons.items())[:_MOST_NAMED]:
        yield f"Left out: {labels.without_file(test)}. {reason}"
    if len(reasons) > _MOST_NAMED:
        yield f"Left out: {len(reasons) - _MOST_NAMED} more."


def _on_untimed(rival: UntimedRival, place: str, more: int) -> str:
    """The first reason stands for the rest, which differ in their sizes."""
    others = f"and {more} more" if more else None
    where = labels.joined(", ", rival.outcome, labels.joined(" ", place, others))
    return f"{rival.name} ({where}): {rival.reason}."


def _places(places: Sequence[str]) -> str:
    named = "; ".join(filter(None, places[:_MOST_NAMED]))
    if len(places) > _MOST_NAMED:
        named += f"; and {len(places) - _MOST_NAMED} more"
    return f"({named})" if named else ""


def _caveats(cell: PivotCell) -> list[str]:
    if cell.speedup:
        return []
    return list(remarks.caveats(cell.test.result, cell.test.timing))


def _time(cell: PivotCell, is_best: bool = False) -> TextCell:
    """Three digits, or two times could look equal beside a speed-up that is known better."""
    mark = _CAVEAT if _caveats(cell) else ""
    return TextCell(units.seconds(cell.median.value, 3), mark, is_best)


def _untimed(row: PivotRow, column: Column) -> TextCell:
    if column in row.untimed:
        return TextCell(row.untimed[column].outcome, is_untimed=True)
    return TextCell(NO_VALUE)


def _size(cell: PivotCell) -> TextCell:
    return TextCell(units.size(cell.peak_memory) if cell.peak_memory else NO_VALUE)


def _error(cell: PivotCell) -> TextCell:
    return TextCell(NO_VALUE if cell.error is None else units.relative_error(cell.error))


def _rate(cell: PivotCell) -> TextCell:
    if cell.work is None:
        return TextCell(NO_VALUE)
    work, unit = cell.work
    return TextCell(units.throughput(work / cell.median.value, unit))
