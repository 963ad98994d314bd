"""Training steps in TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_callbacks

from pytest_dlbench.adapter import Stepper
from pytest_dlbench.frameworks.tensorflow import compiling, optimizers
from pytest_dlbench.optimizers import Recipe


def loss(output: Any, labels: Any) -> Any:
    wide = tf.cast(output, tf.float32) if output.dtype.size < 4 else output
    if labels is None:
        return tf.reduce_mean(tf.square(wide))
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, wide))


def with_added_loss(loss: Any, layers: Sequence[Any]) -> Any:
    """`loss`, which may be None, plus their regularizers and what their last call has added."""
    terms = [tf.reduce_sum(term) for layer in layers for term in layer.losses]
    return _total(terms, loss)


def weight_penalty(layers: Sequence[Any]) -> Any:
    """The part of the added loss that comes from the weights' regularizers, or None."""
    terms = [
        tf.reduce_sum(weight.regularizer(weight))
        for layer in layers
        for weight in layer.trainable_weights
        if getattr(weight, "regularizer", None) is not None
    ]
    return _total(terms, None)


def stops_gradients(run: Callable[[], object]) -> bool:
    """Whether `run` executes a `stop_gradient`."""
    operators = set()

    def note(operator: str, *args: Any, **kwargs: Any) -> None:
        operators.add(operator)

    op_callbacks.add_op_callback(note)
    try:
        run()
    finally:
        op_callbacks.remove_op_callback(note)
    return "StopGradient" in operators


def _total(terms: list[Any], loss: Any) -> Any:
    if not terms:
        return loss
    if loss is not None:
        terms.append(loss)
    wide = tf.float64 if any(term.dtype == tf.float64 for term in terms) else tf.float32
    return tf.add_n([tf.cast(term, wide) for term in terms])


def trainer(
    fn: Callable[..., Any],
    loss: Callable[[Any, Any], Any],
    trainable: Sequence[Any],
    state: Sequence[Any],
    recipe: Recipe,
    mode: str,
    constraints: Sequence[Callable[[Any], Any] | None] = (),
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
        for variable, constraint in zip(variables, constraints, strict=False):
            if constraint is not None:
                variable.assign(constraint(tf.convert_to_tensor(variable)))
        return value

    return replace(optimizer, step=compiling.compiled(step, mode, ()))
