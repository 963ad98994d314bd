"""Reads and loads a large weight from the user's own tensor, and diverts its gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from pytest_dlbench.adapter import Array, Tape, Variable, WeightValues
from pytest_dlbench.frameworks.torch import tensors
from pytest_dlbench.frameworks.torch.autograd import TorchTape
from pytest_dlbench.frameworks.torch.modules import TorchVariable
from pytest_dlbench.host_memory import trim_heap

_SOURCE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Small enough for a piece to stay in cache while it is rounded, widened and shifted.
_PIECE = 2**17
# A small allocation splits the hole that a gradient left in the heap, so the next does not fit it.
# The holes are handed back after this many bytes.
_MOST_FREED = 2**28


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
            return in_float64(values, torch.device("cpu")).numpy()
        array = np.from_dlpack(_rounded(source, values).to("cpu", torch.float32).contiguous())
    array.flags.writeable = False  # It may be the user's own memory.
    return array


def load(variable: Variable, values: WeightValues, dtype: str, device: str) -> None:
    assert isinstance(variable, TorchVariable)
    target = variable.only_storage(dtype, device)
    if values.shift:
        target.copy_(in_float64(values, target.device))
    elif values.rounding == dtype:
        target.copy_(values.source)
    else:
        target.copy_(_rounded(values.source, values))


def _rounded(tensor: torch.Tensor, values: WeightValues) -> torch.Tensor:
    if values.rounding in (None, "fp32"):
        return tensor
    return tensor.to(tensors.native_dtype(values.rounding))


def fill(target: torch.Tensor, values: WeightValues, start: int = 0) -> torch.Tensor:
    """Write the entries from `start` along the first axis to a contiguous tensor in float64."""
    source = values.source[start : start + len(target)]
    step = len(source)
    if target.is_cpu:
        step = max(_PIECE * len(source) // source.numel(), 1)
    for first in range(0, len(source), step):
        piece = source[first : first + step].to(target.device)
        target[first : first + step] = _rounded(piece, values)
    if values.shift:
        tall, flat = (torch.from_numpy(factor).to(target.device) for factor in values.shift)
        rows = len(tall) // len(values.source)
        matrix = target.view(-1, flat.shape[1])
        matrix.addmm_(tall[start * rows : start * rows + len(matrix)], flat)
    return target


def in_float64(values: WeightValues, place: torch.device) -> torch.Tensor:
    return fill(torch.empty(values.source.shape, dtype=torch.float64, device=place), values)


def divert_gradients(
    tape: Tape, sinks: Sequence[tuple[torch.Tensor, Callable[[torch.Tensor], None]]]
) -> None:
    assert isinstance(tape, TorchTape)
    by_weight = {id(weight): sink for weight, sink in sinks}
    diverter = _Diverter()
    for node in tape.nodes():
        weights = [getattr(following, "variable", None) for following, _ in node.next_functions]
        own_sinks = [by_weight.get(id(weight)) for weight in weights]
        if any(own_sinks):
            node.register_hook(partial(diverter.divert, own_sinks))


class _Diverter:
    """Hands gradients to their sinks, and now and then the memory that they had to the system."""

    def __init__(self) -> None:
        self._freed = 0

    def divert(
        self,
        sinks: Sequence[Callable[[torch.Tensor], None] | None],
        gradients: Sequence[Any],
        _: Any,
    ) -> tuple[Any, ...]:
        if self._freed > _MOST_FREED:
            trim_heap()
            self._freed = 0
        passed_on = []
        for sink, gradient in zip(sinks, gradients, strict=True):
            if sink and gradient is not None:
                with _disable_current_modes():
                    sink(gradient)
                    self._freed += gradient.numel() * gradient.element_size()
            passed_on.append(None if sink else gradient)
        return tuple(passed_on)
