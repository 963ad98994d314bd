"""Each compressor as a DDP communication hook."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from pytest_dlbench import compressors
from pytest_dlbench.communication import Communicator
from pytest_dlbench.errors import DlbenchError

# Takes a bucket, and returns a future of its averaged gradients.
BoundHook = Callable[[Any], Any]
# Bytes can be viewed as a dtype only at a multiple of its size, and the widest real one has 8.
_ALIGNMENT = 8
# Until this step PowerSGD sends gradients whole. It allows no earlier one with error feedback.
_FIRST_POWERSGD_STEP = 2


def copy_of_state(state: Any) -> Any:
    """A hook's state as it was before any step. The process group is shared, not copied."""
    quiet = logging.getLogger(powerSGD_hook.__name__)  # It warns of every copy.
    level = quiet.level
    quiet.setLevel(logging.ERROR)
    try:
        return copy.deepcopy(state, {id(dist.group.WORLD): dist.group.WORLD})
    finally:
        quiet.setLevel(level)


def hook_for(compressor: compressors.Compressor, link: Communicator) -> BoundHook:
    match compressor:
        case compressors.Pair():
            return _PairHook(compressor, link)
        case compressors.Hook():
            return partial(_call_users_hook, compressor.hook, copy_of_state(compressor.state))
        case compressors.Fp16():
            return partial(default_hooks.fp16_compress_hook, link.native)
        case compressors.PowerSgd(rank=rank):
            state = powerSGD_hook.PowerSGDState(
                link.native, rank, start_powerSGD_iter=_FIRST_POWERSGD_STEP
            )
            return partial(powerSGD_hook.powerSGD_hook, state)
    return partial(default_hooks.allreduce_hook, link.native)


def _call_users_hook(hook: Callable[..., Any], state: Any, bucket: Any) -> Any:
    future = hook(state, bucket)
    if not isinstance(future, torch.Future):
        raise DlbenchError(
            f"A DDP hook has to return a future of its tensor, not a {type(future).__name__}, "
            "as `dist.all_reduce(x, async_op=True).get_future().then(...)` does."
        )
    return future


class _PairHook:
    """The hook for a pair of functions, one to compress and one to decompress.

    A bucket's payloads travel as one run of bytes, after their shapes, which may vary.
    """

    def __init__(self, pair: compressors.Pair, link: Communicator) -> None:
        self._pair = pair
        self._link = link
        # What compression has lost of each parameter's gradient, for error feedback.
        self._lost: dict[int, Tensor] = {}

    def __call__(self, bucket: Any) -> Any:
        pair = self._pair
        gradients = bucket.gradients()
        keys = list(map(id, bucket.parameters()))
        given = [g + self._lost.get(key, 0) for key, g in zip(keys, gradients, strict=True)]
        # A compressor may overwrite its argument, and error feedback still needs it.
        payloads = [pair.compress(g.clone() if pair.error_feedback else g) for g in given]
        parts = [_tensors(payload, bucket.buffer().device) for payload in payloads]
        bucket.buffer().zero_()
        for rank, theirs in enumerate(self._gathered([part for own in parts for part in own])):
            received = iter(theirs)
            for index, total in enumerate(gradients):
                taken = tuple(islice(received, len(parts[index])))
                is_single = not isinstance(payloads[index], tuple | list)
                restored = self._decompress(taken[0] if is_single else taken, total)
                total += restored
                if pair.error_feedback and rank == self._link.rank:
                    self._lost[keys[index]] = given[index] - restored
        done: Any = torch.futures.Future()
        done.set_result(bucket.buffer().div_(self._link.size))
        return done

    def _decompress(self, payload: Any, like: Tensor) -> Tensor:
        restored = self._pair.decompress(payload, like.shape)
        if not isinstance(restored, Tensor) or restored.numel() != like.numel():
            raise DlbenchError(f"decompress has to return a tensor of {list(like.shape)}.")
        return restored.reshape(like.shape)

    def _gathered(self, parts: Sequence[Tensor]) -> list[list[Tensor]]:
        """Every rank's tensors."""
        device = parts[0].device
        sizes = [size for part in parts for size in part.shape]
        header = torch.tensor(sizes or [0], dtype=torch.int32).to(device)
        layouts = [_layout(parts, theirs) for theirs in self._allgather(header).tolist()]
        packed = torch.zeros(max(end for _, end in layouts), dtype=torch.uint8, device=device)
        own_places, _ = layouts[self._link.rank]
        for target, part in zip(_views(packed, parts, own_places), parts, strict=True):
            target.copy_(part)
        rows = self._allgather(packed)
        return [_views(row, parts, places) for row, (places, _) in zip(rows, layouts, strict=True)]

    def _allgather(self, own: Tensor) -> Tensor:
        """A row for each rank."""
        every: Tensor = self._link.empty(self._link.size * len(own), own)
        self._link.allgather(every, own)
        return every.view(self._link.size, len(own))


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
    places = []
    start = 0
    for part in parts:
        shape, sizes = sizes[: part.ndim], sizes[part.ndim :]
        places.append((start, shape))
        start += math.ceil(math.prod(shape) * part.element_size() / _ALIGNMENT) * _ALIGNMENT
    return places, start


def _views(
    row: Tensor, parts: Sequence[Tensor], places: Sequence[tuple[int, list[int]]]
) -> list[Tensor]:
    return [
        row[at : at + math.prod(shape) * part.element_size()].view(part.dtype).view(shape)
        for part, (at, shape) in zip(parts, places, strict=True)
    ]
