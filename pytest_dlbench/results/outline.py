"""Reads the few fields of a run file that a trend needs.

A long history is gigabytes, mostly of samples, which msgspec skips here without decoding them.
`file_schema` has the fields that a comparison reads.
"""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from pytest_dlbench.results import reader
from pytest_dlbench.results.file_schema import SavedStats
from pytest_dlbench.results.records import Estimate, UntimedRival
from pytest_dlbench.results.run_file import non_finite_to_null

NULL = Raw(b"null")


class RivalOutline(Struct):
    """A `Rival` without its samples."""

    name: str
    median: Estimate
    speedup: Estimate
    peak_memory: int | None = None
    error: float | None = None


class TimingOutline(Struct):
    """A `Timing` or a `Reported`. `conditions` stays as text, which is enough to compare."""

    median: Estimate | None = None
    conditions: Raw = NULL
    items_per_second: float | None = None
    flops_per_second: float | None = None
    bytes_per_second: float | None = None
    peak_memory: int | None = None
    error: float | None = None
    rival: RivalOutline | None = None
    rivals: tuple[RivalOutline, ...] = ()
    untimed_rivals: tuple[UntimedRival, ...] = ()


class ResultOutline(Struct):
    """A `Result`, whose `identity`, `check` and `verdict` stay as text."""

    identity: Raw
    versions: dict[str, str]
    check: Raw = NULL
    verdict: Raw = NULL
    timing: TimingOutline | None = None
    reported: TimingOutline | None = None


class ExtraInfoOutline(Struct):
    """A benchmark's `extra_info`, which holds a result if dlbench timed it."""

    dlbench: ResultOutline | None = None


class BenchmarkOutline(Struct):
    """An entry of the list `benchmarks`. `fullname` is its test's id."""

    fullname: str
    stats: SavedStats
    extra_info: ExtraInfoOutline | None = None

    @property
    def result(self) -> ResultOutline | None:
        return self.extra_info.dlbench if self.extra_info else None

    @property
    def median_and_bounds(self) -> tuple[float, float | None, float | None]:
        """A plain entry's bounds are the notch of its box plot. A lone sample has none."""
        result = self.result
        if result and result.timing and (median := result.timing.median):
            return median.value, median.low, median.high
        stats = self.stats
        if stats.q1 is None or stats.q3 is None or stats.rounds < 2:
            return stats.median, None, None
        reach = 1.57 * (stats.q3 - stats.q1) / math.sqrt(stats.rounds)
        return stats.median, max(stats.median - reach, 0.0), stats.median + reach


class DlbenchSectionOutline(Struct):
    """What is under the top-level key `dlbench`. `copy` marks a file of `--benchmark-json`."""

    format: int = 1
    source: dict[str, Any] = {}
    failures: list[dict[str, Any]] | None = None
    untimed: list[dict[str, Any]] = []
    out_of_memory: list[dict[str, Any]] = []
    verdicts: list[dict[str, Any]] = []
    finished: bool = True
    copy: bool = False


class FileOutline(Struct):
    """A whole run file. A project's hooks may put anything in the two `_info` fields."""

    benchmarks: list[BenchmarkOutline]
    datetime: str | None = None
    machine_info: dict[str, Any] | None = None
    commit_info: dict[str, Any] | None = None
    dlbench: DlbenchSectionOutline | None = None


_DECODER = msgspec.json.Decoder(FileOutline)


def read(path: Path) -> FileOutline:
    with reader.reading(path):
        file = _decode(reader.contents(path))
        if file.dlbench:
            reader.require_format(path, file.dlbench.format)
        for entry in file.benchmarks:
            median, low, high = entry.median_and_bounds
            reader.require_time(entry.fullname, median)
            reader.require_time(entry.fullname, max(median, abs(low or 0), abs(high or 0)))
        return file


def _decode(content: bytes) -> FileOutline:
    with suppress(msgspec.DecodeError):
        return _DECODER.decode(content)
    try:
        # pytest-benchmark writes Infinity, which is not JSON.
        return _DECODER.decode(json.dumps(non_finite_to_null(json.loads(content))))
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
