"""torch's optimizers, and users' own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim

from pytest_dlbench import optimizers as rules
from pytest_dlbench.adapter import Array, Stepper
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.torch import tensors


def parameter(array: Array, dtype: str, device: str) -> Tensor:
    return torch.nn.Parameter(tensors.create(array, dtype, device))


def epsilon_at(rule: rules.Update) -> str:
    return "root"


def make(how: Any, weights: Sequence[Tensor]) -> Any:
    match how:
        case rules.Sgd():
            return optim.SGD(weights, how.learning_rate, how.momentum)
        case rules.AdamW():
            betas = how.beta1, how.beta2
            return optim.AdamW(weights, how.learning_rate, betas, how.epsilon, how.weight_decay)
        case rules.Adam():
            return optim.Adam(weights, how.learning_rate, (how.beta1, how.beta2), how.epsilon)
        case rules.AdaGrad():
            rate = how.learning_rate
            return optim.Adagrad(
                weights, rate, initial_accumulator_value=how.initial, eps=how.epsilon
            )
        case rules.RmsProp():
            return optim.RMSprop(weights, how.learning_rate, how.decay, how.epsilon)
    if callable(how) and hasattr(made := how(list(weights)), "step"):
        return made
    raise DlbenchError(
        "In torch, give a function that makes the optimizer from a list of parameters, as in "
        "lambda parameters: MyAdam(parameters, lr=0.001)."
    )


def optimizer(how: Any, weights: Sequence[Tensor], mode: str) -> Stepper:
    made: Any = None
    update: Any = None

    def reset() -> None:
        nonlocal made, update
        made = make(how, weights)
        update = made.step if mode == "eager" else torch.compile(made.step)

    def step(gradients: Sequence[Tensor] = ()) -> None:
        """With no gradients, it takes those that a backward pass has left."""
        for weight, gradient in zip(weights, gradients, strict=False):
            weight.grad = gradient
        update()

    def state() -> list[Tensor]:
        slots = getattr(made, "state", {}).values()
        return [value for slot in slots for value in slot.values() if isinstance(value, Tensor)]

    reset()
    return Stepper(step, reset, state)
