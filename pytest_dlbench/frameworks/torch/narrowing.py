"""Lets one module's own code run in a narrower dtype than the float64 model around it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from pytest_dlbench.adapter import Modules, Part
from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.frameworks.torch.modules import TorchModules
from pytest_dlbench.frameworks.torch.state import KeepFloat64


class _Convert(torch.autograd.Function):
    """A cast, made by copying so that `KeepFloat64` does not undo it."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype = tensor.dtype
        return _copy(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return _copy(gradients[0], ctx.dtype), None


def _copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(tensor, dtype=dtype).copy_(tensor)


_convert: Callable[[torch.Tensor, torch.dtype], torch.Tensor] = _Convert.apply


def converted(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    kind = tensors.native_dtype(dtype)
    if tensor.dtype == kind:
        return tensor
    if tensor.dtype == torch.float64:
        # A mask that holds float64's lowest number would become infinite, and a masked row NaN.
        masked = tensor == torch.finfo(torch.float64).min
        tensor = tensor.masked_fill(masked, torch.finfo(kind).min) if masked.any() else tensor
    return _convert(tensor, kind)


@contextmanager
def with_narrow_parts() -> Iterator[None]:
    # On a GPU the backward pass would run in another thread, where its calls cannot be followed.
    with KeepFloat64.only_from_float64(), torch.autograd.set_multithreading_enabled(False):
        yield


class _ConvertedOnRead(dict[str, Any]):
    """Stands for a module's parameters or buffers. A parent may read those of any layer."""

    def __init__(self, own: dict[str, Any], dtype: torch.dtype, on_read: Callable[[int], None]):
        super().__init__(own)
        self.copies: dict[str, torch.Tensor] = {}
        self._dtype = dtype
        self._on_read = on_read

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        if tensor is None or tensor.dtype != torch.float64:
            return tensor
        self._on_read(id(tensor))
        if self._dtype == torch.float64:
            return tensor
        if name not in self.copies:
            # It may first be read where nothing is recorded, and later where all is.
            with torch.enable_grad():
                self.copies[name] = _convert(tensor, self._dtype)
        return self.copies[name]

    def __setitem__(self, name: str, tensor: Any) -> None:
        self.copies.pop(name, None)
        super().__setitem__(name, tensor)


@contextmanager
def narrowed(
    modules: Modules, part: Part, dtype: str, on_read: Callable[[int], None]
) -> Iterator[None]:
    assert isinstance(modules, TorchModules)
    kind = tensors.native_dtype(dtype)
    with ExitStack() as stack:
        for module in modules.inside(part):
            for table in ("_parameters", "_buffers"):
                if type(own := vars(module).get(table)) is dict and own:
                    vars(module)[table] = _ConvertedOnRead(own, kind, on_read)
                    stack.callback(_put_back, module, table, own)
        yield


def _put_back(module: torch.nn.Module, table: str, own: dict[str, Any]) -> None:
    """With what was assigned or written meanwhile, such as running statistics."""
    stand_in = vars(module)[table]
    vars(module)[table] = own
    own.update(stand_in.items())
    if table == "_buffers":
        for name, copy in stand_in.copies.items():
            if not torch.equal(copy, _copy(own[name], copy.dtype)):
                own[name].data.copy_(copy)
