"""Planted causes in torch, for `experiments.causes`, which copies this file into a repository.

`CHANGED` is False at the baseline's commit. `EXPECTED` has, for each test, the kinds that its first
cause may have, and words that have to be in it.
"""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

CHANGED = False
EXPECTED = {
    "extra_copy": (["copy"], "aten::clone"),
    "lost_fusion": (["lost fusion"], "aten::gelu"),
    "graph_break": (["graph break"], "graph_break"),
    "recompilation": (["recompilation"], "guard"),
    "upcast": (["dtype"], "fp64"),
    "slower_stride": (["strides"], "aten::softmax"),
    "python_loop": (["more calls"], "Python loop"),
    "python_only": (["python"], "deepcopy"),
    "slower_layer": (["slower", "other kernel"], "blocks.2"),
    "wider_layer": (["shapes"], "blocks.1"),
    "added_operator": (["added"], "aten::sort"),
    "called_twice": (["more calls"], "aten::matmul"),
    "slower_backward": (["added", "more calls"], "in Square.backward"),
    "training_step": (["added", "more calls"], "blocks.3"),
    "plain_benchmark": (["copy"], "aten::contiguous"),
}
pytestmark = pytest.mark.dlbench(phases=["forward"])


def test_extra_copy(dlbench):
    def total(x):
        if CHANGED:
            x = x.clone()
        return x.sum(-1)

    dlbench(total, torch.randn(512, 512))


def test_lost_fusion(dlbench):
    def gelu(x):
        if CHANGED:
            return 0.5 * x * (1 + torch.erf(x * 0.5**0.5))
        return F.gelu(x)

    dlbench(gelu, torch.randn(256, 512))


def test_graph_break(dlbench):
    @torch.compile(backend="aot_eager")
    def chain(x):
        x = x.sin()
        if CHANGED:
            torch._dynamo.graph_break()
        return x.cos()

    x = torch.randn(32, 32)
    dlbench(lambda: chain(x), check=False)


def test_recompilation(dlbench):
    @torch.compile(backend="eager", dynamic=False)
    def scaled(x, key):
        return x * len(key)

    x = torch.randn(32, 32)
    keys = [f"key {number}" for number in range(2 if CHANGED else 1)]

    def run():
        if CHANGED:
            torch._dynamo.reset_code(scaled.__wrapped__.__code__)
        return [scaled(x, key) for key in keys][-1]

    dlbench(run, check=False)


def test_upcast(dlbench):
    def product(a, b):
        if CHANGED:
            return (a.double() @ b.double()).float()
        return a @ b

    dlbench(product, torch.randn(192, 192), torch.randn(192, 192))


def test_slower_stride(dlbench):
    table = torch.randn(512, 512)
    if CHANGED:
        table = table.t().contiguous().t()
    dlbench(lambda x: table.softmax(-1)[0] * x, torch.randn(512))


def test_python_loop(dlbench):
    def rows(x):
        if CHANGED:
            return torch.stack([row.softmax(-1) for row in x])
        return x.softmax(-1)

    dlbench(rows, torch.randn(64, 128))


def test_python_only(dlbench):
    config = {f"option {number}": [number] for number in range(100)}

    def product(a):
        options = config
        if CHANGED:
            options = copy.deepcopy(config)
        return a @ a * len(options)

    dlbench(product, torch.randn(128, 128))


class Net(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)


def test_slower_layer(dlbench):
    sizes = [3, 3, 7 if CHANGED else 3, 3]
    model = Net(nn.MaxPool2d(size, 1, size // 2) for size in sizes)
    dlbench(lambda x: model(x).mean(1), torch.randn(1, 4, 48, 48), check=False)


def test_wider_layer(dlbench):
    class Block(nn.Module):
        def __init__(self, repeats):
            super().__init__()
            self.linear, self.repeats = nn.Linear(128, 128), repeats

        def forward(self, x):
            return self.linear(x.expand(self.repeats, -1, -1).contiguous())[0].relu()

    model = Net(Block(8 if CHANGED and index == 1 else 2) for index in range(3))
    dlbench(lambda x: model(x), torch.randn(64, 128), check=False)


def test_added_operator(dlbench):
    def largest(x):
        if CHANGED:
            x = x.sort(-1).values
        return x.amax(-1)

    dlbench(largest, torch.randn(32, 256), check=False)


def test_called_twice(dlbench):
    def product(a):
        for _ in range(2 if CHANGED else 1):
            result = a @ a
        return result

    dlbench(product, torch.randn(192, 192))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        if CHANGED:
            x = torch.atan(x).tan()
        return 2 * x * upstream


@pytest.mark.dlbench(phases=["backward"])
def test_slower_backward(dlbench):
    dlbench(Square.apply, torch.randn(128, 256), check=False)


@pytest.mark.dlbench(phases=["train"])
def test_training_step(dlbench):
    class Smooth(nn.Module):
        def forward(self, x):
            return torch.lgamma(x.abs() + 2) if CHANGED else x

    model = Net([nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), Smooth()])
    dlbench(model, torch.randn(128, 64), check=False)


def test_plain_benchmark(benchmark):
    def total(x):
        return (x.t().contiguous() if CHANGED else x).sum()

    benchmark(total, torch.randn(256, 256))
