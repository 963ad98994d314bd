"""How long a call took, and under what conditions."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

# mypy holds the code to these words. At run time any string will do, since a later release may
# save one that this release does not know.
if TYPE_CHECKING:
    StopReason = Literal["precision", "time", "turns"]
else:
    StopReason = str

# The reasons in `Timing.missing["energy"]` that are no fault, and that a summary does not mention.
ENERGY_NOT_REQUESTED = "--dl-energy was not given"
ENERGY_NEEDS_FIXTURE = "--dl-energy needs the dlbench fixture"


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
class Stall:
    """One call in `every` takes `seconds` longer, which adds `share` to the time of a call.

    Unless it is `regular`, `every` is an average.
    """

    every: int
    seconds: float
    share: float
    regular: bool


@dataclass(frozen=True)
class Measurement:
    """One process's samples, each in seconds per call.

    Attributes:
        throttled: The samples that were dropped for a slowed card. None where that is not known.
        slowed: The card was slowed for so long that such samples had to be kept.
        calls_in_a_row: The most calls that were timed with no other process's turn between them.
        longest_period: A stall that comes at least once in this many calls cannot have been missed.
        stall: The one that was found, if any.
    """

    samples: list[float]
    calls_per_sample: int
    warmup_calls: int
    steady: bool
    dropped: int
    disturbed: bool | None
    stopped_by: StopReason
    throttled: int | None = None
    slowed: bool = False
    calls_in_a_row: int | None = None
    longest_period: int | None = None
    stall: Stall | None = None


@dataclass(frozen=True)
class Rival:
    """Another implementation, timed in alternation. `speedup` is its time over ours."""

    name: str
    median: Estimate
    speedup: Estimate
    samples: list[float]
    caches_values: bool | None = None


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
    """How long it took. A field that is None has its reason in `missing`.

    Attributes:
        caches_values: It is quicker on values that it has seen, so it was timed on new ones.
        retained_memory: The bytes of the host's memory that each call keeps for good.
        workspace_memory: The bytes of the tensors, other than variables, that it holds on to.
    """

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
    caches_values: bool | None = None
    retained_memory: int | None = None
    retained_device_memory: int | None = None
    workspace_memory: int | None = None

    @property
    def disturbed(self) -> bool:
        """No process had the machine to itself."""
        return all(measurement.disturbed for measurement in self.measurements)

    @property
    def samples(self) -> list[float]:
        return [sample for measurement in self.measurements for sample in measurement.samples]


@dataclass(frozen=True)
class LayerTime:
    """The time of one part of a model, less that of the parts inside it."""

    name: str
    kind: str
    seconds: float
