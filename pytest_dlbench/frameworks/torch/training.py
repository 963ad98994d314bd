"""Mixed precision, compiling and training steps in torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_dlbench.adapter import Stepper
from pytest_dlbench.frameworks.torch import inference, optimizers, tensors
from pytest_dlbench.frameworks.torch.state import MOST_COMPILED_VARIANTS
from pytest_dlbench.optimizers import Recipe

_has_compiled = False


def autocast(fn: Callable[..., Any], device: str) -> Callable[..., Any]:
    kind = tensors.native_device(device).type

    def mixed(*args: Any, **kwargs: Any) -> Any:
        # Inside `configured`, cached casts would outlive the call, and then the weights too.
        with torch.autocast(kind, torch.bfloat16, cache_enabled=False):
            return fn(*args, **kwargs)

    return mixed


def compiled(fn: Callable[..., Any], mode: str, variables: Sequence[Tensor]) -> Callable[..., Any]:
    global _has_compiled
    if mode == "eager":
        return fn
    _has_compiled = True
    config = torch._dynamo.config
    config.cache_size_limit = max(config.cache_size_limit, MOST_COMPILED_VARIANTS)
    return torch.compile(fn, dynamic=False)


def release() -> None:
    """Resetting imports the compiler, which takes seconds, so it is done only after a use."""
    global _has_compiled
    if _has_compiled:
        _has_compiled = False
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
