"""A model whose step has passed its check in one process, ready to be trained on ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.ranks.function import SEEDS_FOR_RANKS
from pytest_dlbench.checks.ranks.group import RankGroup
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.training.step import TrainingStep
from pytest_dlbench.communication import Batch, Replicas, ReplicasBuilder
from pytest_dlbench.schemes import Scheme

# One replica's trainable variables, and its others.
Variables = tuple[list[Array], list[Array]]

# A prime above the number of any batch, so that no two seeds share one.
_SEEDS_FOR_BATCHES = 1031


@dataclass(frozen=True)
class ReplicatedModel:
    """Makes a model's replicas, and the batches that each of them gets.

    Attributes:
        step: The plain model's, which is the reference and the baseline.
        new_model: Makes the framework's own model, with the weights of a seed.
    """

    ranks: RankGroup
    step: TrainingStep
    new_model: Callable[[int], Any]
    build_replicas: ReplicasBuilder
    seed: int

    def replicas(self, scheme: Scheme, seed: int = 0) -> Replicas:
        """New ones, with the weights of that seed."""
        [example] = self.batches([0], 0)
        return self.build_replicas(scheme, lambda: self.new_model(seed), self.step.recipe, example)

    def batch_seed(self, replica: int, number: int) -> int:
        return ((self.seed * _SEEDS_FOR_BATCHES + number) * SEEDS_FOR_RANKS + replica) % 2**32

    def drawn_batch(self, replica: int, number: int) -> tuple[Array, Array]:
        """Samples and labels that no other replica has."""
        case = self.step.case
        example = Example(case.timed.sizes, self.batch_seed(replica, number))
        [slot] = case.arguments.slots
        _, shape = self.step.logits
        labels = values.generator(example.seed, "labels").integers(shape[-1], size=shape[:-1])
        return values.argument(slot, example, case.cell.dtype), labels

    def stage(self, samples: Array, labels: Array) -> Batch:
        case = self.step.case
        [slot] = case.arguments.slots
        return (
            case.adapter.tensor(samples, slot.dtype or case.cell.dtype, case.cell.device),
            case.adapter.tensor(labels, "int64", case.cell.device),
        )

    def batches(self, replicas: Sequence[int], number: int) -> list[Batch]:
        """Each replica's batch of that number, on the device."""
        return [self.stage(*self.drawn_batch(replica, number)) for replica in replicas]

    def by_name(self, variables: Variables) -> Values:
        """As the plain model takes them."""
        case = self.step.case
        others = [name for name in case.initial if name not in case.trainable]
        return dict(zip([*case.trainable, *others], [*variables[0], *variables[1]], strict=True))

    def plain_gradients(self, variables: Variables, replica: int, number: int) -> list[Array]:
        """The plain model's, with these variables, on that replica's batch."""
        case = self.step.case
        samples, labels = self.drawn_batch(replica, number)
        given = {**self.by_name(variables), case.arguments.slots[0].name: samples}
        logits, _ = self.step.logits
        _, gradients = self.step.checked_gradients(
            Passes(case).as_timed, self.batch_seed(replica, number), given, {logits: labels}
        )
        return [gradients[name] for name in case.trainable]
