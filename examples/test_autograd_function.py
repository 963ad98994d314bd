"""A `torch.autograd.Function`: checked, timed, and raced against the code that it replaces."""

import pytest
import torch
import torch.nn.functional as F

from pytest_dlbench import Dim, Input, check

ROWS, WIDTH = Dim("rows", 256), Dim("width", 512)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        scale = (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        x, weight, scale = ctx.saved_tensors
        unit, weighted = x * scale, upstream.float() * weight
        along = (weighted * unit).mean(-1, keepdim=True)
        return (scale * (weighted - unit * along)).to(x.dtype), (upstream * unit).sum(0).to(x.dtype)


def reference(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-6)


@pytest.mark.dlbench(precisions=["fp32", "bf16"])
def test_rms_norm(dlbench):
    dlbench(RmsNorm.apply, Input(ROWS, WIDTH), Input(WIDTH), reference=reference, rival=reference)


def test_rms_norm_without_timing():
    passed = check(RmsNorm.apply, Input(ROWS, WIDTH), Input(WIDTH), reference=reference)
    assert passed.power < 0.001
