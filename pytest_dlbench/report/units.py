"""Numbers for people: with a unit, and with no more digits than the data support."""

import math

from pytest_dlbench.results.records import Estimate

_TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
_PREFIXES = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0))


def digits(value: float, margin: float) -> int:
    """Significant digits, down to the first one that a relative `margin` makes uncertain."""
    if margin <= 0:
        return 4
    return min(
        max(math.floor(math.log10(value)) - math.floor(math.log10(value * margin)) + 1, 1), 4
    )


def _scaled(value: float, count: int, units: tuple[tuple[str, float], ...]) -> tuple[str, str]:
    value = float(f"{value:.{count}g}")
    unit, scale = next(((unit, scale) for unit, scale in units if value >= scale), units[-1])
    decimals = count - 1 - math.floor(math.log10(value / scale) + 1e-9) if value else 0
    return f"{value / scale:.{max(decimals, 0)}f}", unit


def seconds(value: float, count: int = 2) -> str:
    return " ".join(_scaled(value, count, _TIME_UNITS))


def rate(value: float, count: int) -> str:
    return "".join(_scaled(value, count, _PREFIXES))


def size(value: float) -> str:
    return " ".join(_scaled(value, 2, _PREFIXES)) + "B"


def margin(estimate: Estimate) -> str:
    """Rounded up, so that it never claims more than was measured."""
    share = 100 * estimate.margin
    return f"±{math.ceil(share)}%" if share > 2 else f"±{max(math.ceil(share * 10), 1) / 10}%"


def ratio(estimate: Estimate) -> str:
    count = max(digits(estimate.value, estimate.margin), 2)
    value, low, high = (
        _scaled(x, count, (("", 1.0),))[0] for x in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value}× (95% interval {low} to {high})"
