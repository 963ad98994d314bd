"""What a benchmark leaves behind. Times are seconds and sizes are bytes."""

import dataclasses
import types
import typing
from dataclasses import dataclass, field
from typing import Any, TypeVar

FORMAT_VERSION = 1

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate:
    """A value and its interval, which is at 95% unless it belongs to a verdict."""

    value: float
    low: float
    high: float

    @property
    def margin(self) -> float:
        """The longer arm of the interval, as a fraction of the value."""
        return max(self.high - self.value, self.value - self.low) / self.value


@dataclass(frozen=True)
class Measurement:
    """One process's samples, each in seconds per call.

    Attributes:
        throttled: The samples that were dropped for a slowed card. None where that is not known.
        slowed: The card was slowed for so long that such samples had to be kept.
    """

    samples: list[float]
    calls_per_sample: int
    warmup_calls: int
    steady: bool
    dropped: int
    disturbed: bool | None
    stopped_by: str
    throttled: int | None = None
    slowed: bool = False


@dataclass(frozen=True)
class Check:
    """What a passed check tried, and how much it could have seen.

    Attributes:
        worst_error: The largest relative L2 error of any output or gradient.
        power: The smallest relative error in a gradient's scale that would have been caught.
    """

    against: str
    seed: int
    examples: int
    discarded: int
    regimes: list[str]
    layouts: list[str]
    refused: list[str]
    gradients: list[str]
    order: int
    worst_error: float
    power: float | None
    seconds: float
    notes: list[str]

    @classmethod
    def of_values(cls, against: str, seed: int, examples: int, seconds: float) -> "Check":
        """Of something that has no gradient."""
        note = "no power: there is no gradient to check"
        return cls(against, seed, examples, 0, [], [], [], [], 1, 0.0, None, seconds, [note])


@dataclass(frozen=True)
class Failure:
    """Why a check failed. `error_map` is a coarse grid of the largest errors over the tensor."""

    message: str
    seed: int
    tensor: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    regime: str | None = None
    layouts: dict[str, str] = field(default_factory=dict)
    shape: list[int] | None = None
    worst_index: list[int] | None = None
    l1: float | None = None
    l2: float | None = None
    max: float | None = None
    error_map: list[list[float | None]] | None = None


@dataclass(frozen=True)
class Rival:
    """Another implementation, timed in alternation. `speedup` is its time over ours."""

    name: str
    median: Estimate
    speedup: Estimate
    samples: list[float]


@dataclass(frozen=True)
class Identity:
    """What the benchmark is."""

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


@dataclass(frozen=True)
class Conditions:
    """What two numbers must share to be comparable."""

    device_name: str
    threads: int
    timer: str
    allocator: str
    hosts: int = 1


@dataclass(frozen=True)
class Telemetry:
    """What NVML read of a card while it worked: means, but the most memory and heat.

    Utilisations are fractions, clocks hertz, temperatures degrees Celsius and power watts.
    """

    uuid: str | None
    utilization: float | None
    memory_utilization: float | None
    memory_used: int | None
    clock: float | None
    memory_clock: float | None
    usual_clock: float | None
    temperature: float | None
    power: float | None
    power_limit: float | None
    throttle_reasons: list[str] | None
    other_processes: int | None
    missing: dict[str, str]


@dataclass(frozen=True)
class Sustained:
    """A long run with no pause. `slowdown` is how much longer a call took at its end."""

    seconds: float
    medians: list[float]
    slowdown: float


@dataclass(frozen=True)
class Roofline:
    """A result's `share` of whichever measured ceiling it is nearer to."""

    flops_ceiling: float | None
    bandwidth_ceiling: float | None
    share: float
    bound: str
    impossible: bool


@dataclass(frozen=True)
class Timing:
    """How long it took. A field that is None has its reason in `missing`."""

    median: Estimate
    first_call: float
    measurements: list[Measurement]
    conditions: Conditions
    items_per_second: float | None
    flops_per_second: float | None
    bytes_per_second: float | None
    peak_memory: int | None
    rival: Rival | None
    missing: dict[str, str]
    percentiles: dict[str, float] | None = None
    host: float | None = None
    telemetry: Telemetry | None = None
    energy: float | None = None
    sustained: Sustained | None = None

    @property
    def samples(self) -> list[float]:
        return [sample for measurement in self.measurements for sample in measurement.samples]


@dataclass(frozen=True)
class Verdict:
    """A comparison with a baseline. Ratios are the new time over the old.

    Attributes:
        outcome: same, faster, slower, inconclusive, not comparable, new or missing.
        ratio: With the bounds that decided the outcome.
        limit: The slowdown that is allowed, as a fraction.
        detectable: The smallest slowdown that this comparison would have called slower.
        ratios: One for each pair of processes, or each process.
        memory: How peak memory passed its limit, if it did.
    """

    outcome: str
    method: str | None = None
    ratio: Estimate | None = None
    limit: float | None = None
    detectable: float | None = None
    ratios: list[float] = field(default_factory=list)
    reason: str | None = None
    memory: str | None = None

    @property
    def regressed(self) -> bool:
        return self.outcome == "slower" or self.memory is not None

    @property
    def stale(self) -> bool:
        """The baseline is so slow that a large regression would not reach it."""
        return self.ratio is not None and self.ratio.high < 0.8


