"""torch.distributed: gloo on CPUs, and NCCL on GPUs."""

from pytest_dlbench.frameworks.torch.distributed.communicator import (
    launcher_channel,
    open_communicator,
    versions,
)
from pytest_dlbench.frameworks.torch.distributed.replicas import prepare

__all__ = ["launcher_channel", "open_communicator", "prepare", "versions"]
