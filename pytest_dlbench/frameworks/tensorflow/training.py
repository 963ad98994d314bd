"""Training steps in TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from pytest_dlbench.adapter import Stepper
from pytest_dlbench.frameworks.tensorflow import graphs, optimizers
from pytest_dlbench.optimizers import Recipe


def loss(output: Any, labels: Any) -> Any:
    wide = tf.cast(output, tf.float32) if output.dtype.size < 4 else output
    if labels is None:
        return tf.reduce_mean(tf.square(wide))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, wide))


def trainer(
    fn: Callable[..., Any],
    loss: Callable[[Any, Any], Any],
    trainable: Sequence[Any],
    state: Sequence[Any],
    recipe: Recipe,
    mode: str,
) -> Stepper:
    variables = list(trainable)
    optimizer = optimizers.optimizer(recipe.optimizer, variables, "eager")

    def step(labels: Any, /, *args: Any, **kwargs: Any) -> Any:
        with tf.GradientTape() as tape:
            value = loss(fn(*args, **kwargs), labels)
        gradients = tape.gradient(value, variables, unconnected_gradients="zero")
        if recipe.clip:
            gradients, _ = tf.clip_by_global_norm(
                [*map(tf.convert_to_tensor, gradients)], recipe.clip
            )
        optimizer.step(gradients)
        return value

    return replace(optimizer, step=graphs.compiled(step, mode, ()))
