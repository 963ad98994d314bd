"""What a training run is asked to do."""

import math
from dataclasses import dataclass

from pytest_dlbench import samplers
from pytest_dlbench.datasets import Data
from pytest_dlbench.errors import DlbenchError

_SEEDS_FOR_A_TARGET = 5


@dataclass(frozen=True)
class TrainingPlan:
    """The data, and how long to train on it. `Dlbench.fit` describes each field."""

    data: Data
    epochs: int = 1
    epoch_size: int | None = None
    target: float | None = None
    seeds: int | None = None
    sampler: samplers.Sampler = samplers.shuffled

    def __post_init__(self) -> None:
        if not isinstance(self.data, Data):
            raise DlbenchError(
                "The data comes from pytest_dlbench.datasets, as in datasets.digits() or "
                f"datasets.arrays(x, y), and this is a {type(self.data).__name__}."
            )
        for name in ("epochs", "epoch_size", "seeds"):
            require_count(name, getattr(self, name), optional=name != "epochs")
        if not callable(self.sampler):
            raise DlbenchError("sampler= takes a function of (count, rng) that returns indices.")
        if self.target is None:
            return
        if not (isinstance(self.target, int | float) and 0 < self.target <= 1):
            raise DlbenchError(f"target={self.target!r}: give an accuracy such as 0.95.")
        if self.data.kind == "synthetic":
            raise DlbenchError(
                "Synthetic data has nothing to learn. Drop target=, or use real data."
            )

    @property
    def each_seed(self) -> range:
        """Always the same, so that frameworks and commits meet the same batches."""
        return range(self.seeds or (_SEEDS_FOR_A_TARGET if self.target else 1))

    def batches(self, size: int, batch: int) -> int:
        return math.ceil((self.epoch_size or size) / batch)


def require_count(name: str, value: object, optional: bool = True) -> None:
    if not ((optional and value is None) or (type(value) is int and value > 0)):
        raise DlbenchError(f"{name}={value!r}: give a whole number of at least 1.")
