"""The same kinds in TensorFlow, as far as its immutable, contiguous tensors allow."""

import keras
import numpy as np
import tensorflow as tf

from experiments.catalogue.entry import Catalogue, Op, op
from pytest_dlbench import Dim, Input

fault, correct = Catalogue("tensorflow"), Catalogue("tensorflow")
BOTH = ("fp32", "bf16")
ROWS = Dim("rows", 64)
MATRIX = Input(ROWS, Dim("width", 256))


def custom(forward, backward):
    @tf.custom_gradient
    def apply(x):
        return forward(x), lambda g: backward(g, x)

    return apply


def as_float(condition, like):
    return tf.cast(condition, like.dtype)


def row_max(x):
    return tf.reduce_max(x, -1)


@fault("scale")
def tenth_of_a_percent() -> Op:
    return op(custom(tf.sin, lambda g, x: g * tf.cos(x) * 1.001), tf.sin, Input(1024, 1024))


@fault("scale", "bf16")
def five_percent() -> Op:
    return op(custom(tf.sin, lambda g, x: g * tf.cos(x) * 1.05), tf.sin, Input(1024, 1024))


@fault("scale")
def no_gradient_for_a_parameter() -> Op:
    class Dense(keras.layers.Dense):
        def call(self, x):
            return x @ self.kernel + tf.stop_gradient(self.bias)

    return op(Dense(16), keras.layers.Dense(16), Input(ROWS, 32))


@fault("upstream")
def upstream_ignored() -> Op:
    return op(custom(tf.sin, lambda g, x: tf.cos(x)), np.sin, MATRIX)


@fault("tails", *BOTH)
def tail_dropped() -> Op:
    def backward(g, x):
        width = x.shape[-1]
        return g * tf.cos(x) * as_float(tf.range(width) < (width // 128 * 128 or width), x)

    return op(custom(tf.sin, backward), tf.sin, MATRIX)


@fault("overflow")
def softmax_without_its_maximum() -> Op:
    return op(
        lambda x: tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, keepdims=True), tf.nn.softmax, MATRIX
    )


@fault("ties", *BOTH)
def every_tied_maximum_gets_it_all() -> Op:
    def backward(g, x):
        return g[:, None] * as_float(x == row_max(x)[:, None], x)

    return op(custom(row_max, backward), row_max, MATRIX)


@fault("precision")
def half_precision_inside() -> Op:
    return op(lambda x: tf.cast(tf.tanh(tf.cast(x, tf.float16)), x.dtype), tf.tanh, MATRIX)


@correct("subgradients", *BOTH)
def relu_with_slope_one_at_zero() -> Op:
    return op(custom(tf.nn.relu, lambda g, x: g * as_float(x >= 0, x)), tf.nn.relu, MATRIX)


@correct("randomness", *BOTH)
def dropout_layer() -> Op:
    return op(keras.layers.Dropout(0.3), keras.layers.Dropout(0.3), MATRIX)


@correct("randomness")
def dropout_function() -> Op:
    return op(lambda x: tf.nn.dropout(x, 0.3), lambda x: keras.random.dropout(x, 0.3), MATRIX)


@correct("randomness")
def traced_dropout() -> Op:
    traced = tf.function(lambda x: tf.nn.dropout(x, 0.2))
    return op(traced, lambda x: tf.nn.dropout(x, 0.2), Input(64, 32))


@correct("statistics")
def functional_model_with_batch_norm() -> Op:
    def model():
        x = keras.Input((8,))
        return keras.Model(x, keras.layers.BatchNormalization()(keras.layers.Dense(4)(x)))

    return op(model(), model(), Input(Dim("rows", 64, min=2), 8))


@correct("structure")
def numpy_reference_that_takes_tensors() -> Op:
    return op(tf.nn.silu, lambda x: x / (1 + np.exp(-x)), MATRIX)


@correct("structure")
def second_order() -> Op:
    return op(custom(tf.sin, lambda g, x: g * tf.cos(x)), tf.sin, MATRIX, order=2)
