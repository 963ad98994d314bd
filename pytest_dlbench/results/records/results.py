"""A benchmark's result, and the run that holds it."""

import json
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.results.records.checks import Check
from pytest_dlbench.results.records.comparisons import Standing, Verdict
from pytest_dlbench.results.records.decoding import Decoding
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

ParamValue = bool | int | float | str | None


@dataclass(frozen=True)
class Identity:
    """What a benchmark is. Two results are of the same benchmark if they share this.

    Attributes:
        framework: Such as "torch". For an external tool, its name.
        device: Such as "cpu" or "cuda0".
        precision: Such as "fp32" or "bf16".
        phase: Such as "forward", "backward", "train" or "decode".
        inputs: Each tensor's dtype, shape and layout by name, as in "fp32[8, 16] transposed".
        outputs: The same of what it returns. The code under test chooses these, so they describe
            the benchmark and may change without making it another.
        size: "quick" or "full", if the test asked for `dl_size`.
        model: The name of the model, if it came from `dl_model`.
        mode: How the framework ran it, such as "eager" or "compile".
        recipe: For training, the "optimizer" and the "clip".
        ranks: How many processes it ran on, if it is distributed.
        scheme: The training scheme, compressor or collective.
        cache: On a GPU, the state that each call starts from: "cold", "warm" or "graph".
        arguments: Those that are not tensors, as text. None if they were not recorded.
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
        """The shape of each tensor in `inputs` or `outputs`."""
        return [
            json.loads(text[text.index("[") : text.index("]") + 1]) for text in tensors.values()
        ]


@dataclass(frozen=True)
class Parametrization:
    """A test's parameters, other than its framework, device, precision, phase and mode.

    Attributes:
        values: Each by its name. What is no number has been turned into text.
        labels: What a table shows, by heading: each value, or the id that the test gave to several.
    """

    values: dict[str, ParamValue]
    labels: dict[str, str]


@dataclass(frozen=True)
class Source:
    """Which code was under test.

    Attributes:
        commit: Its hash. None outside a git repository.
        dirty: Whether the working tree differed from the commit.
    """

    commit: str | None
    dirty: bool


@dataclass(frozen=True)
class Result:
    """All that is known of one benchmark, as `dlbench(...)` returns it and a run file holds it.

    Attributes:
        identity: What the benchmark is.
        versions: The framework's, and a GPU's driver's.
        check: What the check tried. None if the test opted out.
        timing: How long a call took. None if timing was off, or for an external tool.
        verdict: In a gate, how it compares with the baseline.
        parameters: How many trainable parameters it has.
        flops: The floating-point operations of one call.
        layers: The time of each layer, on request.
        trace: With `--dl-trace`, the path of the trace.
        missing: Why `roofline` is None, and why `layers` is if they were asked for.
        standing: In a contest, its place.
        training: What training achieved, for `dlbench.fit` and for a scheme with data.
        reported: What an external tool says of its own run.
        distributed: What a benchmark on ranks adds.
        roofline: How near it is to the device's ceilings, where the work is known.
        offered_threads: The thread count that the options and the machine gave, whatever the code
            then set.
        decoding: What prefill and decode add.
        digests: In a worker, the hashes by which later ones recognise its checked answers.
        parametrization: The parameters of its test. None if they were not recorded.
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
    missing: dict[str, str] = field(default_factory=dict)
    decoding: Decoding | None = None
    digests: list[str] = field(default_factory=list)
    parametrization: Parametrization | None = None

    @property
    def conditions(self) -> Conditions | None:
        """How it was measured, by dlbench or by an external tool. None if it was not."""
        source = self.timing or self.reported
        return source.conditions if source else None


@dataclass(frozen=True)
class BenchmarkTime:
    """A benchmark's time as a comparison sees it, whether or not dlbench measured it.

    Attributes:
        seconds: The median time of a call.
        hardware: The model of the CPU or the card, if it is known.
        result: None for an entry that pytest-benchmark wrote alone.
    """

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
    """The contents of a run file. Tests go by their ids.

    Attributes:
        path: Where the file is.
        benchmarks: The tests that were timed.
        source: The code that was under test.
        python: Its Python's version.
        failed_checks: The tests that failed their check.
        machine: What describes the machine, as text by its label.
        failure_reasons: Why each test failed, whether in its check or otherwise.
        untimed_reasons: Why a test that ran, and did not fail, gave no time.
        finished: False if it was killed or stopped before its last test.
        matrix_options: The options that decided which tests were made.
    """

    path: str
    benchmarks: dict[str, BenchmarkTime]
    source: Source
    python: str | None
    failed_checks: tuple[str, ...] = ()
    machine: dict[str, str] = field(default_factory=dict)
    failure_reasons: dict[str, str] = field(default_factory=dict)
    untimed_reasons: dict[str, str] = field(default_factory=dict)
    finished: bool = True
    matrix_options: dict[str, Any] = field(default_factory=dict)
