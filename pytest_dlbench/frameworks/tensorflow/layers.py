"""The zoo's layers as Keras layers and TensorFlow functions, on NHWC images."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Built
from pytest_dlbench.errors import CannotRun

# For each Keras variable: the zoo's name, and the order in which it has the zoo's axes.
Sources = Mapping[str, tuple[str, tuple[int, ...]]]

_BIAS: Sources = {"bias": ("bias", (0,))}
_AFFINE: Sources = {"gamma": ("weight", (0,)), "beta": ("bias", (0,))}


def build(layer: zoo.Layer, weights: zoo.Weights, rank: int, name: str | None = None) -> Built:
    rows = (None,) * (rank - 1)
    holding = partial(_holding, weights, layer.takes_images)
    match layer:
        case zoo.Function():
            return layer.find(tf)
        case zoo.Conv():
            return holding(*_conv(layer, name))
        case zoo.MaxPool(kernel=kernel, stride=stride):
            padding = padding_of(layer.pad)
            return Built(lambda x: tf.nn.max_pool2d(x, kernel, stride, padding), channels_last=True)
        case zoo.MeanPool(kernel=kernel, stride=stride):
            padding = padding_of(layer.pad)
            return Built(
                lambda x: tf.nn.avg_pool2d(tf.pad(x, padding), kernel, stride, "VALID"),
                channels_last=True,
            )
        case zoo.GlobalMeanPool():
            return Built(layers.GlobalAveragePooling2D(name=name), channels_last=True)
        case zoo.BatchNorm(channels, epsilon):
            statistics = {
                "moving_mean": ("running_mean", (0,)),
                "moving_variance": ("running_var", (0,)),
            }
            norm = layers.BatchNormalization(momentum=0.9, epsilon=epsilon, name=name)
            return holding(norm, (None, None, None, channels), {**_AFFINE, **statistics})
        case zoo.Dense(inputs, outputs) if not layer.takes_images:
            sources = {"kernel": ("weight", (1, 0)), **_BIAS}
            return holding(
                layers.Dense(outputs, kernel_initializer="zeros", name=name),
                (None, inputs),
                sources,
            )
        case zoo.Embedding(vocabulary, width):
            table = layers.Embedding(vocabulary, width, "zeros", name=name)
            return holding(table, (None,), {"embeddings": ("weight", (0, 1))})
        case zoo.LayerNorm(width, epsilon):
            return holding(
                layers.LayerNormalization(epsilon=epsilon, name=name), (*rows, width), _AFFINE
            )
        case zoo.RmsNorm(width, epsilon):
            norm = layers.RMSNormalization(epsilon=epsilon, name=name)
            return holding(norm, (*rows, width), {"scale": ("weight", (0,))})
        case zoo.Lstm(inputs, hidden):
            lstm = layers.LSTM(
                hidden, return_sequences=True, recurrent_initializer="zeros", name=name
            )
            sources = {"kernel": ("input", (1, 0)), "recurrent_kernel": ("recurrent", (1, 0))}
            return holding(lstm, (None, None, inputs), {**sources, **_BIAS})
        case zoo.Attention(causal):
            return Built(partial(keras.ops.dot_product_attention, is_causal=causal))
        case zoo.Gemm(alpha, beta):
            return Built(lambda a, b, c: alpha * tf.matmul(a, b) + beta * c)
        case zoo.MatMul():
            return Built(tf.matmul)
        case zoo.Add():
            return Built(tf.add)
        case zoo.Relu():
            return Built(tf.nn.relu)
        case zoo.Sigmoid():
            return Built(tf.sigmoid)
        case zoo.Gelu():
            return Built(tf.nn.gelu)
        case zoo.Softmax():
            return Built(tf.nn.softmax)
        case zoo.CrossEntropy():
            return Built(_cross_entropy)
        case zoo.MeanSquaredError():
            return Built(lambda x, target: mean(tf.math.squared_difference(x, target)))
    raise CannotRun(f"the TensorFlow adapter cannot build {type(layer).__name__}")


def _holding(
    weights: zoo.Weights, images: bool, native: Any, shape: tuple[int | None, ...], sources: Sources
) -> Built:
    native.build(shape)
    for variable in native.weights:
        name, axes = sources[variable.name]
        variable.assign(weights[name].transpose(axes))
    return Built(
        native,
        lambda held: {
            name: held[own].transpose(np.argsort(axes)) for own, (name, axes) in sources.items()
        },
        channels_last=images,
    )


def padding_of(pad: int) -> list[list[int]]:
    return [[0, 0], [pad, pad], [pad, pad], [0, 0]]


def _conv(layer: zoo.Conv, name: str | None) -> tuple[Any, tuple[int | None, ...], Sources]:
    # With a stride, "same" pads one side only. Keras's own models then pad in a layer apart.
    same = layer.stride == 1 and 2 * layer.pad + 1 == layer.kernel
    padding = "same" if same else "valid"
    options = {"strides": layer.stride, "padding": padding, "use_bias": layer.bias, "name": name}
    if layer.depthwise:
        conv, axes = layers.DepthwiseConv2D(layer.kernel, **options), (2, 3, 0, 1)
    else:
        conv = layers.Conv2D(layer.outputs, layer.kernel, kernel_initializer="zeros", **options)
        axes = 2, 3, 1, 0
    if not same and layer.pad:
        conv = keras.Sequential([layers.ZeroPadding2D(layer.pad), conv])
    sources = {"kernel": ("weight", axes), **(_BIAS if layer.bias else {})}
    return conv, (None, None, None, layer.inputs), sources


def _cross_entropy(logits: Any, labels: Any) -> Any:
    return mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))


def mean(x: Any) -> Any:
    """In fp16, `tf.reduce_mean` overflows its sum, and its gradient is zero past 65,504 terms."""
    wide = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    return tf.cast(tf.reduce_mean(wide), x.dtype)
