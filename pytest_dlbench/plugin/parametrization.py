"""Reads which parameters a test has, and what its id calls them."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import pytest

from pytest_dlbench.plugin import pytest_internals
from pytest_dlbench.results import param_values
from pytest_dlbench.results.param_values import CELL_PARAMS
from pytest_dlbench.results.records import Parametrization, ParamValue

# The matrix's other parameters: those that have a `.name`, and those that are numbers.
_NAMED = ("dl_model", "dl_data")
_COUNTS = ("dl_threads", "dl_ranks")


def parametrization_of(item: pytest.Item) -> Parametrization:
    """Without the framework, device, precision, phase and mode."""
    params = pytest_internals.parameters(item)
    values: dict[str, ParamValue] = {}
    labels: dict[str, str] = {}
    for names, own_id in _groups_with_ids(item, list(params)):
        first = names[0]
        if first in CELL_PARAMS:
            continue
        if first in (*_NAMED, *_COUNTS):
            name = first if first.removeprefix("dl_") in params else first.removeprefix("dl_")
            values[name] = params[first] if first in _COUNTS else params[first].name
            labels[name] = str(values[name])
            continue
        indices = pytest_internals.parameter_indices(item)
        for name in names:
            otherwise = own_id if own_id and len(names) == 1 else f"{name}{indices[name]}"
            values[name] = param_values.plain(params[name], otherwise)
        if own_id is None or _is_automatic(own_id, names, params):
            labels |= {name: str(values[name]) for name in names}
        else:
            labels[", ".join(names)] = own_id
    return Parametrization(values, labels)


def _groups_with_ids(item: pytest.Item, names: Sequence[str]) -> list[tuple[list[str], str | None]]:
    """The names that each `parametrize` gave, with its part of the id if that can be told."""
    together: list[Sequence[str]] = [CELL_PARAMS]
    for mark in item.iter_markers("parametrize"):
        given = mark.args[0] if mark.args else mark.kwargs["argnames"]
        together.append(re.findall(r"[^\s,]+", given) if isinstance(given, str) else given)
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        group = next((tuple(one) for one in together if name in one), (name,))
        groups.setdefault(group, []).append(name)
    ids: Sequence[str | None] = pytest_internals.parameter_ids(item)
    if len(ids) != len(groups):  # A hook has given several names at once, or has hidden an id.
        ids = [None] * len(groups)
    return list(zip(groups.values(), ids, strict=True))


def _is_automatic(own_id: str, names: Sequence[str], params: Mapping[str, Any]) -> bool:
    """Whether pytest made the id up, in which case the values say more, as "shape0" shows."""
    return bool(re.fullmatch("-".join(_id_pattern(name, params[name]) for name in names), own_id))


def _id_pattern(name: str, value: object) -> str:
    if isinstance(value, str) and not isinstance(value, Enum):
        return re.escape(value.encode("unicode_escape").decode())
    if value is None or isinstance(value, int | float | Enum):
        return re.escape(str(value))
    own_name = re.escape(str(getattr(value, "__name__", "")))
    return rf"({re.escape(name)}\d+|{own_name})"
