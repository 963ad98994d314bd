"""Layers of today's networks that the older suites lack."""

import pytest

from pytest_dlbench import Dim, Input, zoo

pytestmark = pytest.mark.dlbench(
    frameworks="all", precisions="all", by_default=["torch", "tensorflow", "jax-fp32", "jax-cuda"]
)


@pytest.fixture
def tokens(dl_size):
    return Dim("tokens", dl_size.pick(128, 8192))


def test_layernorm(dlbench, tokens):
    dlbench(zoo.LayerNorm(768), Input(tokens, 768))


def test_rmsnorm(dlbench, tokens):
    dlbench(zoo.RmsNorm(768), Input(tokens, 768))


def test_gelu(dlbench, tokens):
    dlbench(zoo.Gelu(), Input(tokens, Dim("width", 768)))


def test_embedding(dlbench, dl_size, tokens):
    vocabulary, width = dl_size.pick((1000, 128), (10_000, 768))
    dlbench(zoo.Embedding(vocabulary, width), Input(tokens, integers=vocabulary))


def test_lstm(dlbench, dl_size):
    batch, steps, width = dl_size.pick((8, 8, 64), (64, 32, 512))
    dlbench(zoo.Lstm(width, width), Input(Dim("batch", batch), Dim("steps", steps), width))


_NARROW = "TensorFlow's CPU attention loses too many digits of its half-precision gradients"


@pytest.mark.dlbench(forward_only={"tensorflow-cpu-fp16": _NARROW, "tensorflow-cpu-bf16": _NARROW})
def test_attention(dlbench, dl_size):
    sizes = dl_size.pick((2, 64, 4, 32), (4, 1024, 12, 64))
    each = Input(*map(Dim, ("batch", "length", "heads", "depth"), sizes))
    dlbench(zoo.Attention(), each, each, each)
