"""A C++ operator, built with torch's extension loader. It needs a compiler and ninja.

It takes neither float64 nor strided inputs, and is checked all the same.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils import cpp_extension

from pytest_dlbench import Dim, Input


@pytest.fixture(scope="module")
def swish(tmp_path_factory):
    cpp_extension.load(
        "example_swish",
        [str(Path(__file__).with_name("swish.cpp"))],
        extra_cflags=["-O2"],
        build_directory=str(tmp_path_factory.mktemp("build")),
        is_python_module=False,
    )
    kernels = torch.ops.example_swish

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return kernels.forward(x)

        @staticmethod
        def backward(ctx, upstream):
            return kernels.backward(upstream, *ctx.saved_tensors)

    return Swish.apply


@pytest.mark.dlbench(devices=["cpu"])
def test_swish(dlbench, swish):
    result = dlbench(swish, Input(Dim("rows", 256), Dim("width", 512)), reference=F.silu)
    assert "input 0 transposed" in result.check.refused
