"""Opens what torch registers as a pytree, and its sparse tensors, sequences and generators."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from pytest_dlbench.adapter import Pytree

_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def open_pytree(value: Any) -> Pytree | None:
    if isinstance(value, torch.Tensor):
        return _sparse(value) if value.is_sparse or value.layout in _INDICES else None
    if isinstance(value, torch.Generator):
        return Pytree({}, lambda _: _reseeded(value))
    if isinstance(value, PackedSequence):
        return Pytree({f"[{index}]": part for index, part in enumerate(value)}, _packed)
    node = _pytree.SUPPORTED_NODES.get(type(value))
    if node is None:
        return None
    if node.flatten_with_keys_fn:
        keyed, context = node.flatten_with_keys_fn(value)
        children = {str(key): child for key, child in keyed}
    else:
        flat, context = node.flatten_fn(value)
        children = {f"[{index}]": child for index, child in enumerate(flat)}
    return Pytree(children, lambda parts: node.unflatten_fn(list(parts), context))


def _reseeded(generator: torch.Generator) -> torch.Generator:
    """Seeded from NumPy's generator, which the check seeds for every side."""
    return torch.Generator(generator.device).manual_seed(int(np.random.randint(2**31)))


def _packed(parts: Sequence[Any]) -> PackedSequence:
    data, batch_sizes, *order = parts
    if isinstance(batch_sizes, torch.Tensor):
        batch_sizes = batch_sizes.cpu()  # torch reads them on the host, whatever the device.
    return PackedSequence._make([data, batch_sizes, *order])


def _sparse(tensor: torch.Tensor) -> Pytree:
    """Only the stored values vary and have gradients."""
    plain = tensor.detach()
    if tensor.is_sparse:
        # The public accessors refuse a tensor that has not been coalesced.
        values, indices = plain._values(), {".indices": plain._indices()}
    else:
        values = plain.values()
        indices = {f".{name}": getattr(plain, name)() for name in _INDICES[tensor.layout]}
    children = {".values": values.detach().requires_grad_(tensor.requires_grad), **indices}
    return Pytree(children, partial(_sparse_like, plain))


def _sparse_like(like: torch.Tensor, parts: Sequence[Any]) -> Any:
    if isinstance(parts[0], np.ndarray):  # For a NumPy reference.
        return _sparse_like(like, [torch.from_numpy(part) for part in parts]).to_dense().numpy()
    values, *indices = parts
    if like.is_sparse:
        return torch.sparse_coo_tensor(
            indices[0], values, like.shape, is_coalesced=like.is_coalesced(), check_invariants=False
        )
    compressed, plain = indices
    return torch.sparse_compressed_tensor(
        compressed,
        plain,
        values,
        like.shape,
        layout=like.layout,
        device=values.device,
        check_invariants=False,
    )
