"""A device's limits: matrix products, memory, copies, and whether it keeps its pace."""

import pytest

from pytest_dlbench import Dim, Input, zoo

pytestmark = pytest.mark.dlbench(frameworks=["torch", "tensorflow"], phases="forward")


def square(side):
    return [Input(Dim("side", side), Dim("side", side))] * 2


@pytest.mark.dlbench(precisions="all")
def test_matmul_rate(dlbench, dl_size):
    dlbench(zoo.MatMul(), *square(dl_size.pick(512, 4096)))


def test_memory_bandwidth(dlbench, dl_size):
    dlbench(zoo.Add(), *[Input(Dim("elements", dl_size.pick(2**23, 2**25)))] * 2)


@pytest.mark.dlbench(frameworks="torch", by_default=["cuda"])
@pytest.mark.parametrize("direction", ["host_to_device", "device_to_host", "peer_to_peer"])
def test_transfer(dlbench, direction):
    dlbench.transfer(direction, 2**28)


@pytest.mark.dlbench(sustained=True)
def test_sustained(dlbench, dl_size):
    """It runs only with --dl-sustain."""
    dlbench(zoo.MatMul(), *square(dl_size.pick(1024, 4096)))
