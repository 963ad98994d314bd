"""The little of a run file that a trend needs. A long history is gigabytes, mostly of samples."""

import json
import math
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from pytest_dlbench.results import reader
from pytest_dlbench.results.run_file import non_finite_to_null

NULL = Raw(b"null")


class Interval(Struct):
    value: float
    low: float
    high: float


class Timed(Struct):
    """`conditions` and the like stay as text, which is all that telling them apart takes."""

    median: Interval | None = None
    conditions: Raw = NULL
    items_per_second: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    peak_memory: int | None = None


class Ours(Struct):
    identity: Raw
    versions: dict[str, str]
    check: Raw = NULL
    timing: Timed | None = None
    reported: Timed | None = None


class Extra(Struct):
    dlbench: Ours | None = None


class Stats(Struct):
    median: float
    q1: float | None = None
    q3: float | None = None
    rounds: int = 0


class Entry(Struct):
    fullname: str
    stats: Stats
    extra_info: Extra | None = None

    @property
    def ours(self) -> Ours | None:
        return self.extra_info.dlbench if self.extra_info else None

    @property
    def interval(self) -> tuple[float, float | None, float | None]:
        """A plain entry's is the notch of its box plot. A lone sample has none."""
        if self.ours and self.ours.timing and (own := self.ours.timing.median):
            return own.value, own.low, own.high
        stats = self.stats
        if stats.q1 is None or stats.q3 is None or stats.rounds < 2:
            return stats.median, None, None
        reach = 1.57 * (stats.q3 - stats.q1) / math.sqrt(stats.rounds)
        return stats.median, max(stats.median - reach, 0.0), stats.median + reach


class Top(Struct):
    format: int = 1
    source: dict[str, Any] = {}
    failures: list[dict[str, Any]] | None = None
    copy: bool = False


class Outline(Struct):
    benchmarks: list[Entry]
    datetime: str | None = None
    machine_info: dict[str, Any] | None = None
    commit_info: dict[str, Any] | None = None
    dlbench: Top | None = None


_DECODER = msgspec.json.Decoder(Outline)


def _decoded(content: bytes) -> Outline:
    with suppress(msgspec.DecodeError):
        return _DECODER.decode(content)
    try:
        # pytest-benchmark writes Infinity, which is not JSON.
        return _DECODER.decode(json.dumps(non_finite_to_null(json.loads(content))))
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def read(path: Path) -> Outline:
    def parse(content: bytes) -> Outline:
        found = _decoded(content)
        reader.require_format(path, found.dlbench.format if found.dlbench else 1)
        for entry in found.benchmarks:
            median, low, high = entry.interval
            reader.require_time(entry.fullname, median)
            reader.require_time(entry.fullname, max(median, abs(low or 0), abs(high or 0)))
        return found

    return reader.parsed(path, parse)


def moment(text: object) -> float | None:
    """Old files give UTC with no zone."""
    try:
        when = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
    except ValueError:
        return None
    return when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp()
