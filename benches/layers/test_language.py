"""A language model's operators. The full sizes are those of a model of about a billion weights."""

import math
from importlib import import_module

import pytest
from language_ops import plain

from pytest_dlbench import Choice, Derived, Dim, Input, Offsets

pytestmark = pytest.mark.dlbench(
    frameworks=["torch", "tensorflow", "jax"], precisions="all", by_default=["torch-fp32"]
)
inference = pytest.mark.dlbench(phases="forward")
fp8_to_bf16 = pytest.mark.dlbench(precisions="bf16", phases="forward", by_default=["torch"])
# On the CPU, JAX cannot compile its bf16 attention for one head and one token.
LEAST_HEADS = 2


@pytest.fixture
def ops(dl_framework):
    return import_module(f"language_ops.in_{dl_framework}")


@pytest.fixture
def tokens(dl_size):
    return Dim("tokens", dl_size.pick(64, 4096))


@pytest.fixture
def heads(dl_size):
    """The key heads, the query heads that share each, and the depth of a head."""
    kv_heads, group, depth = dl_size.pick((2, 3, 16), (8, 4, 64))
    return Dim("kv_heads", kv_heads), Dim("group", group, min=LEAST_HEADS), depth


def products(*sizes, backward=2):
    """The FLOPs of as many multiply-adds as the product of `sizes`, and of their gradients."""
    flops = 2 * math.prod(getattr(size, "size", size) for size in sizes)
    return {"forward": flops, "backward": backward * flops}


def traffic(precision, elements, forward, backward):
    """The bytes of so many tensors in each phase, which all have that many elements."""
    each = elements.size * (2 if precision in ("fp16", "bf16") else 4)
    return {"forward": forward * each, "backward": backward * each}


def test_rope(dlbench, dl_size, dl_precision, ops, tokens):
    heads, half = Dim("heads", dl_size.pick(4, 32)), Dim("half", 32)
    x, table = Input(tokens, heads, 2 * half), Derived(ops.rope_table, tokens, half)
    moved = traffic(dl_precision, tokens * heads * 2 * half, forward=2, backward=2)
    dlbench(ops.rope, x, table, reference=plain.rope, bytes=moved)


def test_swiglu(dlbench, dl_size, dl_precision, ops, tokens):
    width = Dim("width", dl_size.pick(512, 8192))
    x = Input(tokens, width)
    moved = traffic(dl_precision, tokens * width, forward=3, backward=5)
    dlbench(ops.swiglu, x, x, reference=plain.swiglu, bytes=moved)


def test_grouped_attention(dlbench, dl_size, ops, heads):
    kv_heads, group, depth = heads
    batch, length = Dim("batch", dl_size.pick(2, 4)), Dim("length", dl_size.pick(32, 1024))
    q, kv = Input(batch, length, kv_heads * group, depth), Input(batch, length, kv_heads, depth)
    flops = products(*q.dims, length + 1)  # Two products, each over a triangle.
    arguments = q, kv, kv, Choice(True, False)
    dlbench(ops.grouped_attention, *arguments, reference=plain.grouped_attention, flops=flops)


