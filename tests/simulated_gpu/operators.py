"""torch's operators on the simulated card.

Its tensors are plain ones of torch's spare backend, over memory that is really the host's. Each
operator runs the CPU's kernel on that memory.
"""

import re
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map

from tests.simulated_gpu.card import CARD, DEVICE_ASSERT, Allocation

TYPE = "simulated"
_KEY = "PrivateUse1"
_CPU = torch.device("cpu")
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_aten = torch.ops.aten
# On the CPU these only change how a storage is looked at, so they work on any device's.
_VIEWS = {
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
}
# torch would look for a backend's own convolution, and for ways to copy or to make a tensor.
_WITHOUT_CPU_ENTRY = ("convolution", "convolution_backward")
_FACTORIES = {_aten.empty.memory_format, _aten.empty_strided.default}
# These take a tensor of the host's beside the card's: as indices, lengths or a scalar to fill with.
_MAY_MIX = re.compile("index$|_index_put_impl_|_pack_padded|_ctc_loss|_fused_adam")
_OUT_OF_RANGE = re.compile("out of (range|bounds)|should be between 0 and 1|must be smaller than")
_libraries = []


def device():
    return torch.device(TYPE, 0)


def on_host(tensor):
    """The same memory as a CPU tensor."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    alias.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
    return _with_bits_of(tensor, alias)


def _with_bits_of(source, target):
    torch._C._set_conj(target, source.is_conj())
    torch._C._set_neg(target, source.is_neg())
    return target


def _storage_on_card(storage):
    on_card = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device(), storage.nbytes()
    )
    on_card.allocation = Allocation(storage)
    return on_card


def _point_at(target, storage, like):
    _aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KEYS, target, storage, like.storage_offset(), like.shape, like.stride()
    )
    return target


def _on_card(tensor):
    """A tensor on the card that takes over the memory of this one."""
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotImplementedError("the simulated card has dense tensors only")
    empty = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    storage = _storage_on_card(tensor.untyped_storage())
    return _with_bits_of(tensor, _point_at(empty, storage, tensor))


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == TYPE


def _refuse_to_mix(op, args, kwargs):
    for value in tree_leaves((args, kwargs)):
        is_hosts = isinstance(value, torch.Tensor) and value.is_cpu and value.ndim
        if is_hosts and not _MAY_MIX.match(op._opname):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"cuda:0 and cpu! (in {op})"
            )


def _makes_host_wait(op, args):
    if op is _aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _written(op, args, kwargs):
    given = dict(zip((one.name for one in op._schema.arguments), args, strict=False)) | kwargs
    names = [one.name for one in op._schema.arguments if one.alias_info and one.alias_info.is_write]
    return [one for one in tree_leaves([given.get(name) for name in names]) if _is_on_card(one)]


class _Aliases:
    """The CPU tensors that stand for the card's during one operator."""

    def __init__(self, written):
        self._written = written
        self._by_original = {}
        self._originals = {}

    def to_host(self, value):
        if isinstance(value, torch.device):
            return _CPU
        if not _is_on_card(value):
            return value
        if id(value) not in self._by_original:
            if not value.numel() and any(value is one for one in self._written):
                alias = torch.empty(value.shape, dtype=value.dtype)  # The operator will size it.
            else:
                alias = on_host(value)
            self._by_original[id(value)], self._originals[id(alias)] = alias, value
        return self._by_original[id(value)]

    def to_card(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return self._originals[id(value)] if id(value) in self._originals else _on_card(value)

    def follow_resizes(self):
        for tensor in self._written:
            alias = self._by_original[id(tensor)]
            if alias.data_ptr() != tensor.data_ptr():
                _point_at(tensor, _storage_on_card(alias.untyped_storage()), alias)
            elif (alias.shape, alias.stride()) != (tensor.shape, tensor.stride()):
                _point_at(tensor, tensor.untyped_storage(), alias)

    @property
    def nbytes(self):
        return sum(alias.nbytes for alias in self._by_original.values())


def _run(op, *args, **kwargs):
    CARD.require_context()
    _refuse_to_mix(op, args, kwargs)
    if _makes_host_wait(op, args):
        CARD.current.synchronize()
    CARD.current.finish_writes()
    aliases = _Aliases(_written(op, args, kwargs))
    host_args, host_kwargs = tree_map(aliases.to_host, (args, kwargs))
    results = tree_map(aliases.to_card, _compute(op, host_args, host_kwargs))
    aliases.follow_resizes()
    if op not in _FACTORIES:
        outputs = [one for one in tree_leaves(results) if _is_on_card(one)]
        CARD.launch(aliases.nbytes + sum(one.nbytes for one in outputs))
        _hold_back(outputs)
    return results


def _compute(op, args, kwargs):
    try:
        return op(*args, **kwargs)
    except (IndexError, RuntimeError) as error:
        # A card checks values only in its kernels, and cannot go on from there.
        if not _OUT_OF_RANGE.search(str(error)) or "Dimension" in str(error):
            raise
    CARD.fault(DEVICE_ASSERT)
    return CARD.current.synchronize()


def _hold_back(outputs):
    """What a side stream writes is not there until something waits for that stream."""
    if CARD.current is CARD.default or CARD.captured is not None:
        return
    for output in outputs:
        alias = on_host(output)
        alias.memory = output.untyped_storage()  # It has to last until the write.
        CARD.current.unwritten.append((alias, alias.clone()))
        alias.zero_()


def _copy(source, target, non_blocking=False):
    CARD.current.finish_writes()
    CARD.launch(source.nbytes + target.nbytes)
    if target.is_cpu:
        CARD.bytes_to_host += target.nbytes
    elif source.is_cpu:
        CARD.bytes_to_card += target.nbytes
    if (source.is_cpu or target.is_cpu) and not non_blocking:
        CARD.current.synchronize()
    to, of = (on_host(one) if _is_on_card(one) else one for one in (target, source))
    to.copy_(of)
    return target


def _resize(tensor, size, memory_format=None):
    like = torch.empty(size, dtype=tensor.dtype, memory_format=memory_format, device="meta")
    needed = like.nbytes + tensor.storage_offset() * tensor.itemsize
    if needed > tensor.untyped_storage().nbytes():
        _point_at(tensor, _larger(tensor.untyped_storage(), needed), tensor)
    return _aten.resize_.default.redispatch(_CPU_KEYS, tensor, size, memory_format=memory_format)


def _larger(storage, size):
    larger = torch.empty(size, dtype=torch.uint8, device=device()).untyped_storage()
    if storage.nbytes():
        larger[: storage.nbytes()].copy_(storage)
    return larger


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates
    if input_bias is not None:
        gates = gates + input_bias + hidden_bias
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    from_input, from_hidden = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, keep = ((from_input[gate] + from_hidden[gate]).sigmoid() for gate in (0, 1))
    candidate = (from_input[2] + reset * from_hidden[2]).tanh()
    return candidate + keep * (hidden - candidate), input_gates


def _named(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(_aten, packet), overload or "default")


def register():
    aten = torch.library.Library("aten", "IMPL")
    kernels = {"_copy_from": _copy, "resize_": _resize}
    with_cpu_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [one.removeprefix("aten::") for one in with_cpu_kernels if one.startswith("aten::")]
    for name in (*names, *_WITHOUT_CPU_ENTRY):
        if name in _VIEWS:
            kernels[name] = partial(_named(name).redispatch, _CPU_KEYS)
        else:
            kernels.setdefault(name, partial(_run, _named(name)))
    for name, kernel in kernels.items():
        aten.impl(name, kernel, _KEY)
    aten.impl("_thnn_fused_lstm_cell", _lstm_cell, f"Autograd{_KEY}")
    aten.impl("_thnn_fused_gru_cell", _gru_cell, f"Autograd{_KEY}")
    # As with CUDA, a variable's `data` may move between the host and the card.
    for key in (_KEY, f"Autograd{_KEY}"):
        aten.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
    _libraries.append(aten)
    # The backend has no allocator for torch to ask.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _larger(storage, storage.nbytes()) if storage.device.type == TYPE else clone(storage)
    )
