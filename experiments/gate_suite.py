"""The workloads of `experiments.gate`, which copies this file into a scratch repository.

Each grown workload makes `CALLS` calls at the baseline's commit, and `MORE` on top of them today.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

CALLS = 10
MORE = 0


def repeated(module, *shape):
    def run(x):
        for _ in range(CALLS + MORE):
            y = module(x)
        return y

    return run, torch.randn(shape)


def mlp_step():
    mlp = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))

    def step(x):
        with torch.enable_grad():
            return torch.autograd.grad(mlp(x).square().mean(), list(mlp.parameters()))[-1]

    return step, torch.randn(64, 256)


def lstm():
    layer = nn.LSTM(64, 64)
    return lambda x: layer(x)[0], torch.randn(16, 8, 64)


UNCHANGED = {
    "conv3x3": lambda: (nn.Conv2d(3, 32, 3, padding=1), torch.randn(1, 3, 96, 96)),
    "conv5x5": lambda: (nn.Conv2d(3, 32, 5, 2, 2), torch.randn(1, 3, 128, 128)),
    "dense": lambda: (nn.Linear(512, 256), torch.randn(32, 512)),
    "batchnorm": lambda: (nn.BatchNorm2d(8).eval(), torch.randn(4, 8, 64, 64)),
    "maxpool": lambda: (nn.MaxPool2d(3, 2, 1), torch.randn(1, 3, 128, 128)),
    "tiny": lambda: (lambda x: x.softmax(-1), torch.randn(16, 64)),
    "lstm": lstm,
    "mlp_step": mlp_step,
}
GROWN = {
    "conv": lambda: repeated(nn.Conv2d(8, 8, 3), 1, 8, 32, 32),
    "dense": lambda: repeated(nn.Linear(256, 256), 32, 256),
    "layernorm": lambda: repeated(nn.LayerNorm(256), 128, 256),
    "gelu": lambda: repeated(F.gelu, 64, 256),
}

pytestmark = pytest.mark.dlbench(phases=["forward"])
WORKLOADS = {f"unchanged_{name}": make for name, make in UNCHANGED.items()}
WORKLOADS |= {f"grown_{name}": make for name, make in GROWN.items()}


@pytest.fixture(params=WORKLOADS)
def workload(request):
    torch.manual_seed(0)
    return WORKLOADS[request.param]()


def test_ours(dlbench, workload):
    dlbench(*workload)


def test_theirs(benchmark, workload):
    with torch.no_grad():
        benchmark(*workload)
