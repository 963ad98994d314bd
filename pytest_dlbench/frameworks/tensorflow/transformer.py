"""The zoo's attention heads, positions, SwiGLU and experts in TensorFlow."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pytest_dlbench import zoo
from pytest_dlbench.zoo.caching import CURRENT, CachedCall


def _wide(x: Any) -> Any:
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


def _is_in_xla() -> bool:
    return tf.__internal__.get_enclosing_xla_context() is not None


def heads(layer: zoo.Heads, x: Any) -> Any:
    length = x.shape[1]
    query, key, value = _split_heads(layer, x)
    if layer.rope_base:
        tables = _rope_tables(layer, query)
        query, key = _rotated(query, *tables), _rotated(key, *tables)
    call = CURRENT.call
    if call is not None:
        key, value = _through_cache(call, key, value)
        if call.chunk.visible is not None:
            return _attend(query, key, value, call.chunk.visible[:, None, None])
    visible = tf.range(length)[:, None] >= tf.range(length) if layer.causal else None
    return _attend(query, key, value, visible)


def _through_cache(call: CachedCall, key: Any, value: Any) -> tuple[Any, Any]:
    """Store these keys and values. Returns all those that the chunk attends to."""
    keys, values = call.buffers[call.next_layer()]
    from_slot_zero = np.moveaxis(np.indices(key.shape[:3], np.int64), 0, -1)
    places = from_slot_zero + tf.pad(call.chunk.slots[:1], [[2, 0]])
    keys.scatter_nd_update(places, key)
    values.scatter_nd_update(places, value)
    if call.is_prompt:
        return key, value
    return _read(keys), _read(values)


def _read(variable: Any) -> Any:
    """After a scatter, an ordinary read copies the whole variable. In XLA it does not."""
    return variable.read_value() if _is_in_xla() else variable.read_value_no_copy()


def _split_heads(layer: zoo.Heads, x: Any) -> list[Any]:
    """The queries, keys and values, each as (batch, heads, length, depth)."""
    _, length, width = x.shape
    by_head = tf.reshape(x, (-1, length, sum(layer.head_counts), layer.depth(width)))
    parts: list[Any] = tf.split(tf.transpose(by_head, (0, 2, 1, 3)), layer.head_counts, axis=1)
    return parts


def _rope_tables(layer: zoo.Heads, query: Any) -> list[Any]:
    assert layer.rope_base is not None
    length, depth = query.shape[2:]
    if CURRENT.call is None:
        return [tf.constant(table, query.dtype) for table in layer.rope_tables(length, depth)]
    tables = CURRENT.call.chunk.rope[layer.rope_base, depth]
    return [tf.cast(table[:, None], query.dtype) for table in tables]


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    first, second = tf.split(x, 2, axis=-1)
    return x * cos + tf.concat([second, first], -1) * sin


def _attend(query: Any, key: Any, value: Any, visible: Any) -> Any:
    """`visible` is None, or broadcasts to (batch, 1, 1, queries, keys). Returns the heads joined.

    `keras.ops.dot_product_attention` takes its softmax in fp32 even when given float64.
    """
    _, count, length, depth = query.shape
    _, kv_heads, keys, _ = key.shape
    group = count // kv_heads
    # The heads of a group count as more queries, so that no key or value is repeated.
    scores = tf.matmul(tf.reshape(query, (-1, kv_heads, group * length, depth)), key, False, True)
    scores = tf.reshape(_wide(scores), (-1, kv_heads, group, length, keys)) * depth**-0.5
    if visible is not None:
        scores = tf.where(visible, scores, scores.dtype.min)
    shares = tf.nn.softmax(tf.reshape(scores, (-1, kv_heads, group * length, keys)))
    mixed = tf.reshape(tf.matmul(tf.cast(shares, value.dtype), value), (-1, count, length, depth))
    return tf.reshape(tf.transpose(mixed, (0, 2, 1, 3)), (-1, length, count * depth))


def add_positions(x: Any, table: Any) -> Any:
    if CURRENT.call is None:
        return x + table[: x.shape[1]]
    return x + tf.gather(table, CURRENT.call.chunk.positions)


def swiglu(x: Any) -> Any:
    gate, value = tf.split(x, 2, axis=-1)
    return tf.nn.silu(gate) * value


def gather_rows(table: Any, indices: Any) -> Any:
    """With a dense gradient, as the other frameworks make. TensorFlow's own is a list of rows."""
    dense = tf.custom_gradient(lambda table: (tf.identity(table), tf.convert_to_tensor))
    return tf.gather(dense(table), indices)


