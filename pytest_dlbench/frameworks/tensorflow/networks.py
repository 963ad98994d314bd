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
from pytest_dlbench.frameworks.tensorflow import transformer
from pytest_dlbench.zoo.caching import CURRENT, cache_layout


def build(network: zoo.Network, shape: Shape) -> Built:
    images = len(shape) == 4
    sample = (*shape[2:], shape[1]) if images else shape[1:]
    x = keras.Input(sample, dtype="int64" if network.vocabulary else None)
    y = _apply(network, network.weights(), "", x)
    model = keras.Model(x, y, name="model")
    model.cache_layout = cache_layout(network)
    if network.vocabulary:
        model.input_spec = [keras.InputSpec(ndim=len(shape))]  # It takes any number of tokens.
    return Built(model, channels_last=images)


def _apply(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    if not isinstance(layer, zoo.Network):
        return _apply_layer(layer, weights, name, x)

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
        case zoo.Mixture(experts):
            held = zoo.within(weights, "experts")
            native = single.build(experts, held, len(x.shape), path("experts")).fn
            return native(x, through("router", x))
        case zoo.Tied():
            table = _Weighted(
                _embed_or_project, weights["embedding.weight"], name=path("embedding")
            )
            return table(through("body", table(x)))
    for part in layer.parts:
        x = through(part, x)
    return x


def _apply_layer(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    """Inside a model, some layers are built in another way than on their own."""
    for apply in (_apply_image_layer, _apply_operator, _apply_sequence_layer):
        if (y := apply(layer, weights, name, x)) is not None:
            return y
    native = single.build(layer, weights, len(x.shape), name).fn
    if not isinstance(native, keras.Layer):
        native = layers.Lambda(native, name=name)
    return native(x)


def _apply_image_layer(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    match layer:
        case zoo.Conv(pad=pad) if pad and layer.stride > 1:
            padded = layers.ZeroPadding2D(pad, name=f"{name}.pad")(x)
            return _apply_layer(replace(layer, pad=0), weights, name, padded)
        case zoo.MaxPool(pad=0):
            return layers.MaxPooling2D(layer.kernel, layer.stride, name=name)(x)
        case zoo.MeanPool(pad=0):
            return layers.AveragePooling2D(layer.kernel, layer.stride, name=name)(x)
        case zoo.AdaptiveMeanPool(side) if x.shape[1:3] == (side, side):
            return x
        case zoo.AdaptiveMeanPool():
            return layers.Lambda(partial(_pool_adaptively, layer), name=name)(x)
        case zoo.PaddedShortcut(zeros):
            return layers.Lambda(partial(_padded_shortcut, zeros), name=name)(x)
    return None


def _apply_operator(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    match layer:
        case zoo.FlatDense(inputs, outputs, bias=bias):
            moved = {**weights, "weight": layer.channels_last(weights["weight"])}
            flat = layers.Flatten(name=f"{name}.flatten")(x)
            return _apply_layer(zoo.Dense(inputs, outputs, bias=bias), moved, name, flat)
        case zoo.Relu():
            return layers.ReLU(name=name)(x)
        case zoo.Sigmoid() | zoo.Gelu():
            return layers.Activation(type(layer).__name__.lower(), name=name)(x)
        case zoo.Embedding():
            return _Weighted(_embed_or_project, weights["weight"], name=name)(x)
    return None


def _apply_sequence_layer(layer: zoo.Layer, weights: zoo.Weights, name: str, x: Any) -> Any:
    match layer:
        case zoo.Heads():
            return layers.Lambda(partial(transformer.heads, layer), name=name)(x)
        case zoo.Positions():
            return _Weighted(transformer.add_positions, weights["weight"], name=name)(x)
        case zoo.Tokens():
            return _Weighted(_tokens, weights["weight"], name=name)(x)
        case zoo.FirstStep():
            return layers.Lambda(lambda x: x[:, 0], name=name)(x)
    return None


class _Weighted(keras.Layer):  # type: ignore[misc]
    """A function of its input and of one weight. Run files save this name as a layer's kind."""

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
        if CURRENT.call is not None:
            x = x[:, -1:]  # Only the last token's logits are wanted.
        return tf.einsum("btw,vw->btv", x, table)
    return transformer.gather_rows(table, x)


def _padded_shortcut(zeros: int, x: Any) -> Any:
    return tf.pad(x[:, ::2, ::2], [[0, 0], [0, 0], [0, 0], [zeros, zeros]])


def _pool_adaptively(layer: zoo.AdaptiveMeanPool, x: Any) -> Any:
    rows, columns = (tf.constant(layer.matrix(size), x.dtype) for size in x.shape[1:3])
    return tf.einsum("jw,biwc->bijc", columns, tf.einsum("ih,bhwc->biwc", rows, x))


def _tokens(x: Any, first: Any) -> Any:
    pixels = tf.reshape(x, (-1, x.shape[1] * x.shape[2], x.shape[3]))
    return tf.concat([tf.tile(first, (tf.shape(x)[0], 1, 1)), pixels], 1)
