"""Walks nested arguments and results: containers, a framework's pytrees, and ordinary objects.

An ordinary object is any that is neither a container nor a pytree, such as a user's cache.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Pytree, SupportsPytrees, supports
from pytest_dlbench.checks.arguments import objects, references
from pytest_dlbench.checks.arguments.objects import ATOMS, LARGE_CONTAINER, Contents
from pytest_dlbench.checks.tensor_names import OUTPUT
from pytest_dlbench.errors import DlbenchError

_BUILT_IN_CONTAINERS = frozenset({list, tuple, dict, OrderedDict, defaultdict, deque})


@dataclass(frozen=True)
class Leaf:
    """Something that is not opened further, with the path to it.

    Attributes:
        in_object: It lies inside an ordinary object or a pytree, and not in containers alone.
    """

    path: str
    value: Any
    in_object: bool = False


def path_steps(value: Any, contents: Contents) -> list[str | None]:
    """What each of `contents.values` adds to a path, such as "[0]" or ".weight".

    An attribute that only repeats an item gets None.
    """
    keys = range(len(contents.items)) if contents.keys is None else contents.keys
    items = dict(zip(keys, contents.items, strict=True)) if contents.attributes else {}
    steps: list[str | None] = [f"[{key!r}]" for key in keys]
    for name, attribute in contents.attributes.items():
        if name in items and items[name] is attribute:
            steps.append(None)
        elif _wraps_dict(value, attribute):
            steps.append("")  # The mapping has that dict's paths.
        else:
            steps.append(f".{name}")
    return steps


def _wraps_dict(value: Any, attribute: Any) -> bool:
    """Whether `value` is a mapping that keeps its items in this attribute."""
    is_wrapper = issubclass(type(value), Mapping) and not issubclass(type(value), dict)
    return is_wrapper and type(attribute) is dict and list(attribute) == list(value)


def leaves(adapter: Adapter, tree: Any, path: str = "") -> Iterator[Leaf]:
    """Everything that `tree` holds, in order. Modules and services are not looked into."""
    pending: list[tuple[Leaf, dict[int, Any]]] = [(Leaf(path, tree), {})]
    while pending:
        leaf, seen = pending.pop()
        value = leaf.value
        if id(value) in seen:
            continue
        children = _children(adapter, leaf)
        if children is None:
            yield leaf
            continue
        # In an object, each thing is visited once. Outside one, only a cycle is cut short.
        if not leaf.in_object:
            seen = dict(seen)
        seen[id(value)] = value
        pending += [(child, seen) for child in reversed(children)]


def _children(adapter: Adapter, leaf: Leaf) -> list[Leaf] | None:
    """None for something that is not opened."""
    value = leaf.value
    if type(value) in ATOMS or adapter.is_tensor(value) or adapter.is_module(value):
        return None
    if pytree := open_pytree(adapter, value):
        parts = list(pytree.children.items())
    elif contents := objects.contents(value):
        if leaf.in_object and _is_large_and_flat(contents):
            return []
        parts = _parts(adapter, value, contents)
    else:
        return None
    in_object = leaf.in_object or not objects.is_container(value)
    return [Leaf(leaf.path + step, part, in_object) for step, part in parts]


def _is_large_and_flat(contents: Contents) -> bool:
    return len(contents.items) > LARGE_CONTAINER and all(map(objects.is_flat, contents.values))


def _parts(adapter: Adapter, value: Any, contents: Contents) -> list[tuple[str, Any]]:
    """What an object holds, each with its step. Cached properties are left out beside tensors.

    The kernel may have read such a property and its reference not. What it was made from counts.
    """
    paired = zip(path_steps(value, contents), contents.values, strict=True)
    parts = [(step, part) for step, part in paired if step is not None]
    cached = {f".{name}" for name in contents.attributes if objects.is_cached_property(value, name)}
    if cached:
        uncached = [(step, part) for step, part in parts if step not in cached]
        if any(adapter.is_tensor(part) for _, part in uncached):
            return uncached
    return parts


def open_pytree(adapter: Adapter, value: Any) -> Pytree | None:
    """The framework's view of a container of its own, or None for any other value."""
    # Python's own containers are not left to a framework, since JAX would sort their keys.
    if type(value) in ATOMS or type(value) in _BUILT_IN_CONTAINERS:
        return None
    if not supports(adapter, SupportsPytrees):
        return None
    return adapter.open_pytree(value)


def require_no_hidden_tensor(
    adapter: Adapter, name: str, value: Any, advice: str, *, in_callables: bool
) -> None:
    """Refuse a leaf that is no tensor itself, but holds one that the check would miss.

    Args:
        in_callables: Whether a tensor that a function closes over counts too.
    """
    if type(value) in ATOMS or objects.is_left_alone(type(value)) or adapter.is_module(value):
        return
    if callable(value) and not in_callables:
        return
    if references.refers_to(value, adapter.is_tensor, adapter.is_module):
        raise DlbenchError(
            f"{name} is a {type(value).__name__} that holds tensors, and dlbench cannot open it "
            f"to check them. {advice}"
        )


def outputs(adapter: Adapter, result: Any) -> list[Leaf]:
    """The tensors, arrays and numbers that a call returned.

    A plain number in an ordinary object is a setting or a statistic, and is left out.
    """
    found = []
    for leaf in leaves(adapter, result, OUTPUT):
        is_number = isinstance(leaf.value, float | int) and not leaf.in_object
        if is_number or adapter.is_tensor(leaf.value) or is_array(leaf.value):
            found.append(leaf)
        else:
            advice = "Return them in a list, a dict or an ordinary object, or leave it out."
            require_no_hidden_tensor(
                adapter, leaf.path, leaf.value, advice, in_callables=not leaf.in_object
            )
    return found


def replace(
    tree: Any,
    change: Callable[[str, Any], Any],
    opens: Callable[[Any], bool] = objects.is_container,
) -> Any:
    """`tree` with `change(path, value)` applied throughout the containers that it `opens`.

    Parts in which nothing changes are not copied.
    """

    def visit(value: Any, path: str, ancestors: tuple[int, ...]) -> Any:
        changed = change(path, value)
        if changed is not value or id(value) in ancestors or not opens(value):
            return changed
        contents = objects.contents(value)
        if contents is None:
            return value
        visited: dict[int, Any] = {}
        parts = []
        for step, part in zip(path_steps(value, contents), contents.values, strict=True):
            if step is not None:
                visited[id(part)] = visit(part, path + step, (*ancestors, id(value)))
            parts.append(visited[id(part)])
        if all(new is old for new, old in zip(parts, contents.values, strict=True)):
            return value
        return objects.rebuilt(value, contents.with_values(parts))

    return visit(tree, "", ())


def replace_around_part(held: Any, entering: bool, change: Callable[[str, Any], Any]) -> Any:
    """`replace` in a part's arguments or result, which rebuilds only tuples and the keywords.

    A layer has to write into the very cache that the model has, and not into a copy.
    """
    keywords = held[-1] if entering and held and type(held[-1]) is dict else None
    return replace(held, change, lambda node: isinstance(node, tuple) or node is keywords)


def is_array(value: object) -> bool:
    """Whether it is a NumPy array or scalar of numbers or booleans."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubc"
