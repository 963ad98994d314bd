"""Runs torch's own operators with another dtype's rounding, or with its random numbers."""

import sys
import traceback
from contextlib import suppress
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.frameworks.torch.eager_mode import EagerMode

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_DRAWS = frozenset(
    getattr(torch.ops.aten, name)
    for name in ("rand", "rand_like", "randn", "randn_like", "uniform_", "normal_")
)
_PIECE = 2**17
# Their code runs around the operators of every backward pass.
_BYSTANDERS = frozenset({"pytest_dlbench", "torch"})


class _OnStockOperators(EagerMode):
    """Changes the operators that are torch's own, and that compute new values from their arguments.

    One that a user has registered, or given a kernel, is left as it is. So are those in an
    `autograd.Function` or in a hook of the backward pass, whose author answers for their rounding.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        registered = (key.split("/") for key in getattr(torch.library, "_impls", ()))
        self._replaced = {
            name.partition(".")[0]
            for namespace, name, *_, backend in registered
            if namespace == "aten" and backend in ("CPU", "CUDA")
        }

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_stock = func.namespace == "aten" and func._opname not in self._replaced
        computes = not (func.is_view or func._schema.is_mutable)
        if not (is_stock and computes) or types or _is_in_autograd_function() or _is_in_hook():
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class ExactOperators(_OnStockOperators):  # type: ignore[no-untyped-call]
    """Each operator computes in float64, and rounds its results once."""

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        results = func(*args, **kwargs)
        is_narrow = any(tensor.dtype in _NARROW for tensor in _floats((args, kwargs)))
        # A pointwise operator has no sum whose rounding could add up.
        if not is_narrow or torch.Tag.pointwise in func.tags or _draws(func, args, kwargs):
            return results
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))
        with suppress(RuntimeError, ValueError):  # Not every operator has float64.
            exact = _floats(func(*wide_args, **wide_kwargs))
            for result, wide in list(zip(_floats(results), exact, strict=True)):
                if result.shape == wide.shape and _is_new(result, args):
                    result.copy_(wide)
        return results


class RoundedOperators(_OnStockOperators):  # type: ignore[no-untyped-call]
    """Each operator's results in float64 are rounded to `dtype`, as if that had stored them."""

    def __init__(self, dtype: str) -> None:
        super().__init__()
        self._dtype = tensors.native_dtype(dtype)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        results = func(*args, **kwargs)
        for result in _floats(results):
            if result.dtype == torch.float64 and _is_new(result, args):
                for piece in _pieces(result):
                    rounded = piece.to(self._dtype)
                    # A mask of the lowest float64 stays finite, as that of the lowest bf16 does.
                    torch.where(rounded.isfinite(), rounded, piece, out=piece)
        return results


class NarrowDraws(EagerMode):  # type: ignore[no-untyped-call]
    """Random numbers in float64 are those that `dtype` would get, which are otherwise unrelated."""

    def __init__(self, dtype: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dtype = tensors.native_dtype(dtype)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket not in _DRAWS or "out" in kwargs:
            return func(*args, **kwargs)
        if (kwargs.get("dtype") or getattr(args[0], "dtype", None)) != torch.float64:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            narrow = torch.empty_like(args[0], dtype=self._dtype)
            return args[0].copy_(func(narrow, *args[1:], **kwargs))
        return func(*args, **kwargs | {"dtype": self._dtype}).double()


def _is_in_autograd_function() -> bool:
    """Its forward pass is the one place where torch switches forward-mode gradients off."""
    node = torch._C._current_autograd_node()
    is_in_backward = isinstance(node, torch.autograd.function.BackwardCFunction)
    return is_in_backward or not torch._C._is_fwd_grad_enabled()


def _is_in_hook() -> bool:
    """Whether a backward pass is in a user's Python code, other than to repeat a checkpoint."""
    if torch._C._current_graph_task_id() == -1:
        return False
    has_users_code = False
    # On a GPU the pass has a thread of its own, whose stack just ends.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module == "torch.utils.checkpoint":
            return False
        if frame.f_code is torch.autograd.graph._engine_run_backward.__code__:
            break
        has_users_code |= module.partition(".")[0] not in _BYSTANDERS
    return has_users_code


def _draws(func: Any, args: Any, kwargs: Any) -> bool:
    """Attention is tagged as random, but draws nothing without dropout."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    formals = func._schema.arguments
    given = {formal.name: formal.default_value for formal in formals}
    given |= dict(zip(given, args, strict=False)) | kwargs
    return bool(given.get("dropout_p", 1.0))


def _floats(tree: Any) -> list[torch.Tensor]:
    found = [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
    return [t for t in found if t.is_floating_point() and t.layout == torch.strided]


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Views of it, so that a large weight's gradient gets no temporaries of its own size."""
    count = tensor.numel() // _PIECE
    if count < 2:
        return (tensor,)
    return tensor.chunk(count, dim=tensor.stride().index(max(tensor.stride())))


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in _NARROW else tensor


def _is_new(result: torch.Tensor, args: Any) -> bool:
    """Whether it can be written. A few operators return a view without declaring it."""
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    is_expanded = 0 in result.stride()
    return not is_expanded and not any(is_alias(result, tensor) for tensor in _floats(args))
