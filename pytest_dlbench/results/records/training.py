"""Whole training runs: our own, and those that an external tool reports."""

from dataclasses import dataclass

from pytest_dlbench.results.records.timing import (
    Conditions,
    Telemetry,
)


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
