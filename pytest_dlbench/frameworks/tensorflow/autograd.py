"""Backward passes in TensorFlow."""

from collections.abc import Sequence
from typing import Any

from tensorflow.python.eager import record


class TensorFlowTape:
    def __init__(self, tape: Any) -> None:
        self._tape = tape

    def tracks(self, tensor: Any) -> bool:
        # The public way to ask, taking a gradient, would use the tape up.
        return bool(record.should_record_backprop([tensor]))

    def gradients(
        self, outputs: Sequence[Any], sources: Sequence[Any], upstream: Sequence[Any]
    ) -> Sequence[Any]:
        gradients: list[Any] = self._tape.gradient(list(outputs), list(sources), list(upstream))
        return gradients

    def leaves(self, outputs: Sequence[Any]) -> Sequence[Any]:
        return list(self._tape.watched_variables())
