"""Lets one layer's own code run in a narrower dtype than the float64 model around it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import tensorflow as tf

from pytest_dlbench.adapter import Modules, Part
from pytest_dlbench.frameworks.tensorflow import tensors
from pytest_dlbench.frameworks.tensorflow.modules import KerasModules, KerasVariable


def converted(tensor: Any, dtype: str) -> Any:
    cast = tf.cast(tensor, tensors.native_dtype(dtype))
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        cast._keras_mask = mask
    return cast


@contextmanager
def narrowed(
    modules: Modules, part: Part, dtype: str, on_read: Callable[[int], None]
) -> Iterator[None]:
    assert isinstance(modules, KerasModules)
    with ExitStack() as stack:
        for layer in modules.layers_of(part):
            stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
            layer.dtype_policy = tensors.native_dtype(dtype).name
        for variable in modules.variables.values():
            is_wide = variable.key in part.variables and variable.tensor.dtype == tf.float64
            if is_wide and isinstance(variable, KerasVariable):
                on_read(variable.key)
                stack.enter_context(variable.converted(dtype))
        yield
