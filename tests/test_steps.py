"""Steps and creep in a series, and the search for a commit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_dlbench.regression import bisection, steps

NOISE = np.random.default_rng(0).lognormal(0, 0.015, 60)
RUNS = np.arange(60)


def test_steps_are_placed_and_sized():
    found = steps.find(NOISE * np.where(RUNS >= 20, 1.1, 1) * np.where(RUNS >= 45, 0.5, 1))
    assert [step.at for step in found.steps] == [20, 45]
    assert [step.ratio for step in found.steps] == pytest.approx([1.1, 0.5], rel=0.02)
    assert (found.creep, found.last) == (None, None)


@pytest.mark.parametrize("slow", [[], [30], [30, 31], [0, 1], [57, 58]])
def test_slow_runs_are_no_step(slow):
    assert steps.find(NOISE * np.where(np.isin(RUNS, slow), 1.6, 1)) == steps.Changes([])


def test_creep_is_flagged_though_no_step_passes_the_limit():
    for times in NOISE * 1.003**RUNS, NOISE * 1.03 ** (RUNS // 10):
        found = steps.find(times)
        assert (found.steps, found.creep) == ([], pytest.approx(1.18, abs=0.03))


def test_the_newest_run_is_shown_and_not_called_a_step():
    assert steps.find([*NOISE, 1.3]) == steps.Changes([], last=pytest.approx(1.3, rel=0.02))
    assert [steps.find(times).last for times in ([1], [1, 1.2], [1, 2])] == [None, None, 2]


def test_a_series_with_no_noise_at_all():
    assert steps.find([1.0] * 20) == steps.Changes([])
    assert steps.find([1.0] * 5 + [2.0] * 5).steps == [steps.Step(5, 2.0)]


@settings(derandomize=True, database=None, max_examples=60)
@given(first=st.integers(1, 16), broken=st.sets(st.integers(1, 15), max_size=4))
def test_bisection_ends_on_the_first_slow_commit_or_on_all_that_may_be(first, broken):
    asked = []

    def ratio_at(commit):
        asked.append(commit)
        return None if commit in broken else 1.12 if commit >= first else 1.03

    found = bisection.search(range(17), 1.15, ratio_at)
    assert first in found
    assert set(found[:-1]) <= broken
    assert len(set(asked)) == len(asked) <= 4 + 2 * len(broken)
