"""Lets the check run inside a user's own `@given` test. Hypothesis's private names are all here."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def apart() -> Iterator[None]:
    """Hides the user's test from Hypothesis, which refuses one `@given` inside another."""
    from hypothesis.control import _current_build_context

    with _current_build_context.with_value(None):
        yield


@contextmanager
def off_the_deadline() -> Iterator[None]:
    """Hypothesis fails an example that takes over 200 ms, and a check alone takes longer.

    It does not charge a test for time spent collecting garbage, so the check's is booked as that.
    """
    start = time.perf_counter()
    try:
        yield
    finally:
        clocks = sys.modules.get("hypothesis.internal.conjecture.junkdrawer")
        if hasattr(clocks, "_gc_cumulative_time") and _is_in_a_test():
            clocks._gc_cumulative_time += time.perf_counter() - start  # type: ignore[union-attr]


def _is_in_a_test() -> bool:
    from hypothesis import currently_in_test_context

    return currently_in_test_context()
