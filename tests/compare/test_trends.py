"""Steps and creep in a series."""

import numpy as np
import pytest

from pytest_dlbench.compare import trends

NOISE = np.random.default_rng(0).lognormal(0, 0.015, 60)
RUNS = np.arange(60)


def test_steps_are_placed_and_sized():
    found = trends.find(NOISE * np.where(RUNS >= 20, 1.1, 1) * np.where(RUNS >= 45, 0.5, 1))
    assert [step.at for step in found.steps] == [20, 45]
    assert [step.ratio for step in found.steps] == pytest.approx([1.1, 0.5], rel=0.02)
    assert (found.creep, found.recent) == (None, None)


@pytest.mark.parametrize("slow", [[], [30], [30, 31], [0, 1], [57, 58]])
def test_slow_runs_are_no_step(slow):
    assert trends.find(NOISE * np.where(np.isin(RUNS, slow), 1.6, 1)) == trends.Trend([])


def test_creep_is_flagged_though_no_step_passes_the_limit():
    for times in NOISE * 1.003**RUNS, NOISE * 1.03 ** (RUNS // 10):
        found = trends.find(times)
        assert (found.steps, found.creep.ratio) == ([], pytest.approx(1.18, abs=0.03))


def test_the_newest_run_is_shown_and_not_called_a_step():
    for newest in [1.3], [1.3, 1.3]:
        expected = trends.LevelStep(60, pytest.approx(1.3, rel=0.02))
        assert trends.find([*NOISE, *newest]) == trends.Trend([], recent=expected)
    found = [trends.find(times).recent for times in ([1], [1, 1.2], [1, 2], 1.01**RUNS)]
    assert found == [None, None, trends.LevelStep(1, 2), None]


def test_a_series_with_no_noise_at_all():
    assert trends.find([1.0] * 20) == trends.Trend([])
    assert trends.find([1.0] * 5 + [2.0] * 5).steps == [trends.LevelStep(5, 2.0)]


@pytest.mark.parametrize("start", [0, 25, 49])
def test_a_ramp_between_two_levels_is_reported_whole(start):
    found = trends.find(NOISE * 1.027 ** np.clip(RUNS - start, 0, 10))
    ratios = [change.ratio for change in (*found.steps, found.creep) if change]
    assert np.prod(ratios) == pytest.approx(1.3, abs=0.06)


def test_two_fast_runs_at_either_end_hide_no_step():
    for runs, at in ([1] * 15 + [2] * 13 + [1] * 2, 15), ([1] * 2 + [2] * 28, 2):
        assert trends.find(NOISE[:30] * runs).steps == [
            trends.LevelStep(at, pytest.approx(2, rel=0.03))
        ]
