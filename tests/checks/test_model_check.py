"""The check of deep networks: planted faults are caught and named, and correct models pass."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_dlbench import CheckFailed, Dim, Input, check, frameworks, zoo
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.checks.model import checker
from pytest_dlbench.settings import Cell, TimingSettings

IMAGES = Input(Dim("batch", 4), 8, 6, 6)
WORDS = Input(Dim("batch", 3), 5, 16)


class Scaled(torch.autograd.Function):
    """Multiplies the gradient by 1.05, in these dtypes."""

    @staticmethod
    def forward(ctx, x, dtypes):
        ctx.wrong = not dtypes or x.dtype in dtypes
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * (1.05 if ctx.wrong else 1), None


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.glue = lambda y: y

    def forward(self, x):
        return F.relu(x + self.glue(self.norm(self.conv(x))))


def network(*more):
    torch.manual_seed(0)
    return nn.Sequential(*(Block() for _ in range(8)), *more, nn.Flatten(), nn.Linear(288, 10))


def plant(model, where, dtypes):
    conv = model[5].conv

    def wrong(x):
        return Scaled.apply(x, dtypes)

    if where == "input":
        conv.forward = lambda x: F.conv2d(wrong(x), conv.weight, conv.bias, padding=1)
    elif where == "weight":
        conv.forward = lambda x: F.conv2d(x, wrong(conv.weight), conv.bias, padding=1)
    else:
        model[5].glue = wrong
    return model


@pytest.mark.parametrize(
    ("precision", "dtypes"),
    [("fp32", ()), ("bf16", ()), ("fp32", (torch.float32,)), ("bf16", (torch.bfloat16,))],
    ids=["fp32-always", "bf16-always", "fp32-alone", "bf16-alone"],
)
@pytest.mark.parametrize(
    ("where", "named"),
    [("input", "5.conv (Conv2d)"), ("weight", "5.conv (Conv2d)"), ("glue", "5 (Block)")],
)
def test_a_backward_pass_that_is_5_percent_off_is_named(precision, dtypes, where, named):
    with pytest.raises(CheckFailed) as caught:
        check(plant(network(), where, dtypes), IMAGES, precision=precision, seed=0)
    assert f"the backward pass of layer {named} is wrong" in str(caught.value)
    assert "Not timed" in str(caught.value)


@pytest.mark.parametrize(
    "applies", [lambda y: y.dtype == torch.float32, lambda y: not y.requires_grad]
)
def test_a_forward_pass_that_differs_in_the_timed_precision_or_mode_is_named(applies):
    model = network()
    model[3].glue = lambda y: y * 1.01 if applies(y) else y
    with pytest.raises(CheckFailed, match=r"forward pass of layer 3 \(Block\) is wrong"):
        check(model, IMAGES, seed=0)


def test_a_missing_gradient_is_caught():
    model = network()
    conv = model[2].conv
    conv.forward = lambda x: F.conv2d(x, conv.weight.detach(), conv.bias, padding=1)
    with pytest.raises(CheckFailed, match=r"layer 2\.conv"):
        check(model, IMAGES, seed=0)


def test_a_reference_sees_a_wrong_formula_that_has_a_matching_gradient():
    model = network()
    reference = copy.deepcopy(model)
    check(model, IMAGES, reference=reference, seed=0)
    model[4].glue = torch.tanh
    with pytest.raises(CheckFailed, match="against the reference"):
        check(model, IMAGES, reference=reference, seed=0)


def test_a_fault_that_needs_the_timed_batch_is_caught_though_layers_get_a_smaller_one(monkeypatch):
    monkeypatch.setattr(checker, "_MOST_ACTIVATIONS", 1000)
    model, images = network(), Input(Dim("batch", 32), 8, 6, 6)
    assert "layers were checked at batch=2" in check(model, images, seed=0).notes
    model[3].glue = lambda y: y * 1.01 if len(y) > 16 and y.dtype == torch.float32 else y
    with pytest.raises(CheckFailed, match="batch=32"):
        check(model, images, seed=0)


class UpcastNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return self.weight * (x.float() * x.float().square().mean(-1, True).rsqrt()).to(x.dtype)


class Awkward(nn.Module):
    """Shared weights, a layer called twice, checkpoints, an unused layer and several outputs."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))
        self.layers[1].weight = self.layers[0].weight
        self.norm = UpcastNorm()

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = x + checkpoint(lambda x, f=layer: F.gelu(f(self.norm(x))), x, use_reentrant=False)
        return {"states": x, "best": x.argmax(-1)}


