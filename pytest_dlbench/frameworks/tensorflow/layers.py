"""The zoo's layers as Keras layers and TensorFlow functions, on NHWC images."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Array, Built
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.frameworks.tensorflow import transformer

# For each Keras variable: the zoo's name, and the order in which it has the zoo's axes.
Sources = Mapping[str, tuple[str, tuple[int, ...]]]

_BIAS: Sources = {"bias": ("bias", (0,))}
_AFFINE: Sources = {"gamma": ("weight", (0,)), "beta": ("bias", (0,))}
_STATISTICS: Sources = {
    "moving_mean": ("running_mean", (0,)),
    "moving_variance": ("running_var", (0,)),
}
# The share of a running statistic that a step keeps, as in torch.
_MOMENTUM = 0.9


@dataclass(frozen=True)
class _Unbuilt:
    """A Keras layer that has no weights yet, with the shape to build it for."""

    native: Any
    input_shape: tuple[int | None, ...]
    sources: Sources


class _MeanInFloat32(layers.GlobalAveragePooling2D):  # type: ignore[misc]
    """Keras's own layer, except in fp16, where Keras 3.16 compiles a mean anew on every call."""

    def call(self, inputs: Any) -> Any:
        if inputs.dtype == tf.float16:
            return _mean(inputs, axis=(1, 2))
        return super().call(inputs)


def build(layer: zoo.Layer, weights: zoo.Weights, rank: int, name: str | None = None) -> Built:
    """`rank` is the number of its input's axes."""
    if isinstance(layer, zoo.Function):
        return layer.find(tf)
    if unbuilt := _layer_with_weights(layer, rank, name):
        return _build_with(weights, unbuilt, channels_last=layer.takes_images)
    fn = _image_function(layer, name) or _product_function(layer) or _operator_function(layer)
    if fn is None:
        raise CannotRun(f"the TensorFlow adapter cannot build {type(layer).__name__}")
    return Built(fn, channels_last=layer.takes_images)


def _layer_with_weights(layer: zoo.Layer, rank: int, name: str | None) -> _Unbuilt | None:
    rows = (None,) * (rank - 1)
    match layer:
        case zoo.Conv():
            return _conv(layer, name)
        case zoo.BatchNorm(channels, epsilon):
            norm = layers.BatchNormalization(momentum=_MOMENTUM, epsilon=epsilon, name=name)
            return _Unbuilt(norm, (None, None, None, channels), {**_AFFINE, **_STATISTICS})
        case zoo.Dense(inputs, outputs, bias=bias) if not layer.takes_images:
            dense = layers.Dense(outputs, use_bias=bias, kernel_initializer="zeros", name=name)
            sources: Sources = {"kernel": ("weight", (1, 0)), **(_BIAS if bias else {})}
            return _Unbuilt(dense, (None, inputs), sources)
        case zoo.Experts(width=width):
            sources = {weight: (weight, (0, 2, 1)) for weight in ("up", "down")}
            return _Unbuilt(transformer.ExpertsLayer(layer, name), (*rows, width), sources)
        case zoo.Embedding(vocabulary, width):
            table = layers.Embedding(vocabulary, width, "zeros", name=name)
            return _Unbuilt(table, (None,), {"embeddings": ("weight", (0, 1))})
        case zoo.LayerNorm(width, epsilon):
            norm = layers.LayerNormalization(epsilon=epsilon, name=name)
            return _Unbuilt(norm, (*rows, width), _AFFINE)
        case zoo.RmsNorm(width, epsilon):
            norm = layers.RMSNormalization(epsilon=epsilon, name=name)
            return _Unbuilt(norm, (*rows, width), {"scale": ("weight", (0,))})
        case zoo.Lstm(inputs, hidden):
            lstm = layers.LSTM(
                hidden, return_sequences=True, recurrent_initializer="zeros", name=name
            )
            sources = {"kernel": ("input", (1, 0)), "recurrent_kernel": ("recurrent", (1, 0))}
            return _Unbuilt(lstm, (None, None, inputs), {**sources, **_BIAS})
    return None


def _image_function(layer: zoo.Layer, name: str | None) -> Any:
    match layer:
        case zoo.MaxPool(kernel=kernel, stride=stride):
            padding = _padding(layer.pad)
            return lambda x: tf.nn.max_pool2d(x, kernel, stride, padding)
        case zoo.MeanPool(kernel=kernel, stride=stride):
            padding = _padding(layer.pad)
            return lambda x: tf.nn.avg_pool2d(tf.pad(x, padding), kernel, stride, "VALID")
        case zoo.GlobalMeanPool():
            return _MeanInFloat32(name=name)
    return None


def _product_function(layer: zoo.Layer) -> Any:
    match layer:
        case zoo.Attention(causal):
            return partial(keras.ops.dot_product_attention, is_causal=causal)
        case zoo.Gemm(alpha, beta):
            return lambda a, b, c: alpha * tf.matmul(a, b) + beta * c
        case zoo.MatMul():
            return tf.matmul
    return None


def _operator_function(layer: zoo.Layer) -> Any:
    match layer:
        case zoo.Add():
            return tf.add
        case zoo.Relu():
            return tf.nn.relu
        case zoo.Sigmoid():
            return tf.sigmoid
        case zoo.Gelu():
            return tf.nn.gelu
        case zoo.SwiGlu():
            return transformer.swiglu
        case zoo.Softmax():
            return tf.nn.softmax
        case zoo.CrossEntropy():
            return _cross_entropy
        case zoo.MeanSquaredError():
            return lambda x, target: _mean(tf.math.squared_difference(x, target))
    return None


def _build_with(weights: zoo.Weights, unbuilt: _Unbuilt, channels_last: bool) -> Built:
    native, sources = unbuilt.native, unbuilt.sources
    native.build(unbuilt.input_shape)
    for variable in native.weights:
        name, axes = sources[variable.name]
        variable.assign(weights[name].transpose(axes))

    def as_in_zoo(held: Mapping[str, Array]) -> zoo.Weights:
        return {
            name: held[own].transpose(np.argsort(axes)) for own, (name, axes) in sources.items()
        }

    return Built(native, as_in_zoo, channels_last)


def _padding(pad: int) -> list[list[int]]:
    return [[0, 0], [pad, pad], [pad, pad], [0, 0]]


def _conv(layer: zoo.Conv, name: str | None) -> _Unbuilt:
    # With a stride, "same" pads one side only. Keras's own models then pad in a layer apart.
    same = layer.stride == 1 and 2 * layer.pad + 1 == layer.kernel
    padding = "same" if same else "valid"
    options = {"strides": layer.stride, "padding": padding, "use_bias": layer.bias, "name": name}
    if layer.depthwise:
        conv = layers.DepthwiseConv2D(layer.kernel, **options)
        axes = 2, 3, 0, 1
    else:
        conv = layers.Conv2D(layer.outputs, layer.kernel, kernel_initializer="zeros", **options)
        axes = 2, 3, 1, 0
    if not same and layer.pad:
        conv = keras.Sequential([layers.ZeroPadding2D(layer.pad), conv])
    sources = {"kernel": ("weight", axes), **(_BIAS if layer.bias else {})}
    return _Unbuilt(conv, (None, None, None, layer.inputs), sources)


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return _mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def _mean(x: Any, axis: tuple[int, ...] | None = None) -> Any:
    """In fp16, `tf.reduce_mean` overflows its sum, and its gradient is zero past 65,504 terms."""
    wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    return tf.cast(tf.reduce_mean(wide, axis), x.dtype)
