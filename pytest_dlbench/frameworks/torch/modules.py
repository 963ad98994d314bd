"""Borrows a user's modules and parameters.

The storage under each parameter is swapped, as `Module.to` does. Unlike a copy of the module,
that also reaches closures, bound methods and compiled wrappers which hold the parameter.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.frameworks.torch import inference, tensors
from pytest_dlbench.frameworks.torch.attributes import Attributes, Numbers
from pytest_dlbench.frameworks.torch.state import KeepFloat64


class TorchVariable:
    def __init__(self, tensor: torch.Tensor, holder: tuple[torch.nn.Module, str] | None) -> None:
        self.key, self.trainable = id(tensor), tensor.requires_grad
        self._tensor = tensor
        self._holder = holder
        self._numbers = Numbers(holder[0]) if holder else None
        self._original = tensor.data
        self._gradient = tensor.grad if tensor.requires_grad else None
        self._buffers: dict[str, torch.Tensor] = {}
        self._aside: torch.Tensor | None = None

    @property
    def tensor(self) -> torch.Tensor:
        # A module may update a buffer by assigning a new tensor to its name.
        current = getattr(*self._holder) if self._holder else None
        return self._tensor if current is None else current

    def load(self, array: Array, dtype: str, device: str) -> None:
        if self._holder and self._tensor.layout != torch.strided:
            # A sparse buffer's storage cannot be refilled, so its module gets another.
            dense = tensors.create(array, dtype, device)
            setattr(*self._holder, tensors.sparse_like(dense, self._tensor))
            return
        if self._tensor.is_inference():
            self._aside = inference.made_ordinary(self._tensor)
        if dtype not in self._buffers:
            self._buffers[dtype] = torch.empty_like(
                self._original,
                dtype=tensors.native_dtype(dtype),
                device=tensors.native_device(device),
            )
        self._install(self._buffers[dtype])
        tensors.refill(self._tensor, array)

    def restore(self) -> None:
        if self._aside is not None:
            inference.swap(self._tensor, self._aside)
            self._aside = None
        self._install(self._original)
        self._tensor.grad = self._gradient
        self._buffers.clear()

    def _install(self, data: torch.Tensor) -> None:
        self._tensor.grad = None
        self._tensor.data = data
        if self._holder:
            setattr(*self._holder, self._tensor)
        if self._numbers:
            self._numbers.restore()


class TorchModules:
    def __init__(self, found: Mapping[str, Any]) -> None:
        self._modes: dict[torch.nn.Module, bool] = {}
        self._parts: dict[torch.nn.Module, Part] = {}
        named: dict[int, tuple[str, Variable]] = {}
        for prefix, root in found.items():
            if isinstance(root, torch.Tensor):
                named.setdefault(id(root), (prefix, TorchVariable(root, None)))
                continue
            for path, module in root.named_modules(prefix=prefix):
                self._modes[module] = module.training
                own = frozenset(map(id, chain(module.parameters(False), module.buffers(False))))
                self._parts.setdefault(module, Part(path, type(module).__name__, own))
                stem = f"{path}." if path else ""
                for name, tensor in module.named_parameters(recurse=False):
                    named.setdefault(id(tensor), (stem + name, TorchVariable(tensor, None)))
                for name, tensor in module.named_buffers(recurse=False):
                    holder = (module, name)
                    named.setdefault(id(tensor), (stem + name, TorchVariable(tensor, holder)))
        self._roots = [root for root in found.values() if isinstance(root, torch.nn.Module)]
        self.variables = dict(named.values())
        self._attributes = [Attributes(module) for module in self._modes]
        self.has_modes = bool(self._modes)
        self.parts = list(self._parts.values())

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        for root in self._roots:
            root.train(training)
        self._flatten()

    @contextmanager
    def watched(self, watch: PartHook, dtype: str) -> Iterator[None]:
        def entering(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            return watch(self._parts[module], True, (args, kwargs))

        def leaving(module: torch.nn.Module, args: Any, result: Any) -> Any:
            return watch(self._parts[module], False, result)

        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if dtype == "fp64":
                stack.enter_context(KeepFloat64())  # type: ignore[no-untyped-call]
            for module in self._parts:
                if not isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    hook = module.register_forward_pre_hook(
                        entering, prepend=True, with_kwargs=True
                    )
                    stack.enter_context(hook)
                    stack.enter_context(module.register_forward_hook(leaving))
            yield

    def restore(self) -> None:
        for module, training in self._modes.items():
            module.training = training
        for attributes in self._attributes:
            attributes.restore()
        self._flatten()

    def _flatten(self) -> None:
        # cuDNN wants a recurrent layer's weights in one block, or it copies them on every call.
        for module in self._modes:
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()
