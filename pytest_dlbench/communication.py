"""What a framework provides for several ranks, in the optional module `distributed` of its package.

Collectives take flat, contiguous tensors of the framework's own kind, which may be empty.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from pytest_dlbench.adapter import Array, Tensor
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.schemes import Scheme

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Site:
    """Where this rank stands among the others.

    Attributes:
        share: Gives every rank's value, as JSON carries it. All have to call it with one label.
        hosts: For each rank, the number of its host.
        address, interface: How the other hosts reach this one. Loopback if there are none.
    """

    rank: int
    size: int
    share: Callable[[Any, str], list[Any]]
    hosts: tuple[int, ...]
    address: str
    interface: str | None

    @property
    def on_one_host(self) -> bool:
        return not any(self.hosts)


class Communicator(Protocol):
    """`native` is the process group or communicator. Sums are taken in place."""

    name: str
    rank: int
    size: int
    hosts: tuple[int, ...]
    native: Any

    def empty(self, count: int, like: Tensor) -> Tensor: ...

    def barrier(self) -> None: ...

    def allreduce(self, x: Tensor, members: Sequence[int] | None = None) -> None: ...

    def broadcast(self, x: Tensor, root: int) -> None: ...

    def allgather(self, out: Tensor, x: Tensor) -> None: ...

    def reduce_scatter(self, out: Tensor, x: Tensor) -> None: ...

    def alltoall(self, out: Tensor, x: Tensor) -> None: ...

    def send(self, x: Tensor, to: int) -> None: ...

    def receive(self, out: Tensor, source: int) -> None: ...

    def exchange(self, x: Tensor, to: int, out: Tensor, source: int) -> None:
        """Send and receive at once, which cannot deadlock in a ring."""


class Replicas(Protocol):
    """This process's copies of a model under a training scheme. It may hold none, or several.

    Attributes:
        numbers: Which replicas these are, among those of all the ranks.
        engine: What they talk over.
    """

    numbers: Sequence[int]
    engine: str

    def step(self, batches: Sequence[Batch]) -> Tensor:
        """One batch for each. Returns the loss, or None where there is no batch."""

    def run(self, batches: Sequence[Batch], steps: int) -> object:
        """So many steps by every worker, as they are timed."""

    def variables(self) -> list[tuple[list[Array], list[Array]]]:
        """Each one's trainable and other variables, whole. All ranks have to call it."""


@dataclass
class Reading:
    """One step's exchange. `sent` is what its collectives take, by the usual algorithms."""

    payload: int = 0
    sent: float = 0.0
    encode: float = 0.0
    exchange: float = 0.0
    decode: float = 0.0
    collectives: int = 0


class Compressing(Replicas, Protocol):
    def exchanged(self, gradients: Sequence[Array], batch: Batch) -> list[Array]:
        """What the exchange makes of these, in place of the batch's own. No weight moves."""

    def metered(self, timed: bool) -> AbstractContextManager[list[Reading]]:
        """Adds a reading for each step. To be `timed`, each collective is waited for."""


class Maker(Protocol):
    """What the module's `prepare(scheme, site, communicator, device, threads)` returns."""

    def __call__(
        self, scheme: Scheme, build: Callable[[], Any], recipe: Recipe, example: Batch
    ) -> Replicas:
        """Around a new model, which `build` makes. `example` is a batch to compile with."""


def all_but_own(ranks: int) -> float:
    """The share of a buffer that a rank sends, when one equal part of it is its own."""
    return (ranks - 1) / ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 0, 2 and 3"."""
    *most, last = map(str, sorted(ranks))
    return f"ranks {', '.join(most)} and {last}" if most else f"rank {last}"
