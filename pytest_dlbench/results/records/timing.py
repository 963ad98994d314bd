"""How long a call took, and under what conditions."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

# mypy holds the code to these words. At run time any string will do, since a later release may
# save one that this release does not know.
if TYPE_CHECKING:
    StopReason = Literal["precision", "time", "turns"]
    RivalOutcome = Literal["wrong", "differs", "unverified", "unsupported", "out of memory"]
else:
    StopReason = RivalOutcome = str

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
    """A delay that comes back every so many calls.

    Attributes:
        every: One call in this many has it.
        seconds: How much longer that call takes.
        share: What it adds to the mean time of a call, as a fraction.
        regular: False if it has no fixed period, so that `every` is an average.
    """

    every: int
    seconds: float
    share: float
    regular: bool


@dataclass(frozen=True)
class Spikes:
    """The samples of one process that took over twice the usual time.

    Attributes:
        usual_seconds: What all its calls would have taken at the usual speed.
        seconds: What those samples added to that.
        worst_seconds: What the worst of them added.
    """

    usual_seconds: float
    seconds: float
    worst_seconds: float


@dataclass(frozen=True)
class Measurement:
    """One process's samples. A sample is a timed batch of calls.

    Attributes:
        samples: The seconds per call of each sample, in the order taken.
        calls_per_sample: The calls in each batch.
        warmup_calls: The calls that came before the first sample.
        steady: False if the time was still drifting.
        dropped: How many samples were left out because other processes held them up.
        disturbed: Whether too few samples escaped other processes. None where that is not known.
        stopped_by: "precision" if sampling reached its target, "time" if it used up its budget,
            or "turns" if it took turns with other processes and was told to stop.
        throttled: How many samples were left out because the card was throttled. None where that
            is not known.
        slowed: Whether the card was throttled for so long that such samples had to be kept.
        calls_in_a_row: The most calls that were timed with no other process's turn between them.
        longest_period: A stall that comes at least once in this many calls cannot have been missed.
        stall: The one that was found, if any.
        cold_calls: If it took turns, the calls that it made before it first ran at its usual speed.
        spikes: If it took turns, its very slow samples after those calls, in the warm-up too.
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
    cold_calls: int | None = None
    spikes: Spikes | None = None


@dataclass(frozen=True)
class Rival:
    """Another implementation, timed in alternation with the benchmark's own.

    Attributes:
        name: Its key in `rival=`, or its function's name.
        median: Its seconds per call.
        speedup: Its time over the benchmark's. Above 1, the benchmark is the faster.
        samples: The seconds per call of each of its samples.
        caches_values: Whether it is quicker on values that it has seen, and was timed on new ones.
        peak_memory: The most bytes that a call of it needs, as for the benchmark's own.
        error: Its largest relative L2 error at the timed shape.
        against: What its check compared it with, in words.
        missing: Why each of those three is None, by its name.
        parameters: How many trainable parameters it has, if it is a function or a module.
    """

    name: str
    median: Estimate
    speedup: Estimate
    samples: list[float]
    caches_values: bool | None = None
    peak_memory: int | None = None
    error: float | None = None
    against: str | None = None
    missing: dict[str, str] = field(default_factory=dict)
    parameters: int | None = None


@dataclass(frozen=True)
class UntimedRival:
    """A rival that dropped out, and so has no time.

    Attributes:
        name: Its key in `rival=`.
        outcome: "wrong" against the reference, "differs" from the benchmark's own code where there
            is no reference, "unverified" if the check could not tell, "unsupported" if it raised
            or cannot be timed, or "out of memory".
        reason: What happened, in one line.
    """

    name: str
    outcome: RivalOutcome
    reason: str


@dataclass(frozen=True)
class Conditions:
    """How a time was measured. Two times are comparable if they share this.

    Attributes:
        device_name: The model of the CPU or the card.
        threads: How many threads the framework used.
        timer: What was read for the time, such as the host's clock or a card's events.
        allocator: Whether the host's allocator was pinned, or left as the system has it.
        hosts: How many machines took part.
    """

    device_name: str
    threads: int
    timer: str
    allocator: str
    hosts: int = 1


