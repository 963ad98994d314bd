"""Runs a model in float64 with only the weights that one operator needs in that dtype.

Each large weight is a placeholder, with a shape and no values. An operator that reads it gets the
part that it reads, made afresh from the user's own tensor, in the forward and the backward pass
alike. Code that asks for such a weight's address gets an error, as if it refused float64.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from pytest_dlbench.adapter import Array, Tape, Variable, WeightAccess, WeightValues
from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.frameworks.torch.autograd import TorchTape
from pytest_dlbench.frameworks.torch.modules import TorchVariable
from pytest_dlbench.timing import trim_heap

_SOURCE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Small enough for a piece to stay in cache while it is rounded, widened and shifted.
_PIECE = 2**17
# glibc maps new memory for a tensor of this many, however much smaller ones have left free.
_MAPPED = 2**22


def source_of(variable: Variable) -> torch.Tensor | None:
    if not isinstance(variable, TorchVariable) or type(variable.tensor) is not torch.nn.Parameter:
        return None
    source = variable.original
    is_plain = source.layout == torch.strided and not (source.is_meta or source.is_inference())
    return source if is_plain and source.dtype in _SOURCE_DTYPES else None


def read(values: WeightValues) -> Array:
    source = values.source
    with _disable_current_modes():
        if values.shift:
            return _widened(values, torch.device("cpu"), 0, len(source)).numpy()
        array = np.from_dlpack(_rounded(source, values).to("cpu", torch.float32).contiguous())
    array.flags.writeable = False  # It may be the user's own memory.
    return array


def load(variable: Variable, values: WeightValues, dtype: str, device: str) -> None:
    assert isinstance(variable, TorchVariable)
    if _may_share(variable, values, dtype, device):
        is_shared = values.access is WeightAccess.SHARED
        variable.stand_in(values.source if is_shared else _read_only(values.source))
        return
    target = variable.only_storage(dtype, device)
    if values.shift:
        target.copy_(_widened(values, target.device, 0, len(target)))
    elif values.rounding == dtype:
        target.copy_(values.source)
    else:
        target.copy_(_rounded(values.source, values))


def _may_share(variable: TorchVariable, values: WeightValues, dtype: str, device: str) -> bool:
    if values.access is WeightAccess.COPY or values.shift or values.source is not variable.original:
        return False
    info = tensors.describe(values.source)
    return values.rounding in (None, dtype) and (info.dtype, info.device) == (dtype, device)


def _read_only(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a storage of its own, which gives its address only to be read."""
    alias = tensor.new_empty(0)
    alias.set_(tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_throw_on_mutable_data_ptr(alias)
    return alias


def _rounded(tensor: torch.Tensor, values: WeightValues) -> torch.Tensor:
    if values.rounding in (None, "fp32"):
        return tensor
    return tensor.to(tensors.native_dtype(values.rounding))


def _widened(values: WeightValues, place: torch.device, start: int, stop: int) -> torch.Tensor:
    """These entries along the first axis, in float64."""
    source = values.source[start:stop]
    if source.numel() >= _MAPPED:
        trim_heap()
    wide = torch.empty(source.shape, dtype=torch.float64, device=place)
    step = len(source)
    if place.type == "cpu":
        step = max(_PIECE * len(source) // source.numel(), 1)
    for first in range(0, len(source), step):
        wide[first : first + step] = _rounded(source[first : first + step].to(place), values)
    if values.shift:
        tall, flat = (torch.from_numpy(factor).to(place) for factor in values.shift)
        rows = len(tall) // len(values.source)
        wide.view(-1, flat.shape[1]).addmm_(tall[start * rows : stop * rows], flat)
    return wide


@contextmanager
def widening(weights: Sequence[tuple[Variable, WeightValues]], device: str) -> Iterator[None]:
    largest = max(values.source.numel() for _, values in weights)
    unused = _unused_memory(largest, device)
    by_storage = {}
    for variable, values in weights:
        assert isinstance(variable, TorchVariable)
        placeholder = _placeholder(unused, values.source.shape)
        variable.stand_in(placeholder)
        by_storage[_storage_key(placeholder)] = values
    trim_heap()  # The timed weights and their gradients have just been freed.
    with _WidenOnUse(by_storage):
        yield


def _unused_memory(count: int, device: str) -> torch.Tensor:
    """All placeholders point here, so that a stray read cannot crash. A mapping takes no pages."""
    if device == "cpu":
        return torch.frombuffer(mmap.mmap(-1, count * torch.float64.itemsize), dtype=torch.float64)
    return torch.empty(count, dtype=torch.float64, device=tensors.native_device(device))


def _placeholder(unused: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return _read_only(unused[: shape.numel()].view(shape))


def _storage_key(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _WidenOnUse(TorchDispatchMode):
    """Gives each operator real values in the place of placeholders."""

    def __init__(self, by_storage: dict[int, WeightValues]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._by_storage = by_storage
        self._written: dict[int, torch.Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing compiles in here, and the guard takes seconds to import.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not func.is_view and self._has_a_weight((*args, *kwargs.values())):
            with _disable_current_modes():
                for formal, given in zip(func._schema.arguments, args, strict=False):
                    if formal.alias_info and formal.alias_info.is_write:
                        tree_map_only(torch.Tensor, self._keep_whole, given)
                args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs)

    def _has_a_weight(self, value: Any) -> bool:
        if isinstance(value, tuple | list):
            return any(map(self._has_a_weight, value))
        is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        return is_dense and value.dtype == torch.float64 and _storage_key(value) in self._by_storage

    def _keep_whole(self, view: torch.Tensor) -> None:
        """What is written to a weight, as by an embedding's `max_norm`, lasts for the pass."""
        if self._has_a_weight(view) and (key := _storage_key(view)) not in self._written:
            values = self._by_storage[key]
            self._written[key] = _widened(values, view.device, 0, len(values.source))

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
        wide = _widened(values, view.device, start, last // entry + 1)
        return wide.as_strided(view.shape, view.stride(), offset - start * entry)


def divert_gradients(
    tape: Tape, sinks: Sequence[tuple[torch.Tensor, Callable[[torch.Tensor], None]]]
) -> None:
    assert isinstance(tape, TorchTape)
    by_weight = {id(weight): sink for weight, sink in sinks}
    for node in tape.nodes():
        weights = [getattr(following, "variable", None) for following, _ in node.next_functions]
        own_sinks = [by_weight.get(id(weight)) for weight in weights]
        if any(own_sinks):
            node.register_hook(partial(_divert, own_sinks))


def _divert(
    sinks: Sequence[Callable[[torch.Tensor], None] | None], gradients: Sequence[Any], _: Any
) -> tuple[Any, ...]:
    passed_on = []
    for sink, gradient in zip(sinks, gradients, strict=True):
        if sink and gradient is not None:
            with _disable_current_modes():
                sink(gradient)
        passed_on.append(None if sink else gradient)
    return tuple(passed_on)
