"""What ranks add to a result."""

from dataclasses import dataclass, field

from pytest_dlbench.results.records.timing import Estimate
from pytest_dlbench.results.records.training import Training


@dataclass(frozen=True)
class Scaling:
    """A scheme's step against the same step with no exchange, timed in alternation.

    Attributes:
        alone: The seconds of one rank's step on its own batch, while the others idle.
        alone_combined: The same, on all the ranks' batches at once.
        independent: The seconds of a step by every rank at once, with no exchange.
        weak: `alone` over the scheme's step. 1 is perfect.
        strong: `alone_combined` over the scheme's step times the workers. 1 is perfect.
        communicating: The share of the scheme's step that `independent` does not have.
    """

    alone: float
    alone_combined: float | None
    independent: float | None
    weak: Estimate
    strong: Estimate | None
    communicating: float | None


@dataclass(frozen=True)
class Compression:
    """A compressor beside its twin, which is the same training with no compression.

    Bytes and seconds are those of one rank in one step.

    Attributes:
        payload: The bytes that were handed to collectives, indices included.
        counted: The bytes that those collectives send, by the usual algorithms.
        twin_payload: The twin's `payload`.
        twin_bytes_sent: The twin's `Distributed.bytes_sent`.
        compressed: The share of the training steps whose payload was less than the twin's.
        encode: The seconds spent compressing.
        exchange: The seconds spent in collectives.
        decode: The seconds spent decompressing.
        twin_exchange: The twin's `exchange`.
        break_even: An estimate of the link speed below which it pays, in bytes a second.
        twin: The twin's training, on the same seeds.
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
    """What a benchmark on several ranks adds to its result.

    Attributes:
        engine: The library that the ranks talk through.
        ranks: How many processes took part.
        hosts: How many machines they were on.
        loopback: Whether they talked within one machine, and so over no network.
        shared_cores: Whether they had to share cores with one another and their engine.
        bytes_sent: What a rank sent in a call, on average, as the system counted it.
        message_bytes: The size of a collective's message.
        algorithm_bandwidth: `message_bytes` over the time of a call, in bytes a second.
        bus_bandwidth: That, corrected for how much of the message each link carries.
        latency_matrix: Seconds from the rank of the row to that of the column.
        bandwidth_matrix: Bytes a second from the rank of the row to that of the column.
        scaling: For a training scheme, what the exchange costs.
        compression: For a compressor, what it saves and costs.
        missing: Why each field that would apply is None, by its name.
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
