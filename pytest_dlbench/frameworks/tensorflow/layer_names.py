"""Names for Keras's layers that are the same in every process.

Keras numbers unnamed layers across a process, so a layer's number depends on what was built before
its model. Here they are numbered from the model's first, as they would be in a new process.
"""

import gc
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

# What TensorFlow itself puts among the scopes of a node.
_TENSORFLOW_SCOPES = re.compile(
    r"gradient_tape|gradients(_\d+)?|.*_grad|(Stateful)?PartitionedCall(_\d+)?|\w+Optimizer|"
    r"while(_\d+)?|body|cond(_\d+)?|then|else|mul(_\d+)?|sub(_\d+)?|_\d+|"
)


def layer_names(value: Any) -> dict[int, str] | None:
    if not isinstance(value, keras.Layer):
        return None
    paths = dict(_paths(value, value.name))
    stable = renumbered(paths.values())
    return {key: stable[path] for key, path in paths.items()}


def _paths(layer: Any, path: str) -> Iterator[tuple[int, str]]:
    yield id(layer), path
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        yield from _paths(inner, f"{path}/{inner.name}")


class Scopes:
    """Tells the layers in a node's name from the scopes of TensorFlow's own functions."""

    def layer_of(self, node: str) -> str | None:
        """The layers, or the user's own scopes, that a node of a graph was traced in."""
        scopes = node.partition(";")[0].split("/")[:-1]
        kept = [one for one in scopes if not _is_tensorflows(one) or one in self._layer_names]
        return "/".join(kept) or None

    @cached_property
    def _layer_names(self) -> set[str]:
        """A layer may be called "pool" or "body", and the profiler is not given the model."""
        layers = (value for value in gc.get_objects() if issubclass(type(value), keras.Layer))
        return {getattr(layer, "name", "") for layer in layers} - {""}


@cache
def _is_tensorflows(scope: str) -> bool:
    """Its operators and functions open scopes too, as `tf.sort` does."""
    stem = _stem_and_number(scope)[0]
    is_function = any(hasattr(module, stem) for module in (tf.raw_ops, tf.math, tf.nn))
    is_function = is_function or inspect.isfunction(getattr(tf, stem, None))
    return is_function or bool(_TENSORFLOW_SCOPES.fullmatch(scope))


def renumbered(paths: Iterable[str]) -> dict[str, str]:
    """For each of one model's paths, the one that it would have in a new process."""
    counted = global_state.get_global_attribute("object_name_uids", default={})
    parts = {path: list(map(_stem_and_number, path.split("/"))) for path in paths}
    numbers: dict[str, set[int]] = defaultdict(set)
    for stem, number in (part for own in parts.values() for part in own):
        numbers[stem].add(number)

    def name(stem: str, number: int) -> str:
        if stem in counted:
            number = sorted(numbers[stem]).index(number)
        return f"{stem}_{number}" if number else stem

    return {path: "/".join(name(*part) for part in own) for path, own in parts.items()}


def _stem_and_number(name: str) -> tuple[str, int]:
    stem, _, number = name.rpartition("_")
    if stem and number.isdecimal() and not number.startswith("0"):
        return stem, int(number)
    return name, 0
