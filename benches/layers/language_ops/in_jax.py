"""The operators as they are written in JAX."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax


def rope_table(tokens, half):
    frequencies = 10_000 ** -(jnp.arange(half, dtype=jnp.float32) / half)
    angles = jnp.arange(tokens, dtype=jnp.float32)[:, None, None] * frequencies
    return jnp.cos(angles), jnp.sin(angles)


@jax.jit
def rope(x, table):
    cos, sin = (jnp.tile(part, 2) for part in table)
    first, second = jnp.split(x, 2, axis=-1)
    return (x * cos + jnp.concatenate([-second, first], axis=-1) * sin).astype(x.dtype)


@jax.jit
def swiglu(gate, up):
    return jax.nn.silu(gate) * up


@partial(jax.jit, static_argnames="causal")
def grouped_attention(q, k, v, causal):
    return jax.nn.dot_product_attention(q, k, v, is_causal=causal)


@jax.jit
def varlen_attention(q, k, v, offsets, longest):
    """Shapes are static, so packed sequences are kept apart by a mask."""
    segment = jnp.searchsorted(offsets, jnp.arange(len(q)), side="right", method="compare_all")
    return jax.nn.dot_product_attention(q, k, v, mask=segment[:, None] == segment)


@jax.jit
def paged_attention(q, keys, values, table, lengths):
    k, v = (lax.collapse(cache[table], 1, 3) for cache in (keys, values))
    return jax.nn.dot_product_attention(q[:, None], k, v, key_value_seq_lengths=lengths)[:, 0]


@jax.jit
def linear_cross_entropy(x, weight, labels):
    logits = jnp.matmul(x, weight.T, preferred_element_type=jnp.float32)
    picked = jnp.take_along_axis(logits, labels.clip(0)[:, None], axis=1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=1) - picked, where=labels >= 0)


@partial(jax.jit, static_argnames="k")
def routed_experts(x, logits, weights, k):
    top, chosen = lax.top_k(logits, k)
    order = chosen.ravel().argsort()
    counts = jnp.bincount(chosen.ravel(), length=len(weights)).astype(jnp.int32)
    products = lax.ragged_dot(x[order // k], weights, counts)
    by_token = products[order.argsort()].reshape(len(x), k, -1)
    return (by_token * jax.nn.softmax(top)[..., None]).sum(1)


@jax.jit
def int8_product(a, b):
    return jnp.matmul(a, b.T, preferred_element_type=jnp.int32)


@jax.jit
def row_scaled_product(a, b, a_scales, b_scales):
    product = jnp.matmul(a, b.T, preferred_element_type=jnp.float32)
    return (product * a_scales * b_scales.T).astype(jnp.bfloat16)


@jax.jit
def block_scaled_product(a, b, a_scales, b_scales):
    return lax.scaled_dot(
        a, b.T, lhs_scale=a_scales, rhs_scale=b_scales.T, preferred_element_type=jnp.bfloat16
    )