@dataclass(frozen=True)
class Telemetry:
    """What NVML read of a card while it worked.

    Attributes:
        uuid: Which card it was.
        utilization: The mean share of the time in which a kernel was running.
        memory_utilization: The mean share of the time in which memory was being read or written.
        memory_used: The most bytes in use.
        clock: The median clock of its cores, in hertz.
        memory_clock: The median clock of its memory, in hertz.
        usual_clock: The clock that its cores should run at, in hertz.
        temperature: The highest, in degrees Celsius.
        power: The mean draw, in watts.
        power_limit: The most that it may draw, in watts.
        throttle_reasons: Every reason that it gave for holding its clock down.
        other_processes: The most processes that were on it beside this one.
        missing: Why each field is None, by its name.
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
    """A long stretch of calls with no pause, which shows throttling.

    Attributes:
        seconds: How long it went on.
        medians: The seconds per call in each of its 20 windows.
        slowdown: How much longer a call took at its end than at its start, as a fraction.
    """

    seconds: float
    medians: list[float]
    slowdown: float


@dataclass(frozen=True)
class Roofline:
    """How near a result comes to the ceilings that were measured on its device.

    Attributes:
        flops_ceiling: The FLOPs a second of a large matrix product.
        bandwidth_ceiling: The bytes a second that memory can move.
        share: The result's rate as a fraction of whichever ceiling it is nearer to.
        bound: Which that is: "compute" or "memory".
        impossible: Whether it is so far above the ceiling that the work cannot have been done.
    """

    flops_ceiling: float | None
    bandwidth_ceiling: float | None
    share: float
    bound: str
    impossible: bool


@dataclass(frozen=True)
class Timing:
    """How long a call took, and what it used.

    Attributes:
        median: The seconds per call.
        first_call: The seconds of the first call, which the median leaves out.
        measurements: The samples of each process.
        conditions: How it was measured.
        items_per_second: The rate of items, such as a batch's samples, where the work is known.
        flops_per_second: The rate of floating-point operations, where the work is known.
        bytes_per_second: The rate at which memory is read and written, where the work is known.
        peak_memory: The most bytes that a call adds.
        rival: The fastest of `rivals`.
        missing: Why each field is None, by its name.
        percentiles: "p50", "p90" and "p99" of single calls, in seconds.
        host: On a GPU, the seconds for which a call keeps the host busy.
        telemetry: On a GPU, the card's readings.
        energy: With `--dl-energy`, the joules of a call.
        sustained: With `--dl-sustain`, how the time held up.
        caches_values: Whether it is quicker on values that it has seen, and was timed on new ones.
        retained_memory: The bytes of the host's memory that each call keeps for good.
        retained_device_memory: The same, of the device's memory.
        workspace_memory: The bytes of the tensors, other than variables, that it holds on to.
        name: What its function or module is called.
        error: Its largest relative L2 error at the timed shape.
        rivals: The other implementations that it was timed against.
        untimed_rivals: Those that dropped out.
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
    name: str | None = None
    error: float | None = None
    rivals: list[Rival] = field(default_factory=list)
    untimed_rivals: list[UntimedRival] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.rival and not self.rivals:  # A file of release 0.1.0 has only the one.
            object.__setattr__(self, "rivals", [self.rival])

    @property
    def disturbed(self) -> bool:
        """Whether other processes held up every measurement."""
        return all(measurement.disturbed for measurement in self.measurements)

    @property
    def samples(self) -> list[float]:
        """Those of all the processes."""
        return [sample for measurement in self.measurements for sample in measurement.samples]


@dataclass(frozen=True)
class LayerTime:
    """The time of one layer of a model.

    Attributes:
        name: Its path in the model.
        kind: Its class.
        seconds: Its time in a call, less that of the layers inside it.
    """

    name: str
    kind: str
    seconds: float
