"""Makes and converts tensors that are too large to go by way of NumPy."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.frameworks.torch import tensors


def random(kind: Literal["normal", "uniform"], count: int, seed: int, device: str) -> torch.Tensor:
    place = tensors.native_device(device)
    generator = torch.Generator(place).manual_seed(seed)
    draw = torch.randn if kind == "normal" else torch.rand
    return draw(count, generator=generator, device=place, dtype=torch.float32)


def cast(tensor: torch.Tensor, dtype: str) -> torch.Tensor:
    dense = tensor.detach().to_dense()
    return dense.to(tensors.native_dtype(dtype), copy=True, memory_format=torch.contiguous_format)


def detached(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense()


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    return tensors.copy_into(
        tensors.with_strides(tuple(tensor.shape), strides, tensor.dtype, tensor.device), tensor
    )


def mostly_zeros(
    shape: Shape, index: tuple[Array, ...], values: Array, dtype: str, device: str
) -> torch.Tensor:
    kind = tensors.native_dtype(dtype)
    place = tensors.native_device(device)
    if device == "cpu":
        # torch writes its zeros. NumPy's take no memory until something else is written there.
        untouched = np.zeros(int(np.prod(shape)) * kind.itemsize, np.uint8)
        tensor = torch.from_numpy(untouched).view(kind).view(shape)
    else:
        tensor = torch.zeros(shape, dtype=kind, device=place)
    positions = tuple(torch.from_numpy(np.array(one)).to(place) for one in index)
    tensor[positions] = tensors.create(values, dtype, device)
    return tensor.detach()


def assemble(pieces: Iterable[torch.Tensor], shape: Shape, dtype: str, device: str) -> torch.Tensor:
    """Each piece goes straight to its place, so there is never a second copy of the whole."""
    place = tensors.native_device(device)
    tensor = torch.empty(shape, dtype=tensors.native_dtype(dtype), device=place)
    flat = tensor.view(-1)
    start = 0
    for piece in pieces:
        flat[start : start + len(piece)] = piece
        start += len(piece)
    return tensor
