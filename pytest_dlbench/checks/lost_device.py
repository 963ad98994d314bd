"""Names the call after which the GPU refused all work, as it does after an illegal address."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_dlbench import retirement
from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.errors import CheckFailed, Failure
from pytest_dlbench.settings import Cell

_LOOK_FOR = (
    "Look for a load or a store with a missing mask, an index out of range, or an address that is "
    "not aligned. With CUDA_LAUNCH_BLOCKING=1, the traceback names the launch."
)
_IN_THE_REFERENCE = (
    "If it refuses such values or sizes on purpose, with a device assert, keep them out with "
    "Input(..., low=, high=) or Dim(..., min=)."
)


class _DeviceLost(BaseException):
    """It is no `Exception`, so that the check does not retry, shrink or discard the example."""


# Cleaning up after a loss raises errors of its own, which take the place of `_DeviceLost`.
_first_loss: list[tuple[Fault, Example]] = []
# What the benchmark that lost the GPU was told, for one that a plugin runs again in this process.
_earlier_messages: list[str] = []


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
        who = "the call" if under_test else "the reference, or the code in a wider precision,"
        advice = _LOOK_FOR if under_test else f"{_IN_THE_REFERENCE}\n{_LOOK_FOR}"
        fault = Fault(f"{who} lost the GPU", _in_words(cause), advice=advice)
        fault.__cause__ = error
        _first_loss.append((fault, example))
        raise _DeviceLost from error


@contextmanager
def naming_any_loss(whose: str) -> Iterator[None]:
    """Around the check of other code than the test's own, such as "the rival"."""
    try:
        yield
    finally:
        for fault, _ in _first_loss:
            fault.claim = f"In the check of {whose}, {fault.claim}"


@contextmanager
def reporting_lost_device(adapter: Adapter, cell: Cell, seed: int) -> Iterator[None]:
    """Around a whole benchmark. If it loses the GPU, it fails, and this process is retired."""
    _require_device(adapter, cell.device, seed)
    try:
        yield
    except (Exception, _DeviceLost) as error:
        failed = _failure_for_loss(adapter, cell, seed, error)
        if failed is None:
            raise
        retirement.retire()
        _earlier_messages.append(failed.failure.message)
        raise failed from failed.__cause__
    finally:
        _first_loss.clear()


def _failure_for_loss(
    adapter: Adapter, cell: Cell, seed: int, error: BaseException
) -> CheckFailed | None:
    if _first_loss:
        fault, example = _first_loss[0]
        failed = CheckFailed(FailureReporter(cell.precision, seed).describe(fault, example))
        failed.__cause__ = fault.__cause__
        return failed
    cause = _cause_of_loss(adapter, cell.device, error)
    if cause is None:
        return None
    if isinstance(error, CheckFailed):
        return error
    message = f"The GPU was lost at the timed shape: {_in_words(cause)}.\n{_LOOK_FOR}"
    failed = CheckFailed(Failure(message, seed))
    failed.__cause__ = cause
    return failed


def _require_device(adapter: Adapter, device: str, seed: int) -> None:
    cause = _cause_of_loss(adapter, device, None)
    if cause is None:
        return
    retirement.retire()
    why = _earlier_messages[0] if _earlier_messages else f"{_in_words(cause)}."
    raise CheckFailed(Failure(f"The GPU was lost before dlbench was called: {why}", seed))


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
