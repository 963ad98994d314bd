"""A model whose step has passed its check in one process, ready to be trained on ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.training.fit import Fit
from pytest_dlbench.checks import values
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.step import Step
from pytest_dlbench.communication import Batch, Replicas, ReplicasBuilder
from pytest_dlbench.schemes import Scheme

Variables = tuple[list[Array], list[Array]]


@dataclass(frozen=True)
class Team:
    """`step` is the plain model's, which is the reference and the baseline."""

    ranks: Ranks
    step: Step
    fit: Fit
    maker: ReplicasBuilder
    seed: int

    def replicas(self, scheme: Scheme, seed: int = 0) -> Replicas:
        """New ones, with the weights of that seed."""
        [example] = self.batches([0], 0)
        return self.maker(
            scheme, lambda: self.fit.native(self.step, seed), self.step.recipe, example
        )

    def drawn(self, replica: int, turn: int) -> tuple[Array, Array]:
        """A batch that no other replica has."""
        case = self.step.case
        example = Example(case.timed.sizes, self.batch_seed(replica, turn))
        [slot], (_, shape) = case.arguments.slots, self.step.logits
        labels = values.generator(example.seed, "labels").integers(shape[-1], size=shape[:-1])
        return values.argument(slot, example, case.cell.dtype), labels

    def batch_seed(self, replica: int, turn: int) -> int:
        return ((self.seed * 1031 + turn) * 4099 + replica) % 2**32

    def staged(self, x: Array, labels: Array) -> Batch:
        case = self.step.case
        tensor, [slot] = case.adapter.tensor, case.arguments.slots
        device = case.cell.device
        return tensor(x, slot.dtype or case.cell.dtype, device), tensor(labels, "int64", device)

    def batches(self, numbers: Sequence[int], turn: int) -> list[Batch]:
        return [self.staged(*self.drawn(number, turn)) for number in numbers]

    def named(self, variables: Variables) -> Values:
        """As the plain model takes them."""
        case = self.step.case
        others = [name for name in case.initial if name not in case.trainable]
        return dict(zip([*case.trainable, *others], [*variables[0], *variables[1]], strict=True))

    def gradients(self, variables: Variables, replica: int, turn: int) -> list[Array]:
        """One process's, on that replica's batch."""
        case, (x, labels) = self.step.case, self.drawn(replica, turn)
        given = {**self.named(variables), case.arguments.slots[0].name: x}
        passes, seed = Passes(case), self.batch_seed(replica, turn)
        _, found = self.step.gradients(
            passes, passes.as_timed, seed, given, {self.step.logits[0]: labels}
        )
        return [found[name] for name in case.trainable]
