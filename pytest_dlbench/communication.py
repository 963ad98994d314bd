"""What a framework provides for several ranks, in the optional module `distributed` of its package.

That module is a `DistributedModule`. It has collectives, training schemes, or both.
Collectives take flat, contiguous tensors of the framework's own kind, which may be empty.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from pytest_dlbench.adapter import Array, Tensor
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.schemes import Scheme

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class RankInfo:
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
    """The collectives of one engine, such as gloo or MPI. Sums are taken in place.

    `native` is the engine's own process group or communicator.
    """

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
        """Have every worker make this many steps. This is the call that is timed."""

    def variables(self) -> list[tuple[list[Array], list[Array]]]:
        """Each replica's trainable variables and its others, unsharded. All ranks must call it."""


@dataclass
class ExchangeReading:
    """The bytes and seconds that one step's exchange of gradients took.

    `payload` is what the collectives were given, and `sent` is what a rank sends for that by the
    usual algorithms.
    """

    payload: float = 0
    sent: float = 0.0
    encode: float = 0.0
    exchange: float = 0.0
    decode: float = 0.0
    collectives: float = 0


class CompressedReplicas(Replicas, Protocol):
    """Replicas that exchange their gradients through a compressor."""

    def exchanged(self, gradients: Sequence[Array], batch: Batch) -> list[Array]:
        """Exchange these gradients in place of the batch's own. No weight is updated."""

    def metered(self, timed: bool) -> AbstractContextManager[list[ExchangeReading]]:
        """Adds a reading for each step. To be `timed`, each collective is waited for."""


class ReplicasBuilder(Protocol):
    """Makes this rank's replicas of a model."""

    def __call__(
        self, scheme: Scheme, build: Callable[[], Any], recipe: Recipe, example: Batch
    ) -> Replicas:
        """Around a new model, which `build` makes. `example` is a batch to compile with."""


class DistributedModule(Protocol):
    """The module `distributed` of an adapter's package."""

    def versions(self) -> dict[str, str]:
        """The versions of the libraries that it uses, other than the framework."""


@runtime_checkable
class SupportsCollectives(DistributedModule, Protocol):
    """A module whose ranks can run collectives, and so a user's function."""

    def open_communicator(self, site: RankInfo, device: str) -> Communicator:
        """Join the other ranks. All of them have to call it."""

    def launcher_channel(self, rank: int, size: int) -> Callable[[str], list[str]]:
        """An allgather of text among ranks that the framework's own launcher has started."""


@runtime_checkable
class SupportsSchemes(DistributedModule, Protocol):
    """A module whose ranks can train a model together."""

    def prepare(
        self,
        scheme: Scheme,
        site: RankInfo,
        link: Communicator | None,
        device: str,
        threads: int | None,
    ) -> ReplicasBuilder:
        """Set this process up for the scheme. `link` is None if the module has no collectives."""


def require_collectives(module: DistributedModule, framework: str) -> SupportsCollectives:
    """The same module, typed as having collectives. Raises `CannotRun` if it has none."""
    if not isinstance(module, SupportsCollectives):
        raise CannotRun(f"{framework} runs training schemes on ranks, and no functions")
    return module


def require_schemes(module: DistributedModule, framework: str) -> SupportsSchemes:
    """The same module, typed as having training schemes. Raises `CannotRun` if it has none."""
    if not isinstance(module, SupportsSchemes):
        raise CannotRun(f"{framework} runs functions on ranks, and no training schemes")
    return module


def all_but_own(ranks: int) -> float:
    """The share of a buffer that a rank sends, when one equal part of it is its own."""
    return (ranks - 1) / ranks


def name_ranks(ranks: Iterable[int]) -> str:
    """As in "rank 1" or "ranks 0, 2 and 3"."""
    *most, last = map(str, sorted(ranks))
    if not most:
        return f"rank {last}"
    return f"ranks {', '.join(most)} and {last}"