@dataclass(frozen=True)
class Standing:
    """A place in a contest. Contenders that cannot be told apart share a rank.

    Attributes:
        ratio: Its time over the fastest contender's, in the same rounds.
    """

    contest: str
    rank: int
    tied: bool
    ratio: Estimate


@dataclass(frozen=True)
class LayerTime:
    """The time of one part of a model, less that of the parts inside it."""

    name: str
    kind: str
    seconds: float


@dataclass(frozen=True)
class Epoch:
    """`waiting` is the part of `seconds` that went on getting batches. Testing is not timed."""

    seconds: float
    waiting: float
    loss: float
    test_loss: float | None
    accuracy: float | None


@dataclass(frozen=True)
class Curve:
    """One seed's run."""

    seed: int
    epochs: list[Epoch]
    first_losses: list[float]

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)


@dataclass(frozen=True)
class LabelBias:
    """The share of samples that would need another label to match the training set's mix.

    Attributes:
        epoch, batch: Of the first epoch as a whole, and of its batches on average.
        shuffled_batch: What `batch` is by chance alone.
    """

    epoch: float
    batch: float
    shuffled_batch: float


@dataclass(frozen=True)
class Training:
    """Whole training runs. A field that is None has its reason in `missing`.

    Attributes:
        seconds: Over all seeds.
        accuracy, perplexity: At the end, as the median over seeds.
    """

    data: str
    batch: int
    batches_per_epoch: int
    target: float | None
    curves: list[Curve]
    seconds: float
    seconds_per_batch: float
    waiting_per_batch: float
    accuracy: float | None
    perplexity: float | None
    seconds_to_target: float | None
    label_bias: LabelBias | None
    missing: dict[str, str]
    telemetry: Telemetry | None = None


@dataclass(frozen=True)
class Progression:
    """One entry of a tool's `-I` list."""

    epoch: int
    accuracy: float | None
    loss: float | None


@dataclass(frozen=True)
class Reported:
    """What an external tool says of itself. Only `elapsed` was measured here."""

    seconds: float | None
    seconds_per_batch: float
    epochs: list[Progression]
    elapsed: float
    conditions: Conditions
    log: str


@dataclass(frozen=True)
class Scaling:
    """A scheme's step against the same step with no exchange, timed in alternation.

    Attributes:
        alone, alone_combined: One rank's step while the others idle: on its own batch, and on all
            the ranks' batches at once.
        independent: A step by every rank at once, with no exchange.
        weak, strong: Efficiencies, at which 1 is perfect.
        communicating: The share of the step that `independent` does not have.
    """

    alone: float
    alone_combined: float | None
    independent: float | None
    weak: Estimate
    strong: Estimate | None
    communicating: float | None


@dataclass(frozen=True)
class Compression:
    """A compressor beside its uncompressed twin. Bytes and seconds are a rank's, for a step.

    Attributes:
        payload: What was handed to collectives, indices included, and `twin_payload` the twin's.
        counted: What those collectives send, by the usual algorithms.
        compressed: The share of the training steps whose payload was less than the twin's.
        break_even: An estimate of the link speed below which it pays, in bytes a second.
    """

    payload: float | None
    counted: float | None
    twin_payload: float
    twin_bytes_sent: float
    compressed: float
    encode: float | None
    exchange: float | None
    decode: float | None
    twin_exchange: float
    break_even: float | None
    twin: Training | None


@dataclass(frozen=True)
class Distributed:
    """What ranks add to a result. Bandwidths are bytes a second.

    Attributes:
        bytes_sent: By a rank in a call, on average, as the system counted them.
        latency_matrix, bandwidth_matrix: From the rank of the row to that of the column.
        missing: The reason for each null that would apply.
    """

    engine: str
    ranks: int
    hosts: int
    loopback: bool
    shared_cores: bool
    bytes_sent: float | None
    message_bytes: int | None = None
    algorithm_bandwidth: float | None = None
    bus_bandwidth: float | None = None
    latency_matrix: list[list[float | None]] | None = None
    bandwidth_matrix: list[list[float | None]] | None = None
    scaling: Scaling | None = None
    compression: Compression | None = None
    missing: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The code under test. `dirty` is true if it differs from the commit."""

    commit: str | None
    dirty: bool


@dataclass(frozen=True)
class Result:
    """A benchmark's outcome. `check` is None if it opted out, `timing` if timing was off.

    An external tool's has no `timing` either, but what it `reported`.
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

    @property
    def conditions(self) -> Conditions | None:
        source = self.timing or self.reported
        return source.conditions if source else None


@dataclass(frozen=True)
class Figure:
    """What a comparison needs of a benchmark. A plain pytest-benchmark entry has no `result`."""

    seconds: float
    hardware: str | None
    result: Result | None = None

    @classmethod
    def of(cls, result: Result) -> "Figure":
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
    """A run file, read. `figures` go by test id."""

    path: str
    figures: dict[str, Figure]
    source: Source
    python: str | None
    failed: tuple[str, ...] = ()
    machine: dict[str, str] = field(default_factory=dict)


def from_json(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`, for the records above."""
    return typing.cast(T, _revive(kind, data))


def _revive(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _revive(hints[name], value) for name, value in data.items()})  # type: ignore[operator]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return _revive(arguments[0], data)
    if origin is list:
        return [_revive(arguments[0], item) for item in data]
    return data
