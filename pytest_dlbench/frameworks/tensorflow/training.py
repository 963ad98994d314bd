"""Compiling and training steps in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from pytest_dlbench.settings import Recipe


def compiled(fn: Callable[..., Any], mode: str, variables: Sequence[Any]) -> Callable[..., Any]:
    if mode == "eager":
        return fn
    # A new function each time: tf.function shares its traces between wrappers of one callable.
    graph: Callable[..., Any] = tf.function(
        lambda *args, **kwargs: fn(*args, **kwargs), jit_compile=mode == "xla", autograph=False
    )
    return graph


def loss(output: Any, labels: Any) -> Any:
    wide = tf.cast(output, tf.float32) if output.dtype.size < 4 else output
    if labels is None:
        return tf.reduce_mean(tf.square(wide))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, wide))


def trainer(
    fn: Callable[..., Any],
    loss: Callable[[Any], Any],
    trainable: Sequence[Any],
    state: Sequence[Any],
    recipe: Recipe,
    mode: str,
) -> Callable[..., Any]:
    variables = list(trainable)
    optimizer = keras.optimizers.SGD(recipe.learning_rate, recipe.momentum)
    optimizer.build(variables)

    def step(*args: Any, **kwargs: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(fn(*args, **kwargs))
        gradients = tape.gradient(value, variables, unconnected_gradients="zero")
        if recipe.clip:
            gradients, _ = tf.clip_by_global_norm(
                [*map(tf.convert_to_tensor, gradients)], recipe.clip
            )
        optimizer.apply(gradients, variables)
        return value

    return compiled(step, mode, ())
