"""The power of a check: the smallest relative error in a gradient that would have failed it."""

import math
from collections.abc import Mapping

from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.kernel import sharpening
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS

# Finite differences allow four floors along a random direction, and one more along the gradient.
_FLOORS_OF_DIFFERENCES = 5


def needed(precision: str, declared: float) -> float:
    """The worst power that passes. A coarse format or a `declared` tolerance rules out `BLUNT`."""
    floor = max(FORMATS[precision].floor, declared)
    return min(max(BLUNT, _FLOORS_OF_DIFFERENCES * floor), 1.0)


def is_too_blunt(power: float, needed: float, size: float, precision: str) -> bool:
    """A gradient of a `size` that underflows has few digits in any code, and needs only some."""
    underflows = size < tolerance.least_scale(precision)
    return power >= 1 or (power > needed and not underflows)


def by_source(expected: Expectation, by_differences: Mapping[str, float]) -> dict[str, float]:
    """The power of one passed example. Gradients that are known to be zero are left out.

    `by_differences` is the power of the finite differences, for the sources that they covered.
    """
    expected.widen_fully()
    # Gradients that are the kernel's own prove nothing until finite differences confirm them.
    unconfirmed = math.inf if expected.oracle.differenced else 0.0
    power = {}
    for name, source in expected.gradient_sources.items():
        of_truth = by_differences.get(source, unconfirmed)
        if not expected.vanishes(name):
            power[source] = max(_of_comparison(expected, name), of_truth)
        elif of_truth == math.inf and expected.truth[name].size:
            # There is nothing to take a percentage of, but it has to be known to vanish.
            power[source] = math.inf
    return power


def _of_comparison(expected: Expectation, name: str) -> float:
    """The power of the comparison by elements, or 0 if the kernel was compared with itself."""
    oracle = expected.oracle
    if oracle.differenced and oracle.gradients.dtype == expected.case.cell.dtype:
        return 0.0
    allowed = expected.allowed(name).at_most(sharpening.cap(expected, name))
    return tolerance.power(allowed, expected.scale(name) / expected.sizes[name])