class ExpertsLayer(keras.Layer):  # type: ignore[misc]
    """Computes a `zoo.Experts`."""

    def __init__(self, layer: zoo.Experts, name: str | None) -> None:
        super().__init__(name=name)
        self.layer = layer

    def build(self, input_shape: Any) -> None:
        count, width, hidden = self.layer.count, self.layer.width, self.layer.hidden
        self.up = self.add_weight((count, width, 2 * hidden), "zeros", name="up")
        self.down = self.add_weight((count, hidden, width), "zeros", name="down")

    def compute_output_spec(self, x: Any, scores: Any) -> Any:
        return keras.KerasTensor(x.shape, self.compute_dtype)

    def call(self, x: Any, scores: Any) -> Any:
        layer = self.layer
        best, chosen = tf.math.top_k(tf.reshape(scores, (-1, layer.count)), layer.active)
        tokens = tf.reshape(x, (-1, layer.width))
        up, down = tf.convert_to_tensor(self.up.value), tf.convert_to_tensor(self.down.value)
        run = _experts_on_tiles if _is_in_xla() else _experts_one_by_one
        outputs = run(layer, up, down, tokens, tf.reshape(chosen, [-1]))
        by_choice = _wide(tf.reshape(outputs, (-1, layer.active, layer.width)))
        y = tf.reduce_sum(by_choice * tf.nn.softmax(_wide(best))[..., None], axis=1)
        return tf.reshape(tf.cast(y, x.dtype), tf.shape(x))


def _experts_one_by_one(layer: zoo.Experts, up: Any, down: Any, tokens: Any, chosen: Any) -> Any:
    """For each choice of each token, what that expert makes of the token."""
    choices = tf.dynamic_partition(tf.range(tf.size(chosen)), chosen, layer.count)
    groups = tf.dynamic_partition(tf.repeat(tokens, layer.active, axis=0), chosen, layer.count)
    outputs = [
        swiglu(group @ own_up) @ own_down
        for group, own_up, own_down in zip(groups, tf.unstack(up), tf.unstack(down), strict=True)
    ]
    return gather_rows(tf.concat(outputs, 0), tf.math.invert_permutation(tf.concat(choices, 0)))


def _experts_on_tiles(layer: zoo.Experts, up: Any, down: Any, tokens: Any, chosen: Any) -> Any:
    """The same with static shapes, which XLA needs: see `zoo.Experts.tiling`."""
    tile, most_tiles = layer.tiling(chosen.shape[0])
    so_far = tf.cumsum(tf.one_hot(chosen, layer.count, dtype=tf.int32))
    tiles = (so_far[-1] + tile - 1) // tile
    starts = tf.cumsum(tiles, exclusive=True)
    rows = tf.gather(starts, chosen) * tile + tf.gather(so_far, chosen, batch_dims=1) - 1
    owners = tf.reduce_sum(tf.cast(tf.range(most_tiles)[:, None] >= starts[1:], tf.int32), 1)
    repeated = tf.repeat(tokens, layer.active, axis=0)
    padded = tf.scatter_nd(rows[:, None], repeated, (most_tiles * tile, layer.width))
    hidden = swiglu(tf.reshape(padded, (-1, tile, layer.width)) @ gather_rows(up, owners))
    return gather_rows(tf.reshape(hidden @ gather_rows(down, owners), (-1, layer.width)), rows)
