"""The operators as they are written in TensorFlow, which has no grouped or fp8 product."""

import keras
import tensorflow as tf


def rope_table(tokens, half):
    frequencies = 10_000 ** -(tf.range(half, dtype=tf.float32) / half)
    angles = tf.range(tokens, dtype=tf.float32)[:, None, None] * frequencies
    return tf.cos(angles), tf.sin(angles)


def rope(x, table):
    cos, sin = (tf.concat([part, part], axis=-1) for part in table)
    wide = tf.cast(x, cos.dtype)
    first, second = tf.split(wide, 2, axis=-1)
    return tf.cast(wide * cos + tf.concat([-second, first], axis=-1) * sin, x.dtype)


def swiglu(gate, up):
    return tf.nn.silu(gate) * up


def grouped_attention(q, k, v, causal=False, mask=None):
    """Keras's own grouped-query layer repeats the key heads too."""
    k, v = (tf.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    return keras.ops.dot_product_attention(q, k, v, mask=mask, is_causal=causal)


def varlen_attention(q, k, v, offsets, longest):
    """Ragged sequences are padded to the longest, as Keras does with them."""
    lengths = offsets[1:] - offsets[:-1]
    filled = tf.sequence_mask(lengths, longest)
    padded = (tf.RaggedTensor.from_row_splits(x, offsets).to_tensor() for x in (q, k, v))
    return keras.ops.dot_product_attention(*padded, mask=filled[:, None, None])[filled]


def paged_attention(q, keys, values, table, lengths):
    shape = (len(q), -1, *keys.shape[2:])
    k, v = (tf.reshape(tf.gather(cache, table), shape) for cache in (keys, values))
    filled = tf.sequence_mask(lengths, k.shape[1])
    return grouped_attention(q[:, None], k, v, mask=filled[:, None, None])[:, 0]


def linear_cross_entropy(x, weight, labels):
    logits = tf.cast(tf.matmul(x, weight, transpose_b=True), tf.float32)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
    return tf.reduce_mean(losses[labels >= 0])


def int8_product(a, b):
    return tf.matmul(a, b, transpose_b=True, output_type=tf.int32)
