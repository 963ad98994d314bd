"""Writes a run as one pytest-benchmark file, which is whole on disk after every result."""

import json
import math
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pytest_dlbench.results.incremental_json import GrowingFile, GrowingText
from pytest_dlbench.results.records import Source, to_json

FORMAT_VERSION = 1
# Under the top-level key `dlbench`, for tests that have no entry among the benchmarks.
UNTIMED_LISTS = ("failures", "untimed", "verdicts", "out_of_memory")


def top_level(source: Source, matrix_options: Mapping[str, Any]) -> dict[str, Any]:
    """What is known at the start of a run, of what goes under the top-level key `dlbench`."""
    return {
        "format": FORMAT_VERSION,
        "version": version("pytest-dlbench"),
        "source": to_json(source),
        "matrix_options": dict(matrix_options),
    }


def reasons_for_no_time(lists: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, str]:
    """From the `UNTIMED_LISTS`: why each test failed or did not fit in memory, by its id."""
    failed = [entry for entry in lists["untimed"] if entry.get("outcome") == "failed"]
    return {
        str(entry["fullname"]): _headline(str(entry.get("message") or entry.get("reason")))
        for entry in (*lists["failures"], *failed, *lists["out_of_memory"])
    }


def _headline(text: str) -> str:
    return text.partition("\n")[0].removeprefix("Failed: ")


def non_finite_to_null(value: Any) -> Any:
    """`value` with null for every NaN and infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: non_finite_to_null(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [non_finite_to_null(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def _dumps(value: Any) -> bytes:
    # A test's parameters can be any object.
    return json.dumps(non_finite_to_null(value), default=repr, skipkeys=True).encode()


class RunFile:
    """The file of the run in progress."""

    def __init__(self, folder: Path, header: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        """`header` has pytest-benchmark's top-level keys, and `ours` is what `top_level` gives."""
        # The random part keeps two runs that start in the same second apart.
        now = datetime.now(timezone.utc)
        self.path = folder / f"{now:%Y%m%dT%H%M%S.%fZ}-{secrets.token_hex(4)}.json"
        untimed: dict[str, Any] = {name: [] for name in UNTIMED_LISTS}
        empty = {**header, "benchmarks": [], "dlbench": {**ours, **untimed, "finished": False}}
        self._text = GrowingText(_dumps(empty) + b"\n", ("benchmarks", *UNTIMED_LISTS))
        self._file = GrowingFile(self.path)

    def add(self, name: str, item: Mapping[str, Any]) -> None:
        """`name` is "benchmarks", or one of `UNTIMED_LISTS`."""
        self._file.update(self._text.content, self._text.append(name, _dumps(item)))

    def close(self, finished: bool) -> None:
        """A run has `finished` if it came to the end of its tests."""
        try:
            if finished:
                changed = self._text.replace_last(b"false", b"true")
                self._file.update(self._text.content, changed)
        finally:
            self._file.close()

    def shown_from(self, folder: Path) -> Path:
        """Its path as someone in `folder` would write it."""
        return self.path.relative_to(folder) if self.path.is_relative_to(folder) else self.path
