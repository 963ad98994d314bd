"""The history of many runs, as one series for each benchmark, machine and way of measuring."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pytest_dlbench.errors import Failure
from pytest_dlbench.results.records import ParamValue, Result, Verdict

# The fields of `Timing` that a point keeps beside its time.
RATES = ("items_per_second", "flops_per_second", "bytes_per_second", "peak_memory")


@dataclass(frozen=True, eq=False)
class RunInfo:
    """Where and when one run of the history was made. Times are POSIX timestamps.

    Attributes:
        when: When it ran.
        order: When its commit was made and when it was written, or else when it ran.
        host: Its machine's CPU.
        left_out: By its id, why a test failed or did not fit in memory.
    """

    path: Path
    when: float
    commit: str | None
    dirty: bool
    branch: str | None
    order: tuple[float, float]
    host: str = ""
    left_out: dict[str, str] = field(default_factory=dict)


class SeriesPoint(NamedTuple):
    """One benchmark's time in one run, with its interval and the values of `RATES`.

    `race` has its figures against rivals, by their headings in a spreadsheet.
    """

    run: RunInfo
    seconds: float
    low: float | None
    high: float | None
    versions: dict[str, str]
    checked: bool
    rates: tuple[float | None, ...]
    race: dict[str, float | str | None] | None = None


@dataclass(eq=False)
class Series:
    """One benchmark's times on one machine, measured in one way, oldest first.

    Attributes:
        name: Its test's id.
        setting: The fields of its identity and conditions.
        variant: How `setting` differs from that of other series with this name and hardware.
        group, params, samples, result: Those of its last point.
    """

    name: str
    hardware: str
    setting: dict[str, Any]
    points: list[SeriesPoint] = field(default_factory=list)
    variant: str = ""
    group: str | None = None
    params: dict[str, ParamValue] = field(default_factory=dict)
    samples: list[float] = field(default_factory=list)
    result: Result | None = None


@dataclass(frozen=True)
class FailedTest:
    """A test that failed its check in one run."""

    name: str
    hardware: str
    run: RunInfo
    failure: Failure


@dataclass(frozen=True)
class GateRun:
    """A run that gave verdicts. Tests go by their ids.

    Attributes:
        seconds: The median time of today's side, for each test that it timed.
        finished: False if it was stopped before its last test.
    """

    run: RunInfo
    hardware: str
    verdicts: dict[str, Verdict]
    seconds: dict[str, float]
    finished: bool


@dataclass(frozen=True)
class History:
    """All that was read from a set of run files.

    Attributes:
        runs: In the order of their commits.
        failed: The tests that failed their check, and have had no time on that machine since.
        damaged: Why each file that was left out could not be read.
        gate: The last run that gave verdicts, by when it was made.
    """

    runs: list[RunInfo]
    series: list[Series]
    failed: list[FailedTest]
    damaged: list[str]
    gate: GateRun | None
