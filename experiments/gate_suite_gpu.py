"""The workloads of `experiments.gate --methods gpu`. See `gate_suite.py`."""

import time

import pytest
import torch
import torch.nn.functional as F

from pytest_dlbench import Input

CALLS = 10
MORE = 0


def repeated(fn):
    def run(x):
        for _ in range(CALLS + MORE):
            y = fn(x)
        return y

    return run


def waits_today(x):
    """Reading a number back makes the host wait, so its launches can no longer be hidden."""
    total = x.abs().sum()
    if MORE:
        total.item()
    return x / total


def dawdles_today(x):
    """The device's time stays as it is."""
    if MORE:
        time.sleep(0.002)
    return x.sin()


# Each with the side of its square input.
WORKLOADS = {
    "unchanged_tiny": (torch.sin, 64),
    "unchanged_softmax": (lambda x: x.softmax(-1), 2048),
    "unchanged_matmul": (lambda x: x @ x, 2048),
    "grown_gelu": (repeated(F.gelu), 2048),
    "grown_matmul": (repeated(lambda x: x @ x), 1024),
    "grown_wait": (waits_today, 512),
    "grown_host": (dawdles_today, 512),
}


@pytest.mark.dlbench(phases="forward", devices="cuda0")
@pytest.mark.parametrize("workload", WORKLOADS)
def test_ours(dlbench, workload, dl_size):
    if dl_size == "quick" and workload not in ("unchanged_tiny", "grown_wait", "grown_host"):
        pytest.skip("the quick size has three workloads")
    fn, side = WORKLOADS[workload]
    dlbench(fn, Input(*[dl_size.pick(8, side)] * 2))
