"""Compiling in TensorFlow."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf


def compiled(fn: Callable[..., Any], mode: str, variables: Sequence[Any]) -> Callable[..., Any]:
    if mode == "eager":
        return fn
    # A new function each time: tf.function shares its traces between wrappers of one callable.
    graph: Callable[..., Any] = tf.function(
        lambda *args, **kwargs: fn(*args, **kwargs), jit_compile=mode == "xla", autograph=False
    )
    return graph
