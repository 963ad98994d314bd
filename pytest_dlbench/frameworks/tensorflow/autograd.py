"""Backward passes in TensorFlow."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record


class TensorFlowTape:
    """A forward pass on a `tf.GradientTape`."""

    def __init__(
        self,
        run: Callable[[Sequence[Any]], dict[str, Any]],
        sources: Sequence[Any],
        nested: bool = False,
    ) -> None:
        self._sources = list(sources)
        with tf.GradientTape() as self._tape:
            self._tape.watch(self._sources)
            self.outputs = run(sources)
            # The public way to ask, taking a gradient, would use the tape up.
            self.tracked = {
                name
                for name, output in self.outputs.items()
                if tf.is_tensor(output) and record.should_record_backprop([output])
            }

    def gradients(self, upstream: Mapping[str, Any]) -> Sequence[Any]:
        outputs = [self.outputs[name] for name in upstream]
        gradients: list[Any] = self._tape.gradient(outputs, self._sources, list(upstream.values()))
        return gradients

    def leaves(self) -> Sequence[Any]:
        return list(self._tape.watched_variables())


def tap(tensor: Any, on_value: Callable[[Any], Any], on_gradient: Callable[[Any], Any]) -> Any:
    def through(x: Any) -> Any:
        return on_value(x), lambda gradient: on_gradient(tf.convert_to_tensor(gradient))

    tapped = tf.custom_gradient(through)(tf.convert_to_tensor(tensor))
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        tapped._keras_mask = mask
    return tapped
