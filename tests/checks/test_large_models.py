"""The check of a model that is too large to copy, on small ones with the thresholds lowered."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from pytest_dlbench import CheckFailed, Dim, Input, check, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks import thresholds
from pytest_dlbench.checks.sketches import Sketch
from pytest_dlbench.frameworks.torch import large_weights
from pytest_dlbench.settings import Cell, TimingSettings

TOKENS = Input(Dim("batch", 2), Dim("seq", 6), integers=96)


@pytest.fixture(autouse=True)
def _everything_is_large(monkeypatch):
    monkeypatch.setattr(thresholds, "LARGE_MODEL", 0)
    monkeypatch.setattr(thresholds, "LARGE_WEIGHT", 256)


class Altered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, change):
        ctx.change = change
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient.clone()), None


class Faulty(nn.Linear):
    def __init__(self, change):
        super().__init__(32, 32)
        self.change = change

    def forward(self, x):
        return nn.functional.linear(x, Altered.apply(self.weight, self.change), self.bias)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 32, 32) / 12)

    def forward(self, x):
        return sum((x @ self.weight[index]).tanh() for index in range(4))


class Tied(nn.Module):
    def __init__(self, middle=None, **embedding):
        torch.manual_seed(0)
        super().__init__()
        self.embedding = nn.Embedding(96, 32, **embedding)
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(7))
        self.layers[3] = middle or self.layers[3]

    def forward(self, tokens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return x.to(self.embedding.weight.dtype) @ self.embedding.weight.T


def too_large(gradient):
    return gradient * 1.05


def no_last_row(gradient):
    gradient[-1] = 0
    return gradient


def no_last_column(gradient):
    gradient[:, -1] = 0
    return gradient


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("held_as", [torch.float32, torch.bfloat16])
def test_a_correct_model_passes_and_is_left_as_found(precision, held_as):
    model = Tied(Experts()).to(held_as)
    before = copy.deepcopy(model.state_dict())
    passed = check(model, TOKENS, precision=precision, seed=1)
    assert passed.power < 0.05
    assert "the gradients of 8 large weights were compared as sketches" in passed.notes
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("change", [too_large, no_last_row, no_last_column])
@pytest.mark.parametrize("only", [None, torch.bfloat16])
def test_a_wrong_gradient_of_a_large_weight_is_caught_and_named(change, only):
    model = Tied(Faulty(lambda g: change(g) if only in (None, g.dtype) else g))
    with pytest.raises(CheckFailed, match=r"backward pass of layer layers\.3 ") as caught:
        check(model, TOKENS, precision="bf16", seed=1)
    assert "Worst element" not in str(caught.value)


def test_a_reference_module_is_given_the_same_weights_and_shows_a_wrong_formula():
    reference = Tied(nn.Sequential(nn.Linear(32, 32)))
    assert check(Tied(), TOKENS, reference=reference, seed=1).power < 0.01
    reference.layers[3].append(nn.ReLU())
    with pytest.raises(CheckFailed, match="against the reference"):
        check(Tied(), TOKENS, reference=reference, seed=1)


def test_what_a_layer_writes_to_its_weight_lasts_for_the_pass_and_no_longer():
    model = Tied(max_norm=1.0)
    before = model.embedding.weight.clone()
    assert before.norm(dim=1).min() > 1
    assert check(model, TOKENS, gradients=False, seed=1).worst_error < 1e-5
    assert torch.equal(model.embedding.weight, before)


def test_a_layer_may_give_its_weight_another_storage():
    def clamp(layer, _):
        layer.weight.data = layer.weight.data.clamp(-100, 100)

    model = Tied()
    model.layers[3].register_forward_pre_hook(clamp)
    assert check(model, TOKENS, seed=1).power < 0.01


@pytest.mark.parametrize("phase", ["forward", "backward", "train"])
def test_no_phase_changes_the_user_s_weights(phase):
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    calls = itertools.count(1)

    def now_and_then(layer, _):
        if next(calls) % 20 == 0:
            layer.weight.data[0, 0] += 1e-7

    model.layers[3].register_forward_pre_hook(now_and_then)
    cell = Cell("torch", "cpu", "fp32", phase)
    timing = TimingSettings(max_time=0.02)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, [phase], 1, timing)
    call = Call(model, [TOKENS], rival=lambda tokens: model(tokens) + 0)
    result = run(CallSubject(call), settings)
    assert result.timing.rival is not None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_one_expert_is_widened_at_a_time(monkeypatch):
    made = []
    fill = large_weights.fill

    def recorded(target, values, start):
        made.append((target.ndim, len(target)))
        return fill(target, values, start)

    monkeypatch.setattr(large_weights, "fill", recorded)
    check(Tied(Experts()), TOKENS, seed=1)
    assert {entries for ndim, entries in made if ndim == 3} == {1}


def test_a_kernel_s_check_compares_every_element_of_a_weight_s_gradient():
    def one_element(gradient):
        gradient[5, 7] += 0.5 * gradient.std()
        return gradient

    with pytest.raises(CheckFailed, match=r"\[5, 7\] of shape \[32, 32\]"):
        check(Faulty(one_element), Input(8, 32), reference=nn.Linear(32, 32), seed=1)


@pytest.mark.parametrize("shape", [(40, 24), (6, 5, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_step_along_a_sketch_has_the_slope_that_the_sketch_predicts(shape, dtype):
    torch.manual_seed(0)
    gradient = torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))
    sketch = Sketch("weight", shape)
    reduced = sketch.of(frameworks.load("torch"), gradient)
    step = np.random.default_rng(0).standard_normal(sketch.size)
    direction = sketch.moved(np.zeros(shape), step)
    assert np.vdot(direction, gradient.numpy()) == pytest.approx(np.vdot(step, reduced))
    assert reduced.std() == pytest.approx(1, rel=0.2)
