"""What the torch entries are made from."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_dlbench import Dim, Input

ROWS, WIDTH = Dim("rows", 64), Dim("width", 256)
MATRIX, VECTOR = Input(ROWS, WIDTH), Input(WIDTH)


def custom(forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """An autograd function. `backward` gets the upstream gradients, then the arguments."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Tensor) -> Any:
            ctx.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(ctx: Any, *upstream: Tensor) -> Any:
            return backward(*upstream, *ctx.saved_tensors)

    return lambda *args: Custom.apply(*args)


def wide(x: Tensor) -> Tensor:
    """As kernels do: half precision is computed in fp32."""
    return x if x.dtype == torch.float64 else x.float()


def raw(x: Tensor) -> Tensor:
    """What a kernel sees if it takes the pointer and assumes contiguous memory."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return F.rms_norm(x, w.shape, w, 1e-6)


def rms_norm_gradients(g: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    dtype, (g, x, w) = x.dtype, map(wide, (g, x, w))
    scale = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    unit, weighted = x * scale, g * w
    dx = scale * (weighted - unit * (weighted * unit).mean(-1, keepdim=True))
    return dx.to(dtype), (g * unit).sum(0).to(dtype)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def softmax_gradient(g: Tensor, x: Tensor) -> Tensor:
    y = wide(x).softmax(-1)
    return (y * (g - (g * y).sum(-1, keepdim=True))).to(x.dtype)


def row_max(x: Tensor) -> Tensor:
    return x.amax(-1)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v
