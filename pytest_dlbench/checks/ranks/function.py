"""A function that every rank calls, and the tensors that each rank gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pytest_dlbench.adapter import Adapter, Array, Shape, SupportsAutograd, Tape, Tensor, require
from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments import Arguments, tree
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.ranks.group import RankGroup
from pytest_dlbench.checks.tensor_names import OUTPUT
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import Cell

T = TypeVar("T")

# A prime above any count of ranks, so that no two ranks or examples have one seed.
SEEDS_FOR_RANKS = 4099


class FunctionOnRanks:
    """Calls `fn` on this rank's tensors. `sources` are those to differentiate, if any."""

    def __init__(
        self,
        adapter: Adapter,
        cell: Cell,
        ranks: RankGroup,
        fn: Callable[..., Any],
        arguments: Arguments,
        has_backward: bool,
    ) -> None:
        if not arguments.slots or not all(slot.spec for slot in arguments.slots):
            raise DlbenchError("On ranks, give each tensor as an Input, so that all can draw it.")
        self.adapter = adapter
        self.cell = cell
        self.ranks = ranks
        self.fn = fn
        self.arguments = arguments
        self.sources = arguments.differentiated if has_backward else []

    def drawn(self, example: Example, rank: int) -> dict[str, Array]:
        """Any rank's values. Every rank can draw those of all."""
        own = replace(example, seed=example.seed * SEEDS_FOR_RANKS + rank)
        return {
            slot.name: values.argument(slot, own, self.cell.dtype) for slot in self.arguments.slots
        }

    def stage(self, example: Example) -> dict[str, Tensor]:
        """This rank's values, in new tensors."""
        arrays = self.drawn(example, self.ranks.rank)
        return {
            slot.name: self.adapter.tensor(
                arrays[slot.name], slot.dtype or self.cell.dtype, self.ranks.device
            )
            for slot in self.arguments.slots
        }

    def forward(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A function that returns no tensor has left its result in its first."""
        args, kwargs = self.arguments.fill(tensors)
        leaves = tree.outputs(self.adapter, self.fn(*args, **kwargs))
        found = [leaf.value for leaf in leaves if self.adapter.is_tensor(leaf.value)]
        return named_outputs(found or [next(iter(tensors.values()))])

    def record(self, tensors: Mapping[str, Tensor]) -> Tape:
        def run(sources: Sequence[Tensor]) -> dict[str, Tensor]:
            given = {**tensors, **dict(zip(self.sources, sources, strict=True))}
            return self.forward({name: self.adapter.copy(t) for name, t in given.items()})

        autograd = require(self.adapter, SupportsAutograd)
        return autograd.record(run, [tensors[name] for name in self.sources])

    def upstream(self, tape: Tape, example: Example) -> dict[str, Tensor]:
        """This rank's upstream gradient for each output of the tape."""
        tensors = {}
        for name in sorted(tape.tracked):
            info = self.adapter.describe(tape.outputs[name])
            array = self.drawn_upstream(example, name, info.shape, self.ranks.rank)
            tensors[name] = self.adapter.tensor(array, info.dtype, info.device)
        return tensors

    def drawn_upstream(self, example: Example, name: str, shape: Shape, rank: int) -> Array:
        return values.upstream(example, f"{name} on {rank}", shape, self.cell.dtype)


def named_outputs(outputs: Sequence[T]) -> dict[str, T]:
    if len(outputs) == 1:
        return {OUTPUT: outputs[0]}
    return {f"{OUTPUT} {index}": output for index, output in enumerate(outputs)}
