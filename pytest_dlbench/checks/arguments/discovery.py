"""Finds the modules and parameters that a callable uses, and pairs them with a reference's."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array
from pytest_dlbench.checks.arguments import objects

# Far enough for a lambda that calls a helper that holds a list of layers.
_DEPTH = 4
_LARGEST_CONTAINER = 1000


def find_modules(
    adapter: Adapter,
    fn: Callable[..., Any],
    constants: Mapping[str, Any],
    in_objects: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Modules and parameters by name: `fn` itself, its arguments, and what it closes over."""
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    level = [("", fn), *constants.items(), *_named_by(fn, in_objects or {}).items()]
    for _ in range(_DEPTH):
        deeper: list[tuple[str, Any]] = []
        for name, value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if adapter.is_module(value):
                found[f"{name}#{len(found)}" if name in found else name] = value
            else:
                deeper.extend(_holds(adapter, name, value))
        level = deeper
    return found


def _names_in(fn: Callable[..., Any]) -> tuple[str, ...]:
    return fn.__code__.co_names if inspect.isfunction(fn) else ()


def _named_by(fn: Callable[..., Any], modules: Mapping[str, Any]) -> Mapping[str, Any]:
    """One object may hold both the kernel's module and the reference's. The code says which."""
    names = set(_names_in(fn))
    named = {
        path: module
        for path, module in modules.items()
        if names.intersection(re.findall(r"\.(\w+)", path)[-1:])
    }
    return named or modules


def _attributes_used(
    adapter: Adapter, fn: Callable[..., Any], name: str, value: Any
) -> Iterator[tuple[str, Any]]:
    """Of an ordinary object that `fn` closes over, those whose names are in its code."""
    if (
        adapter.is_module(value)
        or adapter.is_tensor(value)
        or not (held := objects.contents(value))
    ):
        return
    for attribute in _names_in(fn):
        if attribute in held.attributes:
            yield f"{name}.{attribute}", held.attributes[attribute]


def _holds(adapter: Adapter, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if inspect.ismethod(value):
        yield name, value.__self__
    elif isinstance(value, partial):
        yield name, value.func
        yield from ((f"argument {index}", arg) for index, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif isinstance(value, list | tuple | dict):
        if len(value) <= _LARGEST_CONTAINER:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items)
    elif callable(value) and not inspect.isclass(value) and hasattr(value, "__wrapped__"):
        yield name, value.__wrapped__
    elif inspect.isfunction(value):
        with suppress(ValueError):  # A closure variable that is not assigned yet.
            names = inspect.getclosurevars(value)
            for held_name, held in {**names.nonlocals, **names.globals}.items():
                yield held_name, held
                yield from _attributes_used(adapter, value, held_name, held)
        for parameter in inspect.signature(value).parameters.values():
            yield parameter.name, parameter.default
    elif not name and not inspect.isclass(value):
        yield from getattr(value, "__dict__", {}).items()


def pair(ours: Mapping[str, Array], theirs: Mapping[str, Array]) -> dict[str, str]:
    """For each of a reference's variables, the kernel's variable that plays the same part.

    Equal values settle it. Failing that, two modules with the same names, or the same shapes in
    the same order, are taken to be one layer that was initialised twice.
    """
    by_value: dict[str, str] = {}
    for their_name, array in theirs.items():
        free = [name for name in ours if name not in by_value.values()]
        for name in sorted(free, key=lambda name: name != their_name):
            if np.array_equal(ours[name], array):
                by_value[their_name] = name
                break
    if len(by_value) == len(theirs) or len(ours) != len(theirs):
        return by_value
    for names in (list(theirs), list(ours)):
        pairs = dict(zip(theirs, names, strict=True))
        if all(name in ours and ours[name].shape == theirs[t].shape for t, name in pairs.items()):
            return pairs
    return by_value
