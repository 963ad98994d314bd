"""Kernels at a language model's sizes, for `check_cost`. Each comes with a plain reference."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.catalogue.parts import wide
from pytest_dlbench import Dim, Input

VOCABULARY = 128_256
_CHUNK = 8

# Gives a size its name: as a `Dim`, or as a plain int.
Size = Callable[[str, int], Any]


@dataclass(frozen=True)
class Kernel:
    fn: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    inputs: tuple[Input, ...]
    precision: str = "fp32"
    gradients: bool = True


def plain_int(_: str, size: int) -> int:
    return size


def rms_norm(size: Size, scale: int) -> Kernel:
    def kernel(x: Tensor, w: Tensor) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w

    width = size("width", 2048)
    inputs = Input(size("rows", 8192 * scale), width), Input(width)
    return Kernel(kernel, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6), inputs)


def layer_norm(size: Size, scale: int) -> Kernel:
    def reference(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w + b

    width = size("width", 4096)
    inputs = Input(size("batch", 4 * scale), size("length", 1024), width), *[Input(width)] * 2
    return Kernel(lambda x, w, b: F.layer_norm(x, w.shape, w, b), reference, inputs)


def swiglu(size: Size, scale: int) -> Kernel:
    each = Input(size("rows", 1024 * scale), size("width", 14_336))
    return Kernel(
        lambda a, b: F.silu(a) * b, lambda a, b: a * a.sigmoid() * b, (each, each), "bf16"
    )


def cross_entropy(size: Size, scale: int, wrong_in_last_row: bool = False) -> Kernel:
    """A few rows at a time, as a kernel that has to fit in memory works."""

    class Chunked(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, logits: Tensor, labels: Tensor) -> Tensor:
            totals = torch.cat([wide(rows).logsumexp(-1) for rows in logits.split(_CHUNK)])
            ctx.save_for_backward(logits, labels, totals)
            chosen = wide(logits.gather(1, labels.clamp(min=0)[:, None])[:, 0])
            return (totals - chosen)[labels >= 0].mean()

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
            logits, labels, totals = ctx.saved_tensors
            weights = (labels >= 0) * upstream / (labels >= 0).sum()
            gradient = torch.empty(logits.shape, dtype=logits.dtype)
            for start in range(0, len(logits), _CHUNK):
                rows = slice(start, start + _CHUNK)
                shares = (wide(logits[rows]) - totals[rows, None]).exp_()
                shares[torch.arange(len(shares)), labels[rows].clamp(min=0)] -= 1
                gradient[rows] = shares.mul_(weights[rows, None])
            if wrong_in_last_row and len(logits) == 128 * scale:
                gradient[-1] *= 1.2
            return gradient, None

    rows = size("rows", 128 * scale)
    inputs = Input(rows, VOCABULARY), Input(rows, integers=VOCABULARY, ignore=-100)
    return Kernel(Chunked.apply, lambda x, y: F.cross_entropy(wide(x), y), inputs, "bf16")


def attention(size: Size, length: int) -> Kernel:
    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT / q.shape[-1] ** 0.5
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return scores.masked_fill(later, -torch.inf).softmax(-1) @ v

    def kernel(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    each = Input(1, size("heads", 8), size("length", length), 64)
    return Kernel(kernel, reference, (each, each, each))


def row_copy(offsets: torch.dtype) -> Kernel:
    """It finds each row by an offset of this dtype. Its largest size is just past 2^31 elements."""

    def kernel(x: Tensor) -> Tensor:
        x = x.contiguous()
        result = torch.empty_like(x)
        for rows in torch.arange(len(x), dtype=offsets).split(1024):
            starts = (rows * x.shape[1]).long() % x.numel()
            result[rows] = 2 * x[starts // x.shape[1]]
        return result

    inputs = (Input(Dim("rows", 64, max=2**19 + 100), 4096),)
    return Kernel(kernel, lambda x: 2 * x, inputs, gradients=False)
