"""Carries the inputs of today's test to the baseline, whose own function is then timed on them."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.runner.call import Call
from pytest_dlbench.workers.channel import Message

_CONTAINERS = {"list": list, "tuple": tuple}
_ABSENT = object()


class _NoCounterpart(Exception):
    """Today's argument cannot be sent, and the baseline has none in its place."""


def describe_callable(fn: Any, is_outside_tests: Callable[[str], bool]) -> Message:
    """`outside_tests` says that the repository defines it, and not in a test file."""
    outside = is_outside_tests(_defining_file(fn))
    return {"outside_tests": outside, "inputs": None, "function": None}


def describe(
    adapter: Adapter, call: Call, cell: str, is_outside_tests: Callable[[str], bool]
) -> Message:
    """The call as plain data.

    `inputs` are there only if they are all that the callable works on: a module or a closure has
    sizes of its own. `function` is then its name, if it has one.
    """
    fn, found = call.fn, describe_callable(call.fn, is_outside_tests) | {"cell": cell}
    if inspect.isbuiltin(fn) or (inspect.isfunction(fn) and not fn.__closure__):
        found["inputs"] = _encoded(adapter, [list(call.args), dict(call.kwargs)])
        found["function"] = None if "<" in fn.__qualname__ else fn.__qualname__
    return found


def _defining_file(fn: Any) -> str:
    """Empty if it cannot be told."""
    while isinstance(fn, partial) or inspect.ismethod(fn):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    fn = inspect.unwrap(fn)
    if inspect.isfunction(fn):
        return fn.__code__.co_filename
    module = inspect.getmodule(fn if inspect.isbuiltin(fn) else type(fn))
    return getattr(module, "__file__", None) or ""


def substituted(adapter: Adapter, call: Call, own: Message, todays: Message) -> Call:
    """`call` with today's inputs. It is returned as it is if they are the same, or cannot be."""
    if not (own["inputs"] and todays["inputs"]) or own["inputs"] == todays["inputs"]:
        return call
    try:
        args, kwargs = _decoded(adapter, todays["inputs"], [list(call.args), dict(call.kwargs)])
    except _NoCounterpart:
        return call
    return replace(call, args=args, kwargs=kwargs)


def _encoded(adapter: Adapter, value: Any) -> list[Any]:
    """A kind, and the data of that kind."""
    if isinstance(value, Dim):
        return ["dim", asdict(value)]
    if isinstance(value, Input):
        return ["input", _encoded(adapter, dict(vars(value)))]
    if isinstance(value, np.integer | np.floating):
        return ["plain", value.item()]
    if value is None or type(value) in (bool, int, float):
        return ["plain", value] if value == value else ["own", None]
    if type(value) is str and not value.startswith("/"):  # Each side has its own paths.
        return ["plain", value]
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, [_encoded(adapter, item) for item in value]]
    if type(value) is dict and all(type(key) is str for key in value):
        return ["dict", {key: _encoded(adapter, item) for key, item in value.items()}]
    if adapter.is_tensor(value):
        return ["tensor", list(adapter.describe(value).shape)]
    return ["own", None]


def _decoded(adapter: Adapter, encoded: list[Any], own: Any) -> Any:
    """`own` is what the baseline's test has in the same place."""
    kind, data = encoded
    if kind == "plain":
        return data
    if kind == "dim":
        return Dim(**data)
    if kind == "input":
        fields = _decoded(adapter, data, _ABSENT)
        return Input(*fields.pop("dims"), **fields)
    if kind == "dict":
        theirs = own if isinstance(own, Mapping) else {}
        return {k: _decoded(adapter, item, theirs.get(k, _ABSENT)) for k, item in data.items()}
    if kind in _CONTAINERS:
        theirs = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
        items = (_decoded(adapter, item, theirs.get(at, _ABSENT)) for at, item in enumerate(data))
        return _CONTAINERS[kind](items)
    if own is _ABSENT:
        raise _NoCounterpart
    return _resized(adapter, own, data) if kind == "tensor" and adapter.is_tensor(own) else own


def _resized(adapter: Adapter, tensor: Any, shape: list[int]) -> Any:
    """Its own values, repeated or cut to fit. One of the same size may be laid out on purpose."""
    info = adapter.describe(tensor)
    if math.prod(shape) == math.prod(info.shape) or info.wants_gradient:
        return tensor
    return adapter.tensor(np.resize(adapter.to_numpy(tensor), shape), info.dtype, info.device)
