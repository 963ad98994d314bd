"""The state that a callable can reach, and what in it grows from call to call."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks import CONTAINERS, Case, all_referents
from pytest_dlbench.timing import GrowingContainer

# Enough for a model of a thousand modules, in a few hundredths of a second. Nearer ones come first.
_MOST_OBJECTS = 20_000
_WITHOUT_SIZE = (type(None), bool, float, str, bytes)


class Unit(str, Enum):
    """What a size counts, as a message says it. Messages list growth in this order."""

    ELEMENTS = "elements"
    ENTRIES = "entries"
    COUNTER = ""


@dataclass(frozen=True)
class StateSize:
    """The elements of a tensor, the entries of a container, or the value of a counter."""

    amount: int
    unit: Unit
    nbytes: int = 0


@dataclass(frozen=True)
class Growth:
    """A piece of state that has become larger."""

    name: str
    before: StateSize
    after: StateSize

    def __str__(self) -> str:
        amounts = f"from {self.before.amount:,} to {self.after.amount:,} {self.after.unit.value}"
        return f"{self.name} grew {amounts}".rstrip()


def sizes(case: Case) -> dict[str, StateSize]:
    """The size of all that the kernel reaches by its closure, attributes, globals and arguments."""
    found: dict[str, StateSize] = {}
    for name, _, size in _reached(case):
        found.setdefault(name, size)
    return found


def growth(before: Mapping[str, StateSize], after: Mapping[str, StateSize]) -> list[Growth]:
    """What has grown: tensors first, then containers, then counters."""
    grown = [
        Growth(name, before[name], size)
        for name, size in after.items()
        if name in before and size.unit is before[name].unit and size.amount > before[name].amount
    ]
    return sorted(grown, key=lambda one: list(Unit).index(one.after.unit))


def histories(case: Case, before: Mapping[str, StateSize]) -> dict[str, GrowingContainer]:
    """The containers that have gained tensors, and that have no limit of their own."""
    found: dict[str, GrowingContainer] = {}
    for name, value, _ in _reached(case):
        if not _can_grow_without_limit(value):
            continue
        start = 0
        if name in before and before[name].unit is Unit.ENTRIES:
            start = before[name].amount
        if len(value) <= start:
            continue
        newest = next(reversed(value.values())) if isinstance(value, dict) else value[-1]
        # Single numbers do not count, since a log gains those.
        tensor_bytes = [
            size.nbytes
            for _, _, size in _walk(case.adapter, [(name, newest)])
            if size.unit is Unit.ELEMENTS and size.amount > 1
        ]
        if tensor_bytes:
            found.setdefault(name, GrowingContainer(value, start, sum(tensor_bytes)))
    return found


def _can_grow_without_limit(value: object) -> bool:
    if isinstance(value, deque):
        return value.maxlen is None
    return isinstance(value, list | dict)


def _reached(case: Case) -> Iterator[tuple[str, Any, StateSize]]:
    kernel = case.kernel
    variables = [(name, variable.tensor) for name, variable in kernel.variables]
    return _walk(case.adapter, [*variables, ("", kernel.fn), *case.arguments.constants.items()])


def _walk(adapter: Adapter, roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Any, StateSize]]:
    """The name, value and size of everything with a size that `roots` lead to."""
    pending = deque(roots)
    # The objects are held so that no other can take the id of one.
    seen: dict[int, Any] = {}
    while pending and len(seen) < _MOST_OBJECTS:
        name, value = pending.popleft()
        size = None
        if type(value) is int:
            size = StateSize(value, Unit.COUNTER)
        elif type(value) not in _WITHOUT_SIZE and id(value) not in seen:
            seen[id(value)] = value
            # A proxy or a lazy object may raise anything when it is looked at.
            with suppress(Exception):
                size = _size(adapter, value)
                if size is None or size.unit is Unit.ENTRIES:
                    pending.extend(all_referents(adapter, name, value))
        if size:
            yield name, value, size


def _size(adapter: Adapter, value: Any) -> StateSize | None:
    if isinstance(value, CONTAINERS):
        return StateSize(len(value), Unit.ENTRIES)
    if adapter.is_tensor(value) and None in value.shape:
        value = adapter.to_numpy(value)  # A TensorFlow variable that can grow leaves a size open.
    if isinstance(value, np.ndarray):
        return StateSize(value.size, Unit.ELEMENTS, value.nbytes)
    if adapter.is_tensor(value):
        info = adapter.describe(value)
        return StateSize(math.prod(info.shape), Unit.ELEMENTS, info.nbytes)
    return None
