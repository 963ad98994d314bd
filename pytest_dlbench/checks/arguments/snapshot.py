"""What some objects held before a call, to see what it changed and to put that back."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

import numpy as np

from pytest_dlbench.checks.arguments import objects
from pytest_dlbench.checks.arguments.objects import ATOMS, Contents


class Snapshot:
    """Args:
    is_leaf: Whether something is not to be looked into, as a tensor or a module is not.
    counts_cached: Whether filling a cached property is a change.
    """

    def __init__(
        self, roots: Iterable[Any], is_leaf: Callable[[Any], bool], counts_cached: bool = False
    ) -> None:
        self._counts_cached = counts_cached
        self._held: list[tuple[Any, Contents]] = []
        self._copies: list[tuple[Any, Any]] = []
        pending, seen = list(roots), set()
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in seen or is_leaf(value):
                continue
            seen.add(id(value))
            if is_copied_whole(value):
                self._copies.append((value, value.copy()))
            elif held := objects.contents(value):
                pending += [part for part in held.values if not objects.is_flat(part)]
                if objects.is_mutable(value):
                    self._held.append((value, held))

    def changed(self) -> list[Any]:
        return [value for value, _ in (*self._changed_objects(), *self._changed_copies())]

    def restore(self, chosen: Callable[[Any], bool]) -> None:
        for value, held in self._changed_objects():
            if chosen(value):
                objects.overwrite(value, held)
        for value, copy in self._changed_copies():
            if not chosen(value):
                continue
            if isinstance(value, set):
                value.clear()
                value.update(copy)
            else:
                value[...] = copy

    def _changed_objects(self) -> list[tuple[Any, Contents]]:
        return [
            (v, held) for v, held in self._held if not _still_holds(v, held, self._counts_cached)
        ]

    def _changed_copies(self) -> list[tuple[Any, Any]]:
        def differs(value: Any, copy: Any) -> bool:
            return bool(value != copy if type(value) is set else value.tobytes() != copy.tobytes())

        return [(value, copy) for value, copy in self._copies if differs(value, copy)]


def is_copied_whole(value: object) -> bool:
    """Whether it can change, and yet has no parts that are objects in their own right."""
    return type(value) in (np.ndarray, set)


def _still_holds(value: Any, before: Contents, counts_cached: bool) -> bool:
    now = objects.contents(value)
    assert now is not None
    for name in now.attributes.keys() - before.attributes.keys():
        if objects.is_cached(value, name) and not counts_cached:
            del now.attributes[name]
    if now.keys != before.keys or now.attributes.keys() != before.attributes.keys():
        return False
    if len(now.items) != len(before.items):
        return False
    return all(map(is_, now.values, before.values)) or all(
        a is b or (type(a) in ATOMS and type(a) is type(b) and a == b)
        for a, b in zip(now.values, before.values, strict=True)
    )
