"""Turns what the user's code raises into a fault with advice, or into a reason to skip."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import error_text
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Discard, Fault, summary
from pytest_dlbench.errors import CannotRun, DlbenchError

# A reason to skip is shown on one line.
_LONGEST_QUOTE = 120


@contextmanager
def explaining(case: Case, phase: str) -> Iterator[None]:
    """Around a call that has to work: turns what it raises into a fault, or a reason to skip."""
    try:
        yield
    except (DlbenchError, Fault, Discard):
        raise
    except Exception as error:
        if is_out_of_memory(case.adapter, error):
            raise
        cell = case.cell
        if cell.precision != "fp32" and case.adapter.classify(error) == "dtype":
            reason = f"{cell.framework} lacks a {cell.precision} kernel on {cell.device}"
            raise CannotRun(f"{reason} ({summary(error)[:_LONGEST_QUOTE]})") from error
        raise raised(error, phase) from error


def raised(error: Exception, phase: str, advice: str = "") -> Fault:
    """The fault of a call that raised `error`. Advice that fits the error replaces `advice`."""
    if error_text.is_about_overwriting(error):
        advice = "If it overwrites an argument on purpose, declare that with inplace=."
    elif isinstance(error, NotImplementedError) and phase == "backward":
        advice = "If it has no gradient, declare phases=['forward'], or give check gradients=False."
    elif error_text.is_about_dtypes(error) and not advice:
        advice = "A tensor that it closes over is not cast. Pass that as an argument."
    fault = Fault("the call raised", summary(error).rstrip("."), advice=advice)
    fault.__cause__ = error
    return fault
