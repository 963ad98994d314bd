"""Moves a tensor into a larger buffer, whose margins show a write past either end."""

from dataclasses import dataclass

import torch

from pytest_dlbench.adapter import INTEGER_FILLERS, Overrun

# Zones come in pages, which keeps a tensor as well aligned as any allocator does.
_PAGE = 4096
# A tile that overhangs a matrix has up to this many rows. Empirical, as are the limits in pages.
_TILE_ROWS = 128
_FEWEST_PAGES = 4
_MOST_PAGES = 32

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The bits of infinity, and the place of the payload's lowest bit. Six bits of payload go right
# below the one that would make the NaN quiet, so that it is still a NaN when cut to bf16.
_INFINITY_AND_SHIFT = {
    torch.float64: (0x7FF << 52, 45),
    torch.float32: (0xFF << 23, 16),
    torch.float16: (0x1F << 10, 3),
    torch.bfloat16: (0xFF << 7, 0),
}
_PAYLOADS = 63
_FP8_NANS = (0x7F, 0xFF)
_MARK = "_dlbench_has_guard_zones"


def filler(dtype: torch.dtype, number: int) -> int:
    """The bits that fill the buffer with this number.

    Buffers differ, so that a copy from one's zone to another's shows. The NaNs are signalling,
    since adding to a quiet one would leave its bits as they are.
    """
    real = dtype.to_real()
    if real in _INFINITY_AND_SHIFT:
        infinity, shift = _INFINITY_AND_SHIFT[real]
        return infinity | (1 + number % _PAYLOADS) << shift
    if dtype.is_floating_point:
        return _FP8_NANS[number % len(_FP8_NANS)]
    return INTEGER_FILLERS[number % len(INTEGER_FILLERS)]


def is_plain(tensor: object) -> bool:
    """Whether it is a tensor that is nothing but its elements, in memory that can be read."""
    if not isinstance(tensor, torch.Tensor):
        return False
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return False
    return (tensor.is_cpu or tensor.is_cuda) and not (tensor.is_quantized or tensor.is_nested)


def fill(tensor: torch.Tensor, bits: int, start: int = 0) -> None:
    """Fill the tensor's storage, from this byte on."""
    words = torch.empty(0, dtype=_word(tensor.dtype), device=tensor.device)
    words.set_(tensor.untyped_storage())
    is_bool = tensor.dtype == torch.bool
    words[start // words.itemsize :].fill_(min(bits, 1) if is_bool else bits)


def storage_key(tensor: torch.Tensor) -> int | None:
    # A gradient that is known to be zero, as that of `sgn` is, may have no memory at all.
    if is_plain(tensor) and tensor.numel() and not tensor._is_zerotensor():
        return tensor.untyped_storage().data_ptr()
    return None


@dataclass(frozen=True)
class GuardZones:
    """The memory on each side of one tensor, and the bits that were put there."""

    before: torch.Tensor
    after: torch.Tensor
    bits: int
    storage: int
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def around(cls, tensor: torch.Tensor, bits: int) -> "GuardZones":
        """Move `tensor`. Its new storage has the old one's size, so its offset stays too."""
        old = tensor.untyped_storage()
        word = _word(tensor.dtype)
        end = _PAGE + old.nbytes()
        count = (end + _bytes_after(tensor)) // word.itemsize
        buffer = torch.full((count,), bits, dtype=word, device=tensor.device)
        new = buffer.untyped_storage()[_PAGE:end]
        new.copy_(old)
        setattr(new, _MARK, True)
        _use_storage(tensor, new)
        before = buffer[: _PAGE // word.itemsize]
        after = buffer[end // word.itemsize :]
        return cls(before, after, bits, new.data_ptr(), tuple(tensor.shape), buffer.nbytes)

    def overrun(self) -> Overrun | None:
        for zone in (self.after, self.before):
            least, most = torch.aminmax(zone)
            if not least.item() == most.item() == self.bits:
                count = int(torch.count_nonzero(zone != self.bits))
                return Overrun(self.storage, self.shape, count, is_past_end=zone is self.after)
        return None


def make_resizable(tensor: torch.Tensor) -> None:
    """A storage between guard zones cannot grow, so the tensor moves to an ordinary one."""
    storage = tensor.untyped_storage()
    if storage.resizable() or not hasattr(storage, _MARK):
        return
    ordinary = storage.clone()  # type: ignore[no-untyped-call]
    if hasattr(storage, "_swap_data_ptr_"):  # Where torch has this, the tensor's views move too.
        storage._swap_data_ptr_(ordinary)
    else:
        _use_storage(tensor, ordinary)


def _use_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    tensor.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _word(dtype: torch.dtype) -> torch.dtype:
    return _INTEGERS[dtype.to_real().itemsize]


def _bytes_after(tensor: torch.Tensor) -> int:
    tile = _TILE_ROWS * max(tensor.stride(), default=1) * tensor.itemsize
    return _PAGE * min(max(tile // _PAGE, _FEWEST_PAGES), _MOST_PAGES)
