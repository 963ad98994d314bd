"""Carries the inputs of today's test to the baseline, whose own function is then timed on them."""

import inspect
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pytest

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.benchmark.calls import plain_arguments
from pytest_dlbench.dims import Dim, DimExpression
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.inputs import Choice, Derived, Input, Offsets
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.workers.messages import CallDescription

_CONTAINERS = {"list": list, "tuple": tuple}
_ABSENT = object()
# Each one's kind in JSON, and the attributes that make it, if not all of them do.
_DECLARATIONS: dict[type, tuple[str, tuple[str, ...]]] = {
    Dim: ("dim", ()),
    DimExpression: ("expression", ()),
    Input: ("input", ()),
    Offsets: ("offsets", ("segments", "total", "min_length")),
    Derived: ("derived", ()),
}
_DECLARED_TYPES = {kind: declared for declared, (kind, _) in _DECLARATIONS.items()}


class _NoCounterpart(Exception):
    """Today's argument cannot be sent, and the baseline has none in its place."""


def exchange(
    item: pytest.Item,
    adapter: Adapter | None,
    fn: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """In a gate, describe the call for the parent. Returns the arguments to time `fn` on."""
    task = item.config.stash.get(WORKER_TASK, None)
    if task is None or task.is_outside_tests is None:
        return args, kwargs
    is_stateless = inspect.isbuiltin(fn) or (inspect.isfunction(fn) and not fn.__closure__)
    given = [list(args), dict(kwargs)]
    own = task.details.call = CallDescription(
        cell=item.stash[VARIANT].cell.words if VARIANT in item.stash else "",
        inputs=_encoded(adapter, given) if is_stateless else None,
        function=fn.__qualname__ if is_stateless and "<" not in fn.__qualname__ else None,
        held=_held(fn, task.is_outside_tests),
        outside_tests=task.is_outside_tests(_defining_file(fn)),
        file_changed=bool(task.changed_files),
        test_checksum=_checksum(item),
        conftest_changed=any(file != item.path for file in task.changed_files),
    )
    todays = task.todays_call
    if todays is None:
        return args, kwargs
    if task.renamed and own.function != todays.function:
        raise CannotRun("it times another function")
    if own.inputs and todays.inputs and todays.inputs != own.inputs:
        with suppress(_NoCounterpart):
            args, kwargs = _decoded(adapter, todays.inputs, given)
            task.details.on_todays_inputs = True
    return args, kwargs


def _held(fn: Any, is_outside_tests: Callable[[str], bool]) -> dict[str, str]:
    """The plain values that a callable holds: a closure's variables, or an object's attributes."""
    if isinstance(fn, partial):
        return _held(fn.func, is_outside_tests) | plain_arguments.describe(fn.args, fn.keywords)
    if not inspect.isfunction(fn):
        holder = fn.__self__ if inspect.ismethod(fn) else fn
        return plain_arguments.describe((), _attributes(holder))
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
    """The file that defines a callable or a module, or an empty string if that cannot be told."""
    while isinstance(fn, partial) or inspect.ismethod(fn):
        fn = fn.func if isinstance(fn, partial) else fn.__func__
    if inspect.ismodule(fn):
        return str(vars(fn).get("__file__") or "")
    if inspect.isroutine(fn) or "__wrapped__" in dir(fn):
        fn = inspect.unwrap(fn)
    if inspect.isfunction(fn):
        return fn.__code__.co_filename
    module = inspect.getmodule(fn if inspect.isbuiltin(fn) else type(fn))
    return getattr(module, "__file__", None) or ""


def _encoded(adapter: Adapter | None, value: Any) -> list[Any]:
    """A value as JSON: its kind, and its data. The kind "own" leaves the baseline its own value."""
    if isinstance(value, Choice):
        return _encoded(adapter, value.values[0])
    if type(value) in _DECLARATIONS:
        kind, fields = _DECLARATIONS[type(value)]
        names = fields or vars(value)
        return [kind, _encoded(adapter, {name: getattr(value, name) for name in names})]
    if isinstance(value, np.integer | np.floating):
        return ["plain", value.item()]
    if _is_plain(value):
        return ["plain", value]
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, [_encoded(adapter, item) for item in value]]
    if type(value) is dict and all(type(key) is str for key in value):
        return ["dict", {key: _encoded(adapter, item) for key, item in value.items()}]
    if adapter and adapter.is_tensor(value):
        return ["tensor", list(adapter.describe(value).shape)]
    return ["own", None]


def _is_plain(value: object) -> bool:
    """Whether it means the same on both sides, and compares equal after a trip through JSON."""
    if type(value) is str:
        return not value.startswith("/")  # Each side has its own paths.
    if type(value) is float:
        return not math.isnan(value)
    return value is None or type(value) in (bool, int)


def _decoded(adapter: Adapter | None, encoded: list[Any], own: Any) -> Any:
    """The value that `_encoded` stands for. `own` is what the baseline's test has in its place."""
    kind, data = encoded
    if kind == "plain":
        return data
    if kind in _DECLARED_TYPES:
        own_fields = vars(own) if type(own) is _DECLARED_TYPES[kind] else _ABSENT
        return _declared(_DECLARED_TYPES[kind], _decoded(adapter, data, own_fields))
    if kind == "dict" or kind in _CONTAINERS:
        return _decoded_container(adapter, kind, data, own)
    if own is _ABSENT:
        raise _NoCounterpart
    if kind == "tensor" and adapter and adapter.is_tensor(own):
        return _resized(adapter, own, data)
    return own


def _declared(kind: type, fields: dict[str, Any]) -> Any:
    if kind is Input:
        return Input(*fields.pop("dims"), **fields)
    if kind is Derived:
        return Derived(fields["fn"], *fields["sources"], grad=fields["grad"])
    return kind(**fields)


def _decoded_container(adapter: Adapter | None, kind: str, data: Any, own: Any) -> Any:
    if kind == "dict":
        own_items = own if isinstance(own, Mapping) else {}
        return {k: _decoded(adapter, item, own_items.get(k, _ABSENT)) for k, item in data.items()}
    own_items = dict(enumerate(own)) if isinstance(own, list | tuple) else {}
    items = (_decoded(adapter, item, own_items.get(at, _ABSENT)) for at, item in enumerate(data))
    return _CONTAINERS[kind](items)


def _resized(adapter: Adapter, tensor: Any, shape: list[int]) -> Any:
    """Its own values, repeated or cut to fit. One of the same size may be laid out on purpose."""
    info = adapter.describe(tensor)
    if math.prod(shape) == math.prod(info.shape) or info.wants_gradient:
        return tensor
    return adapter.tensor(np.resize(adapter.to_numpy(tensor), shape), info.dtype, info.device)
