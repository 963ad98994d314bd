"""Borrows a user's modules and parameters.

The storage under each parameter is swapped, as `Module.to` does. Unlike a copy of the module,
that also reaches closures, bound methods and compiled wrappers which hold the parameter.
"""

from collections.abc import Mapping
from typing import Any

import torch

from pytest_dlbench.adapter import Array, Variable
from pytest_dlbench.frameworks.torch import tensors


class TorchVariable:
    def __init__(self, tensor: torch.Tensor, holder: tuple[torch.nn.Module, str] | None) -> None:
        self.key = id(tensor)
        self._tensor = tensor
        self._holder = holder
        self._original = tensor.data
        self._gradient = tensor.grad if tensor.requires_grad else None
        self._buffers: dict[str, torch.Tensor] = {}

    @property
    def tensor(self) -> torch.Tensor:
        # A module may update a buffer by assigning a new tensor to its name.
        current = getattr(*self._holder) if self._holder else None
        return self._tensor if current is None else current

    def load(self, array: Array, dtype: str, device: str) -> None:
        if dtype not in self._buffers:
            self._buffers[dtype] = torch.empty_like(
                self._original,
                dtype=tensors.native_dtype(dtype),
                device=tensors.native_device(device),
            )
        self._install(self._buffers[dtype])
        tensors.refill(self._tensor, array)

    def restore(self) -> None:
        self._install(self._original)
        self._tensor.grad = self._gradient
        self._buffers.clear()

    def _install(self, data: torch.Tensor) -> None:
        self._tensor.grad = None
        self._tensor.data = data
        if self._holder:
            setattr(*self._holder, self._tensor)


class TorchModules:
    def __init__(self, found: Mapping[str, Any]) -> None:
        self._modes: dict[torch.nn.Module, bool] = {}
        named: dict[int, tuple[str, Variable]] = {}
        for prefix, root in found.items():
            if isinstance(root, torch.Tensor):
                named.setdefault(id(root), (prefix, TorchVariable(root, None)))
                continue
            for path, module in root.named_modules(prefix=prefix):
                self._modes[module] = module.training
                stem = f"{path}." if path else ""
                for name, tensor in module.named_parameters(recurse=False):
                    named.setdefault(id(tensor), (stem + name, TorchVariable(tensor, None)))
                for name, tensor in module.named_buffers(recurse=False):
                    holder = (module, name)
                    named.setdefault(id(tensor), (stem + name, TorchVariable(tensor, holder)))
        self._roots = [root for root in found.values() if isinstance(root, torch.nn.Module)]
        self.variables = dict(named.values())
        self.has_modes = bool(self._modes)

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        for root in self._roots:
            root.train(training)
        self._flatten()

    def restore(self) -> None:
        for module, training in self._modes.items():
            module.training = training
        self._flatten()

    def _flatten(self) -> None:
        # cuDNN wants a recurrent layer's weights in one block, or it copies them on every call.
        for module in self._modes:
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
