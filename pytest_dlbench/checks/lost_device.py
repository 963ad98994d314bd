"""Names the call after which the GPU refused all work, as it does after an illegal address."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_dlbench import retirement
from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.errors import CheckFailed, DlbenchError, Failure
from pytest_dlbench.settings import Cell

_LOOK_FOR = (
    "Look for a load or a store with a missing mask, an index out of range, or an address that is "
    "not aligned. With CUDA_LAUNCH_BLOCKING=1, the traceback names the launch."
)
_IN_THE_ORACLE = (
    "That is the reference, or without one the code itself in a wider precision. If it refuses "
    "such values or sizes with a device assert, keep them out with Input(..., low=, high=) or "
    "Dim(..., min=)."
)


class _DeviceLost(BaseException):
    """It is no `Exception`, so that the check does not retry, shrink or discard the example."""


# Cleaning up after a loss raises errors of its own, which take the place of `_DeviceLost`.
_first_loss: list[tuple[Fault, Example]] = []


@contextmanager
def watching_call(
    adapter: Adapter, device: str, example: Example, under_test: bool
) -> Iterator[None]:
    """Around a call that waits for the device before it ends, so that a loss in here is its own."""
    try:
        yield
    except Exception as error:
        cause = _cause_of_loss(adapter, device, error)
        if cause is None:
            raise
        who = "the call" if under_test else "the call for the right answer"
        advice = _LOOK_FOR if under_test else _IN_THE_ORACLE
        fault = Fault(f"{who} lost the GPU", _in_words(cause), advice=advice)
        fault.__cause__ = error
        _first_loss.append((fault, example))
        raise _DeviceLost from error


@contextmanager
def reporting_lost_device(adapter: Adapter, cell: Cell, seed: int) -> Iterator[None]:
    """Around a whole benchmark. If it loses the GPU, it fails, and this process is retired."""
    _require_device(adapter, cell.device)
    try:
        yield
    except (Exception, _DeviceLost) as error:
        if _first_loss:
            retirement.retire()
            FailureReporter(cell.precision, seed).fail(*_first_loss[0])
        cause = _cause_of_loss(adapter, cell.device, error)
        if cause is None:
            raise
        retirement.retire()
        if isinstance(error, CheckFailed):
            raise
        message = f"The GPU was lost at the timed shape: {_in_words(cause)}.\n{_LOOK_FOR}"
        raise CheckFailed(Failure(message, seed)) from cause
    finally:
        _first_loss.clear()


def _require_device(adapter: Adapter, device: str) -> None:
    if cause := _cause_of_loss(adapter, device, None):
        retirement.retire()
        raise DlbenchError(
            f"The GPU was lost before dlbench was called, by this test or an earlier one: "
            f"{_in_words(cause)}.\nRun this test alone to see which."
        )


def _cause_of_loss(
    adapter: Adapter, device: str, error: BaseException | None
) -> BaseException | None:
    """A library may fail in words of its own, as cuBLAS does, so the device is asked too."""
    if cause := retirement.lost_device_error(error):
        return cause
    try:
        adapter.wait(device)
    except Exception as refusal:
        return retirement.lost_device_error(refusal)
    return None


def _in_words(cause: BaseException) -> str:
    """Without the advice that torch adds on further lines."""
    return str(cause).strip().partition("\n")[0].rstrip(".")
