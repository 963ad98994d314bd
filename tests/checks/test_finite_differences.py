"""Central, one-sided and second differences, on functions whose slopes are known."""

import math

import numpy as np
import pytest

from pytest_dlbench.checks import finite_differences
from pytest_dlbench.checks.finite_differences import Differences

POINT = np.array([-1.0, 0.0, 1.0])
STEP = 2**-10


def relu_at(step):
    return {"output": np.maximum(POINT + step, 0), "positive": POINT + step > 0}


def test_the_central_slope_is_the_derivative():
    slope = finite_differences.central_slope(lambda step: math.sin(1 + step), 1e-6)
    assert slope == pytest.approx(math.cos(1), rel=1e-9)


def test_at_a_kink_the_central_difference_is_the_mean_of_the_two_sides():
    differences = Differences.of(relu_at, STEP)
    assert list(differences.central("output") / (2 * STEP)) == [0, 0.5, 1]
    above, below = differences.one_sided({"output": relu_at(0)["output"]})
    assert list(above["output"] / STEP) == [0, 1, 1]
    assert list(below["output"] / -STEP) == [0, 0, 1]


def test_the_second_difference_shows_only_the_kink_even_in_booleans():
    differences = Differences.of(relu_at, STEP)
    for name, centre in relu_at(0).items():
        assert list(differences.second(name, centre) != 0) == [False, True, False]


def test_a_side_that_the_function_refuses_gives_no_difference():
    differences = Differences(relu_at(STEP), {})
    assert not differences.has("output")
    assert [list(side) for side in differences.one_sided({"output": POINT})] == [["output"], []]


@pytest.mark.parametrize(("size", "scale"), [(0, 2**-6), (0.25, 0.25), (300, 1)])
def test_a_step_follows_a_tensor_s_size_within_limits(size, scale):
    assert finite_differences.step_scale(np.full(4, size)) == scale