def zero_head():
    model = network()
    nn.init.zeros_(model[-1].weight)
    return model


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


CORRECT = {
    "plain": (network, IMAGES),
    "dropout": (
        lambda: network(nn.Dropout(), nn.ReLU(inplace=True), nn.MaxPool2d(3, 1, 1)),
        IMAGES,
    ),
    "zero_head": (zero_head, IMAGES),
    "transformer": (transformer, WORDS),
    "awkward": (Awkward, WORDS),
}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "autocast"])
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_passes(name, precision):
    torch.manual_seed(1)
    make, data = CORRECT[name]
    found = check(make(), data, precision=precision, seed=0)
    assert "each layer" in found.against
    assert found.power < 0.25


class RoundsItsInput(nn.Sequential):
    def forward(self, x):
        return super().forward(x + (torch.from_numpy(x.detach().numpy().astype("f")) - x).detach())


@pytest.mark.parametrize("seed", range(8))
def test_a_model_that_rounds_inside_passes_unless_it_is_wrong(seed):
    torch.manual_seed(seed)
    model = RoundsItsInput(*(m for _ in range(8) for m in (nn.Linear(16, 16), nn.Tanh())))
    assert check(model, WORDS, seed=seed).power < 0.05
    model[8].register_forward_pre_hook(lambda _, inputs: Scaled.apply(*inputs, ()))
    with pytest.raises(CheckFailed, match="backward pass"):
        check(model, WORDS, seed=seed)


def test_a_keras_sequential_takes_float64_whole():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    adapter = frameworks.load("tensorflow")
    adapter.modules({"": model}).prepare("fp64", False, 0)
    assert float(model(np.array([[1 + 2**-40]]))[0, 0]) == 1 + 2**-40


def test_tensorflow_names_the_layer():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    wrong = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * 1.05))
    layers = [keras.layers.Dense(16, "relu") for _ in range(8)]
    model = keras.Sequential([keras.Input((5, 16)), *layers, keras.layers.Dropout(0.5)])
    check(model, WORDS, seed=0)
    layers.insert(4, keras.layers.Lambda(wrong, name="planted"))
    with pytest.raises(CheckFailed, match=r"backward pass of layer planted \(Lambda\)"):
        check(keras.Sequential([keras.Input((5, 16)), *layers]), WORDS, seed=0)


def test_jax_names_the_layer():
    jax = pytest.importorskip("jax")
    described = zoo.Chain(*[zoo.Dense(16, 16, 2.0)] * 8)
    model = frameworks.load("jax").build(described, [(3, 5, 16)]).fn
    wrong = jax.custom_vjp(lambda x: x)
    wrong.defvjp(lambda x: (x, None), lambda _, upstream: (upstream * 1.05,))
    right = model.children["4"]._run
    model.children["4"]._run = lambda module, x: right(module, wrong(x))
    with pytest.raises(CheckFailed, match=r"backward pass of layer 4 \(Dense\)"):
        check(model, WORDS, seed=0)


def run(model, phase, mode=None, data=IMAGES):
    cell, timing = Cell("torch", "cpu", "fp32", phase, mode), TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, [phase], 0, timing)
    return run_benchmark(CallSubject(Call(model, [data])), settings)


@pytest.mark.parametrize("phase", ["backward", "train"])
def test_a_compiler_that_gets_a_gradient_wrong_is_caught(monkeypatch, phase):
    monkeypatch.setattr(torch, "compile", lambda fn, **_: lambda x: Scaled.apply(fn(x), ()))
    with pytest.raises(CheckFailed, match=r"(gradient|update) of .* is wrong"):
        run(network(), phase, "compile")


@pytest.mark.parametrize("wrong", [{"lr": 0.011}, {"momentum": 0.0}, {"lr": 0.0}])
def test_a_step_that_does_not_follow_the_recipe_is_caught(monkeypatch, wrong):
    sgd, right = torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}
    monkeypatch.setattr(torch.optim, "SGD", lambda weights, *_: sgd(weights, **right | wrong))
    with pytest.raises(CheckFailed, match=r"update of parameter .* is wrong"):
        run(network(), "train")


def test_training_leaves_the_users_model_as_it_was():
    model = network()
    before = copy.deepcopy(model.state_dict())
    result = run(model, "train")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert result.flops == 3 * 2 * 4 * (8 * 36 * 8 * 72 + 2880)


def test_a_step_with_dropout_and_gradients_that_cancel_passes():
    model = network(nn.Dropout())
    for block in model[:8]:
        nn.init.zeros_(block.conv.bias)
    assert run(model, "train").check.power < 0.01


