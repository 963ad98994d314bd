"""The zoo's models, and small networks that use all of its vocabulary, in every framework."""

import weakref
from pathlib import Path

import numpy as np
import pytest

from pytest_dlbench import (
    CheckFailed,
    Dim,
    DlbenchError,
    Input,
    Recipe,
    check,
    frameworks,
    optimizers,
    zoo,
)
from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.zoo import Chain, Conv, Dense, Relu, Residual
from pytest_dlbench.zoo.models import llama_like, swiglu_mlp

# The parameters as dlbench, torchvision, GPT-2 and transformers' Llama and Mixtral have them, and
# torchvision's multiply-adds in billions for one image.
PUBLISHED = {
    "fcn5": (14_205_962, None),
    "alexnet_cifar": (85_098, None),
    "resnet56": (853_018, None),
    "lstm": (6_180_624, None),
    "vgg16": (138_357_544, 15.47),
    "vgg16_bn": (138_365_992, 15.47),
    "vgg19": (143_667_240, 19.632),
    "vgg19_bn": (143_678_248, 19.632),
    "resnet18": (11_689_512, 1.814),
    "resnet34": (21_797_672, 3.664),
    "resnet50": (25_557_032, 4.089),
    "resnet101": (44_549_160, 7.801),
    "resnet152": (60_192_808, 11.514),
    "densenet161": (28_681_000, 7.728),
    "wide_resnet": (68_883_240, 11.398),
    "gpt2": (124_439_808, None),
    "llama": (19_468_800, None),
    "moe": (17_475_840, None),
    "vit": (86_567_656, 17.564),
}


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_model_has_its_published_size(name):
    entry, (parameters, billions) = zoo.MODELS[name], PUBLISHED[name]
    network = entry.describe()
    assert sum(a.size for n, a in network.weights().items() if "running" not in n) == parameters
    if billions:
        assert network.multiply_adds([(1, *entry.full[1:])]) / 1e9 == pytest.approx(
            billions, abs=1e-3
        )


def attention(causal):
    return Residual(Chain(zoo.LayerNorm(8), Dense(8, 24, 2.0), zoo.Heads(2, causal), zoo.Gelu()))


BATCH = Dim("batch", 2)
IMAGES, TOKENS = Input(BATCH, 3, 12, 12, grad=False), Input(BATCH, 5, integers=11)
NETWORKS = {
    "convolutional": (
        Chain(
            Conv(3, 4, bias=False, kernel=3, stride=2, pad=1),
            zoo.BatchNorm(4),
            Relu(),
            zoo.MaxPool(kernel=3, pad=1),
            Residual(Conv(4, 8, kernel=3, stride=2, pad=1), zoo.PaddedShortcut(2), relu=True),
            zoo.Concat(Conv(8, 2, kernel=1)),
            zoo.MeanPool(kernel=2),
            zoo.AdaptiveMeanPool(3),
            zoo.FlatDense(90, 7, channels=10),
            zoo.Sigmoid(),
        ),
        IMAGES,
    ),
    "vision": (
        Chain(
            Conv(3, 8, kernel=4, stride=4),
            zoo.Tokens(8),
            zoo.Positions(12, 8),
            attention(False),
            zoo.FirstStep(),
        ),
        IMAGES,
    ),
    "decoder": (zoo.Tied(zoo.Embedding(11, 8), Chain(attention(True), zoo.Lstm(8, 8))), TOKENS),
    "mixture": (
        llama_like(
            zoo.Embedding(11, 16),
            1,
            zoo.Heads(4, causal=True, group=2, rope_base=100.0),
            {**swiglu_mlp(16, 6), "mixture": zoo.Mixture(zoo.Experts(4, 2, 16, 6, gain=2.0))},
        ),
        TOKENS,
    ),
}


@pytest.mark.parametrize("framework", frameworks.names())
@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_equals_the_numpy_reference(framework, name):
    found = check(
        *NETWORKS[name], framework=framework, gradients=framework != "onnxruntime", seed=0
    )
    assert found.against.startswith("NumPy reference in fp64")
    assert framework == "onnxruntime" or found.power < 0.01


@pytest.mark.parametrize(
    ("framework", "precision", "mode"),
    [
        ("torch", "fp32", "eager"),
        ("torch", "bf16", "eager"),
        ("tensorflow", "fp32", "eager"),
        ("tensorflow", "fp32", "xla"),
        ("jax", "fp32", "jit"),
        ("jax", "autocast", "jit"),
    ],
)
def test_a_training_step_follows_the_recipe(framework, precision, mode):
    network, data = NETWORKS["decoder"]
    cell, timing = Cell(framework, "cpu", precision, "train", mode), TimingSettings(max_time=0.01)
    settings = BenchmarkSettings(frameworks.load(framework), cell, ["train"], 0, timing)
    result = run(
        CallSubject(Call(network, [data], recipe=Recipe(optimizers.Sgd(0.5, 0.5), clip=0.1))),
        settings,
    )
    assert result.parameters == sum(array.size for array in network.weights().values())
    assert result.flops == 3 * 2 * network.multiply_adds([(2, 5)])


