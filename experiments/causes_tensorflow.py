"""Planted causes in TensorFlow, for `experiments.causes`."""

import keras
import pytest
import tensorflow as tf

from pytest_dlbench import Input

CHANGED = False
# For each test, the kinds that its first cause may have, and words that it must hold.
EXPECTED = {
    "extra_copy": (["copy"], "Transpose"),
    "lost_fusion": (["lost fusion"], "fusion("),
    "retracing": (["recompilation"], "tf.function(squash)"),
    "upcast": (["dtype"], "fp64"),
    "added_operator": (["added", "replaced"], "sort"),
    "more_calls": (["more calls"], "MatMul"),
    "python_loop": (["python"], "scale"),
    "slower_layer": (["more calls"], "/mix"),
    "slower_eager_layer": (["more calls"], "/mix"),
}

X = Input(512, 512)


def in_mode(mode):
    return pytest.mark.dlbench(
        frameworks="tensorflow", modes=mode, phases="forward", precisions="fp32"
    )


@in_mode("eager")
def test_extra_copy(dlbench):
    def scale(x):
        if CHANGED:
            x = tf.transpose(tf.transpose(x))
        return x * 2.0

    dlbench(scale, X)


@in_mode("eager")
def test_lost_fusion(dlbench):
    def polynomial(x):
        return (((x * 0.5 + 1.0) * x - 2.0) * x + 3.0) * x - 4.0

    dlbench(tf.function(polynomial, jit_compile=not CHANGED, autograph=False), Input(1024, 1024))


@in_mode("eager")
def test_retracing(dlbench):
    def new_function():
        def squash(x):
            return tf.tanh(x)

        return tf.function(squash, autograph=False)

    once = new_function()

    def call(x):
        return (new_function() if CHANGED else once)(x)

    dlbench(call, Input(64, 64))


@in_mode("function")
def test_upcast(dlbench):
    def product(x, w):
        if CHANGED:
            return tf.cast(tf.cast(x, tf.float64) @ tf.cast(w, tf.float64), x.dtype)
        return x @ w

    dlbench(product, X, X)


@in_mode("xla")
def test_added_operator(dlbench):
    def top(x):
        return tf.sort(x)[:, -1] if CHANGED else tf.reduce_max(x, axis=-1)

    dlbench(top, Input(64, 256))


@in_mode("function")
def test_more_calls(dlbench):
    def iterate(x, w):
        for _ in range(8 if CHANGED else 4):
            x = tf.tanh(x @ w / 16)
        return x

    dlbench(iterate, Input(256, 256), Input(256, 256))


@in_mode("eager")
def test_python_loop(dlbench):
    def scale(x):
        total = 0
        for step in range(4000 if CHANGED else 1):
            total += step % 3
        return x * 2.0

    dlbench(scale, Input(64, 64))


class Mixer(keras.layers.Layer):
    def call(self, x):
        for _ in range(6 if CHANGED else 1):
            x = x + 1e-3 * tf.sin(x)
        return x


def with_a_mixer():
    layers = keras.layers.Dense(256, name="embed"), Mixer(name="mix"), keras.layers.Dense(8)
    return keras.Sequential([keras.Input((64,)), *layers])


@in_mode("function")
def test_slower_layer(dlbench):
    dlbench(with_a_mixer(), Input(512, 64))


@in_mode("eager")
def test_slower_eager_layer(dlbench):
    dlbench(with_a_mixer(), Input(512, 64))
