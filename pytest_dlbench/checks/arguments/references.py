"""Follows what a user's function or object refers to, without calling or copying anything.

There are three searches, since each must find something else:

- `referents_of_code` follows only what a callable's own code names, to find the modules it runs.
- `all_referents` follows everything that is the user's, to find state that grows.
- `refers_to` asks the garbage collector, to find tensors in an object that cannot be opened.
"""

import gc
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, is_any_module
from pytest_dlbench.checks.arguments import objects
from pytest_dlbench.checks.arguments.objects import ATOMS, LARGE_CONTAINER

# Values, each with the name that a message gives it. The callable under test has the name "".
Referents = Iterator[tuple[str, Any]]

CONTAINERS = (list, tuple, deque, set, dict)

# A cache has an entry for each layer. In a longer container, the first ones stand for the rest.
_MOST_ENTRIES = 256
# `refers_to` runs on every call, and one reference may lead to the whole process.
_MOST_REFERENCES = 2000
# Their functions hold no state of the user's, and lead to a great many objects.
_LIBRARIES = sys.stdlib_module_names | {
    "_pytest",
    "pytest_dlbench",
    "numpy",
    "keras",
    "transformers",
    "flax",
}


def referents_of_code(adapter: Adapter, name: str, value: Any) -> Referents:
    """One step towards the modules that a callable runs."""
    if inspect.ismethod(value):
        yield name, value.__self__
    elif isinstance(value, partial):
        yield from _bound_by_partial(name, value)
    elif isinstance(value, list | tuple | dict):
        yield from _items_unless_large(name, value)
    elif callable(value) and not inspect.isclass(value) and hasattr(value, "__wrapped__"):
        yield name, value.__wrapped__
    elif inspect.isfunction(value):
        yield from _named_in_function(adapter, value)
    elif not name and not inspect.isclass(value):
        yield from getattr(value, "__dict__", {}).items()


def names_in_code(fn: Callable[..., Any]) -> tuple[str, ...]:
    """The globals and attributes that a plain function's own body uses."""
    return fn.__code__.co_names if inspect.isfunction(fn) else ()


def _bound_by_partial(name: str, fn: partial[Any]) -> Referents:
    yield name, fn.func
    for index, argument in enumerate(fn.args):
        yield f"argument {index}", argument
    yield from fn.keywords.items()


def _items_unless_large(name: str, container: Any) -> Referents:
    if len(container) > LARGE_CONTAINER:
        return
    items = container.items() if isinstance(container, dict) else enumerate(container)
    for key, item in items:
        yield f"{name}[{key!r}]", item


def _named_in_function(adapter: Adapter, fn: Callable[..., Any]) -> Referents:
    with suppress(ValueError):  # A closure variable is not assigned yet.
        variables = inspect.getclosurevars(fn)
        for name, value in {**variables.nonlocals, **variables.globals}.items():
            yield name, value
            yield from _attributes_named_in(adapter, fn, name, value)
    for parameter in inspect.signature(fn).parameters.values():
        yield parameter.name, parameter.default


def _attributes_named_in(
    adapter: Adapter, fn: Callable[..., Any], name: str, value: Any
) -> Referents:
    """The attributes of an ordinary object whose names appear in the code of `fn`."""
    if is_any_module(adapter, value) or adapter.is_tensor(value):
        return
    contents = objects.contents(value)
    if contents is None:
        return
    for attribute in names_in_code(fn):
        if attribute in contents.attributes:
            yield f"{name}.{attribute}", contents.attributes[attribute]


def all_referents(adapter: Adapter, name: str, value: Any) -> Referents:
    """One step towards all the state that the user's code can reach."""
    if isinstance(value, CONTAINERS):
        yield from _first_items(name, value)
    elif inspect.ismethod(value):
        yield name, value.__self__
        yield name, value.__func__
    elif isinstance(value, partial):
        yield from _bound_by_partial(name, value)
    elif inspect.isfunction(value):
        yield from _state_of_function(adapter, value)
    elif inspect.isclass(value):
        yield from _state_of_class(adapter, value)
    elif not inspect.ismodule(value):
        yield from _state_of_object(name, value)


def _first_items(name: str, container: Any) -> Referents:
    if isinstance(container, dict):
        for index, (key, item) in enumerate(islice(container.items(), _MOST_ENTRIES)):
            label = repr(key) if isinstance(key, str | int) else index
            yield f"{name}[{label}]", item
    else:
        for index, item in enumerate(islice(container, _MOST_ENTRIES)):
            yield f"{name}[{index}]", item


def _state_of_function(adapter: Adapter, fn: Callable[..., Any]) -> Referents:
    code = fn.__code__
    yield from _attributes(fn.__name__, vars(fn))
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            yield name, cell.cell_contents
    if _is_library(adapter, fn.__globals__.get("__name__", "")):
        return
    positional = reversed(code.co_varnames[: code.co_argcount])
    yield from zip(positional, reversed(fn.__defaults__ or ()), strict=False)
    yield from (fn.__kwdefaults__ or {}).items()
    names = _names_in_nested_code(code)
    for name in names:
        value = fn.__globals__.get(name)
        if not inspect.ismodule(value):
            yield name, value
        elif not _is_library(adapter, value.__name__):
            yield from _attributes(name, {used: vars(value).get(used) for used in names})


def _state_of_class(adapter: Adapter, kind: type) -> Referents:
    for base in kind.__mro__:
        if not _is_library(adapter, base.__module__):
            yield from _attributes(base.__name__, vars(base))


def _state_of_object(name: str, value: Any) -> Referents:
    yield from _attributes(name, getattr(value, "__dict__", {}))
    for slot in getattr(type(value), "__slots__", ()):
        yield from _attributes(name, {slot: getattr(value, slot, None)})
    yield name, type(value)


def _names_in_nested_code(code: CodeType) -> list[str]:
    """The globals and attributes that it uses, in its comprehensions and lambdas too."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in_nested_code(constant)
    return names


def _attributes(owner: str, attributes: Mapping[str, Any]) -> Referents:
    for name, value in attributes.items():
        # A torch module has a dozen empty tables of hooks.
        is_empty_table = isinstance(value, dict) and not value and name.startswith("_")
        if not is_empty_table:
            yield f"{owner or 'self'}.{name}", value


def _is_library(adapter: Adapter, module: str) -> bool:
    package = module.partition(".")[0]
    return package == adapter.name or package in _LIBRARIES


def refers_to(
    value: Any, is_wanted: Callable[[Any], bool], is_passed_over: Callable[[Any], bool]
) -> bool:
    """Whether something wanted lies among the nearest objects that `value` refers to."""
    pending = deque([value])
    seen = {id(value)}
    while pending and len(seen) < _MOST_REFERENCES:
        for referent in _collector_referents(pending.popleft()):
            kind = type(referent)
            if kind in ATOMS or id(referent) in seen or objects.is_left_alone(kind):
                continue
            if is_wanted(referent):
                return True
            seen.add(id(referent))
            if not is_passed_over(referent):
                pending.append(referent)
    return False


def _collector_referents(value: Any) -> list[Any]:
    # A function and a frame also refer to their module's globals, which are not theirs.
    if isinstance(value, FunctionType):
        return [value.__closure__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, GeneratorType):
        return list(value.gi_frame.f_locals.values()) if value.gi_frame else []
    if isinstance(value, FrameType):
        return []
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype == object else []
    return gc.get_referents(value)
