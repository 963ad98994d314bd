"""Mixed precision, compiling and training steps in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_dlbench.adapter import Stepper
from pytest_dlbench.frameworks.torch import inference, optimizers, tensors
from pytest_dlbench.optimizers import Recipe

_compiled: list[bool] = []


def autocast(fn: Callable[..., Any], device: str) -> Callable[..., Any]:
    kind = tensors.native_device(device).type

    def mixed(*args: Any, **kwargs: Any) -> Any:
        # Inside `configured`, cached casts would outlive the call, and then the weights too.
        with torch.autocast(kind, torch.bfloat16, cache_enabled=False):
            return fn(*args, **kwargs)

    return mixed


def compiled(fn: Callable[..., Any], mode: str, variables: Sequence[Tensor]) -> Callable[..., Any]:
    if mode == "eager":
        return fn
    _compiled.append(True)
    # Modules share their class's code, and the ninth variant of that would silently run eagerly.
    torch._dynamo.config.cache_size_limit = max(torch._dynamo.config.cache_size_limit, 256)
    return torch.compile(fn, dynamic=False)


def release() -> None:
    if _compiled:
        _compiled.clear()
        torch.compiler.reset()


def loss(output: Tensor, labels: Tensor | None) -> Tensor:
    wide = output.float() if output.element_size() < 4 else output
    if labels is None:
        return wide.square().mean()
    return F.cross_entropy(wide.flatten(0, -2), labels.flatten())


def trainer(
    fn: Callable[..., Any],
    loss: Callable[[Any, Any], Tensor],
    trainable: Sequence[Tensor],
    state: Sequence[Tensor],
    recipe: Recipe,
    mode: str,
) -> Stepper:
    model = compiled(fn, mode, ())
    optimizer = optimizers.optimizer(recipe.optimizer, trainable, "eager")

    def step(labels: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        with torch.enable_grad(), inference.recordable():
            value = loss(model(*args, **kwargs), labels)
        torch.autograd.backward(value, inputs=trainable)
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(trainable, recipe.clip)
        optimizer.step()
        for weight in trainable:
            weight.grad = None
        return value.detach()

    return replace(optimizer, step=step)
