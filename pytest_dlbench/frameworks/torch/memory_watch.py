"""Sees what a call allocates, at torch's dispatcher, and so in C++ and in backward passes too."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_dlbench.adapter import Guarding, OperatorCall, Overrun
from pytest_dlbench.frameworks.torch import custom_operators, guard_zones
from pytest_dlbench.frameworks.torch.eager_mode import EagerMode
from pytest_dlbench.frameworks.torch.guard_zones import GuardZones

_aten = torch.ops.aten
_UNWRITTEN = {
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_permuted.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
    _aten.new_empty_strided.default,
}
# What kernels accumulate into, and the copies that their wrappers make.
_WRITTEN = {
    _aten.zeros.default,
    _aten.zeros_like.default,
    _aten.new_zeros.default,
    _aten.ones.default,
    _aten.ones_like.default,
    _aten.new_ones.default,
    _aten.full.default,
    _aten.full_like.default,
    _aten.new_full.default,
    _aten.clone.default,
    _aten._to_copy.default,
}
_RESIZING = {_aten.resize_.default, _aten.resize_as_.default}
_BACKENDS = {"cpu": torch.DispatchKey.CPU, "cuda": torch.DispatchKey.CUDA}
# Buffers are kept until their zones are read. Past this many bytes that is done during the call.
_MOST_BYTES_KEPT = 2**28


class TorchMemoryWatch:
    """The guard zones and the unwritten memory of one forward and backward pass."""

    storage_key = staticmethod(guard_zones.storage_key)

    def __init__(self, guarding: Guarding, is_timed_shape: bool) -> None:
        self.operator_calls: list[OperatorCall] = []
        self._guarding = guarding
        # A CUDA graph is recorded again if a weight moves, and owns what it allocates.
        self._may_replay = is_timed_shape and "torch._inductor.cudagraph_trees" in sys.modules
        self._is_timed_shape = is_timed_shape
        self._zones: list[GuardZones] = []
        self._bytes_kept = 0
        self._buffers = 0
        self._overrun: Overrun | None = None
        self._moved = ExitStack()

    def surround(self, tensor: torch.Tensor, until_closed: bool) -> None:
        if not (self._guarding.around_arguments and _can_guard(tensor)):
            return
        if self._may_replay and tensor.is_cuda:
            return
        moved = tensor.data
        self._add_zones(moved, self._next_filler(tensor, is_argument=True))
        if until_closed:
            self._moved.callback(setattr, tensor, "data", tensor.data)
        tensor.data = moved
        _wait_for_stream(tensor)

    @contextmanager
    def allocating(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._guarding.sees_allocations and not self._would_change_compiled_code():
                if "torch._dynamo" in sys.modules:
                    stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
                stack.enter_context(_Allocations(self))
            yield

    def overrun(self) -> Overrun | None:
        for device in {zones.after.device for zones in self._zones if zones.after.is_cuda}:
            torch.cuda.synchronize(device)
        for zones in self._zones:
            self._overrun = self._overrun or zones.overrun()
        return self._overrun

    def close(self) -> None:
        self._moved.close()

    def allocated(self, tensor: torch.Tensor, is_written: bool) -> None:
        bits = self._next_filler(tensor, is_argument=False)
        if not is_written:
            guard_zones.fill(tensor, bits if self._guarding.poisons_unwritten else 0)
        if self._guarding.around_allocations:
            self._add_zones(tensor, bits)
        _wait_for_stream(tensor)

    def grown(self, tensor: torch.Tensor, bytes_before: int) -> None:
        bits = self._next_filler(tensor, is_argument=False)
        guard_zones.fill(tensor, bits if self._guarding.poisons_unwritten else 0, bytes_before)
        _wait_for_stream(tensor)

    def _next_filler(self, tensor: torch.Tensor, is_argument: bool) -> int:
        """fp8 has only two NaNs. Arguments get one and allocations the other."""
        self._buffers += 1
        return guard_zones.filler(tensor.dtype, 2 * self._buffers + is_argument)

    def _add_zones(self, tensor: torch.Tensor, bits: int) -> None:
        if self._bytes_kept > _MOST_BYTES_KEPT:
            self.overrun()
            self._zones.clear()
            self._bytes_kept = 0
        zones = GuardZones.around(tensor, bits if self._guarding.poisons_zones else 0)
        self._zones.append(zones)
        self._bytes_kept += zones.nbytes

    def _would_change_compiled_code(self) -> bool:
        """Under a dispatch mode, older torch would run eagerly what is timed compiled."""
        if self._may_replay and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            return True
        may_be_compiled = self._is_timed_shape and "torch._dynamo" in sys.modules
        return may_be_compiled and not hasattr(TorchDispatchMode, "ignore_compile_internals")


class _Allocations(EagerMode):  # type: ignore[no-untyped-call]
    """Reports new tensors and calls of custom operators to a watch."""

    supports_higher_order_operators = True

    def __init__(self, watch: TorchMemoryWatch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # What has been compiled runs as it is.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _UNWRITTEN or func in _WRITTEN:
            result = func(*args, **kwargs)
            if _can_guard(result) and not kwargs.get("pin_memory") and not _may_pin(result, kwargs):
                self._watch.allocated(result, is_written=func in _WRITTEN)
            return result
        if func in _RESIZING and guard_zones.is_plain(args[0]):
            return self._resize(func, args, kwargs)
        if custom_operators.is_custom(func):
            return self._call_custom(func, args, kwargs)
        if any(isinstance(arg, torch.Tensor) and arg.is_complex() for arg in args):
            return _with_lazy_conjugates(func, args, kwargs)
        return func(*args, **kwargs)

    def _resize(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        tensor = args[0]
        guard_zones.make_resizable(tensor)
        bytes_before = tensor.untyped_storage().nbytes()
        result = func(*args, **kwargs)
        if _can_guard(tensor):
            self._watch.grown(tensor, bytes_before)
        return result

    def _call_custom(self, func: Any, args: Any, kwargs: Any) -> Any:
        """torch leaves a mode while an operator runs. This one follows it into its kernel."""
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not tensors or not all(map(guard_zones.is_plain, tensors)):
            return func(*args, **kwargs)
        self._watch.operator_calls.append(custom_operators.CustomCall(func, args, kwargs))
        backend = _BACKENDS["cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"]
        with self:
            return func.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)


def _with_lazy_conjugates(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Inside a mode, torch ignores the `conj()` that its own solvers apply to their tensors."""
    with ExitStack() as stack:
        for key in (torch.DispatchKey.Conjugate, torch.DispatchKey.Negative):
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return func(*args, **kwargs)


def _can_guard(tensor: Any) -> bool:
    """An empty tensor is there to be resized. Nothing runs while a CUDA graph is recorded."""
    if not (guard_zones.is_plain(tensor) and tensor.numel()):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _may_pin(result: torch.Tensor, kwargs: Any) -> bool:
    """A copy to the host that does not block goes to pinned memory, and may not be there yet."""
    return bool(kwargs.get("non_blocking")) and result.is_cpu


def _wait_for_stream(tensor: torch.Tensor) -> None:
    """The code may write to a new buffer from another stream, which the filler must not undo."""
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
