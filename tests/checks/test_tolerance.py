"""Each of the three errors finds its own kind of fault, within the limits that the manual gives."""

import math

import numpy as np
import pytest

from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tolerance import Errors

# Longer than one chunk, and not a whole number of them.
TRUTH = np.random.default_rng(0).standard_normal(100_003)


def errors_of(got):
    return tolerance.measure(got, TRUTH, tolerance.rms(TRUTH))


def limits(precision):
    return tolerance.allowance(FORMATS[precision].floor, noise=Errors())


@pytest.mark.parametrize(
    ("precision", "percentages"),
    [("fp32", (0.012, 0.0046, 0.0031)), ("fp16", (0.78, 0.29, 0.2)), ("bf16", (6.3, 2.3, 1.6))],
)
def test_the_floors_are_those_of_the_manual(precision, percentages):
    allowed = limits(precision)
    found = [100 * allowed.worst, 100 * allowed.l2, 100 * allowed.bias]
    assert found == pytest.approx(percentages, rel=0.03)


def test_rounding_passes_at_its_own_precision_only():
    errors = errors_of(TRUTH.astype(np.float16))
    assert errors.excess(limits("fp16")) < 1 < errors.excess(limits("fp32"))


def test_a_wrong_factor_below_the_l2_limit_shows_as_bias():
    errors = errors_of(TRUTH * 1.02)
    assert errors.l2 < limits("bf16").l2
    assert errors.describe(limits("bf16")) == "off by 2%, allowed 1.6%"


def test_one_wrong_element_in_the_last_chunk_shows_as_the_worst():
    got = TRUTH.copy()
    got[-1] += 1
    errors = errors_of(got)
    assert errors.excess(limits("bf16")) > 1
    assert "in its worst element" in errors.describe(limits("bf16"))


def test_a_nan_is_infinitely_wrong():
    got = TRUTH.copy()
    got[0] = np.nan
    assert errors_of(got).excess(limits("bf16")) == math.inf


def test_the_size_of_a_half_precision_tensor_does_not_overflow():
    assert tolerance.rms(np.full(100_003, 60_000, np.float16)) == 60_000
