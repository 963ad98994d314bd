"""Nested arguments and results: containers, a framework's pytrees, and ordinary objects."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Pytree, SupportsPytrees, supports
from pytest_dlbench.checks.arguments import objects
from pytest_dlbench.checks.arguments.objects import ATOMS, Contents
from pytest_dlbench.errors import DlbenchError

_PYTHONS_OWN = frozenset({list, tuple, dict, OrderedDict, defaultdict, deque})


@dataclass(frozen=True)
class Leaf:
    """Something that is not opened further, with the path to it.

    Attributes:
        in_object: It lies inside an ordinary object or a pytree, and not in containers alone.
    """

    path: str
    value: Any
    in_object: bool = False


def steps(value: Any, held: Contents) -> list[str | None]:
    """What leads to each of `held.values`. None for an attribute that only repeats an item."""
    keys = range(len(held.items)) if held.keys is None else held.keys
    items = dict(zip(keys, held.items, strict=True)) if held.attributes else {}
    found: list[str | None] = [f"[{key!r}]" for key in keys]
    for name, attribute in held.attributes.items():
        if name in items and items[name] is attribute:
            found.append(None)
        elif _is_store_of(value, attribute):
            found.append("")
        else:
            found.append(f".{name}")
    return found


def _is_store_of(value: Any, attribute: Any) -> bool:
    """A mapping that wraps a dict has that dict's paths."""
    is_wrapper = issubclass(type(value), Mapping) and not issubclass(type(value), dict)
    return is_wrapper and type(attribute) is dict and list(attribute) == list(value)


def leaves(adapter: Adapter, tree: Any, path: str = "") -> Iterator[Leaf]:
    """Everything that `tree` holds, in order. Modules and services are not looked into."""
    # In an object, each thing is visited once. Outside one, only a cycle is cut short.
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
        seen = seen if leaf.in_object else dict(seen)
        seen[id(value)] = value
        pending += [(child, seen) for child in reversed(children)]


def _children(adapter: Adapter, leaf: Leaf) -> list[Leaf] | None:
    value = leaf.value
    if type(value) in ATOMS or adapter.is_tensor(value) or adapter.is_module(value):
        return None
    if pytree := open_pytree(adapter, value):
        parts = list(pytree.children.items())
    elif held := objects.contents(value):
        if (
            leaf.in_object
            and len(held.items) > objects.MANY
            and all(map(objects.is_flat, held.values))
        ):
            return []
        paired = zip(steps(value, held), held.values, strict=True)
        parts = [(step, part) for step, part in paired if step is not None]
        cached = {f".{name}" for name in held.attributes if objects.is_cached(value, name)}
        # One side may have read a cached property and the other not. What it was made from counts.
        if cached and any(adapter.is_tensor(part) for step, part in parts if step not in cached):
            parts = [(step, part) for step, part in parts if step not in cached]
    else:
        return None
    in_object = leaf.in_object or not objects.is_container(value)
    return [Leaf(leaf.path + step, part, in_object) for step, part in parts]


def open_pytree(adapter: Adapter, value: Any) -> Pytree | None:
    """Python's own containers are not left to a framework, since JAX would sort their keys."""
    if (
        type(value) in ATOMS
        or type(value) in _PYTHONS_OWN
        or not supports(adapter, SupportsPytrees)
    ):
        return None
    pytree: Pytree | None = adapter.open_pytree(value)
    return pytree


def require_no_hidden_tensor(
    adapter: Adapter, name: str, value: Any, advice: str, functions: bool = True
) -> None:
    """For a leaf that is no tensor itself. Without `functions`, what they close over is theirs."""
    if type(value) in ATOMS or objects.is_left_alone(type(value)) or adapter.is_module(value):
        return
    if not functions and callable(value):
        return
    if objects.hides(value, adapter.is_tensor, adapter.is_module):
        raise DlbenchError(
            f"{name} is a {type(value).__name__} that holds tensors, and dlbench cannot open it "
            f"to check them. {advice}"
        )


def outputs(adapter: Adapter, result: Any) -> list[Leaf]:
    """The tensors, arrays and numbers that a call returned.

    A plain number in an ordinary object is a setting or a statistic, and is left out.
    """
    found = []
    for leaf in leaves(adapter, result, "output"):
        is_number = isinstance(leaf.value, float | int) and not leaf.in_object
        if is_number or adapter.is_tensor(leaf.value) or is_array(leaf.value):
            found.append(leaf)
        else:
            advice = "Return them in a list, a dict or an ordinary object, or leave it out."
            require_no_hidden_tensor(adapter, leaf.path, leaf.value, advice, not leaf.in_object)
    return found


def replace(
    tree: Any,
    change: Callable[[str, Any], Any],
    opens: Callable[[Any], bool] = objects.is_container,
) -> Any:
    """`tree` with `change` applied throughout the containers that it `opens`.

    Parts in which nothing changes are not copied.
    """

    def visit(value: Any, path: str, above: tuple[int, ...]) -> Any:
        changed = change(path, value)
        if changed is not value or id(value) in above or not opens(value):
            return changed
        if (held := objects.contents(value)) is None:
            return value
        made: dict[int, Any] = {}
        parts = []
        for step, part in zip(steps(value, held), held.values, strict=True):
            if step is not None:
                made[id(part)] = visit(part, path + step, (*above, id(value)))
            parts.append(made[id(part)])
        if all(new is old for new, old in zip(parts, held.values, strict=True)):
            return value
        return objects.rebuilt(value, held.holding(parts))

    return visit(tree, "", ())


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubc"