def test_varlen_attention(dlbench, dl_size, ops, tokens):
    sequences = Dim("sequences", dl_size.pick(4, 8))
    heads = Dim("heads", dl_size.pick(3, 16), min=LEAST_HEADS)
    x, offsets = Input(tokens, heads, dl_size.pick(16, 64)), Offsets(sequences, tokens)
    longest = Derived(lambda offsets: int(max(offsets[1:] - offsets[:-1])), offsets)
    flops = products(2, *x.dims, tokens // sequences)
    arguments = x, x, x, offsets, longest
    dlbench(ops.varlen_attention, *arguments, reference=plain.varlen_attention, flops=flops)


@inference
def test_paged_attention(dlbench, dl_size, ops, heads):
    kv_heads, group, depth = heads
    batch, pages = Dim("batch", dl_size.pick(4, 32)), Dim("pages", dl_size.pick(4, 128))
    pool = batch * pages + 3
    q, cache = Input(batch, kv_heads * group, depth), Input(pool, 16, kv_heads, depth)
    table = Input(batch, pages, integers=pool, distinct=True, dtype="int32")
    lengths = Input(batch, low=1, integers=pages * 16 + 1, dtype="int32")
    dlbench(ops.paged_attention, q, cache, cache, table, lengths, reference=plain.paged_attention)


def test_linear_cross_entropy(dlbench, dl_size, ops, tokens):
    words, width = map(Dim, ("words", "width"), dl_size.pick((500, 32), (32_000, 2048)))
    arguments = (
        Input(tokens, width),
        Input(words, width, low=-0.1, high=0.1),
        Input(tokens, integers=words, ignore=-100),
    )
    # A fused operator makes its gradients with the loss, so the backward pass's work is unknown.
    flops = products(tokens, width, words)["forward"]
    dlbench(ops.linear_cross_entropy, *arguments, reference=plain.linear_cross_entropy, flops=flops)


def test_routed_experts(dlbench, dl_size, dl_framework, ops, tokens):
    if dl_framework == "tensorflow":
        pytest.skip("TensorFlow has no grouped product")
    if dl_framework == "torch" and not ops.HAS_GROUPED_PRODUCT:
        pytest.skip("this release of torch has no grouped_mm")
    k, count, width, hidden = dl_size.pick((2, 8, 32, 48), (8, 32, 1024, 512))
    experts = Dim("experts", count, min=k)
    width, hidden = Dim("width", width, multiple_of=8), Dim("hidden", hidden, multiple_of=8)
    arguments = Input(tokens, width), Input(tokens, experts), Input(experts, width, hidden), k
    flops = products(tokens, k, width, hidden)
    dlbench(ops.routed_experts, *arguments, reference=plain.routed_experts, flops=flops)


@pytest.fixture
def mnk(dl_size):
    """Sizes that a GPU's 8-bit products accept."""
    m, n, k = dl_size.pick((64, 64, 256), (4096, 8192, 2048))
    return Dim("m", m, min=17), Dim("n", n, multiple_of=16), Dim("k", k, multiple_of=16)


@pytest.mark.dlbench(precisions="fp32", phases="forward")
def test_int8_product(dlbench, ops, mnk):
    m, n, k = mnk
    a, b = (Input(rows, k, low=-128, integers=128, dtype="int8") for rows in (m, n))
    dlbench(ops.int8_product, a, b, reference=plain.int8_product, flops=products(m, n, k))


@pytest.fixture
def fp8_ops(dl_framework, dl_device, ops):
    if dl_framework == "tensorflow":
        pytest.skip("TensorFlow has no fp8 product")
    if dl_framework == "torch" and not ops.HAS_SCALED_PRODUCT:
        pytest.skip("this release of torch has no scaled_mm")
    if dl_framework == "torch" and not ops.has_row_scales(dl_device.native):
        pytest.skip("torch's fp8 products need a GPU of compute capability 8.9")
    return ops


def scales(rows, blocks, layout="contiguous"):
    return Input(rows, blocks, low=0.01, high=2, dtype="fp32", grad=False, layout=layout)


@fp8_to_bf16
def test_row_scaled_fp8(dlbench, fp8_ops, mnk):
    m, n, k = mnk
    a, b = Input(m, k, dtype="fp8_e4m3"), Input(n, k, dtype="fp8_e4m3")
    arguments = a, b, scales(m, 1), scales(n, 1)
    flops = products(m, n, k)
    dlbench(fp8_ops.row_scaled_product, *arguments, reference=plain.scaled_product, flops=flops)


@fp8_to_bf16
def test_block_scaled_fp8(dlbench, dl_size, dl_framework, dl_device, fp8_ops):
    if dl_framework == "torch" and not fp8_ops.has_block_scales(dl_device.native):
        pytest.skip("torch takes a scale for 128 elements only on a GPU of compute capability 9")
    m, n, blocks = dl_size.pick((64, 64, 2), (4096, 8192, 16))
    m, n, blocks = Dim("m", m, multiple_of=16), Dim("n", n, multiple_of=16), Dim("blocks", blocks)
    a, b = (Input(rows, blocks * 128, dtype="fp8_e4m3") for rows in (m, n))
    arguments = a, b, scales(m, blocks, "transposed"), scales(n, blocks, "transposed")
    flops = products(m, n, blocks * 128)
    dlbench(fp8_ops.block_scaled_product, *arguments, reference=plain.scaled_product, flops=flops)
