"""Opens what torch registers as a pytree, its generators, and tensors that are not plain."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

from pytest_dlbench.adapter import Pytree
from pytest_dlbench.frameworks.torch import subclasses

_INDICES = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def open_pytree(value: Any) -> Pytree | None:
    if isinstance(value, torch.Tensor):
        return _unusual_tensor(value)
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
    """Seeded from NumPy's generator, which the check seeds for each call."""
    return torch.Generator(generator.device).manual_seed(int(np.random.randint(2**31)))


def _packed(parts: Sequence[Any]) -> PackedSequence:
    data, batch_sizes, *order = parts
    if isinstance(batch_sizes, torch.Tensor):
        batch_sizes = batch_sizes.cpu()  # torch reads them on the host, whatever the device.
    return PackedSequence._make([data, batch_sizes, *order])


def _unusual_tensor(tensor: torch.Tensor) -> Pytree | None:
    """A plain copy of any of these would run other code than the user's."""
    if tensor.is_sparse or tensor.layout in _INDICES:
        return _sparse(tensor)
    if tensor.layout == torch.jagged:
        return _jagged(tensor)
    if tensor.is_mkldnn:
        return _converted(tensor.to_dense(), torch.Tensor.to_mkldnn)
    if subclasses.is_wrapper(tensor):
        return Pytree({}, lambda _: tensor)
    kind: Any = type(tensor)
    is_plain = kind in (torch.Tensor, torch.nn.Parameter)
    if is_plain or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return None

    def as_subclass(plain: torch.Tensor) -> Any:
        made = plain.as_subclass(kind)
        vars(made).update(vars(tensor))
        return made

    return _converted(tensor.as_subclass(torch.Tensor), as_subclass)


def _converted(plain: torch.Tensor, convert: Callable[[torch.Tensor], Any]) -> Pytree:
    def rebuild(parts: Sequence[Any]) -> Any:
        return parts[0] if isinstance(parts[0], np.ndarray) else convert(parts[0])

    return Pytree({"": plain}, rebuild)


def _jagged(tensor: Any) -> Pytree:
    children = {
        ".values": tensor.values(),
        ".offsets": tensor.offsets(),
        ".lengths": tensor.lengths(),
    }

    def rebuild(parts: Sequence[Any]) -> Any:
        values, offsets, lengths = (None if p is None else torch.as_tensor(p) for p in parts)
        assert values is not None
        return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, tensor._ragged_idx)

    return Pytree(children, rebuild)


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
