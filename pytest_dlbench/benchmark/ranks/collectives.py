"""The collectives, with sizes and bandwidths as nccl-tests defines them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

from pytest_dlbench.adapter import Array, Tensor
from pytest_dlbench.communication import Communicator, all_but_own


@dataclass(frozen=True)
class Collective:
    """One collective, and what NumPy says it should give.

    Attributes:
        call: Takes the communicator, the output if it has one of its own, and the input.
        reference: Takes every rank's input, stacked, and a rank.
        output_length: Its length for an input's length and the ranks. None if it works in place.
        bus_factor: Turns bytes a second into the bandwidth that a link needs, for so many ranks.
        splits: Whether the input has an equal part for each rank.
    """

    call: Callable[..., None]
    reference: Callable[[Array, int], Array]
    output_length: Callable[[int, int], int] | None
    bus_factor: Callable[[int], float]
    splits: bool = False

    def bound_to(self, communicator: Communicator) -> Callable[[Tensor], Any]:
        """As a function of its input alone. It keeps one output for each length."""
        output_length = self.output_length
        if output_length is None:
            return partial(self.call, communicator)
        outputs: dict[int, Tensor] = {}

        def call(x: Tensor) -> Tensor:
            if (out := outputs.get(len(x))) is None:
                length = output_length(len(x), communicator.size)
                out = outputs[len(x)] = communicator.empty(length, x)
            self.call(communicator, out, x)
            return out

        return call


def _shift(communicator: Communicator, out: Tensor, x: Tensor) -> None:
    communicator.exchange(
        x,
        (communicator.rank + 1) % communicator.size,
        out,
        (communicator.rank - 1) % communicator.size,
    )


def send_one_way(
    communicator: Communicator, out: Tensor, x: Tensor, sender: int, receiver: int
) -> None:
    if communicator.rank == sender:
        communicator.send(x, receiver)
    elif communicator.rank == receiver:
        communicator.receive(out, sender)


def _each_pair(communicator: Communicator, out: Tensor, x: Tensor) -> None:
    parts = out.reshape(communicator.size, len(x))
    parts[communicator.rank] = x
    for sender, receiver in permutations(range(communicator.size), 2):
        send_one_way(communicator, parts[sender], x, sender, receiver)


def _part(x: Array, rank: int) -> Array:
    """Each rank's part for this one."""
    return x.reshape(len(x), len(x), x.shape[1] // len(x))[:, rank]


COLLECTIVES = {
    "allreduce": Collective(
        lambda communicator, x: communicator.allreduce(x),
        lambda x, rank: x.sum(0),
        None,
        lambda n: 2 * (n - 1) / n,
    ),
    "broadcast": Collective(
        lambda communicator, x: communicator.broadcast(x, 0),
        lambda x, rank: x[0],
        None,
        lambda n: 1,
    ),
    "allgather": Collective(
        lambda communicator, out, x: communicator.allgather(out, x),
        lambda x, rank: x.reshape(-1),
        lambda length, n: length * n,
        all_but_own,
    ),
    "reduce_scatter": Collective(
        lambda communicator, out, x: communicator.reduce_scatter(out, x),
        lambda x, rank: _part(x, rank).sum(0),
        lambda length, n: length // n,
        all_but_own,
        splits=True,
    ),
    "alltoall": Collective(
        lambda communicator, out, x: communicator.alltoall(out, x),
        lambda x, rank: _part(x, rank).reshape(-1),
        lambda length, n: length,
        all_but_own,
        splits=True,
    ),
    "sendrecv": Collective(
        _shift, lambda x, rank: x[rank - 1], lambda length, n: length, lambda n: 1
    ),
    "pairs": Collective(
        _each_pair,
        lambda x, rank: x.reshape(-1),
        lambda length, n: length * n,
        lambda n: n * (n - 1),
    ),
}
