"""The check of a copy between two buffers."""

import time

import numpy as np

from pytest_dlbench.adapter import SupportsTransfers
from pytest_dlbench.checks import values
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import Cell


class TransferChecker(Checker):
    """Checks that drawn bytes arrive. `copy` is the call to time, and `ends` are two devices."""

    def __init__(
        self,
        adapter: SupportsTransfers,
        cell: Cell,
        direction: str,
        ends: tuple[str, str],
        size: int,
        seed: int,
    ) -> None:
        self._adapter = adapter
        self._direction = direction
        self._size = size
        self._seed = seed
        self._timer = adapter.timer(cell.device)
        self._reporter = FailureReporter(cell.precision, seed)
        self._source, self._target, self.copy = adapter.copier(size, *ends)
        self.first_call = 0.0

    def check(self) -> Check:
        start = time.perf_counter()
        self.first_call = self._send(self._seed, self._direction)
        seconds = time.perf_counter() - start
        return Check.of_values("the bytes that were sent", self._seed, 1, seconds)

    def check_again(self) -> None:
        self._send(self._seed + 1, "after timing")

    def _send(self, seed: int, when: str) -> float:
        """Returns the seconds that the copy took."""
        sent = values.generator(seed, "bytes").integers(256, size=self._size, dtype=np.uint8)
        self._adapter.refill(self._source, sent)
        seconds = self._timer(self.copy)
        if wrong := np.count_nonzero(self._adapter.to_numpy(self._target) != sent):
            fault = Fault("the copy is wrong", f"{wrong:,} of {self._size:,} bytes differ")
            self._reporter.fail(fault, Example({}, seed), when)
        return seconds
