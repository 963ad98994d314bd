"""Optimizers against their rules: the frameworks' own pass, and planted faults are caught."""

import numpy as np
import pytest
import torch

from pytest_dlbench import CheckFailed, Dim, DlbenchError, Input, Recipe, frameworks, optimizers
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.optimizer import OptimizerSubject
from pytest_dlbench.checks.training.rules import new_state
from pytest_dlbench.optimizers import AdaGrad, Adam, AdamW, RmsProp, Sgd
from pytest_dlbench.settings import Cell, TimingSettings

WEIGHTS = [Input(Dim("rows", 20), Dim("columns", 30)), Input(Dim("rows", 20))]
RULES = [Sgd(), Sgd(0.1, 0.8), Adam(), AdamW(weight_decay=0.1), AdaGrad(initial=0.1), RmsProp()]


def run(how, reference=None, framework="torch", seed=0, timed=False, rival=None, precision="fp32"):
    pytest.importorskip(framework)
    cell, timing = Cell(framework, "cpu", precision, "train"), TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load(framework), cell, ["train"], seed, timing, timed)
    subject = OptimizerSubject(Recipe(how, reference=reference), WEIGHTS, rival)
    return run_benchmark(subject, settings)


def adam(fault):
    class Mine(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.steps = 0

        @torch.no_grad()
        def step(self):
            self.steps += 1
            decay = {"second moment at beta1": 0.9, "beta2 of 0.99": 0.99}.get(fault, 0.999)
            corrects = fault != "no bias correction" and (fault != "late" or self.steps < 30)
            for w in self.param_groups[0]["params"][: 1 if fault == "skips a tensor" else None]:
                zeros = {"m": torch.zeros_like(w), "v": torch.zeros_like(w)}
                m, v = self.state.setdefault(w, zeros).values()
                m.lerp_(w.grad, 0.1)
                v.lerp_(w.grad**2, 1 - decay)
                first, second = (1 - b**self.steps if corrects else 1 for b in (0.9, decay))
                inside = fault == "epsilon inside"
                root = (v / second + 1e-8 * inside).sqrt() + 1e-8 * (not inside)
                w -= 0.001 * m / first / root + 1e-5 * w * (fault == "weight decay")
                if fault == "zeroes gradients":
                    w.grad.zero_()

    return Mine


def test_the_rules_give_the_papers_first_steps():
    def steps(rule):
        weight, state = 1.0, new_state()
        for state["step"], gradient in enumerate([2.0, -1.0], 1):
            weight = rule(weight, gradient, state)
        return weight

    assert steps(Sgd(0.1, 0.5)) == pytest.approx(1 - 0.2 - 0.0)
    assert steps(AdaGrad(0.1)) == pytest.approx(1 - 0.1 + 0.1 / 5**0.5)
    assert steps(RmsProp(0.1, decay=0.5)) == pytest.approx(1 - 0.2 / 2**0.5 + 0.1 / 1.5**0.5)
    second = (0.08 / 0.19) / (0.004996 / 0.001999) ** 0.5
    assert steps(Adam(0.1)) == pytest.approx(0.9 - 0.1 * second)
    assert steps(AdamW(0.1, weight_decay=0.5)) == pytest.approx(0.85 * 0.95 - 0.1 * second)


@pytest.mark.parametrize("rule", RULES, ids=optimizers.name_of)
@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_each_frameworks_own_follows_the_rule(framework, rule):
    result = run(rule, framework=framework)
    assert (result.check.examples, result.parameters) == (6, 620)
    assert result.check.worst_error < 1e-4


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "fault",
    [
        "second moment at beta1",
        "no bias correction",
        "beta2 of 0.99",
        "late",
        "skips a tensor",
        "weight decay",
        "epsilon inside",
    ],
)
def test_a_planted_fault_in_adam_is_caught(fault, seed):
    assert run(adam(None), Adam(), seed=seed).check
    with pytest.raises(
        CheckFailed, match=r"the update of tensor \d in step \d+ is wrong"
    ) as caught:
        run(adam(fault), Adam(), seed=seed)
    assert ("epsilon_at='square'" in str(caught.value)) == (fault == "epsilon inside")


def test_a_wrong_optimizer_is_caught_in_tensorflow_and_jax():
    keras, optax = pytest.importorskip("keras"), pytest.importorskip("optax")
    assert run(keras.optimizers.Adam, Adam(epsilon=1e-7), "tensorflow").check
    assert run(optax.adam(0.001), Adam(), "jax").check
    for framework, how in (
        ("tensorflow", lambda: keras.optimizers.Adam(beta_2=0.9, epsilon=1e-8)),
        ("jax", optax.adam(0.001, b2=0.9)),
    ):
        with pytest.raises(CheckFailed, match="in step 2 is wrong"):
            run(how, Adam(), framework)


def test_sgd_passes_in_bf16_and_a_wrong_rate_does_not():
    assert run(Sgd(0.1, 0.5), precision="bf16").check
    with pytest.raises(CheckFailed):
        run(Sgd(0.13, 0.5), Sgd(0.1, 0.5), precision="bf16")


def test_one_with_no_rule_is_not_timed():
    with pytest.raises(CheckFailed, match="has no update rule"):
        run(adam(None))


def test_a_rival_must_follow_the_same_rule():
    assert run(adam(None), Adam(), timed=True, rival=Adam()).timing.rival.speedup.value > 0
    with pytest.raises(CheckFailed, match="The rival does not compute the same thing"):
        run(adam(None), Adam(), timed=True, rival=Adam(beta1=0.8))


def test_gradients_that_a_step_zeroes_are_put_back_for_every_timed_call():
    seen = []

    class Spy(adam("zeroes gradients")):
        def step(self):
            seen.append(self.param_groups[0]["params"][0].grad.count_nonzero() > 0)
            super().step()

    timing = run(Spy, Adam(), timed=True).timing
    assert all(seen[-len(timing.samples) - 2 :])


def test_one_that_stops_working_while_it_is_timed_is_caught():
    class Tires(torch.optim.SGD):
        steps = 0

        def step(self):
            self.steps += 1
            if self.steps < 5 or self.param_groups[0]["params"][0].shape != (20, 30):
                super().step()

    with pytest.raises(CheckFailed, match=r"no longer updated .*after timing"):
        run(lambda parameters: Tires(parameters, 0.01), Sgd(), timed=True, seed=1)


def test_a_rule_that_gives_nonsense_cannot_vouch():
    with pytest.raises(CheckFailed, match="cannot vouch"):
        run(Sgd(), lambda weight, gradient, state: weight * np.nan)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Adam(0),
        lambda: Adam(beta2=1),
        lambda: Adam(epsilon_at="inside"),
        lambda: Recipe(Adam),
        lambda: Recipe(0.01),
        lambda: Recipe(Sgd(), reference=Sgd),
        lambda: run(torch.optim.Adam([torch.zeros(1)]), Adam()),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(DlbenchError):
        make()
