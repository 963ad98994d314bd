"""Ranking on made-up times, and whole contests between real workers."""

import random

import pytest

from pytest_dlbench.compare import ranking
from pytest_dlbench.timing.disturbance import SchedulerWaitMeter


def test_drift_cancels_and_what_cannot_be_told_apart_is_a_tie():
    rng = random.Random(0)
    drift = [rng.uniform(1, 2) for _ in range(16)]
    costs = {"slow": 2.0, "fast": 1.0, "close": 1.02, "middling": 1.1}
    series = {name: [cost * d * rng.gauss(1, 0.01) for d in drift] for name, cost in costs.items()}
    found = ranking.standings("contest", series)
    places = {name: (standing.rank, standing.tied) for name, standing in found.items()}
    assert places == {
        "fast": (1, True),
        "close": (1, True),
        "middling": (3, False),
        "slow": (4, False),
    }
    assert found["slow"].ratio.low < 2 < found["slow"].ratio.high < 2.1


def test_jax_and_torch_are_checked_then_ranked_and_an_unfair_contest_is_refused(
    project, monkeypatch
):
    pytest.importorskip("jax")
    source = """
        from pytest_dlbench import zoo

        pytestmark = pytest.mark.dlbench(
            frameworks=["torch", "jax"], modes=["eager", "jit"], phases="forward", contest=True
        )

        def test_fair(dlbench):
            dlbench(zoo.Dense(4, 4), Input(2, 4))

        def test_unfair(dlbench, dl_framework):
            dlbench(zoo.Relu(), Input(8 if dl_framework == "jax" else 4))

        def test_one_fails(dlbench, dl_mode):
            dlbench(zoo.Relu(), Input(4), reference=abs if dl_mode == "jit" else None)
    """
    # Other tests run beside this one, and a disturbed contest is not ranked.
    project.pytester.makeconftest(
        "from pytest_dlbench.timing.disturbance import SchedulerWaitMeter\n"
        "SchedulerWaitMeter.contended = lambda self: False"
    )
    monkeypatch.setattr(SchedulerWaitMeter, "contended", SchedulerWaitMeter.contended)
    outcome = project.run(source)
    outcome.assert_outcomes(passed=5, failed=4)
    outcome.stdout.fnmatch_lines(["The contest is not fair: * differ in input shapes*"])
    outcome.stdout.re_match_lines([r"test_fair cpu fp32 forward: (.* is fastest|a tie between .*)"])
    fair = [result for name, result in project.results.items() if name.startswith("test_fair")]
    assert [result["identity"]["mode"] for result in fair] == ["eager", "eager", "jit"]
    assert min(result["standing"]["rank"] for result in fair) == 1
    assert len({result["timing"]["conditions"]["threads"] for result in fair}) == 1
    assert all(result["check"] for result in fair)


def test_jax_and_torch_are_not_ranked_when_disturbed_or_with_other_recipes(project, monkeypatch):
    pytest.importorskip("jax")
    source = """
        from pytest_dlbench import Recipe, optimizers, zoo

        pytestmark = pytest.mark.dlbench(frameworks=["torch", "jax"], phases="train", contest=True)

        def test_disturbed(dlbench):
            dlbench(zoo.Chain(zoo.Dense(4, 4)), Input(2, 4))

        def test_recipes(dlbench, dl_framework):
            recipe = Recipe(optimizers.Sgd(momentum=0.5 * (dl_framework == "jax")))
            dlbench(zoo.Chain(zoo.Dense(4, 4)), Input(2, 4), recipe=recipe)
    """
    for name in ("contended", "waited"):
        monkeypatch.setattr(SchedulerWaitMeter, name, getattr(SchedulerWaitMeter, name))
    project.pytester.makeconftest(
        "from pytest_dlbench.timing.disturbance import SchedulerWaitMeter\n"
        "SchedulerWaitMeter.contended = SchedulerWaitMeter.waited = lambda self: True"
    )
    outcome = project.run(source)
    outcome.assert_outcomes(passed=2, failed=2)
    outcome.stdout.fnmatch_lines(["*differ in recipe*", "Not ranked: other processes disturbed*"])
    assert [result["standing"] for result in project.results.values()] == [None, None]


def test_jax_and_torch_are_ranked_though_a_plugin_runs_one_of_them_again(project, monkeypatch):
    pytest.importorskip("jax")
    source = """
        from pytest_dlbench import zoo

        attempts = []

        @pytest.mark.flaky(reruns=1)
        @pytest.mark.dlbench(frameworks=["torch", "jax"], phases="forward", contest=True)
        def test_it(dlbench, dl_framework):
            dlbench(zoo.Relu(), Input(4))
            attempts.append(1)
            assert dl_framework == "jax" or len(attempts) > 1
    """
    monkeypatch.setattr(SchedulerWaitMeter, "contended", SchedulerWaitMeter.contended)
    project.pytester.makeconftest(
        "from pytest_dlbench.timing.disturbance import SchedulerWaitMeter\n"
        "SchedulerWaitMeter.contended = lambda self: False"
    )
    project.run(source).assert_outcomes(passed=2)
    assert [bool(result["standing"]) for result in project.results.values()] == [True, True]
