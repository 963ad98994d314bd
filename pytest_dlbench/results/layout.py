"""The fields of a run file that a comparison reads, with their types. Any other is ignored."""

from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.results.records import Result, Source


@dataclass(frozen=True)
class Stats:
    median: float


@dataclass(frozen=True)
class ExtraInfo:
    dlbench: Result | None = None


@dataclass(frozen=True)
class Entry:
    fullname: str
    stats: Stats
    extra_info: ExtraInfo = ExtraInfo()


@dataclass(frozen=True)
class Cpu:
    """As py-cpuinfo describes it. Its older releases say `brand`."""

    brand_raw: str | None = None
    brand: str | None = None
    count: int | None = None


@dataclass(frozen=True)
class Machine:
    cpu: Cpu = Cpu()
    system: str | None = None
    release: str | None = None
    python_version: str | None = None


@dataclass(frozen=True)
class FailedCheck:
    fullname: str
    message: str = ""

    @property
    def first_line(self) -> str:
        return self.message.partition("\n")[0]


@dataclass(frozen=True)
class Untimed:
    """A test that ran and gave no time. `outcome` is pytest's."""

    fullname: str
    reason: str
    outcome: str = "skipped"

    @property
    def failed(self) -> bool:
        return self.outcome == "failed"


@dataclass(frozen=True)
class TopLevel:
    """What is under the key `dlbench`."""

    source: Source = field(default_factory=lambda: Source(None, False))
    matrix_options: dict[str, Any] = field(default_factory=dict)
    failures: list[FailedCheck] = field(default_factory=list)
    untimed: list[Untimed] = field(default_factory=list)
    out_of_memory: list[Untimed] = field(default_factory=list)
    finished: bool = True


@dataclass(frozen=True)
class Document:
    benchmarks: list[Entry]
    machine_info: Machine = Machine()
    dlbench: TopLevel = field(default_factory=TopLevel)
