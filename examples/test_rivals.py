"""One kernel against three rivals, on four shapes. These commands give its table and its plots:

pytest examples/test_rivals.py --dl-markdown table.md
dlbench report --image plots.png --plot time,speedup
"""

import pytest
import torch
import torch.nn.functional as F

from pytest_dlbench import Dim, Input

EPSILON = 1e-6


class RmsNorm(torch.autograd.Function):
    """It makes fewer tensors of its input's size than autograd would."""

    @staticmethod
    def forward(ctx, x, w):
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = (norm.square() / x.shape[-1] + EPSILON).rsqrt()
        ctx.save_for_backward(x, w, scale)
        return (x * scale).mul_(w)

    @staticmethod
    def backward(ctx, upstream):
        x, w, scale = ctx.saved_tensors
        normed = x * scale
        products = upstream * normed
        mean = (products @ w).unsqueeze(-1) / x.shape[-1]
        return (upstream * w).addcmul_(normed, -mean).mul_(scale), products.sum(0)


def native(x, w):
    return F.rms_norm(x, w.shape, w, EPSILON)


def eager(x, w):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * w


rms_norm, compiled = RmsNorm.apply, torch.compile(eager, dynamic=False)


@pytest.mark.parametrize("rows", [64, 256, 1024, 4096])
def test_rms_norm(dlbench, rows):
    x, w = Input(Dim("rows", rows), 1024), Input(1024)
    rivals = {"native": native, "eager": eager, "compiled": compiled}
    dlbench(rms_norm, x, w, reference=native, rival=rivals)
