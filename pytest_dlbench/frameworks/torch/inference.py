"""Tensors that were made under `torch.inference_mode()`, which autograd refuses to record."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# torch raises a plain RuntimeError.
_CANNOT_BE_SAVED = "Inference tensors cannot be saved"

_was_on = ContextVar("_was_on", default=False)

# Unlike `torch.utils.swap_tensors`, it does not mind a graph that still refers to the tensor.
swap = torch._C._swap_tensor_impl


@contextmanager
def switched_off() -> Iterator[None]:
    """Leave inference mode, and remember for `recordable` whether it was on."""
    token = _was_on.set(_was_on.get() or torch.is_inference_mode_enabled())
    try:
        with torch.inference_mode(False):
            yield
    finally:
        _was_on.reset(token)


def made_ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Turn this very object into an ordinary tensor. Swapping it with the result undoes that."""
    original = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    swap(tensor, original)
    return original


def recordable() -> AbstractContextManager[Any]:
    """Around a recorded pass, for the constants that a test made in inference mode."""
    return _CopyConstants() if _was_on.get() else nullcontext()


class _CopyConstants(TorchFunctionMode):
    """Repeats an operation that refused an inference tensor, with ordinary copies."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if _CANNOT_BE_SAVED not in str(error):
                raise
        args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, _ordinary, (args, kwargs))
        return func(*args, **kwargs)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone() if tensor.is_inference() else tensor
