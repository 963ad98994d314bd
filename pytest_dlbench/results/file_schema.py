"""The fields of a run file that a comparison reads, with their types. Any other is ignored.

`outline` has the few that a long history is read for.
"""

from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.results.records import Result, Source


@dataclass(frozen=True)
class SavedStats:
    """pytest-benchmark's statistics of one benchmark, in seconds. `rounds` counts its samples."""

    median: float
    q1: float | None = None
    q3: float | None = None
    rounds: int = 0


@dataclass(frozen=True)
class SavedExtraInfo:
    """A benchmark's `extra_info`, which holds a result if dlbench timed it."""

    dlbench: Result | None = None


@dataclass(frozen=True)
class SavedBenchmark:
    """An entry of the list `benchmarks`. `fullname` is its test's id."""

    fullname: str
    stats: SavedStats
    extra_info: SavedExtraInfo = SavedExtraInfo()


@dataclass(frozen=True)
class SavedCpu:
    """A CPU as py-cpuinfo describes it. Its older releases say `brand`."""

    brand_raw: str | None = None
    brand: str | None = None
    count: int | None = None

    @property
    def name(self) -> str | None:
        return self.brand_raw or self.brand


@dataclass(frozen=True)
class SavedMachine:
    """What is under the top-level key `machine_info`."""

    cpu: SavedCpu = SavedCpu()
    system: str | None = None
    release: str | None = None
    python_version: str | None = None


@dataclass(frozen=True)
class SavedFailure:
    """A test that failed its check."""

    fullname: str
    message: str = ""

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


@dataclass(frozen=True)
class SavedUntimedTest:
    """A test that ran and gave no time. `outcome` is pytest's."""

    fullname: str
    reason: str
    outcome: str = "skipped"

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"


@dataclass(frozen=True)
class SavedDlbenchSection:
    """What is under the top-level key `dlbench`."""

    format: int = 1
    source: Source = field(default_factory=lambda: Source(None, False))
    matrix_options: dict[str, Any] = field(default_factory=dict)
    failures: list[SavedFailure] = field(default_factory=list)
    untimed: list[SavedUntimedTest] = field(default_factory=list)
    out_of_memory: list[SavedUntimedTest] = field(default_factory=list)
    finished: bool = True


@dataclass(frozen=True)
class SavedFile:
    """A whole run file."""

    benchmarks: list[SavedBenchmark]
    machine_info: SavedMachine = SavedMachine()
    dlbench: SavedDlbenchSection = field(default_factory=SavedDlbenchSection)
