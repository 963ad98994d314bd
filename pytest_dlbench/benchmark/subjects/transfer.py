"""A copy between the host and a device, or between two devices."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

from pytest_dlbench.adapter import SupportsTransfers, require
from pytest_dlbench.benchmark import batches
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    Description,
    Subject,
    TimedCode,
    Work,
    Workloads,
)
from pytest_dlbench.checks import TransferChecker
from pytest_dlbench.errors import CannotRun, DlbenchError, unknown
from pytest_dlbench.timing import Workload

DIRECTIONS = ("host_to_device", "device_to_host", "peer_to_peer")


@dataclass(frozen=True)
class TransferSubject(Subject):
    """The subject of `dlbench.transfer`. On the CPU, the host copies to itself."""

    direction: str
    size: int

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        if self.direction not in DIRECTIONS:
            raise unknown("direction", self.direction, DIRECTIONS)
        if type(self.size) is not int or self.size < 1 or settings.cell.phase != "forward":
            raise DlbenchError('dlbench.transfer takes a number of bytes, and phases="forward".')
        if settings.cell.mode not in (None, "eager"):
            raise CannotRun(f"a copy cannot run in the mode {settings.cell.mode}")
        return settings

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        return CheckedTransfer(self, settings)


class CheckedTransfer(CheckedSubject):
    """A copy whose bytes arrive."""

    def __init__(self, subject: TransferSubject, settings: BenchmarkSettings) -> None:
        adapter = require(settings.adapter, SupportsTransfers)
        self._size = subject.size
        self._ends = _source_and_target(subject.direction, settings)
        self._checker = TransferChecker(
            adapter, settings.cell, subject.direction, self._ends, subject.size, settings.seed
        )
        self.check = self._checker.check()
        source, target = self._ends
        buffer = f"uint8[{subject.size}]"
        self.description = Description(inputs={source: buffer}, outputs={target: buffer})

    def workloads(self) -> Workloads:
        copies = Workload(lambda calls: nullcontext(batches.repeated(self._checker.copy, calls)))
        # Within one memory, each byte is read and written.
        on_one_device = 2.0 if len(set(self._ends)) == 1 else None
        work = Work(bytes=self._size, on_one_device=on_one_device)
        return Workloads(TimedCode(copies), self._checker.first_call, work)

    def check_again(self) -> None:
        self._checker.check_again()


def _source_and_target(direction: str, settings: BenchmarkSettings) -> tuple[str, str]:
    """A peer is the next GPU."""
    device = settings.cell.device
    if direction == "host_to_device":
        return "cpu", device
    if direction == "device_to_host":
        return device, "cpu"
    gpus = settings.adapter.devices()[1:]
    if device == "cpu" or len(gpus) < 2:
        raise CannotRun("a copy between peers needs two GPUs")
    return device, gpus[(gpus.index(device) + 1) % len(gpus)]
