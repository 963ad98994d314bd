"""Ways to train on several ranks. Each states what a step must do to every replica's weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.optimizers import Sgd, State, name_of


@dataclass(frozen=True)
class Round:
    """One step of training, as the check saw it. Each sequence has an array for each replica.

    Attributes:
        number: Which step it is, from 1.
        before: The weights before it.
        gradients: The gradient of each replica's own batch. A server's is None.
        after: The weights after it. A scheme looks at them only to learn the order of the ranks.
        sgd: The update rule.
        states: Each replica's optimizer's state, which the scheme advances.
    """

    number: int
    before: Sequence[Any]
    gradients: Sequence[Any]
    after: Sequence[Any]
    sgd: Sgd
    states: Sequence[State]

    def each_with(self, gradients: Sequence[Any]) -> list[Any]:
        """Each replica's weights after a step of SGD with its one of these gradients."""
        every = zip(self.before, gradients, self.states, strict=True)
        return [self.sgd(weights, gradient, state) for weights, gradient, state in every]


@dataclass(frozen=True)
class Scheme:
    """A way to train on several ranks. By default, every replica takes the mean of the gradients.

    Attributes:
        name: What a result's identity calls it.
        framework: The one that has it.
        synchronous: Whether its replicas stay equal.
        servers: How many of the first ranks take no batch.
    """

    name: ClassVar[str]
    framework: ClassVar[str] = "torch"
    synchronous: ClassVar[bool] = True
    servers: ClassVar[int] = 0

    @property
    def steps_in_a_round(self) -> int:
        """The steps after which its exchanges repeat. That many are timed together."""
        return 1

    def workers(self, ranks: int) -> int:
        """How many replicas take a batch."""
        return ranks - self.servers

    def expected(self, now: Round) -> list[Any]:
        """The weights that each replica must have after this step."""
        mean = sum(now.gradients) / len(now.gradients)
        return now.each_with([mean] * len(now.gradients))

    def __str__(self) -> str:
        settings = [
            f"{key}={value if isinstance(value, int) else name_of(value)}"
            for key, value in vars(self).items()
            if value is not None
        ]
        return f"{self.name}({', '.join(settings)})" if settings else self.name


@dataclass(frozen=True)
class Ddp(Scheme):
    """`DistributedDataParallel`. A `hook` has to be exact. For others, see `compressors`."""

    name = "ddp"
    hook: Callable[..., Any] | None = None
    state: Any = None


@dataclass(frozen=True)
class Fsdp(Scheme):
    """FSDP2, with each of the model's own children that has weights as a unit."""

    name = "fsdp"


@dataclass(frozen=True)
class ParameterServer(Scheme):
    """Rank 0 gathers the gradients, its own too, steps, and sends the weights back."""

    name = "parameter_server"


@dataclass(frozen=True)
class Own(Scheme):
    """The user's own `exchange`, which gets the parameters and makes each `.grad` the mean."""

    name = "own"
    exchange: Callable[[list[Any]], object]


@dataclass(frozen=True)
class Independent(Scheme):
    """No exchange: the upper bound on speed."""

    name = "independent"
    synchronous = False

    def expected(self, now: Round) -> list[Any]:
        return now.each_with(now.gradients)


@dataclass(frozen=True)
class LocalSteps(Scheme):
    """Each rank steps alone, and every `period` steps all take the mean of their weights."""

    name = "local_steps"
    synchronous = False
    period: int = 4

    def __post_init__(self) -> None:
        if type(self.period) is not int or self.period < 1:
            raise DlbenchError(f"LocalSteps({self.period!r}): give a whole number of steps.")

    @property
    def steps_in_a_round(self) -> int:
        return self.period

    def expected(self, now: Round) -> list[Any]:
        own = now.each_with(now.gradients)
        return own if now.number % self.period else [sum(own) / len(own)] * len(own)


@dataclass(frozen=True)
class RingNeighbours(Scheme):
    """Each rank takes the mean of its own and its neighbours' weights, and applies its gradient."""

    name = "ring_neighbours"
    synchronous = False

    def expected(self, now: Round) -> list[Any]:
        count = len(now.before)
        found = []
        for rank, moved in enumerate(now.each_with(now.gradients)):
            near = {(rank + offset) % count for offset in (-1, 0, 1)}
            found.append(sum(now.before[r] for r in near) / len(near) + moved - now.before[rank])
        return found


@dataclass(frozen=True)
class AsyncParameterServer(Scheme):
    """Rank 0 applies each gradient as it comes, and answers its sender with the new weights."""

    name = "async_parameter_server"
    synchronous = False
    servers = 1

    def expected(self, now: Round) -> list[Any]:
        """The order in which gradients came is not known, so the one that fits best goes next."""
        found = list(now.before)
        state = now.states[0]
        waiting = set(range(1, len(now.before)))

        def distance(rank: int) -> float:
            tried = now.sgd(found[0], now.gradients[rank], state.copy())
            return float(((tried - now.after[rank]) ** 2).sum())

        while waiting:
            rank = min(waiting, key=distance)
            waiting.remove(rank)
            found[0] = found[rank] = now.sgd(found[0], now.gradients[rank], state)
        return found


@dataclass(frozen=True)
class Mirrored(Scheme):
    """`tf.distribute.MirroredStrategy`, whose replicas are in one process: `ranks=1`."""

    name = "mirrored"
    framework = "tensorflow"
    replicas: int = 2

    def workers(self, ranks: int) -> int:
        return self.replicas


@dataclass(frozen=True)
class MultiWorkerMirrored(Scheme):
    """`tf.distribute.MultiWorkerMirroredStrategy`, with a replica in each rank."""

    name = "multi_worker_mirrored"
    framework = "tensorflow"


@dataclass(frozen=True)
class ParameterServerStrategy(Independent):
    """Rank 0 holds the one set of weights and coordinates, and the others compute on it.

    Steps that are sent one at a time must each be a step of SGD. Timed, they overlap.
    """

    name = "parameter_server_strategy"
    framework = "tensorflow"
    servers = 1
