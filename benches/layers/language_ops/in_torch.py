"""The operators as they are written in torch."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

# Older releases of torch lack these.
HAS_VARLEN = find_spec("torch.nn.attention.varlen") is not None
HAS_GROUPED_PRODUCT = hasattr(F, "grouped_mm")
HAS_SCALED_PRODUCT = hasattr(F, "scaled_mm")


def rope_table(tokens, half):
    frequencies = 10_000 ** -(torch.arange(half) / half)
    angles = torch.arange(tokens)[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rope(x, table):
    cos, sin = (torch.cat([part, part], dim=-1) for part in table)
    first, second = x.chunk(2, dim=-1)
    return (x * cos + torch.cat([-second, first], dim=-1) * sin).to(x.dtype)


def swiglu(gate, up):
    return F.silu(gate) * up


def _attention(q, k, v, **options):
    """torch takes the heads before the length."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)


def grouped_attention(q, k, v, causal):
    return _attention(q, k, v, is_causal=causal, enable_gqa=True)


def varlen_attention(q, k, v, offsets, longest):
    """`varlen_attn` needs half precision on a GPU. Jagged tensors work everywhere."""
    if HAS_VARLEN and q.is_cuda and q.dtype in (torch.float16, torch.bfloat16):
        from torch.nn.attention.varlen import varlen_attn

        return varlen_attn(q, k, v, offsets, offsets, longest, longest)
    jagged = (
        torch.nested.nested_tensor_from_jagged(x, offsets, max_seqlen=longest) for x in (q, k, v)
    )
    return _attention(*jagged).values()


def paged_attention(q, keys, values, table, lengths):
    k, v = (cache[table].flatten(1, 2) for cache in (keys, values))
    filled = torch.arange(k.shape[1], device=q.device) < lengths[:, None, None, None]
    return _attention(q[:, None], k, v, attn_mask=filled, enable_gqa=True)[:, 0]


def linear_cross_entropy(x, weight, labels):
    """A torch without the fused operator makes all the logits."""
    if not hasattr(F, "linear_cross_entropy"):
        return F.cross_entropy(F.linear(x, weight).float(), labels)
    # The backward pass is timed many times on one graph.
    in_chunks = torch.nn.LinearCrossEntropyOptions(allow_retain_graph=True)
    return F.linear_cross_entropy(x, weight, labels, options=in_chunks)


def routed_experts(x, logits, weights, k):
    top, chosen = logits.topk(k)
    experts, order = chosen.flatten().sort()
    every_expert = torch.arange(len(weights), device=x.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    products = F.grouped_mm(x[order // k], weights, offs=ends)
    by_token = products[order.argsort()].unflatten(0, (-1, k))
    return (by_token * top.softmax(1)[..., None]).sum(1)


def int8_product(a, b):
    """On the CPU, `_int_mm` gives wrong sums for an expanded factor."""
    return torch._int_mm(a.contiguous(), b.contiguous().T)


def row_scaled_product(a, b, a_scales, b_scales):
    rows = F.ScalingType.RowWise
    return F.scaled_mm(a, b.T, a_scales, rows, b_scales.T, rows)


def block_scaled_product(a, b, a_scales, b_scales):
    blocks = F.ScalingType.BlockWise1x128
    return F.scaled_mm(a, b.T, a_scales, blocks, b_scales, blocks)


def has_row_scales(device):
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)


def has_block_scales(device):
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
