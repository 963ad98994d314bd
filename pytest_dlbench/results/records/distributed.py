"""What ranks add to a result."""

from dataclasses import dataclass, field

from pytest_dlbench.results.records.timing import (
    Estimate,
)
from pytest_dlbench.results.records.training import Training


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
