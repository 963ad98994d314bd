"""The collectives, with sizes and bandwidths as nccl-tests defines them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from pytest_dlbench import algorithms
from pytest_dlbench.adapter import Array, Tensor
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.ranks.timer import Lockstep
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.subjects import function_on_ranks
from pytest_dlbench.communication import Communicator, all_but_own
from pytest_dlbench.errors import CannotRun, DlbenchError, unknown
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import name_of
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Result
from pytest_dlbench.timing import Workload

# Sizes on either side of a spec's limit are checked, up to here.
_LARGEST_LIMIT = 2**22


@dataclass(frozen=True)
class _Operation:
    """Attributes:
    call: Takes the communicator, the output if it has one of its own, and the input.
    reference: Takes every rank's input, stacked, and a rank.
    output: Its length for an input's length and the ranks. None if it works in place.
    bus: What turns bytes a second into the bandwidth that a link needs, for so many ranks.
    splits: Whether the input has an equal part for each rank.
    """

    call: Callable[..., None]
    reference: Callable[[Array, int], Array]
    output: Callable[[int, int], int] | None
    bus: Callable[[int], float]
    splits: bool = False


def _shift(link: Communicator, out: Tensor, x: Tensor) -> None:
    link.exchange(x, (link.rank + 1) % link.size, out, (link.rank - 1) % link.size)


def _one_way(link: Communicator, out: Tensor, x: Tensor, sender: int, receiver: int) -> None:
    if link.rank == sender:
        link.send(x, receiver)
    elif link.rank == receiver:
        link.receive(out, sender)


def _each_pair(link: Communicator, out: Tensor, x: Tensor) -> None:
    parts = out.reshape(link.size, len(x))
    parts[link.rank] = x
    for sender, receiver in permutations(range(link.size), 2):
        _one_way(link, parts[sender], x, sender, receiver)


def _part(x: Array, rank: int) -> Array:
    """Each rank's part for this one."""
    return x.reshape(len(x), len(x), x.shape[1] // len(x))[:, rank]


OPERATIONS = {
    "allreduce": _Operation(
        lambda link, x: link.allreduce(x), lambda x, rank: x.sum(0), None, lambda n: 2 * (n - 1) / n
    ),
    "broadcast": _Operation(
        lambda link, x: link.broadcast(x, 0), lambda x, rank: x[0], None, lambda n: 1
    ),
    "allgather": _Operation(
        lambda link, out, x: link.allgather(out, x),
        lambda x, rank: x.reshape(-1),
        lambda length, n: length * n,
        all_but_own,
    ),
    "reduce_scatter": _Operation(
        lambda link, out, x: link.reduce_scatter(out, x),
        lambda x, rank: _part(x, rank).sum(0),
        lambda length, n: length // n,
        all_but_own,
        splits=True,
    ),
    "alltoall": _Operation(
        lambda link, out, x: link.alltoall(out, x),
        lambda x, rank: _part(x, rank).reshape(-1),
        lambda length, n: length,
        all_but_own,
        splits=True,
    ),
    "sendrecv": _Operation(
        _shift, lambda x, rank: x[rank - 1], lambda length, n: length, lambda n: 1
    ),
    "pairs": _Operation(
        _each_pair,
        lambda x, rank: x.reshape(-1),
        lambda length, n: length * n,
        lambda n: n * (n - 1),
    ),
}


def run(
    benchmark: Benchmark, ranks: Ranks, name: str, size: int, algorithm: Any, check: bool
) -> Result:
    """`size` is the bytes of the largest buffer, or for "pairs" those of one message."""
    if name not in OPERATIONS:
        raise unknown("collective", name, OPERATIONS)
    if type(size) is not int or size < 0:
        raise DlbenchError(f"The size of a collective is a number of bytes, not {size!r}.")
    if benchmark.cell.phase != "forward" or len(benchmark.phases) > 1:
        raise DlbenchError('dlbench.collective needs the marker\'s phases="forward".')
    if algorithm is not None and name != "allreduce":
        raise DlbenchError(
            "algorithm= is for allreduce. Pass any other function to dlbench itself."
        )
    if ranks.size < 2:
        raise CannotRun("a collective needs two ranks")
    if len(set(asked := ranks.share(f"{name} of {size} bytes", "a collective"))) > 1:
        raise DlbenchError(f"The ranks have to ask for one collective, not {', '.join(asked)}.")
    operation, link, count = OPERATIONS[name], ranks.communicator, ranks.size
    element = 4 if benchmark.cell.dtype == "fp32" else 2
    unit = count if operation.splits else 1
    length = -(-size // (element * (count if name == "allgather" else 1) * unit)) * unit
    size = length * element * (count if name == "allgather" else 1)
    algorithm = algorithms.Spec(algorithm) if isinstance(algorithm, str) else algorithm
    limits = [limit for limit in getattr(algorithm, "limits", ()) if limit <= _LARGEST_LIMIT]
    dim = Dim("elements", length or unit, max=max(length, 2**12 * unit), multiple_of=unit)
    if not length:
        vars(dim)["size"] = 0  # No other benchmark may time an empty tensor.

    def measure(timer: Lockstep, seconds: float) -> dict[str, object]:
        if name == "pairs":
            return _matrices(benchmark, ranks, timer, length) | {"message_bytes": size}
        if not size:
            return {"message_bytes": 0, "missing": {"bandwidth": "the message is empty"}}
        rate = size / seconds
        rates = {"algorithm_bandwidth": rate, "bus_bandwidth": rate * operation.bus(count)}
        return {"message_bytes": size, **rates}

    call = Call(
        _bound(operation, link, algorithm),
        [Input(dim, grad=False)],
        reference=operation.reference,
        check=check,
        bytes=size * (operation.bus(count) if name == "pairs" else 1) or None,
    )
    label = name + (f" by {name_of(algorithm)}" if algorithm else "")
    sizes = [0, *(limit + step for limit in limits for step in (0, 1))]
    return function_on_ranks.run(
        benchmark, ranks, call, function_on_ranks.Extras(label, True, sizes, measure)
    )


def _bound(operation: _Operation, link: Communicator, algorithm: Any) -> Callable[[Tensor], Any]:
    if algorithm:
        members = list(range(link.size))
        return lambda x: algorithm(link, x, members)
    if (output := operation.output) is None:
        return partial(operation.call, link)
    held: dict[int, Tensor] = {}

    def call(x: Tensor) -> Tensor:
        if (out := held.get(len(x))) is None:
            out = held[len(x)] = link.empty(output(len(x), link.size), x)
        operation.call(link, out, x)
        return out

    return call


def _matrices(
    benchmark: Benchmark, ranks: Ranks, timer: Lockstep, length: int
) -> dict[str, object]:
    """Latency is half the round trip of one element. A message is timed to its receipt."""
    link, adapter, dtype = ranks.communicator, benchmark.adapter, benchmark.cell.dtype
    x = adapter.tensor(np.ones(max(length, 1)), dtype, ranks.device)
    receipt, size = adapter.copy(x[:1]), adapter.describe(x).nbytes

    @contextmanager
    def trips(message: Tensor, sender: int, receiver: int, calls: int) -> Iterator[Any]:
        def run() -> None:
            for _ in range(calls):
                _one_way(link, message, message, sender, receiver)
                _one_way(link, receipt, receipt, receiver, sender)

        yield run

    latency: list[list[float | None]] = [[None] * ranks.size for _ in range(ranks.size)]
    bandwidth = [list(row) for row in latency]
    for sender, receiver in permutations(range(ranks.size), 2):
        both = [Workload(partial(trips, message, sender, receiver)) for message in (x[:1], x)]
        small, large = (estimates.median(m.samples).value for m in timer.measure(both, share=0.1))
        latency[sender][receiver], bandwidth[sender][receiver] = small / 2, size / large
    return {"latency_matrix": latency, "bandwidth_matrix": bandwidth}
