"""The zoo's attention heads, positions, SwiGLU and experts in TensorFlow."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pytest_dlbench import zoo
from pytest_dlbench.zoo.caching import CURRENT, CachedCall


def _wide(x: Any) -> Any:
    return tf.cast(x, tf.float32) if x.dtype.size < 4 else x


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
    # After a scatter, an ordinary read would copy the whole variable.
    return keys.read_value_no_copy(), values.read_value_no_copy()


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


class ExpertsLayer(keras.Layer):  # type: ignore[misc]
    """Computes a `zoo.Experts`: deals the tokens out, and runs each expert on its own."""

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
        count, active, width = self.layer.count, self.layer.active, self.layer.width
        best, chosen = tf.math.top_k(tf.reshape(scores, (-1, count)), active)
        experts = tf.reshape(chosen, [-1])
        choices = tf.dynamic_partition(tf.range(tf.size(experts)), experts, count)
        tokens = tf.reshape(x, (-1, width))
        weights = (tf.unstack(tf.convert_to_tensor(w.value)) for w in (self.up, self.down))
        outputs = [
            swiglu(tf.gather(tokens, own // active) @ up) @ down
            for own, up, down in zip(choices, *weights, strict=True)
        ]
        by_choice = tf.reshape(tf.dynamic_stitch(choices, outputs), (-1, active, width))
        y = tf.reduce_sum(_wide(by_choice) * tf.nn.softmax(_wide(best))[..., None], axis=1)
        return tf.reshape(tf.cast(y, x.dtype), tf.shape(x))
