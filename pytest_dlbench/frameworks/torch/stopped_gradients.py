"""Finds the values through which stock code sends no gradient on purpose, and holds them still.

Those are an embedding's padding row, and what an installed model library detaches. A detach
anywhere else may be an accident. Held still, they add no slope to a finite difference, just as they
add none to the gradient.

An embedding with `scale_grad_by_freq` sends back only a share of each row's gradient, so the row
moves by that share. With `max_norm` it shortens rows outside the graph, so that change is held.

An attention row whose keys are all masked by the lowest number is held too, and loses its gradient.
The mask swallows the scores, so what torch gives there is not a derivative.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_dlbench.frameworks.torch.library_code import is_library_code

_EMBEDDINGS = (torch.nn.functional.embedding, torch.embedding)
_DETACHES = (torch.Tensor.detach, torch.detach)
_SOFTMAXES = (torch.nn.functional.softmax, torch.softmax, torch.Tensor.softmax)
_ATTENTION = torch.nn.functional.scaled_dot_product_attention
# Added to a number below this, even float64 keeps nothing of a score.
_SWALLOWS_SCORES = -1e30

# Given a tensor, returns what it was in the recorded pass. In that pass itself it returns None.
_AtStart = Callable[[torch.Tensor], torch.Tensor | None]


class TorchStoppedGradients:
    """The stopped values of one pass, in the order in which it met them."""

    def __init__(self) -> None:
        self._values: list[torch.Tensor] = []

    @property
    def found(self) -> bool:
        return bool(self._values)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def record(tensor: torch.Tensor) -> None:
            self._values.append(tensor.detach().clone())

        with _watching(record):
            yield

    @contextmanager
    def holding(self) -> Iterator[None]:
        remaining = iter(self._values)

        def recall(tensor: torch.Tensor) -> torch.Tensor | None:
            recorded = next(remaining, None)
            # With another shape, the pass has taken another path.
            return recorded if recorded is not None and recorded.shape == tensor.shape else None

        with _watching(recall):
            yield


def _stopped(result: torch.Tensor, is_stopped: torch.Tensor) -> torch.Tensor:
    """It adds nothing to the graph, which a checkpoint would fail to compute again."""
    if result.requires_grad:
        result.register_hook(  # type: ignore[no-untyped-call]
            lambda gradient: gradient.masked_fill(is_stopped, 0)
        )
    return result


@contextmanager
def _watching(at_start: _AtStart) -> Iterator[None]:
    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(_WatchStops(at_start))
        yield


class _WatchStops(TorchFunctionMode):
    def __init__(self, at_start: _AtStart) -> None:
        super().__init__()
        self._at_start = at_start

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _EMBEDDINGS:
            return self._embed(func, args, kwargs)
        result = func(*args, **kwargs)
        if (is_masked := _masked_rows(func, args, kwargs)) is not None and is_masked.any():
            return self._hold(result, is_masked)
        # Inside an `autograd.Function` gradients are off, and a detach stops nothing.
        stops = func in _DETACHES and torch.is_grad_enabled() and result.is_floating_point()
        if stops and _is_in_a_model_library(sys._getframe()):
            return self._hold(result, result.new_ones((), dtype=torch.bool))
        return result

    def _hold(self, result: torch.Tensor, is_stopped: torch.Tensor) -> torch.Tensor:
        if (recorded := self._at_start(result)) is not None:
            # What is detached shares its memory with a tensor that has to go on moving.
            result = result if result.requires_grad else result.clone()
            result.data.copy_(torch.where(is_stopped, recorded, result.detach()))
        return _stopped(result, is_stopped)

    def _embed(self, func: Any, args: Any, kwargs: Any) -> torch.Tensor:
        is_operator = func is torch.embedding
        names = ("weight", "indices") if is_operator else ("input", "weight")
        given = (
            dict(zip((*names, "padding_idx", "scale_grad_by_freq"), args, strict=False)) | kwargs
        )
        weight, indices = given["weight"], given["indices" if is_operator else "input"]
        if given.get("max_norm") is not None:
            self._shorten_rows(weight.detach(), indices, given["max_norm"], given["norm_type"])
            kwargs = kwargs | {"max_norm": None}
        result: torch.Tensor = func(*args, **kwargs)
        if given.get("scale_grad_by_freq") and (recorded := self._at_start(result)) is not None:
            counts = indices.flatten().bincount()[indices].unsqueeze(-1)
            result.data.copy_(recorded + (result.detach() - recorded) / counts)
        row = given.get("padding_idx")
        if row is None or (is_operator and row < 0):
            return result
        return self._hold(result, indices.eq(row % len(weight)).unsqueeze(-1))

    def _shorten_rows(
        self, weight: torch.Tensor, indices: torch.Tensor, max_norm: float, norm_type: float
    ) -> None:
        """In place, as `max_norm` does, but by as much as in the recorded pass."""
        rows = torch.unique(indices)
        before = weight[rows]
        torch.embedding_renorm_(weight, rows, max_norm, norm_type)
        if (change := self._at_start(weight[rows] - before)) is not None:
            weight[rows] = before + change


def _masked_rows(func: Any, args: Any, kwargs: Any) -> torch.Tensor | None:
    """The rows of a softmax or an attention that are wholly masked. None for any other call."""
    if func in _SOFTMAXES:
        given = dict(zip(("input", "dim"), args, strict=False)) | kwargs
        scores, axis = given["input"], given.get("dim")
    elif func is _ATTENTION:
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
        scores, axis = given.get("attn_mask"), -1
    else:
        return None
    if type(scores) is not torch.Tensor or not scores.is_floating_point() or axis is None:
        return None
    # torch itself deals with a row of infinities.
    is_masked = (scores < _SWALLOWS_SCORES).all(axis, keepdim=True)
    return is_masked & scores.isfinite().any(axis, keepdim=True)


def _is_in_a_model_library(frame: FrameType) -> bool:
    """Whether the call that reached this frame, through any other modes, was made by one."""
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return is_library_code(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)
