"""The zoo's attention, SwiGLU and experts in JAX. Half precisions take their sums in fp32."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytest_dlbench import zoo
from pytest_dlbench.frameworks.jax.tensors import widened
from pytest_dlbench.zoo.caching import ChunkTensors


def attention(query: Any, key: Any, value: Any, causal: bool) -> Any:
    """On tensors of (batch, length, heads, depth)."""
    visible = jnp.tri(query.shape[1], key.shape[1], dtype=bool) if causal else None
    return _attend(query, key.swapaxes(1, 2), value.swapaxes(1, 2), visible)


def _attend(query: Any, key: Any, value: Any, visible: Any) -> Any:
    """Keys and values have their heads first, and may have fewer than the queries.

    `visible` is None, or broadcasts to (batch, 1, 1, queries, keys).
    `jax.nn.dot_product_attention` takes its softmax in fp32 even when given float64.
    """
    batch, length, count, depth = query.shape
    grouped = query.reshape(batch, length, key.shape[1], -1, depth)
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("bqhgd,bhkd->bhgqk", grouped, key, preferred_element_type=wide)
    scores *= depth**-0.5
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    # The heads of a group count as more queries. As an einsum, XLA would transpose the shares.
    shares = jax.nn.softmax(scores).astype(value.dtype).reshape(*key.shape[:2], -1, key.shape[2])
    return (shares @ value).reshape(batch, count, length, -1).swapaxes(1, 2)


def heads(layer: zoo.Heads, x: Any) -> Any:
    return attention(*_split_heads(layer, x, None), layer.causal).reshape(*x.shape[:2], -1)


def heads_with_cache(
    layer: zoo.Heads, is_prompt: bool, chunk: ChunkTensors, buffers: Any, x: Any
) -> tuple[Any, Any]:
    """The output, and the layer's keys and values with the chunk's among them."""
    query, key, value = _split_heads(layer, x, chunk)
    key, value = key.swapaxes(1, 2), value.swapaxes(1, 2)
    keys = lax.dynamic_update_slice_in_dim(buffers[0], key, chunk.slots[0], axis=2)
    values = lax.dynamic_update_slice_in_dim(buffers[1], value, chunk.slots[0], axis=2)
    if chunk.visible is None:
        visible = jnp.tri(x.shape[1], dtype=bool)
    else:
        visible = chunk.visible[:, None, None]
    y = _attend(query, key, value, visible) if is_prompt else _attend(query, keys, values, visible)
    return y.reshape(*x.shape[:2], -1), (keys, values)


def _split_heads(layer: zoo.Heads, x: Any, chunk: ChunkTensors | None) -> tuple[Any, Any, Any]:
    """The queries, keys and values, each as (batch, length, heads, depth), with any rotation."""
    depth = layer.depth(x.shape[2])
    by_head = x.reshape(*x.shape[:2], -1, depth)
    query, key, value = jnp.split(by_head, [layer.heads, layer.heads + layer.kv_heads], axis=2)
    if not layer.rope_base:
        return query, key, value
    tables = chunk.rope[layer.rope_base, depth] if chunk else layer.rope_tables(x.shape[1], depth)
    return _rotated(query, *tables), _rotated(key, *tables), value


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    """The tables have no axis for the heads."""
    wide = widened(x)
    first, second = jnp.split(wide, 2, axis=-1)
    cos, sin = (jnp.asarray(table, wide.dtype)[..., None, :] for table in (cos, sin))
    return (wide * cos + jnp.concatenate([second, first], axis=-1) * sin).astype(x.dtype)


def swiglu(x: Any) -> Any:
    gate, value = jnp.split(widened(x), 2, axis=-1)
    return (jax.nn.silu(gate) * value).astype(x.dtype)


def experts(layer: zoo.Experts, weights: Mapping[str, Any], x: Any, scores: Any) -> Any:
    """Shapes have to be static: see `zoo.Experts.tiling`.

    `lax.ragged_dot` would be shorter, but on a CPU it runs every expert on every choice.
    """
    best, chosen = lax.top_k(scores, layer.active)
    tile, most_tiles = layer.tiling(chosen.size)
    rows, owners = _placed(chosen.ravel(), layer.count, tile, most_tiles)
    tokens = jnp.repeat(x.reshape(-1, layer.width), layer.active, axis=0)
    padded = jnp.zeros((len(owners) * tile, layer.width), x.dtype).at[rows].set(tokens)
    hidden = swiglu(padded.reshape(-1, tile, layer.width) @ weights["up"][owners])
    outputs = (hidden @ weights["down"][owners]).reshape(-1, layer.width)
    by_choice = widened(outputs[rows]).reshape(*chosen.shape, layer.width)
    return (by_choice * jax.nn.softmax(widened(best))[..., None]).sum(-2).astype(x.dtype)


def _placed(chosen: Any, count: int, tile: int, most_tiles: int) -> tuple[Any, Any]:
    """Each choice's row among the tiles, and each tile's expert."""
    so_far = jnp.cumsum(jax.nn.one_hot(chosen, count, dtype=jnp.int32), axis=0)
    tiles = (so_far[-1] + tile - 1) // tile
    ends = jnp.cumsum(tiles)
    rows = (ends - tiles)[chosen] * tile + so_far[jnp.arange(len(chosen)), chosen] - 1
    owners = (jnp.arange(most_tiles)[:, None] >= ends[:-1]).sum(1)
    return rows, owners
