"""Mixed precision, compiling and training steps in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.settings import Recipe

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
    loss: Callable[[Any], Tensor],
    trainable: Sequence[Tensor],
    state: Sequence[Tensor],
    recipe: Recipe,
    mode: str,
) -> Callable[..., Tensor]:
    model = compiled(fn, mode, ())
    optimizer = torch.optim.SGD(trainable, recipe.learning_rate, recipe.momentum)

    def step(*args: Any, **kwargs: Any) -> Tensor:
        with torch.enable_grad():
            value = loss(model(*args, **kwargs))
        torch.autograd.backward(value, inputs=trainable)
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(trainable, recipe.clip)
        optimizer.step()
        optimizer.zero_grad()
        return value.detach()

    return step
