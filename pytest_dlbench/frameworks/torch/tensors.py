"""Between NumPy arrays and torch tensors."""

import math

import numpy as np
import torch

from pytest_dlbench.adapter import Array, TensorInfo
from pytest_dlbench.frameworks.torch import subclasses

# torch's type of device for what dlbench calls "cuda0", "cuda1" and so on.
GPU_TYPE = "cuda"
_FLOATS = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
# A view seldom starts where its storage does. This many elements keep it as well aligned.
_OFFSET = 256
# Fills the gaps in a strided tensor's storage. It is far enough from the drawn values to show.
_FILLER = -7.0
_NAMES = {dtype: name for name, dtype in _FLOATS.items()}


def native_dtype(dtype: str) -> torch.dtype:
    return _FLOATS.get(dtype) or getattr(torch, dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return _NAMES.get(dtype, str(dtype).removeprefix("torch."))


def native_device(device: str) -> torch.device:
    return torch.device(device.replace("cuda", f"{GPU_TYPE}:"))


def describe(tensor: torch.Tensor) -> TensorInfo:
    device = tensor.device
    kind = "cuda" if device.type == GPU_TYPE else device.type
    plain = tensor.layout != torch.strided or tensor.is_contiguous()
    return TensorInfo(
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        device=kind if kind == "cpu" else f"{kind}{device.index or 0}",
        nbytes=sum(part.numel() * part.element_size() for part in subclasses.parts(tensor)),
        strides=None if plain else tuple(tensor.stride()),
        wants_gradient=tensor.requires_grad,
    )


def create(
    array: Array, dtype: str, device: str, strides: tuple[int, ...] | None = None
) -> torch.Tensor:
    kind = native_dtype(dtype)
    place = native_device(device)
    if strides is None:
        return refill(torch.empty(array.shape, dtype=kind, device=place), array)
    return refill(with_strides(array.shape, strides, kind, place), array)


def with_strides(
    shape: tuple[int, ...], strides: tuple[int, ...], kind: torch.dtype, place: torch.device
) -> torch.Tensor:
    """A tensor to be filled, in a storage that is never smaller than a contiguous one's.

    A kernel that ignores strides then reads wrong values, not memory that is someone else's.
    """
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    filler = _FILLER if kind.is_floating_point else 0
    storage = torch.full(
        (_OFFSET + max(extent, math.prod(shape)),), filler, dtype=kind, device=place
    )
    return storage.as_strided(shape, strides, _OFFSET).detach()


def sparse_like(dense: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The values of `dense` in the sparse layout of `like`."""
    block = None
    if like.layout in (torch.sparse_bsr, torch.sparse_bsc):
        by_rows = like.layout == torch.sparse_bsr
        compressed = like.crow_indices() if by_rows else like.ccol_indices()
        block = like.values().shape[compressed.ndim : compressed.ndim + 2]
    return dense.to_sparse(layout=like.layout, blocksize=block, dense_dim=like.dense_dim())


def refill(tensor: torch.Tensor, array: Array) -> torch.Tensor:
    return copy_into(tensor, torch.from_numpy(np.require(array, requirements=["C", "W"])))


def copy_into(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    part = target.detach()
    # torch refuses to write to an expanded axis, whose elements are all the same one.
    for axis, step in enumerate(target.stride()):
        if step == 0 and target.shape[axis]:
            source = source.narrow(axis, 0, 1)
            part = part.narrow(axis, 0, 1)
    part.copy_(source)
    return target


def copy(tensor: torch.Tensor) -> torch.Tensor:
    if 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.jagged:
        tensor = tensor.values()
    elif tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def to_numpy(tensor: torch.Tensor) -> Array:
    if subclasses.is_wrapper(tensor) and (plain := subclasses.unwrapped(tensor)) is not None:
        tensor = plain
    dense = tensor.detach().to_dense()
    narrow = dense.is_floating_point() and dense.element_size() < 4
    dtype = torch.float32 if narrow else dense.dtype
    on_host = dense.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
    return on_host.numpy(force=True)
