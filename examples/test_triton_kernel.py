"""A Triton softmax. `TRITON_INTERPRET=1` runs it on the CPU, where only the check means much."""

import os

import pytest
import torch

from pytest_dlbench import Dim, Input

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@triton.jit
def forward_kernel(x, y, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(x + at, mask=inside, other=-float("inf"))
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(y + at, weights / tl.sum(weights, axis=0), mask=inside)


@triton.jit
def backward_kernel(y, dy, dx, width, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    row = tl.load(y + at, mask=inside, other=0.0)
    upstream = tl.load(dy + at, mask=inside, other=0.0)
    tl.store(dx + at, row * (upstream - tl.sum(row * upstream, axis=0)), mask=inside)


def launch(kernel, *tensors):
    rows, width = tensors[0].shape
    dense = [tensor.contiguous() for tensor in tensors]
    result = torch.empty_like(dense[0])
    kernel[(rows,)](*dense, result, width, BLOCK=triton.next_power_of_2(width))
    return result


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = launch(forward_kernel, x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, upstream):
        return launch(backward_kernel, *ctx.saved_tensors, upstream)


@pytest.mark.dlbench(devices=["cpu" if INTERPRETED else "cuda"])
def test_softmax(dlbench):
    x = Input(Dim("rows", 8 if INTERPRETED else 4096), Dim("width", 1000))
    dlbench(Softmax.apply, x, reference=lambda x: x.softmax(-1))
