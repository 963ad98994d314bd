"""Each framework's optimizers, on the weights of a transformer block."""

import pytest

from pytest_dlbench import Dim, Input, optimizers

RULES = {
    "sgd": optimizers.Sgd(),
    "momentum": optimizers.Sgd(momentum=0.9),
    "adam": optimizers.Adam(),
    "adamw": optimizers.AdamW(),
    "adagrad": optimizers.AdaGrad(0.01),
    "rmsprop": optimizers.RmsProp(),
}


@pytest.mark.dlbench(frameworks=["torch", "tensorflow", "jax"], phases="train")
@pytest.mark.parametrize("name", RULES)
def test_optimizer(dlbench, dl_size, name):
    width, inner = Dim("width", dl_size.pick(256, 2048)), Dim("inner", dl_size.pick(1024, 8192))
    matrices = Input(width, width), Input(inner, width), Input(width, inner)
    dlbench.optimizer(RULES[name], *matrices, Input(width), Input(inner))
