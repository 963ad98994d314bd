"""GpuDLBenchmark's CSV, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import rows
from pytest_dlbench.legacy.rows import CPU, Problems, Row, Sweep, SweepJob

_PARSERS: dict[str, Callable[[str], Any]] = {
    "framework": rows.name,
    "network_type": rows.kind,
    "network_name": rows.name,
    "device_id": lambda text: rows.devices(text or "cpu"),
    "device_count": rows.whole(0),
    "cpu_count": rows.whole(0),
    "batch_size": rows.whole(1),
    "number_of_epochs": rows.whole(1),
    "epoch_size": rows.whole(1, also=-1),
    "learning_rate": rows.rate,
    "synthetic": rows.switch,
    "enabled": rows.switch,
}
COLUMNS = tuple(_PARSERS)
_OURS = {**rows.OURS, "torch": "torch"}


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def _header(lines: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The first line that names most of the columns, with its separator and its headings."""
    for index, line in enumerate(lines):
        for separator in ",;\t|":
            headings = [_heading(cell.strip().strip('"')) for cell in line.split(separator)]
            if len(set(headings) & set(COLUMNS)) > len(COLUMNS) // 3:
                return index, separator, headings
    return None


def read(lines: Sequence[str], problems: Problems) -> Sweep:
    if (header := _header(lines)) is None:
        problems.add(None, None, f"No line has the headings {','.join(COLUMNS)}")
        return Sweep([])
    start, separator, headings = header
    for column in COLUMNS:
        if (count := headings.count(column)) != 1:
            text = f"the heading {column} {'stands twice' if count else 'is missing'}"
            problems.add(start + 1, None, text)
    problems.raise_any()
    found, disabled = [], 0
    width = max(at for at, heading in enumerate(headings) if heading) + 1
    for line, cells in _records(lines, start + 1, separator, problems):
        if any(cell.strip() for cell in cells[width:]):
            text = (
                f"it has more cells than headings. Put a value with {separator!r} in it in quotes"
            )
            problems.add(line, None, text)
            continue
        cells += [""] * width
        by_name = {c: (f"{headings.index(c) + 1} ({c})", cells[headings.index(c)]) for c in COLUMNS}
        enabled = problems.take(line, by_name["enabled"][0], rows.switch, by_name["enabled"][1])
        disabled += enabled is False
        if enabled is not False and (row := _row(line, by_name, problems)):
            found.append(row)
    return Sweep(found, disabled)


def _records(
    lines: Sequence[str], skip: int, separator: str, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    """Those that hold something, with the line that each starts on."""
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for cells in reader:
            filled = [cell.strip() for cell in cells if cell.strip()]
            if filled and not filled[0].startswith("#"):
                yield line, cells
            line = skip + reader.line_num + 1
    except csv.Error as error:
        problems.add(line, None, f"it is not valid CSV ({error}). Look for a stray quote")


def _row(line: int, cells: dict[str, tuple[str, str]], problems: Problems) -> Row | None:
    given: Any = rows.parsed(problems, line, cells, _PARSERS)
    if given is None:
        return None
    devices, count, column = given["device_id"], given["device_count"], "device_count"
    try:
        named = devices if cells["device_id"][1].strip() else ()
        if count == 0 or named == (CPU,):
            devices = (CPU,) * max(count, 1)
        else:
            rows.require_count(named, count)
        job = SweepJob(
            given["network_type"],
            given["network_name"],
            devices,
            given["cpu_count"],
            given["batch_size"],
            given["number_of_epochs"],
            given["epoch_size"],
            given["learning_rate"],
        )
        framework, column = _OURS.get(given["framework"]), "network_name"
        if framework:
            _ = job.model
    except (ValueError, DlbenchError) as error:
        problems.add(line, cells[column][0], str(error))
        return None
    return Row(line, given["framework"], framework, job, given["synthetic"])
