"""Each compressor as a DDP communication hook."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from pytest_dlbench import compressors
from pytest_dlbench.communication import Communicator
from pytest_dlbench.errors import DlbenchError

# Takes a bucket, and returns a future of its averaged gradients.
Bound = Callable[[Any], Any]
_ALIGNMENT = 8


def copied(state: Any) -> Any:
    """A hook's state as it was before any step. The process group is shared, not copied."""
    quiet = logging.getLogger(powerSGD_hook.__name__)  # It warns of every copy.
    level = quiet.level
    quiet.setLevel(logging.ERROR)
    try:
        return copy.deepcopy(state, {id(dist.group.WORLD): dist.group.WORLD})
    finally:
        quiet.setLevel(level)


def of(compressor: compressors.Compressor, link: Communicator) -> Bound:
    match compressor:
        case compressors.Pair():
            return _PairHook(compressor, link)
        case compressors.Hook():
            return partial(_users, compressor.hook, copied(compressor.state))
        case compressors.Fp16():
            return partial(default_hooks.fp16_compress_hook, link.native)
        case compressors.PowerSgd(rank=rank):
            state = powerSGD_hook.PowerSGDState(link.native, rank, start_powerSGD_iter=2)
            return partial(powerSGD_hook.powerSGD_hook, state)
    return partial(default_hooks.allreduce_hook, link.native)


def _users(hook: Callable[..., Any], state: Any, bucket: Any) -> Any:
    if not isinstance(future := hook(state, bucket), torch.Future):
        raise DlbenchError(
            f"A DDP hook has to return a future of its tensor, not a {type(future).__name__}, "
            "as `dist.all_reduce(x, async_op=True).get_future().then(...)` does."
        )
    return future


class _PairHook:
    """A bucket's payloads travel as one run of bytes, after their shapes, which may vary."""

    def __init__(self, pair: compressors.Pair, link: Communicator) -> None:
        self._pair, self._link = pair, link
        self._lost: dict[int, Tensor] = {}

    def __call__(self, bucket: Any) -> Any:
        pair, gradients = self._pair, bucket.gradients()
        keys = list(map(id, bucket.parameters()))
        given = [g + self._lost.get(key, 0) for key, g in zip(keys, gradients, strict=True)]
        # A compressor may overwrite its argument, and error feedback still needs it.
        payloads = [pair.compress(g.clone() if pair.error_feedback else g) for g in given]
        parts = [_tensors(payload, bucket.buffer().device) for payload in payloads]
        bucket.buffer().zero_()
        for rank, theirs in enumerate(self._gathered([part for own in parts for part in own])):
            for index, (total, own) in enumerate(zip(gradients, parts, strict=True)):
                taken, theirs = theirs[: len(own)], theirs[len(own) :]
                single = not isinstance(payloads[index], tuple | list)
                restored = pair.decompress(taken[0] if single else tuple(taken), total.shape)
                if not isinstance(restored, Tensor) or restored.numel() != total.numel():
                    raise DlbenchError(f"decompress has to return a tensor of {list(total.shape)}.")
                total += (restored := restored.reshape(total.shape))
                if pair.error_feedback and rank == self._link.rank:
                    self._lost[keys[index]] = given[index] - restored
        done: Any = torch.futures.Future()
        done.set_result(bucket.buffer().div_(self._link.size))
        return done

    def _gathered(self, parts: Sequence[Tensor]) -> list[list[Tensor]]:
        link, device = self._link, parts[0].device
        own = torch.tensor(
            [size for part in parts for size in part.shape] or [0], dtype=torch.int32
        )
        link.allgather(header := link.empty(link.size * len(own), own := own.to(device)), own)
        layouts = [_layout(parts, sizes) for sizes in header.view(link.size, -1).tolist()]
        packed = torch.zeros(max(end for _, end in layouts), dtype=torch.uint8, device=device)
        for target, part in zip(_views(packed, parts, layouts[link.rank][0]), parts, strict=True):
            target.copy_(part)
        link.allgather(every := link.empty(link.size * len(packed), packed), packed)
        rows = every.view(link.size, len(packed))
        return [_views(row, parts, places) for row, (places, _) in zip(rows, layouts, strict=True)]


def _tensors(payload: Any, device: torch.device) -> list[Tensor]:
    parts = payload if isinstance(payload, tuple | list) else [payload]
    if not parts or not all(isinstance(part, Tensor | int | float) for part in parts):
        raise DlbenchError(
            "compress has to return a tensor, or a tuple of tensors and numbers, since all of it "
            "is sent. decompress is given the gradient's shape."
        )
    return [torch.as_tensor(part, device=device) for part in parts]


def _layout(parts: Sequence[Tensor], sizes: list[int]) -> tuple[list[tuple[int, list[int]]], int]:
    """Where each of a rank's tensors starts and its shape, and where they end."""
    places, at = [], 0
    for part in parts:
        shape, sizes = sizes[: part.ndim], sizes[part.ndim :]
        places.append((at, shape))
        at += -(-math.prod(shape) * part.element_size() // _ALIGNMENT) * _ALIGNMENT
    return places, at


def _views(
    row: Tensor, parts: Sequence[Tensor], places: Sequence[tuple[int, list[int]]]
) -> list[Tensor]:
    return [
        row[at : at + math.prod(shape) * part.element_size()].view(part.dtype).view(shape)
        for part, (at, shape) in zip(parts, places, strict=True)
    ]
