"""The state that a callable can reach, and what in it grows from call to call."""

import inspect
import math
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from types import CodeType
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.case import Case
from pytest_dlbench.timing import GrowingContainer

# Enough for a model of a thousand modules, in a few hundredths of a second. Nearer ones come first.
_MOST_OBJECTS = 20_000
# A cache has an entry for each layer. In a longer container, the first ones stand for the rest.
_MOST_ENTRIES = 256
_CONTAINERS = (list, tuple, deque, set, dict)
_PLAIN = (type(None), bool, float, str, bytes)
# Their functions hold no state of the user's, and lead to a great many objects.
_LIBRARIES = sys.stdlib_module_names | {
    "_pytest",
    "pytest_dlbench",
    "numpy",
    "keras",
    "transformers",
    "flax",
}


@dataclass(frozen=True)
class Size:
    """How many `unit`s something has: a tensor's elements, a container's entries, or a count."""

    amount: int
    unit: str
    nbytes: int = 0


@dataclass(frozen=True)
class Growth:
    name: str
    before: Size
    after: Size

    def __str__(self) -> str:
        amounts = f"from {self.before.amount:,} to {self.after.amount:,} {self.after.unit}"
        return f"{self.name} grew {amounts}".rstrip()


def sizes(case: Case) -> dict[str, Size]:
    """Of all that the kernel reaches by its closure, attributes and globals, and by arguments."""
    found: dict[str, Size] = {}
    for name, _, size in _reached(case):
        found.setdefault(name, size)
    return found


def histories(case: Case, before: Mapping[str, Size]) -> dict[str, GrowingContainer]:
    """The containers of tensors that the kernel reaches, and that have no limit of their own."""
    found: dict[str, GrowingContainer] = {}
    for name, value, _ in _reached(case):
        if not isinstance(value, list | deque | dict) or not value:
            continue
        if isinstance(value, deque) and value.maxlen is not None:
            continue
        start = before[name].amount if name in before and before[name].unit == "entries" else 0
        if len(value) <= start:
            continue
        newest = next(reversed(value.values())) if isinstance(value, dict) else value[-1]
        # A log gains single numbers.
        held = [
            size.nbytes
            for _, _, size in _walk(case.adapter, [(name, newest)])
            if size.unit == "elements" and size.amount > 1
        ]
        if held:
            found.setdefault(name, GrowingContainer(value, start, sum(held)))
    return found


def _reached(case: Case) -> Iterator[tuple[str, Any, Size]]:
    kernel = case.kernel
    variables = [(name, variable.tensor) for name, variable in kernel.variables]
    return _walk(case.adapter, [*variables, ("", kernel.fn), *case.arguments.constants.items()])


def _walk(adapter: Adapter, roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, Size]]:
    """Everything with a size that `roots` lead to."""
    pending = deque(roots)
    # The objects are held so that no other can take the id of one.
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        name, value = pending.popleft()
        size = None
        if type(value) is int:
            size = Size(value, "")
        elif type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            # A proxy or a lazy object may raise anything when it is looked at.
            with suppress(Exception):
                size = _size(adapter, value)
                if size is None or size.unit == "entries":
                    pending.extend(_parts(adapter, name, value))
        if size:
            yield name, value, size


def growth(before: Mapping[str, Size], after: Mapping[str, Size]) -> list[Growth]:
    """Tensors first, then containers, then counters."""
    grown = [
        Growth(name, before[name], size)
        for name, size in after.items()
        if name in before and size.unit == before[name].unit and size.amount > before[name].amount
    ]
    return sorted(grown, key=lambda one: ("elements", "entries", "").index(one.after.unit))


def _size(adapter: Adapter, value: Any) -> Size | None:
    if isinstance(value, _CONTAINERS):
        return Size(len(value), "entries")
    if adapter.is_tensor(value) and None in value.shape:
        value = adapter.to_numpy(value)  # A TensorFlow variable that can grow leaves a size open.
    if isinstance(value, np.ndarray):
        return Size(value.size, "elements", value.nbytes)
    if adapter.is_tensor(value):
        info = adapter.describe(value)
        return Size(math.prod(info.shape), "elements", info.nbytes)
    return None


def _parts(adapter: Adapter, name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for index, (key, item) in enumerate(islice(value.items(), _MOST_ENTRIES)):
            yield f"{name}[{repr(key) if isinstance(key, str | int) else index}]", item
    elif isinstance(value, _CONTAINERS):
        for index, item in enumerate(islice(value, _MOST_ENTRIES)):
            yield f"{name}[{index}]", item
    elif inspect.ismethod(value):
        yield name, value.__self__
        yield name, value.__func__
    elif isinstance(value, partial):
        yield name, value.func
        yield from ((f"argument {index}", arg) for index, arg in enumerate(value.args))
        yield from value.keywords.items()
    elif inspect.isfunction(value):
        yield from _of_function(adapter, value)
    elif inspect.isclass(value):
        for kind in value.__mro__:
            if not _is_library(adapter, kind.__module__):
                yield from _attributes(kind.__name__, vars(kind))
    elif not inspect.ismodule(value):
        yield from _attributes(name, getattr(value, "__dict__", {}))
        for slot in getattr(type(value), "__slots__", ()):
            yield from _attributes(name, {slot: getattr(value, slot, None)})
        yield name, type(value)


def _of_function(adapter: Adapter, fn: Callable[..., Any]) -> Iterator[tuple[str, Any]]:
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
    names = _names(code)
    for name in names:
        value = fn.__globals__.get(name)
        if not inspect.ismodule(value):
            yield name, value
        elif not _is_library(adapter, value.__name__):
            yield from _attributes(name, {used: vars(value).get(used) for used in names})


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that it uses, in its comprehensions and lambdas too."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names(inner))]


def _attributes(owner: str, attributes: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes.items():
        # A module has a dozen empty tables of hooks.
        if not (isinstance(value, dict) and not value and name.startswith("_")):
            yield f"{owner or 'self'}.{name}", value


def _is_library(adapter: Adapter, module: str) -> bool:
    package = module.partition(".")[0]
    return package == adapter.name or package in _LIBRARIES
