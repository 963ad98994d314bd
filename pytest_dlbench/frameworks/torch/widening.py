"""Runs a model in float64 with only the weights that one operator needs in that dtype.

Each large weight is a placeholder, with a shape and no values. An operator that reads it gets the
part that it reads, made afresh from the user's own tensor, in the forward and the backward pass
alike. Code that asks for such a weight's address gets an error, as if it refused float64.
"""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_any_only, tree_map_only

from pytest_dlbench.adapter import Variable, WeightValues
from pytest_dlbench.frameworks.torch import large_weights, tensors
from pytest_dlbench.frameworks.torch.eager_mode import EagerMode
from pytest_dlbench.frameworks.torch.modules import TorchVariable
from pytest_dlbench.host_memory import trim_heap

# The size of the buffer that smaller weights take turns in. For a larger one glibc maps new memory,
# however much is free in its heap.
_BUFFER = 2**22


@contextmanager
def widening(weights: Sequence[tuple[Variable, WeightValues]], device: str) -> Iterator[None]:
    largest = max(values.source.numel() for _, values in weights)
    unused = _unused_memory(largest, device)
    by_storage = {}
    # A module may let go of its placeholder, whose storage's key must not then go to another.
    placeholders = [_placeholder(unused, values.source.shape) for _, values in weights]
    for (variable, values), placeholder in zip(weights, placeholders, strict=True):
        assert isinstance(variable, TorchVariable)
        variable.stand_in(placeholder)
        by_storage[_storage_key(placeholder)] = values
    trim_heap()  # The timed weights and their gradients have just been freed.
    with _WidenOnUse(by_storage, unused.device):
        yield


def _unused_memory(count: int, device: str) -> torch.Tensor:
    """All placeholders point here, so that a stray read cannot crash. A mapping takes no pages."""
    if device == "cpu":
        return torch.frombuffer(mmap.mmap(-1, count * torch.float64.itemsize), dtype=torch.float64)
    return torch.empty(count, dtype=torch.float64, device=tensors.native_device(device))


def _placeholder(unused: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """It has that memory in a storage of its own, which refuses to give its address."""
    tensor = unused.new_empty(0).set_(unused.untyped_storage()[:])
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor[: shape.numel()].view(shape)


def _storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _WidenOnUse(EagerMode):
    """Gives each operator real values in the place of placeholders."""

    def __init__(self, by_storage: dict[int, WeightValues], place: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = by_storage
        self._place = place
        self._written: dict[int, torch.Tensor] = {}
        self._buffer = self._new(_BUFFER)
        self._in_use = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or not self._has_a_weight((*args, *kwargs.values())):
            return func(*args, **kwargs)
        self._in_use = 0
        with _disable_current_modes():
            for formal, given in zip(func._schema.arguments, args, strict=False):
                if formal.alias_info and formal.alias_info.is_write:
                    tree_map_only(torch.Tensor, self._keep_whole, given)
            args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        result = func(*args, **kwargs)
        # A few operators return a view of their argument without saying so.
        if tree_any_only(torch.Tensor, self._is_in_buffer, result):
            self._buffer = self._new(_BUFFER)
        return result

    def _is_in_buffer(self, tensor: torch.Tensor) -> bool:
        return tensor.layout == torch.strided and _storage_key(tensor) == _storage_key(self._buffer)

    def _new(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.float64, device=self._place)

    def _memory_for(self, count: int) -> torch.Tensor:
        """New pages would cost more than filling them does."""
        if self._in_use + count > _BUFFER:
            trim_heap()
            return self._new(count)
        self._in_use += count
        return self._buffer[self._in_use - count : self._in_use]

    def _has_a_weight(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(self._has_a_weight, value))
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_dense and value.dtype == torch.float64 and _storage_key(value) in self._by_storage

    def _keep_whole(self, view: torch.Tensor) -> None:
        """What is written to a weight, as by an embedding's `max_norm`, lasts for the pass."""
        if self._has_a_weight(view) and (key := _storage_key(view)) not in self._written:
            self._written[key] = large_weights.in_float64(self._by_storage[key], self._place)

    def _real(self, view: torch.Tensor) -> torch.Tensor:
        if not self._has_a_weight(view):
            return view
        key = _storage_key(view)
        values = self._by_storage[key]
        offset = int(view.storage_offset())
        if key in self._written:
            return self._written[key].as_strided(view.shape, view.stride(), offset)
        if not view.numel():
            return torch.empty_like(view)
        # One expert's matrix may be a small part of its weight.
        entry = values.source[0].numel()
        last = offset + sum((n - 1) * s for n, s in zip(view.shape, view.stride(), strict=True))
        start = offset // entry
        count = last // entry + 1 - start
        wide = self._memory_for(count * entry).view(count, *values.source.shape[1:])
        large_weights.fill(wide, values, start)
        offset += int(wide.storage_offset()) - start * entry
        return wide.as_strided(view.shape, view.stride(), offset)
