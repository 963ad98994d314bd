"""The tests that `experiments.interfaces` times. None of their subjects is in a shipped suite."""

from functools import partial

import equinox
import jax
import keras
import pytest
import torch
import transformers
from flax import linen
from transformers.models.llama.modeling_llama import LlamaMLP

from pytest_dlbench import Dim, Input, check, datasets, optimizers, schemes, zoo

# Each subject's sizes are these multiples of its small ones.
sizes = pytest.mark.parametrize("scale", [1, 8], ids=["small", "large"])


def rows(scale):
    return Input(Dim("rows", 48 * scale), 80 * scale)


def llama_mlp(scale):
    width = 80 * scale
    config = transformers.LlamaConfig(
        hidden_size=width, intermediate_size=3 * width, num_attention_heads=4
    )
    return LlamaMLP(config), rows(scale)


def keras_group_norm(scale):
    return keras.layers.GroupNormalization(8), rows(scale)


def flax_glu(scale):
    return linen.glu, rows(scale)


def equinox_rotary_embedding(scale):
    rotary = equinox.nn.RotaryPositionalEmbedding(80 * scale)
    return jax.jit(lambda x: rotary(x)), rows(scale)


def bert(scale):
    config = transformers.BertConfig(
        vocab_size=500,
        hidden_size=32 * scale,
        intermediate_size=64 * scale,
        num_hidden_layers=3,
        num_attention_heads=4,
    )
    return transformers.BertModel(config), Input(2, 24, integers=500)


def perceptron(scale):
    width = 96 * scale
    layers = zoo.FlatDense(64, width, channels=1), zoo.Gelu(), zoo.Dense(width, width), zoo.Gelu()
    return zoo.Chain(*layers, zoo.Dense(width, 10))


CALLS = {
    llama_mlp: "torch",
    keras_group_norm: "tensorflow",
    flax_glu: "jax",
    equinox_rotary_embedding: "jax",
    bert: "torch",
}


@sizes
@pytest.mark.parametrize("make", CALLS)
def test_check(make, scale):
    check(*make(scale), framework=CALLS[make], seed=0)


@sizes
@pytest.mark.parametrize(
    "make",
    [pytest.param(make, marks=pytest.mark.dlbench(frameworks=CALLS[make])) for make in CALLS],
)
def test_call(dlbench, make, scale):
    dlbench(*make(scale))


@sizes
@pytest.mark.dlbench(phases="train")
def test_step(dlbench, scale):
    dlbench(perceptron(scale), Input(24, 1, 8, 8, grad=False))


@sizes
@pytest.mark.dlbench(phases="train")
def test_optimizer(dlbench, scale):
    fused = partial(torch.optim.AdamW, lr=0.001, weight_decay=0.01, fused=True)
    dlbench.optimizer(fused, rows(scale), reference=optimizers.AdamW(0.001, weight_decay=0.01))


@sizes
@pytest.mark.dlbench(phases="train")
def test_fit(dlbench, scale):
    dlbench.fit(perceptron(scale), datasets.named("digits"), batch=48, epochs=2, seeds=1)


@sizes
@pytest.mark.dlbench(ranks=2, phases="forward")
def test_collective(dlbench, scale):
    dlbench.collective("allgather", 48_000 * scale**3)


@sizes
@pytest.mark.dlbench(ranks=2, phases="train")
def test_scheme(dlbench, scale):
    dlbench.scheme(schemes.Ddp(), perceptron(scale), shape=(1, 8, 8), batch=24)
