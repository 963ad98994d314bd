"""Tensor subclasses with kernels of their own, as torchao's are, and the values they stand for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.nn.functional import linear, relu
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

# Each way in which a subclass may give its values, from the most direct.
_READERS: tuple[Callable[[Any], Any], ...] = (
    lambda tensor: tensor.get_original_weight(),
    lambda tensor: tensor.dequantize(),
    lambda tensor: tensor.full_tensor(),
    lambda tensor: _only_part(tensor),
    lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor),
)
# The products of torch.ao's dynamically quantised modules, and whether each ends in a ReLU.
_PACKED_PRODUCTS = {
    "linear_dynamic": False,
    "linear_dynamic_fp16": False,
    "linear_relu_dynamic": True,
    "linear_relu_dynamic_fp16": True,
}


def is_wrapper(value: object) -> bool:
    """Whether it is a dense tensor whose class implements torch's operators itself."""
    if not isinstance(value, torch.Tensor):
        return False
    kind: Any = type(value)
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    return value.layout == torch.strided and not value.is_nested


def parts(tensor: Any) -> Iterator[torch.Tensor]:
    """The plain tensors that hold its data."""
    if not is_wrapper(tensor):
        yield tensor
        return
    if hasattr(tensor, "__tensor_flatten__"):
        names = tensor.__tensor_flatten__()[0]
    else:
        names = [*vars(tensor), *getattr(tensor, "__slots__", ())]
    for name in names:
        if isinstance(part := getattr(tensor, name, None), torch.Tensor):
            yield from parts(part)


def _only_part(tensor: torch.Tensor) -> torch.Tensor | None:
    found = list(parts(tensor))
    return found[0] if len(found) == 1 else None


def unwrapped(tensor: torch.Tensor) -> torch.Tensor | None:
    """Its values as a plain tensor with no gradient, or None if it has no way to give them."""
    for read in _READERS:
        # A subclass raises what it likes for what it does not implement.
        with suppress(Exception), torch.no_grad():
            plain = read(tensor)
            if plain.shape == tensor.shape and plain.is_floating_point() and not is_wrapper(plain):
                return torch.Tensor.detach(plain).to(tensor.device)
    return None


def converted(tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One of the same class that stands for this dtype, or else the nearest that it can give."""
    with torch.no_grad():
        if tensor.device.type != device.type or device.index not in (None, tensor.device.index):
            tensor = tensor.to(device)
        if tensor.dtype == dtype:
            return tensor
        for convert in (lambda: tensor.to(dtype), lambda: _relabelled(tensor, dtype)):
            with suppress(Exception):
                made: torch.Tensor = convert()
                if type(made) is type(tensor) and made.dtype == dtype:
                    return made
    return tensor


def _relabelled(tensor: Any, dtype: torch.dtype) -> Any:
    """Some ignore `to`, and only note the dtype that they were made from."""
    names, notes = tensor.__tensor_flatten__()
    notes = tree_map(lambda note: dtype if note is tensor.dtype else note, notes)
    inner = {name: getattr(tensor, name) for name in names}
    return type(tensor).__tensor_unflatten__(inner, notes, tensor.shape, tensor.stride())


class PlainOperators(TorchFunctionMode):
    """Runs torch's own operators in the place of a packed weight's kernels, on its values.

    Args:
        dtype: That of the values. By default it is the other operand's.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _PACKED_PRODUCTS and isinstance(args[1], torch.ScriptObject):
            return _plain_product(args[0], args[1], _PACKED_PRODUCTS[name])
        operands = [a for a in (*args, *kwargs.values()) if isinstance(a, torch.Tensor)]
        others = [operand for operand in operands if not _is_packed(operand)]
        # With no other tensor, the call only asks about the weight or makes a view of it.
        if not others or len(others) == len(operands):
            return func(*args, **kwargs)
        dtype = self._dtype or next((t.dtype for t in others if t.is_floating_point()), None)

        def plain(value: Any) -> Any:
            found = unwrapped(value) if _is_packed(value) else None
            return value if found is None else found.to(dtype)

        return func(*map(plain, args), **{key: plain(value) for key, value in kwargs.items()})


def _is_packed(value: Any) -> bool:
    """Other subclasses, such as a masked tensor, mean more than their values."""
    if not is_wrapper(value) or value.requires_grad:
        return False
    can_dequantize = type(value).dequantize is not torch.Tensor.dequantize
    return can_dequantize or isinstance(value, torch.nn.Parameter)


def _plain_product(x: torch.Tensor, packed: Any, has_relu: bool) -> torch.Tensor:
    weight, bias = packed.unpack()
    y = linear(x, weight.dequantize().to(x.dtype), None if bias is None else bias.to(x.dtype))
    return relu(y) if has_relu else y
