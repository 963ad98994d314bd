"""Describes the arguments that are no tensors, in words that are the same in every process."""

import os
import zlib
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np

from pytest_dlbench.inputs import Input

_LONGEST = 60
_DEPTH = 4


def describe(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, str]:
    """By names such as "input 1", and "input config.window" for an object's attribute."""
    given = {f"input {key}": value for key, value in (*enumerate(args), *kwargs.items())}
    return describe_named(given)


def describe_named(arguments: Mapping[str, Any]) -> dict[str, str]:
    given = dict(arguments)
    for name, value in arguments.items():
        if not (callable(value) or isinstance(value, Input | Enum | ModuleType)):
            attributes = getattr(value, "__dict__", {})
            given |= {f"{name}.{k}": v for k, v in attributes.items() if not k.startswith("_")}
    texts = {name: _text(value, _DEPTH) for name, value in given.items()}
    return {name: _shortened(text) for name, text in texts.items() if text is not None}


def _text(value: Any, depth: int) -> str | None:
    if isinstance(value, str) and os.path.isabs(value):
        # Each side, and each temporary folder, has a path of its own.
        return repr(os.path.basename(value))
    if isinstance(value, Enum | np.generic) or type(value).__name__.lower() == "dtype":
        return str(value)
    if value is None or isinstance(value, Number | str | bytes | range | slice):
        return repr(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if depth and isinstance(value, dict | list | tuple | set | frozenset):
        return _container_text(value, depth - 1)
    return None


def _container_text(container: Collection[Any], depth: int) -> str | None:
    """None if it holds nothing plain."""
    items = container.items() if isinstance(container, dict) else (("", one) for one in container)
    parts = []
    for key, item in items:
        if (text := _text(item, depth)) is not None:
            parts.append(f"{key}: {text}" if key else text)
    if isinstance(container, dict | set | frozenset):
        parts.sort()
    return f"[{', '.join(parts)}]" if parts else None


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[:_LONGEST]}… #{zlib.crc32(text.encode(errors='replace')):08x}"
