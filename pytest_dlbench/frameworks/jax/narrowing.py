"""Lets one module's own code run in a narrower dtype than the float64 model around it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import jax

from pytest_dlbench.adapter import Modules, Part
from pytest_dlbench.frameworks.jax import tensors
from pytest_dlbench.frameworks.jax.library_modules import LibraryModules
from pytest_dlbench.frameworks.jax.tensors import Parameter


def converted(tensor: Any, dtype: str) -> Any:
    return tensor.astype(tensors.native_dtype(dtype))


@contextmanager
def narrowed(
    modules: Modules, part: Part, dtype: str, on_read: Callable[[int], None]
) -> Iterator[None]:
    layer = modules.running(part) if isinstance(modules, LibraryModules) else None
    own = [variable for variable in modules.variables.values() if variable.key in part.variables]
    with ExitStack() as stack:
        for variable in own:
            if variable.tensor.value.dtype != "float64":
                continue
            on_read(variable.key)
            if layer is None:
                stack.enter_context(_converted(variable.tensor, dtype))
            elif variable.trainable:
                stack.enter_context(_converted_in(layer, variable.tensor.value, dtype))
        yield


@contextmanager
def _converted_in(layer: Any, weight: Any, dtype: str) -> Iterator[None]:
    """A library's layer has been lent the weight, and holds it in one of its attributes."""
    attributes = vars(layer)
    holders = {
        name: value
        for name, value in attributes.items()
        if any(leaf is weight for leaf in jax.tree.leaves(value))
    }
    for name, value in holders.items():
        attributes[name] = jax.tree.map(
            lambda leaf: converted(leaf, dtype) if leaf is weight else leaf, value
        )
    try:
        yield
    finally:
        attributes.update(holders)


@contextmanager
def _converted(parameter: Parameter, dtype: str) -> Iterator[None]:
    wide = parameter.value
    narrow = parameter.value = converted(wide, dtype)
    try:
        yield
    finally:
        was_assigned = parameter.value is not narrow
        parameter.value = converted(parameter.value, "fp64") if was_assigned else wide
