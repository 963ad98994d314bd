"""What some objects held before a call, to see what it changed and to put that back."""

from collections.abc import Callable, Iterable
from operator import is_
from typing import Any

from pytest_dlbench.checks.arguments import objects
from pytest_dlbench.checks.arguments.objects import ATOMS, Contents


class Snapshot:
    """The contents, at one moment, of every mutable object that `roots` lead to.

    Args:
        is_leaf: Whether something is not to be looked into, as a tensor or a module is not.
        counts_cached: Whether filling a cached property is a change.
    """

    def __init__(
        self, roots: Iterable[Any], is_leaf: Callable[[Any], bool], counts_cached: bool = False
    ) -> None:
        self._counts_cached = counts_cached
        self._contents: list[tuple[Any, Contents]] = []
        self._copies: list[tuple[Any, Any]] = []
        pending = list(roots)
        seen = set()
        while pending:
            value = pending.pop()
            if type(value) in ATOMS or id(value) in seen or is_leaf(value):
                continue
            seen.add(id(value))
            if objects.is_copied_whole(value):
                self._copies.append((value, value.copy()))
            elif contents := objects.contents(value):
                pending += [part for part in contents.values if not objects.is_flat(part)]
                if objects.is_mutable(value):
                    self._contents.append((value, contents))

    def changed(self) -> list[Any]:
        """The objects that now hold something else."""
        return [value for value, _ in (*self._changed_contents(), *self._changed_copies())]

    def restore(self, is_chosen: Callable[[Any], bool]) -> None:
        """Put back what the chosen objects held."""
        for value, contents in self._changed_contents():
            if is_chosen(value):
                objects.overwrite(value, contents)
        for value, copy in self._changed_copies():
            if not is_chosen(value):
                continue
            if isinstance(value, set):
                value.clear()
                value.update(copy)
            else:
                value[...] = copy

    def _changed_contents(self) -> list[tuple[Any, Contents]]:
        return [
            (value, contents)
            for value, contents in self._contents
            if not _still_holds(value, contents, self._counts_cached)
        ]

    def _changed_copies(self) -> list[tuple[Any, Any]]:
        return [(value, copy) for value, copy in self._copies if _differs_from_copy(value, copy)]


def _differs_from_copy(value: Any, copy: Any) -> bool:
    if type(value) is set:
        return bool(value != copy)
    return bool(value.tobytes() != copy.tobytes())


def _still_holds(value: Any, before: Contents, counts_cached: bool) -> bool:
    now = objects.contents(value)
    assert now is not None
    for name in now.attributes.keys() - before.attributes.keys():
        if objects.is_cached_property(value, name) and not counts_cached:
            del now.attributes[name]
    if now.keys != before.keys or now.attributes.keys() != before.attributes.keys():
        return False
    if len(now.items) != len(before.items):
        return False
    # Identity alone is the usual case, and much quicker to test in a large container.
    if all(map(is_, now.values, before.values)):
        return True
    return all(map(_is_same_part, now.values, before.values))


def _is_same_part(now: object, before: object) -> bool:
    return now is before or (type(now) in ATOMS and type(now) is type(before) and now == before)