def test_a_compiler_with_random_numbers_of_its_own_is_not_called_wrong(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda fn, **_: lambda x: (torch.rand(1), fn(x))[1])
    with pytest.raises(CheckFailed, match=r"cannot vouch.* other random numbers"):
        run(network(nn.Dropout()), "backward", "compile")


@pytest.mark.parametrize("with_reference", [False, True])
def test_a_fault_in_the_last_rows_of_the_timed_batch_is_caught(with_reference):
    model, tail = network(), (torch.arange(16) < 8)[:, None, None, None]
    reference = copy.deepcopy(model) if with_reference else None
    model[4].glue = lambda y: torch.where(tail[: len(y)], y, 0 if with_reference else y.detach())
    with pytest.raises(CheckFailed, match="batch=16"):
        check(model, Input(Dim("batch", 16), 8, 6, 6), reference=reference, seed=0)


def test_frozen_weights_are_not_counted_and_leave_the_backward_work_unknown():
    model = network()
    model[:8].requires_grad_(False)
    result = run(model, "train")
    assert (result.parameters, result.flops, result.timing.flops_per_second) == (2890, None, None)


def test_tensorflow_leaves_a_frozen_layer_alone():
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((5, 16)), *(keras.layers.Dense(16) for _ in range(8))])
    for layer in model.layers[:-1]:
        layer.trainable = False
    assert check(model, WORDS, seed=0).gradients == [
        "input 0",
        "parameter kernel#8",
        "parameter bias#8",
    ]


def test_samples_are_counted_along_the_batch_wherever_it_is():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(8)))
    timing = run(model, "forward", data=Input(20, Dim("batch", 3), 4)).timing
    assert timing.items_per_second * timing.median.value == pytest.approx(3)


def test_a_models_rival_has_to_compute_the_same_from_the_same_weights():
    cell, timing = Cell("torch", "cpu", "fp32", "backward"), TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, ["backward"], 0, timing)
    ours, rival = network(), network()
    nn.init.normal_(rival[0].conv.weight)
    assert (
        run_benchmark(CallSubject(Call(ours, [IMAGES], rival=rival)), settings).timing.rival.name
        == "Sequential"
    )
    rival[3].glue = torch.tanh
    with pytest.raises(CheckFailed, match="The rival does not compute the same thing"):
        run_benchmark(CallSubject(Call(ours, [IMAGES], rival=rival)), settings)


def test_a_model_s_integer_outputs_are_compared_with_the_reference():
    body = torch.nn.Sequential(*(torch.nn.Linear(6, 6) for _ in range(7)))
    options = {"reference": lambda x: body(x).argmax(-1), "gradients": False, "seed": 0}
    check(lambda x: body(x).max(-1).indices, Input(Dim("batch", 8), 6), **options)
    with pytest.raises(CheckFailed, match=r"output is wrong .* elements differ"):
        check(lambda x: body(x).argmin(-1), Input(Dim("batch", 8), 6), **options)


class NearTie(nn.Module):
    """Doubles a row whose score reaches 1. Every score is `bias`."""

    def __init__(self, bias):
        super().__init__()
        self.score = nn.Linear(1, 1)
        self.score.requires_grad_(False).weight.zero_()
        self.score.bias.fill_(bias)

    def forward(self, x):
        return x * (1 + (self.score(x[:, :1]) >= 1))


@pytest.mark.parametrize("bias", [1 - 2**-8, 0.5], ids=["near tie", "no tie"])
def test_a_compiler_may_tip_a_near_tie_and_nothing_else(monkeypatch, bias):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(7)), NearTie(bias))

    def compiled(x):
        return model(x) * (2 if x.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(torch, "compile", lambda fn, **_: compiled)
    cell, timing = Cell("torch", "cpu", "bf16", "forward", "compile"), TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load("torch"), cell, ["forward"], 0, timing)
    with pytest.raises(CheckFailed, match="output is wrong") if bias == 0.5 else nullcontext():
        run_benchmark(CallSubject(Call(model, [Input(4, 8)])), settings)


def test_a_table_that_grows_with_the_positions_goes_back_with_its_length():
    class Growing(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", torch.ones(16))
            self.length = 2

        def forward(self, x):
            length = torch.arange(x.shape[1]).max() + 1
            if length > self.length:
                self.register_buffer("rates", torch.full_like(self.rates, 2.0) / length)
                self.length = length
            return x * self.rates

    model = nn.Sequential(Growing(), *(nn.Linear(16, 16) for _ in range(7)))
    assert check(model, WORDS, seed=0).power < 0.01
    assert model[0].length == 2
