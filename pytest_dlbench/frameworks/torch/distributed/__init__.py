"""torch.distributed: gloo on CPUs, and NCCL on GPUs."""

from pytest_dlbench.frameworks.torch.distributed.communicator import (
    Communicator,
    launcher_channel,
    versions,
)
from pytest_dlbench.frameworks.torch.distributed.replicas import prepare

__all__ = ["Communicator", "launcher_channel", "prepare", "versions"]
