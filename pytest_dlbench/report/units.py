"""Numbers for people: with a unit, and with no more digits than the data support."""

import math

from pytest_dlbench.results.records import Estimate

# A unit's name and its size. In a table of them the largest comes first.
Unit = tuple[str, float]

_TIME_UNITS = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9))
_PREFIXES = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1.0))
_NO_UNIT = (("", 1.0),)
_MOST_DIGITS = 4
_WIDEST_MARGIN = 0.3


def digits(value: float, margin: float) -> int:
    """Significant digits, down to the first one that a relative `margin` makes uncertain."""
    if margin <= 0:
        return _MOST_DIGITS
    certain = math.floor(math.log10(value)) - math.floor(math.log10(value * margin))
    return min(max(certain + 1, 1), _MOST_DIGITS)


def time_unit(seconds: float) -> Unit:
    return _unit_for(seconds, _TIME_UNITS)


def _unit_for(value: float, units: tuple[Unit, ...]) -> Unit:
    return next(((name, size) for name, size in units if value >= size), units[-1])


def _scaled(value: float, count: int, units: tuple[Unit, ...]) -> tuple[str, str]:
    """The number, to `count` significant digits, and its unit."""
    value = float(f"{value:.{count}g}")
    unit, scale = _unit_for(value, units)
    decimals = count - 1 - math.floor(math.log10(value / scale) + 1e-9) if value else 0
    return f"{value / scale:.{max(decimals, 0)}f}", unit


def seconds(value: float, count: int = 2) -> str:
    return " ".join(_scaled(value, count, _TIME_UNITS))


def estimated_seconds(estimate: Estimate) -> str:
    return seconds(estimate.value, digits(estimate.value, estimate.margin))


def rate(value: float, count: int) -> str:
    return "".join(_scaled(value, count, _PREFIXES))


def throughput(value: float, unit: str) -> str:
    """As in "98.1 GFLOP/s" and "1.20k samples/s"."""
    number, prefix = _scaled(value, 3, _PREFIXES)
    return f"{number} {prefix}{unit}" if unit[0].isupper() else f"{number}{prefix} {unit}"


def size(value: float) -> str:
    return " ".join(_scaled(value, 2, _PREFIXES)) + "B"


def bandwidth(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


def counted(count: int, noun: str) -> str:
    """As in "1 run" and "1,200 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def margin(estimate: Estimate) -> str:
    """The margin as a percentage, rounded up so that it never claims more than was measured."""
    share = 100 * estimate.margin
    return f"±{math.ceil(share)}%" if share > 2 else f"±{max(math.ceil(share * 10), 1) / 10}%"


def ratio(estimate: Estimate) -> str:
    count = max(digits(estimate.value, estimate.margin), 2)
    value, low, high = (
        _scaled(x, count, _NO_UNIT)[0] for x in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value}× (95% interval {low} to {high})"


def times(ratio: float, count: int = 2) -> str:
    """As in "1.5×". Near 1 it takes a third digit to show a difference."""
    return f"{_scaled(ratio, max(count, 3 if 1 <= ratio < 2 else 2), _NO_UNIT)[0]}×"


def short_ratio(estimate: Estimate) -> str:
    """As in "1.52× ±3%". A wide interval is lopsided, so it gets its bounds."""
    if estimate.margin > _WIDEST_MARGIN:
        value, low, high = (
            _scaled(x, 2, _NO_UNIT)[0] for x in (estimate.value, estimate.low, estimate.high)
        )
        return f"{value}× ({low}-{high})"
    count = min(digits(estimate.value, estimate.margin), 3)
    return f"{times(estimate.value, count)} {margin(estimate)}"


def relative_error(error: float) -> str:
    """As in "1.2e-7"."""
    return f"{error:.1e}".replace("e-0", "e-") if error else "0"


def percent_change(ratio: float) -> str:
    """A ratio as a change, with enough digits that a large speed-up shows what time is left."""
    change = 100 * (ratio - 1)
    if change > 999:
        return f"{ratio:.0f}×" if ratio < 1e5 else ">10000×"
    if ratio < 1e-6:
        return "<-99.9999%"
    decimals = 1 if abs(change) < 20 else max(-1 - math.floor(math.log10(ratio)), 0)
    return f"{change:+.{decimals}f}%"
