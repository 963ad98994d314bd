"""Keras Applications, with random weights."""

import inspect
import random
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from pytest_dlbench.adapter import Shape

# The least that Inception takes is 75.
_QUICK_SIDE = 96
_USUAL_SIDE = 224
# Enough images for a variance in the last stage, where each has only a few pixels.
_STATISTICS_BATCH = 8


def names() -> Collection[str]:
    return [name for name, value in vars(keras.applications).items() if inspect.isfunction(value)]


def build(name: str, quick: bool) -> tuple[Any, Shape]:
    random.seed(0)  # Where Keras's initialisers get their seeds.
    # VGG's first dense layer grows with its input, so another size would be another network.
    small = quick and not name.startswith("VGG")
    model = getattr(keras.applications, name)(
        weights=None,
        classifier_activation=None,
        input_shape=(_QUICK_SIDE, _QUICK_SIDE, 3) if small else None,
    )
    shape = tuple(size or _USUAL_SIDE for size in model.input_shape[1:])
    _give_real_statistics(model, shape)
    return model, shape


def _give_real_statistics(model: Any, shape: Shape) -> None:
    """Give the batch norms the statistics of one random batch.

    With those that they start with, deep networks overflow fp16, or fade to zero.
    """
    norms = [
        (layer, layer.momentum)
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization)
    ]
    if not norms:
        return
    for norm, _ in norms:
        norm.momentum = 0.0
    model(tf.random.stateless_normal((_STATISTICS_BATCH, *shape), (0, 0)), training=True)
    for norm, momentum in norms:
        norm.momentum = momentum
