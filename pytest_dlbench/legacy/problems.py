"""Gathers all that is wrong with a sweep file, so that it can be mended in one go."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pytest_dlbench.errors import DlbenchError

T = TypeVar("T")

_MOST_SHOWN = 20


class SweepCell(NamedTuple):
    """A value in a sweep file, and what a message calls its column."""

    column: str
    text: str


class Problems:
    """The problems of one sweep file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._messages: list[str] = []

    def add(self, line: int | None, column: str | None, text: str) -> None:
        place = []
        if line:
            place.append(f"line {line}")
        if column:
            place.append(f"column {column}")
        sentence = f"{text.rstrip('.')}."
        self._messages.append(f"{', '.join(place)}: {sentence}" if place else sentence)

    def parse(self, line: int, cell: SweepCell, parser: Callable[[str], T]) -> T | None:
        """The cell's value. If it is not valid, that becomes a problem, and this returns None."""
        try:
            return parser(cell.text.strip())
        except (ValueError, DlbenchError) as error:
            self.add(line, cell.column, str(error))
            return None

    def parse_row(
        self,
        line: int,
        row: Mapping[str, SweepCell],
        parsers: Mapping[str, Callable[[str], object]],
    ) -> dict[str, Any] | None:
        """Each field's value, by its parser. None if any of them is not valid."""
        values = {field: self.parse(line, row[field], parser) for field, parser in parsers.items()}
        return None if None in values.values() else values

    def raise_any(self) -> None:
        messages = list(dict.fromkeys(self._messages))
        if not messages:
            return
        lines = [f"{self._path} was not run:", *messages[:_MOST_SHOWN]]
        if len(messages) > _MOST_SHOWN:
            lines.append(f"And {len(messages) - _MOST_SHOWN} more.")
        raise DlbenchError("\n  ".join(lines))
