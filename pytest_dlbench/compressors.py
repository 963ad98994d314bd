"""Gradient compressors, for torch's `DistributedDataParallel`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.optimizers import name_of
from pytest_dlbench.schemes import Scheme


@dataclass(frozen=True)
class Compressor(Scheme):
    """The base of the compressors. As it is, it compresses nothing, and is every other's twin."""

    name = "uncompressed"


@dataclass(frozen=True)
class Pair(Compressor):
    """A compressor that is given as two functions.

    Each rank's payloads go to all the others, which take the mean of what they decompress.

    Attributes:
        compress: Takes one parameter's gradient to a tensor, or to a tuple of tensors and numbers.
        decompress: Takes that and the gradient's shape, and returns the gradient.
        error_feedback: Whether to add what compression lost to the next step's gradient.
        reference: What the two do together, in NumPy. With it, the result is checked exactly.
        keeps_scale: False if what is decompressed is not meant to have the gradient's size.
    """

    name = "pair"
    compress: Callable[[Any], Any]
    decompress: Callable[[Any, Any], Any]
    error_feedback: bool = field(default=False, kw_only=True)
    reference: Callable[[Any], Any] | None = field(default=None, kw_only=True)
    keeps_scale: bool = field(default=True, kw_only=True)

    def __str__(self) -> str:
        name = name_of(self.compress).replace("<lambda>", self.name)
        if self.error_feedback:
            name += " with error feedback"
        return _with_scale_note(name, self.keeps_scale)


@dataclass(frozen=True)
class Hook(Compressor):
    """A DDP communication hook, as it is. Each run gets its own copy of `state`.

    Attributes:
        keeps_scale: False for one, such as a vote on signs, whose result is not the mean's size.
    """

    name = "hook"
    hook: Callable[..., Any]
    state: Any = None
    keeps_scale: bool = field(default=True, kw_only=True)

    def __str__(self) -> str:
        return _with_scale_note(name_of(self.hook), self.keeps_scale)


@dataclass(frozen=True)
class Fp16(Compressor):
    """torch's hook that sends gradients in half precision."""

    name = "fp16"


@dataclass(frozen=True)
class PowerSgd(Compressor):
    """torch's PowerSGD hook, which here compresses from its third step, and not its thousandth."""

    name = "powersgd"
    rank: int = 1


def _with_scale_note(name: str, keeps_scale: bool) -> str:
    return name if keeps_scale else f"{name}, scale unchecked"


def topk(share: float = 0.01) -> Pair:
    """Sends the largest `share` of a gradient's elements, with int32 indices and error feedback."""
    if not 0 < share <= 1:
        raise DlbenchError(f"topk({share!r}): give the share to keep, such as 0.01.")

    def compress(gradient: Any) -> Any:
        flat = gradient.flatten()
        indices = flat.abs().topk(math.ceil(share * len(flat)), sorted=False).indices
        return flat[indices], indices.int()

    def decompress(payload: Any, shape: Any) -> Any:
        kept, indices = payload
        return kept.new_zeros(math.prod(shape)).index_put_((indices,), kept).view(shape)

    def reference(gradient: Any) -> Any:
        sparse = gradient.flatten()
        sparse[abs(sparse).argsort()[: -math.ceil(share * sparse.size)]] = 0
        return sparse.reshape(gradient.shape)

    compress.__name__ = f"topk({share:g})"
    return Pair(compress, decompress, error_feedback=True, reference=reference)
