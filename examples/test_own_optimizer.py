"""An optimizer of one's own: checked against its rule, raced, and used to train."""

import numpy as np
import pytest
import torch

from pytest_dlbench import Recipe, datasets, optimizers

pytestmark = pytest.mark.dlbench(phases="train")


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
            weight.sub_(mean.lerp(weight.grad, 0.1).sign_(), alpha=0.002)
            mean.lerp_(weight.grad, 0.01)


def lion(weight, gradient, state):
    direction = np.sign(0.9 * state["mean"] + 0.1 * gradient)
    state["mean"] = 0.99 * state["mean"] + 0.01 * gradient
    return weight - 0.002 * direction


def test_fused_adam(dlbench):
    def fused(parameters):
        return torch.optim.Adam(parameters, lr=0.001, fused=True)

    dlbench.optimizer(fused, reference=optimizers.Adam(0.001), rival=optimizers.Adam(0.001))


def test_lion(dlbench):
    dlbench.optimizer(Lion, reference=lion)


def test_lion_learns(dlbench):
    def model():
        layers = torch.nn.Flatten(), torch.nn.Linear(64, 64), torch.nn.ReLU()
        return torch.nn.Sequential(*layers, torch.nn.Linear(64, 10))

    recipe = Recipe(Lion, reference=lion)
    dlbench.fit(model, datasets.digits(), recipe=recipe, epochs=30, target=0.95)
