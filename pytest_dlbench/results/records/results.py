"""A benchmark's result, and the run that holds it."""

import json
from dataclasses import dataclass, field

from pytest_dlbench.results.records.checks import Check
from pytest_dlbench.results.records.comparisons import Standing, Verdict
from pytest_dlbench.results.records.distributed import Distributed
from pytest_dlbench.results.records.timing import (
    Conditions,
    LayerTime,
    Roofline,
    Timing,
)
from pytest_dlbench.results.records.training import Reported, Training

# The framework in the identity of a test of pytest-benchmark's own fixture.
PLAIN_BENCHMARK = "pytest-benchmark"


@dataclass(frozen=True)
class Identity:
    """What the benchmark is. The code under test chooses its `outputs`, which only describe it.

    Attributes:
        arguments: Those that are no tensors, as text. None if they were not recorded.
    """

    framework: str
    device: str
    precision: str
    phase: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    size: str | None = None
    model: str | None = None
    mode: str | None = None
    recipe: dict[str, str | float | None] | None = None
    ranks: int | None = None
    scheme: str | None = None
    cache: str | None = None
    arguments: dict[str, str] | None = None

    @staticmethod
    def shapes(tensors: dict[str, str]) -> list[list[int]]:
        """Of `inputs` or `outputs`, which read like "fp32[8, 16] transposed"."""
        return [
            json.loads(text[text.index("[") : text.index("]") + 1]) for text in tensors.values()
        ]


@dataclass(frozen=True)
class Source:
    """The code under test. `dirty` is true if it differs from the commit."""

    commit: str | None
    dirty: bool


@dataclass(frozen=True)
class Result:
    """A benchmark's outcome. `check` is None if it opted out, `timing` if timing was off.

    An external tool's has no `timing` either, but what it `reported`. `offered_threads` is
    the count that the options and the machine gave, whatever the code then made of it.
    """

    identity: Identity
    versions: dict[str, str]
    check: Check | None
    timing: Timing | None
    verdict: Verdict | None = None
    parameters: int | None = None
    flops: float | None = None
    layers: list[LayerTime] | None = None
    trace: str | None = None
    standing: Standing | None = None
    training: Training | None = None
    reported: Reported | None = None
    distributed: Distributed | None = None
    roofline: Roofline | None = None
    offered_threads: int | None = None

    @property
    def conditions(self) -> Conditions | None:
        source = self.timing or self.reported
        return source.conditions if source else None


@dataclass(frozen=True)
class BenchmarkTime:
    """What a comparison needs of a benchmark. A plain pytest-benchmark entry has no `result`."""

    seconds: float
    hardware: str | None
    result: Result | None = None

    @classmethod
    def of(cls, result: Result) -> "BenchmarkTime":
        if reported := result.reported:
            return cls(reported.seconds_per_batch, reported.conditions.device_name, result)
        if result.timing is None:
            raise ValueError("a result has no timing")
        return cls(result.timing.median.value, result.timing.conditions.device_name, result)

    @property
    def timing(self) -> Timing | None:
        return self.result.timing if self.result else None


@dataclass(frozen=True)
class Run:
    """A run file, read. `benchmarks` go by test id."""

    path: str
    benchmarks: dict[str, BenchmarkTime]
    source: Source
    python: str | None
    failed: tuple[str, ...] = ()
    machine: dict[str, str] = field(default_factory=dict)
