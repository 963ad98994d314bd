"""Lets one module's own code run in a narrower dtype than the float64 model around it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_dlbench.adapter import Modules, Part
from pytest_dlbench.frameworks.jax import tensors
from pytest_dlbench.frameworks.jax.tensors import Parameter


def converted(tensor: Any, dtype: str) -> Any:
    return tensor.astype(tensors.native_dtype(dtype))


@contextmanager
def narrowed(
    modules: Modules, part: Part, dtype: str, on_read: Callable[[int], None]
) -> Iterator[None]:
    with ExitStack() as stack:
        for variable in modules.variables.values():
            if variable.key in part.variables and variable.tensor.value.dtype == "float64":
                on_read(variable.key)
                stack.enter_context(_converted(variable.tensor, dtype))
        yield


@contextmanager
def _converted(parameter: Parameter, dtype: str) -> Iterator[None]:
    wide = parameter.value
    narrow = parameter.value = converted(wide, dtype)
    try:
        yield
    finally:
        was_assigned = parameter.value is not narrow
        parameter.value = converted(parameter.value, "fp64") if was_assigned else wide
