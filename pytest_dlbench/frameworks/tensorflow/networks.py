"""The zoo's networks as functional Keras models, on NHWC images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Built, Shape
from pytest_dlbench.frameworks.tensorflow import layers as single


def build(network: zoo.Network, shape: Shape) -> Built:
    images, tokens = len(shape) == 4, network.vocabulary
    sample = (*shape[2:], shape[1]) if images else shape[1:]
    x = keras.Input(sample, dtype="int64" if tokens else None)
    y = _apply(network, network.weights(), "", x)
    return Built(keras.Model(x, y, name="model"), channels_last=images)


def _apply(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    if not isinstance(layer, zoo.Network):
        return _leaf(layer, weights, name, x)

    def path(part: str) -> str:
        return f"{name}.{part}".lstrip(".")

    def through(part: str, x: Any) -> Any:
        return _apply(layer.parts[part], zoo.within(weights, part), path(part), x)

    match layer:
        case zoo.Residual():
            both = [through("body", x), through("shortcut", x) if layer.shortcut else x]
            y = layers.Add(name=path("add"))(both)
            return layers.ReLU(name=path("relu"))(y) if layer.relu else y
        case zoo.Concat():
            return layers.Concatenate(name=path("concat"))([x, through("body", x)])
        case zoo.Tied():
            table = _Weighted(
                _embed_or_project, weights["embedding.weight"], name=path("embedding")
            )
            return table(through("body", table(x)))
    for part in layer.parts:
        x = through(part, x)
    return x


def _leaf(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    function = partial(layers.Lambda, name=name)
    match layer:
        case zoo.Conv(pad=pad) if pad and layer.stride > 1:
            padded = layers.ZeroPadding2D(pad, name=f"{name}.pad")(x)
            return _leaf(replace(layer, pad=0), weights, name, padded)
        case zoo.MaxPool(pad=0):
            return layers.MaxPooling2D(layer.kernel, layer.stride, name=name)(x)
        case zoo.MeanPool(pad=0):
            return layers.AveragePooling2D(layer.kernel, layer.stride, name=name)(x)
        case zoo.MaxPool() | zoo.MeanPool():
            return function(single.build(layer, weights, 4).fn)(x)
        case zoo.AdaptiveMeanPool(side):
            return x if x.shape[1:3] == (side, side) else function(partial(_pooled, layer))(x)
        case zoo.PaddedShortcut(zeros):
            return function(lambda x: tf.pad(x[:, ::2, ::2], [[0, 0]] * 3 + [[zeros, zeros]]))(x)
        case zoo.FlatDense(inputs, outputs):
            moved = {**weights, "weight": layer.channels_last(weights["weight"])}
            flat = layers.Flatten(name=f"{name}.flatten")(x)
            return _leaf(zoo.Dense(inputs, outputs), moved, name, flat)
        case zoo.Relu():
            return layers.ReLU(name=name)(x)
        case zoo.Sigmoid() | zoo.Gelu():
            return layers.Activation(type(layer).__name__.lower(), name=name)(x)
        case zoo.Embedding():
            return _Weighted(_embed_or_project, weights["weight"], name=name)(x)
        case zoo.Heads(heads, causal):
            return function(partial(_heads, heads, causal))(x)
        case zoo.Positions():
            return _Weighted(
                lambda x, table: x + table[: x.shape[1]], weights["weight"], name=name
            )(x)
        case zoo.Tokens():
            return _Weighted(_tokens, weights["weight"], name=name)(x)
        case zoo.FirstStep():
            return function(lambda x: x[:, 0])(x)
    native = single.build(layer, weights, len(x.shape), name).fn
    return (native if isinstance(native, keras.Layer) else function(native))(x)


class _Weighted(keras.Layer):  # type: ignore[misc]
    """A function of its input and of one weight."""

    def __init__(self, fn: Callable[[Any, Any], Any], initial: Any, name: str) -> None:
        super().__init__(name=name)
        self.fn = fn
        self.weight = self.add_weight(initial.shape, "zeros", name="weight")
        self.weight.assign(initial)
        self.built = True

    def call(self, x: Any) -> Any:
        return self.fn(x, tf.convert_to_tensor(self.weight.value))


def _embed_or_project(x: Any, table: Any) -> Any:
    if x.dtype.is_floating:
        return tf.einsum("btw,vw->btv", x, table)
    # A dense gradient, as the other frameworks make. TensorFlow's own is a list of rows.
    dense = tf.custom_gradient(lambda table: (tf.identity(table), tf.convert_to_tensor))
    return tf.gather(dense(table), x)


def _pooled(layer: zoo.AdaptiveMeanPool, x: Any) -> Any:
    rows, columns = (tf.constant(layer.matrix(size), x.dtype) for size in x.shape[1:3])
    return tf.einsum("jw,biwc->bijc", columns, tf.einsum("ih,bhwc->biwc", rows, x))


def _heads(heads: int, causal: bool, x: Any) -> Any:
    """`keras.ops.dot_product_attention` takes its softmax in fp32 even when given float64."""
    _, length, width = x.shape
    depth = width // 3 // heads
    query, key, value = tf.unstack(tf.reshape(x, (-1, length, 3, heads, depth)), axis=2)
    scores = tf.einsum("bqhd,bkhd->bhqk", query, key)
    scores = tf.cast(scores, tf.float32 if x.dtype.size < 4 else x.dtype) * depth**-0.5
    if causal:
        scores = tf.where(tf.range(length)[:, None] >= tf.range(length), scores, scores.dtype.min)
    mixed = tf.einsum("bhqk,bkhd->bqhd", tf.cast(tf.nn.softmax(scores), x.dtype), value)
    return tf.reshape(mixed, (-1, length, width // 3))


def _tokens(x: Any, first: Any) -> Any:
    pixels = tf.reshape(x, (-1, x.shape[1] * x.shape[2], x.shape[3]))
    return tf.concat([tf.tile(first, (tf.shape(x)[0], 1, 1)), pixels], 1)
