"""Opens what JAX registers as a pytree."""

import sys
from typing import Any

import jax
import numpy as np

from pytest_dlbench.adapter import Pytree
from pytest_dlbench.frameworks.jax.tensors import is_key

# The classes whose arrays these libraries train.
_WEIGHTS = {"flax.nnx": "Param", "equinox": "Module"}


def open_pytree(value: Any) -> Pytree | None:
    if isinstance(value, jax.Array):
        return Pytree({}, lambda _: _reseeded(value)) if is_key(value) else None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return None  # A named tuple is opened as in every framework, so its paths are the same.
    asked: list[object] = []

    def is_child(part: object) -> bool:
        """JAX asks about the value itself first. Calling all else a leaf opens one level."""
        asked.append(part)
        return len(asked) > 1

    keyed, structure = jax.tree_util.tree_flatten_with_path(value, is_child)
    if structure.node_data() is None:
        return None
    children = {_step(path, index): child for index, (path, child) in enumerate(keyed)}
    return Pytree(children, structure.unflatten, _holds_weights(value))


def _reseeded(key: Any) -> Any:
    """Mixed with a draw from NumPy's generator, which the check seeds for each call.

    One key gives other numbers in float64, so the check has to see that the code is random.
    """
    data = jax.random.key_data(key) ^ np.uint32(np.random.randint(2**31))
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))


def _step(path: Any, index: int) -> str:
    is_nameless = isinstance(path[0], jax.tree_util.FlattenedIndexKey)
    return f"[{index}]" if is_nameless else jax.tree_util.keystr(path)


def _holds_weights(value: object) -> bool:
    classes = (getattr(sys.modules.get(library), name, ()) for library, name in _WEIGHTS.items())
    return isinstance(value, tuple(classes))
