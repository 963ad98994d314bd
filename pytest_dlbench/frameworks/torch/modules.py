"""Runs a user's modules and parameters with the check's values, and puts them back.

The storage under each parameter is swapped, as `Module.to` does. Unlike a copy of the module,
that also reaches closures, bound methods and compiled wrappers which hold the parameter.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.frameworks.torch import held_constants, inference, subclasses, tensors
from pytest_dlbench.frameworks.torch.attributes import SavedAttributes, SavedNumbers
from pytest_dlbench.frameworks.torch.library_code import is_library_layer
from pytest_dlbench.frameworks.torch.packed_weights import UnusualWeights
from pytest_dlbench.frameworks.torch.state import KeepFloat64


class TorchVariable:
    """A parameter or a buffer.

    Args:
        holder: For a buffer, its module and its name there.
    """

    def __init__(self, tensor: torch.Tensor, holder: tuple[torch.nn.Module, str] | None) -> None:
        self.key = id(tensor)
        self.trainable = tensor.requires_grad
        self._tensor = tensor
        self._holder = holder
        self._numbers = SavedNumbers(holder[0]) if holder else None
        self.original = tensor.data
        self._gradient = tensor.grad if tensor.requires_grad else None
        self._storage_by_dtype: dict[str, torch.Tensor] = {}
        self._inference_tensor: torch.Tensor | None = None
        self._is_frozen = False

    @property
    def tensor(self) -> torch.Tensor:
        # A module may update a buffer by assigning a new tensor to its name.
        current = getattr(*self._holder) if self._holder else None
        return self._tensor if current is None else current

    def load(self, array: Array, dtype: str, device: str) -> None:
        self._unfreeze()
        if self._holder and self._tensor.layout != torch.strided:
            # A sparse buffer's storage cannot be refilled, so its module gets another.
            dense = tensors.create(array, dtype, device)
            setattr(*self._holder, tensors.sparse_like(dense, self._tensor))
            return
        if self._tensor.is_inference():
            self._inference_tensor = inference.made_ordinary(self._tensor)
        self._install(self._storage(dtype, device))
        tensors.refill(self._tensor, array)

    def only_storage(self, dtype: str, device: str) -> torch.Tensor:
        """Make it a tensor of this dtype, to be filled, and let go of those of other dtypes."""
        if dtype not in self._storage_by_dtype:
            self.stand_in(self.original)
        self._unfreeze()
        self._install(self._storage(dtype, device))
        return self._tensor.detach()

    def stand_in(self, data: torch.Tensor) -> None:
        """Make it this tensor until it is next loaded, and let go of its own."""
        self._unfreeze()
        self._install(data)
        self._storage_by_dtype.clear()

    def _storage(self, dtype: str, device: str) -> torch.Tensor:
        if dtype not in self._storage_by_dtype:
            self._storage_by_dtype[dtype] = torch.empty_like(
                self.original,
                dtype=tensors.native_dtype(dtype),
                device=tensors.native_device(device),
            )
        return self._storage_by_dtype[dtype]

    def freeze(self) -> None:
        self._is_frozen |= self._tensor.requires_grad
        self._tensor.requires_grad_(False)

    def _unfreeze(self) -> None:
        if self._is_frozen:
            self._tensor.requires_grad_(True)
            self._is_frozen = False

    def restore(self) -> None:
        self._unfreeze()
        if self._inference_tensor is not None:
            inference.swap(self._tensor, self._inference_tensor)
            self._inference_tensor = None
        self._install(self.original)
        self._tensor.grad = self._gradient
        self._storage_by_dtype.clear()

    def _install(self, data: torch.Tensor) -> None:
        self._tensor.grad = None
        self._tensor.data = data
        if self._holder:
            setattr(*self._holder, self._tensor)
        if self._numbers:
            self._numbers.restore()


class TorchModules:
    """The modules and bare parameters that a callable uses."""

    def __init__(self, found: Mapping[str, Any]) -> None:
        self._modes: dict[torch.nn.Module, bool] = {}
        self._parts: dict[torch.nn.Module, Part] = {}
        # A tensor that two modules share keeps its first name.
        self._named: dict[int, tuple[str, Variable]] = {}
        self._unusual = UnusualWeights()
        for prefix, root in found.items():
            if isinstance(root, torch.Tensor):
                self._add_tensor(prefix, root, None)
            else:
                for path, module in root.named_modules(prefix=prefix):
                    self._add_module(path, module)
        self._roots = [root for root in found.values() if isinstance(root, torch.nn.Module)]
        self._attributes = [SavedAttributes(module) for module in self._modes]
        self._unusual.require_held(found)
        self.variables = dict(self._named.values()) | self._unusual.trained
        self.packed = self._unusual.packed
        self.has_modes = bool(self._modes)
        self.parts = list(self._parts.values())

    def _add_module(self, path: str, module: torch.nn.Module) -> None:
        self._modes[module] = module.training
        own = chain(module.parameters(recurse=False), module.buffers(recurse=False))
        stem = f"{path}." if path else ""
        step = max((weight.input_step for weight in self._unusual.add(stem, module)), default=0.0)
        part = Part(path, _kind_of(module), frozenset(map(id, own)), step, is_library_layer(module))
        self._parts.setdefault(module, part)
        for name, weight in module.named_parameters(recurse=False):
            self._add_tensor(stem + name, weight, None)
        for name, tensor in module.named_buffers(recurse=False):
            self._add_tensor(stem + name, tensor, (module, name))

    def _add_tensor(
        self, name: str, tensor: torch.Tensor, holder: tuple[torch.nn.Module, str] | None
    ) -> None:
        if not subclasses.is_wrapper(tensor):
            self._named.setdefault(id(tensor), (name, TorchVariable(tensor, holder)))

    def inside(self, part: Part) -> Iterable[torch.nn.Module]:
        """The part's module and all that it holds. For any other part, every module."""
        own = next((module for module, known in self._parts.items() if known is part), None)
        return self._parts if own is None else own.modules()

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        for root in self._roots:
            root.train(training)
        self._flatten_recurrent_weights()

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

    def constants_held(self, run: Callable[[], object]) -> AbstractContextManager[None]:
        return held_constants.held(self._modes, run)

    def restore(self) -> None:
        for module, training in self._modes.items():
            module.training = training
        self._unusual.restore()
        for attributes in self._attributes:
            attributes.restore()
        self._flatten_recurrent_weights()

    def _flatten_recurrent_weights(self) -> None:
        # cuDNN wants a recurrent layer's weights in one block, or it copies them on every call.
        for module in self._modes:
            if isinstance(module, torch.nn.RNNBase):
                module.flatten_parameters()


def _kind_of(module: torch.nn.Module) -> str:
    """What run files and messages call it. A module for a zoo network gives that one's name."""
    return getattr(type(module), "zoo_kind", type(module).__name__)
