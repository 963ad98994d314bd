"""Opens TensorFlow's composite tensors, such as sparse and ragged ones."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from pytest_dlbench.adapter import Pytree


def open_pytree(value: Any) -> Pytree | None:
    if isinstance(value, tf.Variable | tf.IndexedSlices):
        return None  # Composite too, but each stands for one dense tensor.
    if isinstance(value, tf.SparseTensor):
        children = {f".{name}": getattr(value, name) for name in ("indices", "values")}
        return Pytree(children, lambda parts: tf.SparseTensor(*parts, value.dense_shape))
    if not isinstance(value, tf.__internal__.CompositeTensor):
        return None

    def rebuild(parts: Sequence[Any]) -> Any:
        tensors = [tf.convert_to_tensor(part) for part in parts]
        return tf.nest.pack_sequence_as(value, tensors, expand_composites=True)

    flat = tf.nest.flatten(value, expand_composites=True)
    return Pytree({f"[{index}]": part for index, part in enumerate(flat)}, rebuild)
