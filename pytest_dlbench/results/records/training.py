"""Whole training runs: our own, and those that an external tool reports."""

from dataclasses import dataclass

from pytest_dlbench.results.records.timing import Conditions, Telemetry


@dataclass(frozen=True)
class Epoch:
    """One pass over the training data.

    Attributes:
        seconds: How long it took. Testing is not timed.
        waiting: The part of `seconds` that went on getting batches.
        loss: The mean training loss.
        test_loss: The loss on the test data afterwards, if there is any.
        accuracy: The share of the test data that was right afterwards.
    """

    seconds: float
    waiting: float
    loss: float
    test_loss: float | None
    accuracy: float | None


@dataclass(frozen=True)
class Curve:
    """The training of one seed.

    Attributes:
        seed: The seed.
        epochs: Each epoch, in order.
        first_losses: The loss of each of the first batches, up to 20.
    """

    seed: int
    epochs: list[Epoch]
    first_losses: list[float]

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)


@dataclass(frozen=True)
class LabelBias:
    """How far the labels that a sampler drew are from the training set's mix.

    Each figure is the share of samples that would need another label to match it.

    Attributes:
        epoch: For the first epoch as a whole.
        batch: For that epoch's batches, on average.
        shuffled_batch: What `batch` is by chance alone.
    """

    epoch: float
    batch: float
    shuffled_batch: float


@dataclass(frozen=True)
class Training:
    """A model's training, on one seed or several.

    Attributes:
        data: The name of the data set.
        batch: The samples in a batch.
        batches_per_epoch: The batches in an epoch.
        target: The test accuracy at which training was to stop, as a fraction.
        curves: The epochs of each seed.
        seconds: The time of all the seeds together.
        seconds_per_batch: The time of one batch.
        waiting_per_batch: The part of that which went on getting the batch.
        accuracy: The test accuracy at the end, as the median over the seeds.
        perplexity: For a language model, the same of its perplexity.
        seconds_to_target: How long it took to reach `target`.
        label_bias: How evenly the sampler drew the labels.
        missing: Why each field is None, by its name.
        telemetry: On a GPU, the card's readings.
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
    """What an external tool says of one epoch, as an entry of its `-I` list."""

    epoch: int
    accuracy: float | None
    loss: float | None


@dataclass(frozen=True)
class Reported:
    """What an external tool says of its own run. Only `elapsed` was measured by dlbench.

    Attributes:
        seconds: Its total time, from `-t`.
        seconds_per_batch: Its time for a batch, from `-a`.
        epochs: Its accuracy and loss in each epoch, from `-I`.
        elapsed: The seconds for which its process really ran.
        conditions: The machine that it ran on.
        log: The path of its output.
    """

    seconds: float | None
    seconds_per_batch: float
    epochs: list[Progression]
    elapsed: float
    conditions: Conditions
    log: str
