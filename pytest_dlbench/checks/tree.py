"""Nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything inside lists, tuples, mappings and dataclasses, with the path to it."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from leaves(value, f"{path}[{key!r}]")
    elif isinstance(tree, list | tuple):
        for index, value in enumerate(tree):
            yield from leaves(value, f"{path}[{index}]")
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        for field in dataclasses.fields(tree):
            yield from leaves(getattr(tree, field.name), f"{path}.{field.name}")
    else:
        yield path, tree


def replace(tree: Any, change: Callable[[str, Any], Any], path: str = "") -> Any:
    """`tree` with `change` applied throughout. Parts in which nothing changes are not copied."""
    changed = change(path, tree)
    if changed is not tree:
        return changed
    if isinstance(tree, Mapping):
        items = {key: replace(value, change, f"{path}[{key!r}]") for key, value in tree.items()}
        if all(items[key] is tree[key] for key in items):
            return tree
        # A subclass may offer its items as attributes too.
        rebuilt = copy.copy(tree) if isinstance(tree, dict) else {}
        for key, value in items.items():
            rebuilt[key] = value
        return rebuilt
    if isinstance(tree, list | tuple):
        parts = [replace(value, change, f"{path}[{index}]") for index, value in enumerate(tree)]
        if all(new is old for new, old in zip(parts, tree, strict=True)):
            return tree
        return getattr(tree, "_make", type(tree))(parts)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        old = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
        new = {name: replace(value, change, f"{path}.{name}") for name, value in old.items()}
        return tree if all(new[n] is old[n] for n in old) else dataclasses.replace(tree, **new)
    return tree
