"""Faults that only a declaration such as `Offsets` or `Choice` can reach, each with a twin."""

from functools import partial
from itertools import pairwise

import torch

from experiments.catalogue.entry import Catalogue, Op, op, with_twin
from pytest_dlbench import Choice, Derived, Dim, Input, Offsets

fault = Catalogue("torch")
correct = Catalogue("torch")
pair = partial(with_twin, fault, correct)
TOKENS = Dim("tokens", 24)


@pair("Dim arithmetic")
def heads_grouped_in_turn(wrong: bool) -> Op:
    """With the one key head that is timed, both groupings are the same."""

    def scores(q, k):
        group = len(q) // len(k)
        return (q * (k.repeat(group, 1) if wrong else k.repeat_interleave(group, 0))).sum(1)

    def reference(q, k):
        return (q.unflatten(0, (len(k), -1)) * k[:, None]).sum(2).flatten()

    kv_heads = Dim("kv_heads", 1, max=4)
    return op(scores, reference, Input(kv_heads * Dim("group", 4), 8), Input(kv_heads, 8))


@pair("Offsets")
def empty_segment_takes_a_row(wrong: bool) -> Op:
    def sums(x, offsets):
        least = 1 if wrong else 0
        bounds = pairwise(offsets.tolist())
        return torch.stack([x[start : max(end, start + least)].sum(0) for start, end in bounds])

    def reference(x, offsets):
        rows = torch.arange(len(x))
        return ((offsets[:-1, None] <= rows) & (rows < offsets[1:, None])).to(x.dtype) @ x

    return op(sums, reference, Input(TOKENS, 8), Offsets(Dim("segments", 4), TOKENS))


@pair("Choice")
def scale_lost_with_a_residual(wrong: bool) -> Op:
    def activation(x, residual, scale):
        if not residual:
            return x.tanh() * scale
        return torch.add(x, x.tanh(), alpha=1 if wrong else scale)

    def reference(x, residual, scale):
        return x.tanh() * scale + x * residual

    return op(activation, reference, Input(TOKENS, 8), Choice(False, True), Choice(1.0, 0.5))


@pair("Derived")
def table_read_at_a_fixed_stride(wrong: bool) -> Op:
    """The table is read as if it always had the timed width."""

    def angles(tokens, width):
        return (torch.arange(tokens)[:, None] / torch.arange(1, width + 1)).cos()

    def scaled(x, table):
        stride = 8 if wrong else x.shape[1]
        places = torch.arange(len(x))[:, None] * stride + torch.arange(x.shape[1])
        return x * table.flatten()[places % table.numel()]

    width = Dim("width", 8)
    return op(scaled, torch.mul, Input(TOKENS, width), Derived(angles, TOKENS, width))


@pair("distinct")
def slot_zero_taken_for_padding(wrong: bool) -> Op:
    """The twin adds where the reference assigns, so it is right only for distinct slots."""
    count = 256

    def store(keys, slots):
        stored = slots > 0 if wrong else slots >= 0
        return keys.new_zeros(count, 8).index_add(0, slots, keys * stored[:, None])

    def reference(keys, slots):
        return keys.new_zeros(count, 8).index_put((slots,), keys)

    return op(store, reference, Input(TOKENS, 8), Input(TOKENS, integers=count, distinct=True))


@pair("integer range")
def int8_read_as_unsigned(wrong: bool) -> Op:
    def dequantize(weights, scales):
        return (weights.to(torch.uint8) if wrong else weights).to(scales.dtype) * scales

    weights = Input(TOKENS, 8, low=-128, integers=128, dtype="int8")
    return op(dequantize, torch.mul, weights, Input(TOKENS, 1))


@pair("fp8")
def first_fp8_scale_for_every_block(wrong: bool) -> Op:
    def dequantize(x, scales):
        blocks = x.to(scales.dtype).unflatten(1, (-1, 16))
        return (blocks * (scales[:, :1] if wrong else scales)[..., None]).flatten(1)

    def reference(x, scales):
        return x.to(scales.dtype) * scales.repeat_interleave(16, 1)

    blocks = Dim("blocks", 1, max=4)
    x = Input(TOKENS, blocks * 16, dtype="fp8_e4m3")
    return op(dequantize, reference, x, Input(TOKENS, blocks, low=0.01, high=2))
