"""Lets float64 settle a router's near ties as the timed precision did."""

from contextlib import AbstractContextManager, nullcontext

from pytest_dlbench.adapter import Adapter, NearTies, SupportsOperatorControl, supports
from pytest_dlbench.checks.precision import FORMATS

# Each of two scores may be two floors off, as a softmax of rounded logits is.
_FLOORS = 4


class _NoTies:
    """For a framework that does not show its rankings."""

    has_ranked = False

    def recording(self) -> AbstractContextManager[None]:
        return nullcontext()

    repeating = recording


def near_ties(adapter: Adapter, precision: str) -> NearTies:
    if supports(adapter, SupportsOperatorControl):
        return adapter.near_ties(_FLOORS * FORMATS[precision].floor)
    return _NoTies()
