"""Records from the JSON that they were saved as."""

import dataclasses
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")


def from_json(kind: type[T], data: Any) -> T:
    """The inverse of `dataclasses.asdict`, for any record."""
    return typing.cast(T, _revive(kind, data))


def _revive(kind: Any, data: Any) -> Any:
    if data is None:
        return None
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _revive(hints[name], value) for name, value in data.items()})  # type: ignore[operator]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return _revive(arguments[0], data)
    if origin is list:
        return [_revive(arguments[0], item) for item in data]
    return data
