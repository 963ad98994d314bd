"""Carries the inputs of today's test to the baseline, whose own function is then timed on them."""

import inspect
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pytest

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark.calls import plain_arguments
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.worker.task import WORKER_TASK

_CONTAINERS = {"list": list, "tuple": tuple}
_ABSENT = object()


class _NoCounterpart(Exception):
    """Today's argument cannot be sent, and the baseline has none in its place."""


def exchange(
    item: pytest.Item,
    adapter: Adapter | None,
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """In a gate, describe the call for the parent. Returns the arguments to time `fn` on.

    The description has:
        inputs: The arguments, if they are all that `fn` works on, and `function`, its name.
        held: Otherwise the plain values that it holds, as a closure or an object does.
        outside_tests: Whether the repository defines `fn`, and not in a test file.
        file_changed, source: Whether the test's file differs between the sides, and a checksum of
            the test's own text.
    """
    task = item.config.stash.get(WORKER_TASK, None)
    if task is None or task.is_outside_tests is None:
        return args, kwargs
    is_stateless = inspect.isbuiltin(fn) or (inspect.isfunction(fn) and not fn.__closure__)
    given = [list(args), dict(kwargs)]
    own = task.details.call = {
        "cell": item.stash[VARIANT].cell.words if VARIANT in item.stash else "",
        "inputs": _encoded(adapter, given) if is_stateless else None,
        "function": fn.__qualname__ if is_stateless and "<" not in fn.__qualname__ else None,
        "held": _held(fn, task.is_outside_tests),
        "outside_tests": task.is_outside_tests(_defining_file(fn)),
        "file_changed": task.test_file_changed,
        "source": _checksum(item),
    }
    todays = task.todays_call
    if todays and task.renamed and own["function"] != todays["function"]:
        raise CannotRun("it times another function")
    if todays and own["inputs"] and todays["inputs"] not in (None, own["inputs"]):
        with suppress(_NoCounterpart):
            args, kwargs = _decoded(adapter, todays["inputs"], given)
            task.details.other_inputs = True
    return args, kwargs


def _held(fn: Any, is_outside_tests: Callable[[str], bool]) -> dict[str, str]:
    if isinstance(fn, partial):
        return _held(fn.func, is_outside_tests) | plain_arguments.describe(fn.args, fn.keywords)
    if not inspect.isfunction(fn):
        return plain_arguments.describe(
            (), _attributes(fn.__self__ if inspect.ismethod(fn) else fn)
        )
    try:
        names = inspect.getclosurevars(fn)
    except ValueError:  # A closure variable is not assigned yet.
        return {}
    values = {k: _attributes(v) if callable(v) else v for k, v in names.nonlocals.items()}
    used = (*names.nonlocals.values(), *names.globals.values())
    if any(is_outside_tests(_defining_file(value)) for value in used):
        # It calls the repository's code, and its literals are the arguments of that call.
        values["<literals>"] = fn.__code__.co_consts
    return plain_arguments.describe((), values)


def _attributes(holder: Any) -> dict[str, Any]:
    return {k: v for k, v in getattr(holder, "__dict__", {}).items() if not k.startswith("_")}


def _checksum(item: pytest.Item) -> int | None:
    try:
        return zlib.crc32(inspect.getsource(item.function).encode())  # type: ignore[attr-defined]
    except (AttributeError, OSError, TypeError):
        return None


def _defining_file(fn: Any) -> str:
    """Empty if it cannot be told."""
    while isinstance(fn, partial) or inspect.ismethod(fn):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    if inspect.ismodule(fn):
        return str(vars(fn).get("__file__") or "")
    fn = inspect.unwrap(fn) if inspect.isroutine(fn) or "__wrapped__" in dir(fn) else fn
    if inspect.isfunction(fn):
        return fn.__code__.co_filename
    module = inspect.getmodule(fn if inspect.isbuiltin(fn) else type(fn))
    return getattr(module, "__file__", None) or ""


def _encoded(adapter: Adapter | None, value: Any) -> list[Any]:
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
    if adapter and adapter.is_tensor(value):
        return ["tensor", list(adapter.describe(value).shape)]
    return ["own", None]


def _decoded(adapter: Adapter | None, encoded: list[Any], own: Any) -> Any:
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
    if kind == "tensor" and adapter and adapter.is_tensor(own):
        return _resized(adapter, own, data)
    return own


def _resized(adapter: Adapter, tensor: Any, shape: list[int]) -> Any:
    """Its own values, repeated or cut to fit. One of the same size may be laid out on purpose."""
    info = adapter.describe(tensor)
    if math.prod(shape) == math.prod(info.shape) or info.wants_gradient:
        return tensor
    return adapter.tensor(np.resize(adapter.to_numpy(tensor), shape), info.dtype, info.device)
