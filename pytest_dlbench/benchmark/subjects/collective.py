"""A collective, such as an all-reduce, on a message of some size."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np

from pytest_dlbench import algorithms
from pytest_dlbench.adapter import Tensor
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.ranks.collectives import COLLECTIVES, send_one_way
from pytest_dlbench.benchmark.ranks.world import Ranks
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import CheckedSubject, ExtraFigures, Subject, Workloads
from pytest_dlbench.benchmark.subjects.function_on_ranks import (
    CheckedFunctionOnRanks,
    for_function_on_ranks,
)
from pytest_dlbench.errors import CannotRun, DlbenchError, unknown
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import name_of
from pytest_dlbench.results import estimates
from pytest_dlbench.results.records import Distributed, Timing
from pytest_dlbench.timing import Workload

# Drawn sizes go up to this many elements for each part, even if the timed message is smaller.
_LARGEST_DRAWN = 2**12
# Sizes on either side of each limit in an algorithm's spec are checked, up to here.
_LARGEST_LIMIT = 2**22
# Each pair of ranks is timed for this share of the budget.
_PAIR_BUDGET_SHARE = 0.1


@dataclass(frozen=True)
class CollectiveSubject(Subject):
    """The subject of `dlbench.collective`.

    `size` is the bytes of the largest buffer, or for "pairs" those of one message.
    """

    name: str
    size: int
    ranks: Ranks = field()
    algorithm: Any = None
    check: bool = True

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        if self.name not in COLLECTIVES:
            raise unknown("collective", self.name, COLLECTIVES)
        if type(self.size) is not int or self.size < 0:
            raise DlbenchError(f"The size of a collective is a number of bytes, not {self.size!r}.")
        if settings.cell.phase != "forward" or len(settings.phases) > 1:
            raise DlbenchError('dlbench.collective needs the marker\'s phases="forward".')
        if self.algorithm is not None and self.name != "allreduce":
            raise DlbenchError(
                "algorithm= is for allreduce. Pass any other function to dlbench itself."
            )
        if self.ranks.size < 2:
            raise CannotRun("a collective needs two ranks")
        asked = self.ranks.share(f"{self.name} of {self.size} bytes", "a collective")
        if len(set(asked)) > 1:
            raise DlbenchError(f"The ranks have to ask for one collective, not {', '.join(asked)}.")
        return for_function_on_ranks(settings, self.ranks)

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        return CheckedCollective(self, settings)


class CheckedCollective(CheckedFunctionOnRanks):
    """A collective that agrees with NumPy. Its speed does not depend on its values."""

    reuses_buffers = True

    def __init__(self, subject: CollectiveSubject, settings: BenchmarkSettings) -> None:
        ranks = subject.ranks
        self._name = subject.name
        self._collective = COLLECTIVES[subject.name]
        # The input has a whole number of elements for each of its parts.
        parts = ranks.size if self._collective.splits else 1
        largest_buffer = ranks.size if subject.name == "allgather" else 1
        bytes_per_element = settings.cell.element_bytes * largest_buffer
        self._length = math.ceil(subject.size / (bytes_per_element * parts)) * parts
        self._message_bytes = self._length * bytes_per_element
        algorithm = subject.algorithm
        if isinstance(algorithm, str):
            algorithm = algorithms.Spec(algorithm)
        call = Call(
            self._as_function(ranks, algorithm),
            [Input(_elements(self._length, parts), grad=False)],
            reference=self._collective.reference,
            check=subject.check,
            bytes=self._bytes_moved(ranks.size) or None,
        )
        super().__init__(call, ranks, settings, _sizes_to_check(algorithm))
        label = f"{subject.name} by {name_of(algorithm)}" if algorithm else subject.name
        self.description = replace(self.description, scheme=label)

    def workloads(self) -> Workloads:
        workloads = super().workloads()
        return replace(workloads, work=replace(workloads.work, on_one_device=None))

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        record = super().extra_figures(timing).distributed
        assert record is not None
        record = replace(record, message_bytes=self._message_bytes)
        if self._name == "pairs":
            if self._settings.is_first_process:
                record = self._with_matrices(record)
        elif self._message_bytes:
            rate = self._message_bytes / timing.median.value
            bus_rate = rate * self._collective.bus_factor(self._ranks.size)
            record = replace(record, algorithm_bandwidth=rate, bus_bandwidth=bus_rate)
        else:
            record = replace(record, missing=record.missing | {"bandwidth": "the message is empty"})
        return ExtraFigures(distributed=record)

    def _as_function(self, ranks: Ranks, algorithm: Any) -> Callable[[Tensor], Any]:
        communicator = ranks.communicator
        if not algorithm:
            return self._collective.bound_to(communicator)
        members = list(range(ranks.size))
        return lambda x: algorithm(communicator, x, members)

    def _bytes_moved(self, ranks: int) -> float:
        if self._name == "pairs":
            return self._message_bytes * self._collective.bus_factor(ranks)
        return self._message_bytes

    def _with_matrices(self, record: Distributed) -> Distributed:
        """Latency is half the round trip of one element. A message is timed to its receipt."""
        ranks = self._ranks
        ones = np.ones(max(self._length, 1))
        message = self._adapter.tensor(ones, self._settings.cell.dtype, ranks.device)
        receipt = self._adapter.copy(message[:1])
        size = self._adapter.describe(message).nbytes
        latency: list[list[float | None]] = [[None] * ranks.size for _ in range(ranks.size)]
        bandwidth = [list(row) for row in latency]
        for sender, receiver in permutations(range(ranks.size), 2):
            trips = partial(self._round_trips, sender, receiver, receipt)
            workloads = [Workload(partial(trips, sent)) for sent in (message[:1], message)]
            small, large = self._timer.measure(workloads, _PAIR_BUDGET_SHARE)
            latency[sender][receiver] = estimates.median(small.samples).value / 2
            bandwidth[sender][receiver] = size / estimates.median(large.samples).value
        return replace(record, latency_matrix=latency, bandwidth_matrix=bandwidth)

    @contextmanager
    def _round_trips(
        self, sender: int, receiver: int, receipt: Tensor, message: Tensor, calls: int
    ) -> Iterator[Callable[[], object]]:
        communicator = self._ranks.communicator

        def run() -> None:
            for _ in range(calls):
                send_one_way(communicator, message, message, sender, receiver)
                send_one_way(communicator, receipt, receipt, receiver, sender)

        yield run


def _elements(length: int, parts: int) -> Dim:
    largest = max(length, _LARGEST_DRAWN * parts)
    dim = Dim("elements", length or parts, max=largest, multiple_of=parts)
    if not length:
        vars(dim)["size"] = 0  # `Dim` refuses this, since no other benchmark may time nothing.
    return dim


def _sizes_to_check(algorithm: Any) -> list[int]:
    sizes = [0]
    for limit in getattr(algorithm, "limits", ()):
        if limit <= _LARGEST_LIMIT:
            sizes += [limit, limit + 1]
    return sizes
