"""Lays a table out in columns of a fixed width, for the terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich.cells import cell_len

from pytest_dlbench.report.escaping import for_terminal
from pytest_dlbench.report.tables.text import TextCell, TextGrid, TextRow, TextTable
from pytest_dlbench.report.wrapping import WIDTH, remark_lines, wrapped

# A longer label gets a line of its own.
_WIDEST_LABELS = 44
_BOLD_GREEN, _PLAIN = "\x1b[1;32m", "\x1b[0m"


def lines(table: TextTable, colour: bool = False) -> list[str]:
    found = wrapped([for_terminal(table.title)])
    for grid in table.grids:
        found += [*wrapped([grid.caption]), *_Layout(grid, colour).lines()]
    notes = [line for note in table.notes for line in remark_lines(note, "", "  ")]
    return [*found, *notes, ""] if notes else found


def _left(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))


def _right(text: str, width: int) -> str:
    return " " * (width - cell_len(text)) + text


class _Layout:
    """Columns that do not fit go on in another block below, so that no number is cut short."""

    def __init__(self, grid: TextGrid, colour: bool) -> None:
        self._grid = grid
        self._colour = colour
        rows = [row for row in grid.rows if row.cells]
        labelled = [grid.label_headings, *(row.labels for row in rows)]
        self._label_widths = [
            max(cell_len(for_terminal(label)) for label in column)
            for column in zip(*labelled, strict=True)
        ]
        widths = (cell_len(self._label(labels)) for labels in labelled)
        self._margin = max((width for width in widths if width <= _WIDEST_LABELS), default=0)
        cells = list(zip(*(row.cells for row in rows), strict=True))
        self._marks = [max(len(cell.mark) for cell in column) for column in cells]
        self._widths = [
            max(cell_len(for_terminal(text)) for text in (column.heading, *(c.text for c in own)))
            for column, own in zip(grid.columns, cells, strict=True)
        ]
        positions = range(len(grid.columns))
        self._groups = [list(own) for _, own in groupby(positions, self._group_of)]
        self._gap = 1
        for group in self._groups:
            lacking = cell_len(self._group_heading(group)) - self._span(group)
            self._widths[group[0]] += max(lacking, 0)
        self._gap = 2
        if self._width(self._groups) > WIDTH:
            self._gap = 1

    def lines(self) -> list[str]:
        found = []
        blocks = self._blocks()
        for block in blocks:
            positions = [at for group in block for at in group]
            found += self._headings(block)
            for row in self._grid.rows:
                if not row.cells or any(row.cells[at].text for at in positions):
                    found += self._row(row, positions)
                if block is blocks[0]:
                    found += [line for text in row.details for line in remark_lines(text)]
            found.append("")
        return [line.rstrip() for line in found]

    def _group_of(self, at: int) -> object:
        return self._grid.columns[at].group or at

    def _group_heading(self, group: Sequence[int]) -> str:
        return for_terminal(self._grid.columns[group[0]].group)

    def _span(self, group: Sequence[int]) -> int:
        return sum(self._widths[at] + self._marks[at] + self._gap for at in group) - self._gap

    def _width(self, groups: Sequence[Sequence[int]]) -> int:
        return self._margin + sum(self._gap + self._span(group) for group in groups)

    def _blocks(self) -> list[list[list[int]]]:
        blocks: list[list[list[int]]] = [[]]
        for group in self._groups:
            if blocks[-1] and self._width([*blocks[-1], group]) > WIDTH:
                blocks.append([])
            blocks[-1].append(group)
        return blocks

    def _headings(self, block: Sequence[Sequence[int]]) -> list[str]:
        found = []
        if any(map(self._group_heading, block)):
            names = [self._spanning(group) for group in block]
            found.append((" " * self._gap).join([" " * self._margin, *names]))
        cells = [TextCell(column.heading) for column in self._grid.columns]
        positions = [at for group in block for at in group]
        return [*found, *self._row(TextRow(self._grid.label_headings, cells), positions)]

    def _spanning(self, group: Sequence[int]) -> str:
        """A heading with a rule that shows which columns are its own."""
        name, span = self._group_heading(group), self._span(group)
        rule = span - cell_len(name) - 1
        return f"{name} {'-' * rule}" if name and rule > 1 else _right(name, span)

    def _label(self, labels: Sequence[str]) -> str:
        padded = map(_left, map(for_terminal, labels), self._label_widths)
        return " ".join(padded).rstrip()

    def _row(self, row: TextRow, positions: Sequence[int]) -> list[str]:
        if not row.cells:
            return wrapped([f"{for_terminal(row.labels[0])}:"])
        label = self._label(row.labels)
        above = []
        if cell_len(label) > self._margin:
            above, label = wrapped([label]), ""
        cells = [self._cell(row.cells[at], at) for at in positions]
        return [*above, (" " * self._gap).join([_left(label, self._margin), *cells])]

    def _cell(self, cell: TextCell, at: int) -> str:
        text = for_terminal(cell.text)
        if not self._grid.columns[at].is_number:
            return _left(text + cell.mark, self._widths[at] + self._marks[at])
        text = _right(text, self._widths[at])
        if cell.is_best and self._colour:
            text = f"{_BOLD_GREEN}{text}{_PLAIN}"
        return text + _left(cell.mark, self._marks[at])
