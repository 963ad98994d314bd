"""Importing this installs the simulated card, for the rest of the process."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from pytest_dlbench.benchmark import roofline
from pytest_dlbench.frameworks.torch import memory_watch, tensors
from tests.simulated_gpu import cuda_api, operators


class _HostGenerator(type):
    """Makes `torch.Generator` give the CPU's for any device, since the CPU's kernels draw."""

    original = torch.Generator

    def __call__(cls, device=None):
        return cls.original()

    def __instancecheck__(cls, value):
        return isinstance(value, cls.original)


_setup_privateuseone_for_python_backend(operators.TYPE, SimpleNamespace(**cuda_api.FUNCTIONS))
operators.register()
vars(torch.cuda).update(cuda_api.FUNCTIONS)
torch.Generator = _HostGenerator("Generator", (), {})
torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type == operators.TYPE)

# Inductor cannot write code for this device.
torch.compile = partial(torch.compile, backend="eager")

tensors.GPU_TYPE = operators.TYPE
memory_watch._BACKENDS["cuda"] = torch.DispatchKey.PrivateUse1
# A real card's sizes would take the CPU minutes.
roofline._SIZES_ON_GPU = (2**20,)
roofline._LARGEST_SIDE = 256