@pytest.mark.parametrize(
    ("framework", "mode"), [("torch", "eager"), ("tensorflow", "xla"), ("jax", "jit")]
)
@pytest.mark.parametrize("favourite", [0.0, 9.0], ids=["even", "one expert takes every token"])
def test_experts_drop_no_token(framework, mode, favourite):
    layer, adapter = zoo.Experts(4, 2, 8, 3), frameworks.load(framework)
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(13, 8)), rng.normal([0, favourite, 0, -favourite], size=(13, 4))
    fn = adapter.compiled(adapter.build(layer, [(13, 8), (13, 4)]).fn, mode, ())
    got = fn(*(adapter.tensor(x, "fp32", "cpu") for x in inputs))
    expected = layer.reference(inputs, layer.weights(), False)
    np.testing.assert_allclose(adapter.to_numpy(got), expected, atol=1e-5)


def test_a_mixture_does_the_work_that_it_counts():
    (network, _), adapter = NETWORKS["mixture"], frameworks.load("torch")
    model, tokens = adapter.build(network, [(2, 5)]).fn, np.arange(10).reshape(2, 5)
    counted = adapter.products(lambda: model(adapter.tensor(tokens, "int64", "cpu")))
    assert sum(counted) == 2 * network.multiply_adds([(2, 5)])


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: zoo.Heads(6, group=4), "divisor of 6"),
        (lambda: zoo.Heads(2, rope_base=10.0).output_shape((1, 1, 18)), "multiple of 12"),
        (lambda: zoo.Experts(2, 3, 8, 8), "from 1 to 2"),
    ],
)
def test_an_impossible_layer_is_refused(describe, message):
    with pytest.raises(DlbenchError, match=message):
        describe()


@pytest.mark.parametrize("framework", ["torch", "tensorflow", "jax"])
def test_a_model_is_gone_before_the_next_is_built(framework, monkeypatch):
    adapter, built = frameworks.load(framework), []
    build = adapter.build

    def remembering(layer, shapes):
        assert [model() for model in built] == [None] * len(built)
        made = build(layer, shapes)
        built.append(weakref.ref(made.fn))
        return made

    monkeypatch.setattr(adapter, "build", remembering)
    call = Call(Chain(Dense(4, 4), Relu()), [Input(2, 4)])
    for phase in ("forward", "backward", "train", "forward"):
        cell, timing = Cell(framework, "cpu", "fp32", phase), TimingSettings(max_time=0.01)
        settings = BenchmarkSettings(adapter, cell, [phase], 0, timing)
        run(CallSubject(Call(Model(phase, lambda adapter, quick: call), [])), settings)
    assert len(built) == 4


IMAGE, ROWS, STEPS = Input(2, 4, 7, 7), Input(6, 8), Input(2, 5, 2, 4)
LAYERS = [
    (Conv(4, 4, depthwise=True, kernel=3, pad=1), IMAGE),
    (zoo.MaxPool(kernel=3, stride=2, pad=1), IMAGE),
    (zoo.MeanPool(kernel=3, stride=2, pad=1), IMAGE),
    (zoo.BatchNorm(4), IMAGE),
    (Dense(8, 3), ROWS),
    (zoo.LayerNorm(8), ROWS),
    (zoo.RmsNorm(8), ROWS),
    (zoo.Gelu(), ROWS),
    (zoo.MeanSquaredError(), ROWS, ROWS),
    (zoo.Embedding(11, 8), Input(6, integers=11)),
    (zoo.Lstm(8, 4), Input(2, 3, 8)),
    (zoo.Attention(), STEPS, STEPS, STEPS),
]


@pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer[0]).__name__)
def test_a_jax_layer_passes_the_kernels_check(layer):
    assert check(*layer, framework="jax", precision="bf16", seed=0).power < 0.25


def test_a_jax_function_is_checked_to_second_order():
    jax = pytest.importorskip("jax")
    assert check(jax.numpy.sin, Input(8), framework="jax", order=2, seed=0).order == 2
    wrong = jax.custom_vjp(jax.numpy.sin)
    wrong.defvjp(lambda x: (jax.numpy.sin(x), x), lambda x, g: (1.01 * g * jax.numpy.cos(x),))
    with pytest.raises(CheckFailed, match="gradient of input 0 is wrong"):
        check(wrong, Input(8), framework="jax", seed=0)


def test_an_onnxruntime_layer_is_checked_without_gradients():
    images = Input(Dim("batch", 2), 3, Dim("height", 8), Dim("width", 8))
    assert check(Conv(3, 4, kernel=3, pad=1), images, framework="onnxruntime", seed=0).examples > 10


@pytest.mark.parametrize("framework", frameworks.names())
def test_layers_are_timed_and_a_trace_is_saved(framework, tmp_path):
    adapter, timing = frameworks.load(framework), TimingSettings(max_time=0.01)
    cell = Cell(
        framework,
        "cpu",
        "fp32",
        "backward" if supports(adapter, SupportsAutograd) else "forward",
    )
    asked = {"layers": True, "trace": tmp_path / "trace"}
    settings = BenchmarkSettings(adapter, cell, [cell.phase], 0, timing, **asked)
    result = run(
        CallSubject(Call(Chain(first=Dense(4, 4), last=Dense(4, 2)), [Input(2, 4)])), settings
    )
    assert not supports(adapter, SupportsAutograd) or {"first", "last"} <= {
        layer.name for layer in result.layers
    }
    assert Path(result.trace).exists()
    assert any(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())


def test_the_backward_pass_of_a_sum_is_not_said_to_move_any_bytes():
    from pytest_dlbench.benchmark.calls.call import Call
    from pytest_dlbench.benchmark.calls.from_zoo import least_traffic
    from pytest_dlbench.settings import Cell

    call = Call(zoo.Add(), [Input(8), Input(8)])
    assert least_traffic(call, Cell("torch", "cpu", "fp32", "backward"), 32) == {"forward": 96}
