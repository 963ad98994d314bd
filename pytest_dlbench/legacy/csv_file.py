"""GpuDLBenchmark's CSV, also as a spreadsheet saves it."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import cells
from pytest_dlbench.legacy.problems import Problems, SweepCell
from pytest_dlbench.legacy.rows import CPU, NATIVE_TOOLS, Row, Sweep, SweepJob

_PARSERS: dict[str, Callable[[str], object]] = {
    "framework": cells.name,
    "network_type": cells.kind,
    "network_name": cells.name,
    "device_id": lambda text: cells.devices(text or "cpu"),
    "device_count": cells.whole(0),
    "cpu_count": cells.whole(0),
    "batch_size": cells.whole(1),
    "number_of_epochs": cells.whole(1),
    "epoch_size": cells.whole(1, also=-1),
    "learning_rate": cells.rate,
    "synthetic": cells.switch,
    "enabled": cells.switch,
}
COLUMNS = tuple(_PARSERS)
# Here torch is PyTorch, whereas in a .config it is Torch7.
_NATIVE_TOOLS = {**NATIVE_TOOLS, "torch": "torch"}
_SEPARATORS = ",;\t|"


class _Header(NamedTuple):
    """The line that has the headings. Lines count from 1."""

    line: int
    separator: str
    headings: list[str]

    @property
    def width(self) -> int:
        """The number of columns, without empty ones at the end."""
        return max(number for number, heading in enumerate(self.headings, 1) if heading)

    def cells_of(self, texts: Sequence[str]) -> dict[str, SweepCell]:
        """A record's cells by their heading. Those that it lacks at its end are empty."""
        row = {}
        for column in COLUMNS:
            index = self.headings.index(column)
            text = texts[index] if index < len(texts) else ""
            row[column] = SweepCell(f"{index + 1} ({column})", text)
        return row


def read(lines: Sequence[str], problems: Problems) -> Sweep:
    header = _find_header(lines)
    if header is None:
        problems.add(None, None, f"No line has the headings {','.join(COLUMNS)}")
        return Sweep([])
    _require_each_heading_once(header, problems)
    rows = []
    disabled = 0
    for line, texts in _records(lines, header.line, header.separator, problems):
        if any(text.strip() for text in texts[header.width :]):
            advice = f"Put a value with {header.separator!r} in it in quotes"
            problems.add(line, None, f"it has more cells than headings. {advice}")
            continue
        by_heading = header.cells_of(texts)
        if problems.parse(line, by_heading["enabled"], cells.switch) is False:
            disabled += 1
        elif row := _row(line, by_heading, problems):
            rows.append(row)
    return Sweep(rows, disabled)


def _find_header(lines: Sequence[str]) -> _Header | None:
    """The first line that names over a third of the columns."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            headings = [_heading(text) for text in line.split(separator)]
            if len(set(headings) & set(COLUMNS)) > len(COLUMNS) // 3:
                return _Header(number, separator, headings)
    return None


def _heading(text: str) -> str:
    return re.sub(r"[\s_-]+", "_", text.strip().strip('"').strip().lower())


def _require_each_heading_once(header: _Header, problems: Problems) -> None:
    for column in COLUMNS:
        if column not in header.headings:
            problems.add(header.line, None, f"the heading {column} is missing")
        elif header.headings.count(column) > 1:
            problems.add(header.line, None, f"the heading {column} stands twice")
    problems.raise_any()


def _records(
    lines: Sequence[str], skip: int, separator: str, problems: Problems
) -> Iterator[tuple[int, list[str]]]:
    """The records that are neither empty nor comments, with the line that each starts on."""
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=True, strict=True)
    line = skip + 1
    try:
        for texts in reader:
            filled = [cell.strip() for cell in texts if cell.strip()]
            if filled and not filled[0].startswith("#"):
                yield line, texts
            line = skip + reader.line_num + 1
    except csv.Error as error:
        problems.add(line, None, f"it is not valid CSV ({error}). Look for a stray quote")


def _row(line: int, row: Mapping[str, SweepCell], problems: Problems) -> Row | None:
    values = problems.parse_row(line, row, _PARSERS)
    if values is None:
        return None
    listed = values["device_id"] if row["device_id"].text.strip() else ()
    try:
        devices = _devices(listed, values["device_count"])
    except ValueError as error:
        problems.add(line, row["device_count"].column, str(error))
        return None
    job = SweepJob(
        kind=values["network_type"],
        network=values["network_name"],
        devices=devices,
        threads=values["cpu_count"],
        batch=values["batch_size"],
        epochs=values["number_of_epochs"],
        epoch_size=values["epoch_size"],
        learning_rate=values["learning_rate"],
    )
    framework = _NATIVE_TOOLS.get(values["framework"])
    if framework:
        try:
            job.require_known_network()
        except DlbenchError as error:
            problems.add(line, row["network_name"].column, str(error))
            return None
    return Row(line, values["framework"], framework, job, values["synthetic"])


def _devices(listed: tuple[int, ...], count: int) -> tuple[int, ...]:
    """A count of 0 means the CPU. With the CPU's id, the count is that of the ranks."""
    if count == 0 or listed == (CPU,):
        return (CPU,) * max(count, 1)
    cells.require_count(listed, count)
    return listed
