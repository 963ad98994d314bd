"""Keras's optimizers, and users' own."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from pytest_dlbench import optimizers as rules
from pytest_dlbench.adapter import Array, Stepper
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.frameworks.tensorflow import compiling, tensors


def parameter(array: Array, dtype: str, device: str) -> Any:
    return tf.Variable(tensors.create(array, dtype, device))


def epsilon_at(rule: rules.Update) -> str:
    return "uncorrected root" if isinstance(rule, rules.Adam) else "square"


def make(how: Any) -> Any:
    own = keras.optimizers
    match how:
        case rules.Sgd():
            return own.SGD(float(how.learning_rate), float(how.momentum))
        case rules.AdamW():
            rate = float(how.learning_rate)
            return own.AdamW(rate, how.weight_decay, how.beta1, how.beta2, how.epsilon)
        case rules.Adam():
            return own.Adam(float(how.learning_rate), how.beta1, how.beta2, how.epsilon)
        case rules.AdaGrad():
            return own.Adagrad(float(how.learning_rate), how.initial, how.epsilon)
        case rules.RmsProp():
            return own.RMSprop(float(how.learning_rate), how.decay, epsilon=how.epsilon)
    if callable(how) and isinstance(made := how(), own.Optimizer):
        return made
    raise DlbenchError(
        "In TensorFlow, give a function that makes a Keras optimizer, as in lambda: MyAdam(0.001)."
    )


def optimizer(how: Any, weights: Sequence[Any], mode: str) -> Stepper:
    made = make(how)
    variables = list(weights)
    made.build(variables)
    # Zeros are not kept, since they may be as large as the model.
    initial = [v.numpy() if v.numpy().any() else None for v in made.variables]

    def reset() -> None:
        for variable, value in zip(made.variables, initial, strict=True):
            variable.assign(tf.zeros_like(variable) if value is None else value)

    def step(gradients: Sequence[Any]) -> None:
        made.apply(gradients, variables)

    return Stepper(compiling.compiled(step, mode, ()), reset, lambda: made.variables)
