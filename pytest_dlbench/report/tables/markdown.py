"""A run's tables as Markdown, ready to paste into a pull request."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from pytest_dlbench.report import labels
from pytest_dlbench.report.escaping import for_markdown
from pytest_dlbench.report.tables import provenance, text
from pytest_dlbench.report.tables.pivots import Pivot, TimedTest, pivots
from pytest_dlbench.report.tables.text import TextCell, TextColumn, TextGrid, TextTable


def document(
    tests: Sequence[TimedTest], left_out: Mapping[str, str], software: str, closing: Sequence[str]
) -> str:
    """`software` goes after the frameworks' versions, and `closing` says what else happened."""
    lines = ["### dlbench results", ""]
    every = pivots(tests, left_out)
    names = text.short_names(every)
    legend: list[str] = []
    for pivot in every:
        table = text.table(pivot, names)
        legend += table.legend
        lines += _table(table, pivot)
    versions = labels.joined(", ", provenance.versions(tests), software)
    ending = [*dict.fromkeys(legend), *closing]
    ending += [f"No time: {labels.without_file(test)}. {why}" for test, why in left_out.items()]
    if tests:
        ending.append(f"Hardware: {provenance.hardware(tests)}.")
    lines += _bullets([*ending, f"Versions: {versions}."], heading="About this run")
    return "\n".join(lines) + "\n"


def _table(table: TextTable, pivot: Pivot) -> Iterator[str]:
    yield from (f"#### {for_markdown(table.title)}", "")
    for grid in table.grids:
        if grid.caption:
            yield from (f"{grid.caption}:", "")
        yield from (*_grid(grid), "")
    yield from _bullets([*text.details(table), *table.notes, *provenance.checks(pivot)])


def _bullets(sentences: Iterable[str], heading: str = "") -> list[str]:
    above = [f"#### {heading}", ""] if heading else []
    return [*above, *(f"- {_as_paragraph(sentence)}" for sentence in sentences), ""]


def _as_paragraph(sentence: str) -> str:
    """A sentence that begins like a list's item would start a list of its own."""
    escaped = for_markdown(sentence.strip())
    if re.match(r"[-+]|\d+[.)]", escaped):
        return f"&#{ord(escaped[0])};{escaped[1:]}"
    return escaped


def _grid(grid: TextGrid) -> Iterator[str]:
    headings = map(_heading, grid.columns)
    yield _line(map(for_markdown, [*grid.label_headings, *headings]))
    aligned = ["--:" if column.is_number else "---" for column in grid.columns]
    yield f"|{'|'.join(['---'] * len(grid.label_headings) + aligned)}|"
    for row in grid.rows:
        if row.cells:
            yield _line([*map(for_markdown, row.labels), *map(_cell, row.cells)])
        else:
            blank = [""] * (len(grid.label_headings) + len(grid.columns) - 1)
            yield _line([f"**{for_markdown(row.labels[0])}**", *blank])


def _heading(column: TextColumn) -> str:
    """Markdown has one row of headings, so a time goes under its implementation's name alone."""
    if column.group and column.heading == "time":
        return column.group
    if column.heading == "speed-up":
        return f"speed-up over {column.group}"
    return labels.joined(" ", column.group, column.heading)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: TextCell) -> str:
    shown = for_markdown(cell.text)
    if cell.is_best:
        shown = f"**{shown}**"
    elif cell.is_untimed:
        shown = f"*{shown}*"
    return labels.joined(" ", shown, cell.mark)
