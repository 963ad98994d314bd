"""The models. None has dropout, whose random numbers no two frameworks would agree on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from pytest_dlbench.adapter import Shape
from pytest_dlbench.optimizers import Recipe, Sgd
from pytest_dlbench.zoo import images, operators, sequences
from pytest_dlbench.zoo.experts import Experts
from pytest_dlbench.zoo.images import BatchNorm, GlobalMeanPool, MaxPool, MeanPool
from pytest_dlbench.zoo.layer import Layer
from pytest_dlbench.zoo.networks import Chain, Concat, Mixture, Network, Residual, Tied
from pytest_dlbench.zoo.operators import Dense, Embedding, FlatDense, LayerNorm, Relu, RmsNorm

# Gains that keep activations near 1 at any depth, so that fp16 holds them.
_BEFORE_RELU = math.sqrt(6)
_BEFORE_SIGMOID = 4.0
_RESIDUAL = 0.2

IMAGENET = (16, 3, 224, 224)
QUICK_IMAGENET = (2, 3, 64, 64)


@dataclass(frozen=True)
class ModelSpec:
    """One of the zoo's models: its network, its input's shape at each size, and how it trains."""

    describe: Callable[[], Network]
    full: Shape = IMAGENET
    quick: Shape = QUICK_IMAGENET
    recipe: Recipe = field(default_factory=Recipe)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False) -> Layer:
    return images.Conv(
        inputs, outputs, bias=bias, gain=_BEFORE_RELU, kernel=kernel, stride=stride, pad=kernel // 2
    )


def _fcn5() -> Network:
    parts: dict[str, Layer] = {}
    for index, (inputs, outputs) in enumerate([(784, 2048), (2048, 4096), (4096, 1024)], 1):
        parts[f"dense{index}"] = Dense(inputs, outputs, _BEFORE_SIGMOID)
        parts[f"sigmoid{index}"] = operators.Sigmoid()
    return Chain(**parts, head=Dense(1024, 10))


def _alexnet_cifar() -> Network:
    parts: dict[str, Layer] = {}
    stages = [(3, 32, MaxPool), (32, 32, MaxPool), (32, 64, MeanPool)]
    for index, (inputs, outputs, pool) in enumerate(stages, 1):
        parts[f"conv{index}"] = _conv(inputs, outputs, 5, bias=True)
        parts |= {f"relu{index}": Relu(), f"pool{index}": pool(kernel=3, stride=2)}
    return Chain(**parts, head=FlatDense(576, 10, channels=64))


def _lstm() -> Network:
    return Chain(
        embedding=Embedding(10_000, 256),
        lstm1=sequences.Lstm(256, 256),
        lstm2=sequences.Lstm(256, 256),
        head=Dense(256, 10_000),
    )


def _vgg(depths: Sequence[int], norm: bool) -> Network:
    parts: dict[str, Layer] = {}
    inputs = 3
    for stage, (depth, width) in enumerate(zip(depths, (64, 128, 256, 512, 512), strict=True), 1):
        for index in range(1, depth + 1):
            parts[f"conv{stage}_{index}"] = _conv(inputs, width, 3, bias=True)
            if norm:
                parts[f"norm{stage}_{index}"] = BatchNorm(width)
            parts[f"relu{stage}_{index}"] = Relu()
            inputs = width
        parts[f"pool{stage}"] = MaxPool(kernel=2, stride=2)
    return Chain(
        **parts,
        pool=images.AdaptiveMeanPool(7),
        dense6=FlatDense(512 * 49, 4096, _BEFORE_RELU, channels=512),
        relu6=Relu(),
        dense7=Dense(4096, 4096, _BEFORE_RELU),
        relu7=Relu(),
        head=Dense(4096, 1000),
    )


def _stem(width: int, kernel: int, stride: int) -> dict[str, Layer]:
    """The first layers of a network on images."""
    parts = {"conv": _conv(3, width, kernel, stride), "norm": BatchNorm(width), "relu": Relu()}
    if stride > 1:
        parts["maxpool"] = MaxPool(kernel=3, stride=2, pad=1)
    return parts


def _residual_body(inputs: int, convolutions: Sequence[tuple[int, int, int]]) -> Layer:
    """Each convolution is given as its outputs, kernel and stride."""
    parts: dict[str, Layer] = {}
    for index, (outputs, kernel, stride) in enumerate(convolutions, 1):
        is_last = index == len(convolutions)
        parts[f"conv{index}"] = _conv(inputs, outputs, kernel, stride)
        parts[f"norm{index}"] = BatchNorm(outputs, gain=_RESIDUAL if is_last else 1.0)
        if not is_last:
            parts[f"relu{index}"] = Relu()
        inputs = outputs
    return Chain(**parts)


def _shortcut(inputs: int, outputs: int, stride: int, cifar: bool) -> Layer | None:
    if inputs == outputs:
        return None
    if cifar:
        return images.PaddedShortcut((outputs - inputs) // 2)
    return Chain(conv=_conv(inputs, outputs, 1, stride), norm=BatchNorm(outputs))


def _resnet(depths: Sequence[int], bottleneck: int = 0, cifar: bool = False) -> Network:
    """`bottleneck` multiplies the width inside a block. At 0, blocks are basic ones."""
    inputs = first = 16 if cifar else 64
    parts = _stem(first, 3, 1) if cifar else _stem(first, 7, 2)
    for stage, depth in enumerate(depths):
        width = first * 2**stage
        outputs = 4 * width if bottleneck else width
        blocks = []
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            if bottleneck:
                inner = width * bottleneck
                body = _residual_body(inputs, [(inner, 1, 1), (inner, 3, stride), (outputs, 1, 1)])
            else:
                body = _residual_body(inputs, [(width, 3, stride), (width, 3, 1)])
            blocks.append(Residual(body, _shortcut(inputs, outputs, stride, cifar), relu=True))
            inputs = outputs
        parts[f"stage{stage + 1}"] = Chain(*blocks)
    return Chain(**parts, pool=GlobalMeanPool(), head=Dense(inputs, 10 if cifar else 1000))


def _densenet161() -> Network:
    width = 96
    growth = 48

    def unit(index: int, inputs: int, outputs: int, kernel: int) -> dict[str, Layer]:
        return {
            f"norm{index}": BatchNorm(inputs),
            f"relu{index}": Relu(),
            f"conv{index}": _conv(inputs, outputs, kernel),
        }

    parts = _stem(width, 7, 2)
    for stage, depth in enumerate((6, 12, 36, 24), 1):
        widths = range(width, width + depth * growth, growth)
        bodies = (unit(1, w, 4 * growth, 1) | unit(2, 4 * growth, growth, 3) for w in widths)
        parts[f"stage{stage}"] = Chain(*(Concat(Chain(**body)) for body in bodies))
        width += depth * growth
        if stage < 4:
            pool = MeanPool(kernel=2, stride=2)
            parts[f"transition{stage}"] = Chain(**unit(1, width, width // 2, 1), pool=pool)
            width //= 2
    last = {"last_norm": BatchNorm(width), "last_relu": Relu(), "pool": GlobalMeanPool()}
    return Chain(**parts, **last, head=Dense(width, 1000))


def _transformer(causal: bool, epsilon: float) -> dict[str, Layer]:
    """Twelve blocks of twelve heads, 768 wide, with the norm first."""
    norm = LayerNorm(768, epsilon)
    heads = sequences.Heads(12, causal)
    attention = Chain(norm=norm, qkv=Dense(768, 3 * 768, 2.0), heads=heads, out=Dense(768, 768))
    mlp = Chain(norm=norm, up=Dense(768, 3072, 2.0), gelu=operators.Gelu(), down=Dense(3072, 768))
    block = Chain(attention=Residual(attention), mlp=Residual(mlp))
    return {"blocks": Chain(*[block] * 12), "norm": norm}


def _gpt2() -> Network:
    body = Chain(
        positions=sequences.Positions(1024, 768, 0.1), **_transformer(causal=True, epsilon=1e-5)
    )
    return Tied(Embedding(50_257, 768, 0.1), body)


def _vit() -> Network:
    return Chain(
        patches=images.Conv(3, 768, kernel=16, stride=16),
        tokens=sequences.Tokens(768),
        positions=sequences.Positions(197, 768, 0.1),
        **_transformer(causal=False, epsilon=1e-6),
        first=sequences.FirstStep(),
        head=Dense(768, 1000),
    )


def llama_like(
    embedding: Embedding, layers: int, heads: sequences.Heads, mlp: dict[str, Layer]
) -> Network:
    """A decoder with Llama's attention and norms. `mlp` follows each block's second norm."""
    width = embedding.width
    norm = RmsNorm(width, 1e-5)
    qkv = Dense(width, sum(heads.head_counts) * width // heads.heads, 2.0, bias=False)
    attention = Chain(norm=norm, qkv=qkv, heads=heads, out=Dense(width, width, bias=False))
    block = Chain(attention=Residual(attention), mlp=Residual(Chain(norm=norm, **mlp)))
    return Tied(embedding, Chain(blocks=Chain(*[block] * layers), norm=norm))


def swiglu_mlp(width: int, hidden: int) -> dict[str, Layer]:
    return {
        "up": Dense(width, 2 * hidden, 2.0, bias=False),
        "swiglu": operators.SwiGlu(),
        "down": Dense(hidden, width, bias=False),
    }


def _llama() -> Network:
    heads = sequences.Heads(8, causal=True, group=4, rope_base=10_000.0)
    return llama_like(Embedding(16_000, 512, 0.1), 4, heads, swiglu_mlp(512, 1408))


def _moe() -> Network:
    heads = sequences.Heads(4, causal=True, group=2, rope_base=10_000.0)
    mixture = Mixture(Experts(8, active=2, width=256, hidden=512, gain=2.0))
    return llama_like(Embedding(16_000, 256, 0.1), 4, heads, {"mixture": mixture})


# The number of convolutions in each stage.
_VGG16 = (2, 2, 3, 3, 3)
_VGG19 = (2, 2, 4, 4, 4)

MODELS = {
    "fcn5": ModelSpec(_fcn5, (1024, 784), (32, 784), recipe=Recipe(Sgd(0.05, momentum=0.9))),
    "alexnet_cifar": ModelSpec(_alexnet_cifar, (1024, 3, 32, 32), (8, 3, 32, 32)),
    "resnet56": ModelSpec(
        partial(_resnet, (9, 9, 9), cifar=True), (128, 3, 32, 32), (2, 3, 32, 32)
    ),
    "lstm": ModelSpec(_lstm, (32, 32), (2, 8), Recipe(Sgd(0.1), clip=5.0)),
    "vgg16": ModelSpec(partial(_vgg, _VGG16, norm=False)),
    "vgg16_bn": ModelSpec(partial(_vgg, _VGG16, norm=True)),
    "vgg19": ModelSpec(partial(_vgg, _VGG19, norm=False)),
    "vgg19_bn": ModelSpec(partial(_vgg, _VGG19, norm=True)),
    "resnet18": ModelSpec(partial(_resnet, (2, 2, 2, 2))),
    "resnet34": ModelSpec(partial(_resnet, (3, 4, 6, 3))),
    "resnet50": ModelSpec(partial(_resnet, (3, 4, 6, 3), bottleneck=1)),
    "resnet101": ModelSpec(partial(_resnet, (3, 4, 23, 3), bottleneck=1)),
    "resnet152": ModelSpec(partial(_resnet, (3, 8, 36, 3), bottleneck=1)),
    "densenet161": ModelSpec(_densenet161),
    "wide_resnet": ModelSpec(partial(_resnet, (3, 4, 6, 3), bottleneck=2)),
    "gpt2": ModelSpec(_gpt2, (4, 1024), (2, 16)),
    "llama": ModelSpec(_llama, (4, 1024), (2, 16)),
    "moe": ModelSpec(_moe, (4, 1024), (2, 16)),
    "vit": ModelSpec(_vit),
}
