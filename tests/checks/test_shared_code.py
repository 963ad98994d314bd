"""A reference vouches for no code that it shares with the model or the module under test."""

import copy

import pytest
import torch
from torch import nn

from pytest_dlbench import CheckFailed, Dim, Input, check
from tests.checks.test_model_check import Scaled

ROWS = Input(Dim("batch", 4), 8)
# A model, and a module that is small enough for the kernel's check.
either_check = pytest.mark.parametrize("depth", [7, 1], ids=["model", "kernel"])


class Wrong(nn.Module):
    def __init__(self, dtypes=()):
        super().__init__()
        self.dtypes = dtypes

    def forward(self, x):
        return Scaled.apply(x, self.dtypes)


class CallsTheSameKernel(nn.Module):
    def forward(self, x):
        return Scaled.apply(x, ()) + 0


class Detaches(nn.Module):
    def forward(self, x):
        return 0.9 * x + 0.1 * x.detach()


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: -upstream)


class Reversal(nn.Module):
    """Its gradient is not meant to be the derivative. One class holds two ways to get it."""

    def __init__(self, fused):
        super().__init__()
        self.fused = fused

    def forward(self, x):
        return Reverse.apply(x) if self.fused else 2 * x.detach() - x


class Tanh(nn.Module):
    def forward(self, x):
        return x.tanh()


def network(depth, *more, activation=Tanh):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(8, 8), activation())]
    return nn.Sequential(*layers, *more, nn.Linear(8, 8))


REFERENCES = {
    "copy": (Wrong, lambda model, depth: copy.deepcopy(model)),
    "wrapper": (Wrong, lambda model, depth: lambda x: model(x)),
    "same_class": (Detaches, lambda _, depth: network(depth, Detaches(), activation=nn.Tanh)),
    "same_kernel": (Wrong, lambda _, depth: network(depth, CallsTheSameKernel())),
}


@either_check
@pytest.mark.parametrize("name", REFERENCES)
def test_a_wrong_gradient_fails_although_the_reference_has_it_too(name, depth):
    layer, reference = REFERENCES[name]
    model = network(depth, layer())
    with pytest.raises(CheckFailed, match="finite differences"):
        check(model, ROWS, reference=reference(model, depth), seed=0)


@either_check
def test_a_copy_excuses_no_fault_in_bf16_alone(depth):
    model = network(depth, *(Wrong([torch.bfloat16]) for _ in range(4)))
    with pytest.raises(CheckFailed, match="gradient"):
        check(model, ROWS, reference=copy.deepcopy(model), precision="bf16", seed=0)


@either_check
@pytest.mark.parametrize("activation", [Tanh, nn.Tanh])
def test_a_copy_claims_what_the_model_alone_does(activation, depth):
    model = network(depth, activation=activation)
    alone = check(model, ROWS, seed=0)
    found = check(model, ROWS, reference=copy.deepcopy(model), seed=0)
    assert found.against == alone.against
    assert found.power == pytest.approx(alone.power, rel=0.2)
    assert "the reference runs the same code, so it counts as none" in found.notes


@either_check
def test_a_copy_with_other_settings_is_still_compared(depth):
    model = network(depth, nn.LayerNorm(8, eps=0.1))
    with pytest.raises(CheckFailed, match="output is wrong"):
        check(model, ROWS, reference=network(depth, nn.LayerNorm(8)), seed=0)


@either_check
def test_other_code_defines_a_gradient_but_excuses_no_shared_fault(depth):
    def pair(*more):
        return [network(depth, Reversal(fused), *more) for fused in (True, False)]

    model, reference = pair()
    assert check(model, ROWS, reference=reference, seed=0).against.startswith("reference")
    model, reference = pair(Wrong())
    with pytest.raises(CheckFailed, match=r"\(Wrong\) is wrong" if depth > 1 else "differences"):
        check(model, ROWS, reference=reference, seed=0)


def test_a_keras_copy_excuses_nothing():
    tf, keras = pytest.importorskip("tensorflow"), pytest.importorskip("keras")
    wrong = tf.custom_gradient(lambda x: (tf.identity(x), lambda upstream: upstream * 1.05))

    def build():
        layers = [keras.layers.Dense(8, "tanh") for _ in range(7)]
        return keras.Sequential([keras.Input((8,)), *layers, keras.layers.Lambda(wrong)])

    with pytest.raises(CheckFailed, match=r"\(Lambda\) is wrong"):
        check(build(), ROWS, reference=build(), seed=0)
