"""Makes the arguments for each call: the user's objects, or copies that hold dlbench's tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Pytree
from pytest_dlbench.checks.arguments import objects, tree
from pytest_dlbench.checks.arguments.objects import ATOMS, Contents
from pytest_dlbench.checks.arguments.snapshot import is_copied_whole
from pytest_dlbench.inputs import Input


@dataclass(frozen=True)
class Location:
    """Where in the arguments something is.

    Attributes:
        in_object: Inside an ordinary object or a pytree, and not in containers alone.
        is_private: Inside something that is no container, whose attributes are its own affair.
        trainable: Inside a pytree that holds weights.
        is_held: Like `in_object`, but the parts of a tensor, such as a sparse one, do not count.
    """

    name: str
    in_object: bool = False
    is_private: bool = False
    trainable: bool = False
    is_held: bool = False


@dataclass(eq=False)
class _Node:
    """One object, as it was given. `children` are by position among its parts."""

    value: Any
    slot: str | None = None
    pytree: Pytree | None = None
    held: Contents | None = None
    children: dict[int, "_Node"] = field(default_factory=dict)
    is_copied: bool = False


class Template:
    """An object is copied if it holds a tensor or a call has changed it, and else passed as it is.

    Args:
        take: Sees every value. Returns the name of the tensor that stands in for it, if one does.
    """

    def __init__(
        self,
        adapter: Adapter,
        arguments: dict[str, Any],
        take: Callable[[Location, Any], str | None],
    ) -> None:
        self._adapter, self._take = adapter, take
        self._opened: dict[int, _Node] = {}
        self._holders: dict[_Node, list[_Node]] = defaultdict(list)
        top = _Node(None)
        pending = [
            (top, *entry) for entry in enumerate((Location(n), v) for n, v in arguments.items())
        ]
        pending.reverse()
        fresh = []
        while pending:
            parent, position, (place, value) = pending.pop()
            node = self._opened.get(id(value))
            if node is None or self._stands_for_another(node, parent):
                node = _Node(value)
                pending += reversed([(node, *part) for part in self._open(node, place)])
                if node.slot or node.pytree or objects.is_generator(value):
                    fresh.append(node)
            parent.children[position] = node
            self._holders[node].append(parent)
        self._roots = list(top.children.values())
        self._copy_from_now_on(fresh)

    def _open(self, node: _Node, place: Location) -> Iterator[tuple[int, tuple[Location, Any]]]:
        adapter, value = self._adapter, node.value
        node.pytree = tree.open_pytree(adapter, value)
        if not (node.pytree and adapter.is_tensor(value)):
            node.slot = self._take(place, value)
        if node.slot or type(value) in ATOMS or (adapter.is_module(value) and not node.pytree):
            return
        steps: Sequence[str | None] = []
        parts: Sequence[Any] = []
        if node.pytree:
            steps, parts = list(node.pytree.children), list(node.pytree.children.values())
            place = replace(place, trainable=place.trainable or node.pytree.trainable)
        elif held := objects.contents(value):
            node.held, steps, parts = held, tree.steps(value, held), held.values
        else:
            advice = "Pass them in a list, a dict or an ordinary object, and build it in the call."
            tree.require_no_hidden_tensor(adapter, place.name, value, advice, functions=False)
        # A pytree's parts may have to be laid out just so, as a packed sequence's do.
        in_object = place.in_object or bool(node.pytree) or not objects.is_container(value)
        is_private = place.is_private or not objects.is_container(value)
        is_held = place.is_held or (in_object and not adapter.is_tensor(value))
        self._opened[id(value)] = node
        for position, (step, part) in enumerate(zip(steps, parts, strict=True)):
            if step is not None and not (is_private and objects.is_flat(part)):
                inner = Location(place.name + step, in_object, is_private, place.trainable, is_held)
                yield position, (inner, part)

    def _stands_for_another(self, node: _Node, parent: _Node) -> bool:
        """The same list of Inputs, given twice, stands for two lists of tensors."""
        while parent is not node and self._holders[parent]:
            parent = self._holders[parent][0]
        return parent is not node and _holds_inputs(node.value)

    def is_original(self, value: object) -> bool:
        return id(value) in self._opened

    def is_bulk(self, value: object) -> bool:
        """Whether it is large, holds no tensor, and has not been seen to change."""
        node = self._opened.get(id(value))
        if node is None or node.is_copied:
            return False
        if isinstance(value, np.ndarray):
            return value.size > 100 * objects.MANY
        return (
            len(node.held.items if node.held else value if isinstance(value, set) else ())
            > objects.MANY
        )

    def note_changed(self, values: Iterable[Any]) -> None:
        """A call has changed these objects, so later calls get copies of them."""
        self._copy_from_now_on([self._opened[id(v)] for v in values if id(v) in self._opened])

    def _copy_from_now_on(self, pending: list[_Node]) -> None:
        while pending:
            node = pending.pop()
            if not node.is_copied:
                node.is_copied = True
                pending += self._holders[node]

    def build(self, tensor: Callable[[str], Any]) -> list[Any]:
        """The arguments, with `tensor(name)` in each slot."""
        made: dict[_Node, Any] = {}
        unfilled: list[_Node] = []

        def parts(node: _Node, originals: Sequence[Any]) -> list[Any]:
            built = {id(originals[at]): make(child) for at, child in node.children.items()}
            return [
                make(node.children[at]) if at in node.children else built.get(id(part), part)
                for at, part in enumerate(originals)
            ]

        def fill(node: _Node) -> None:
            assert node.held is not None
            objects.overwrite(made[node], node.held.holding(parts(node, node.held.values)))

        def make(node: _Node) -> Any:
            if not node.is_copied:
                return node.value
            if node not in made:
                made[node] = make_new(node)
            return made[node]

        def make_new(node: _Node) -> Any:
            if node.slot:
                return tensor(node.slot)
            if node.pytree:
                waiting = len(unfilled)
                children = parts(node, list(node.pytree.children.values()))
                # A pytree's own code may look into its children, so they have to be whole.
                while len(unfilled) > waiting:
                    fill(unfilled.pop())
                return node.pytree.rebuild(children)
            if node.held is None:
                return (
                    node.value.copy()
                    if is_copied_whole(node.value)
                    else objects.reseeded(node.value)
                )
            if not objects.is_mutable(node.value):
                return objects.rebuilt(node.value, node.held.holding(parts(node, node.held.values)))
            # Filled later, which is how a cycle is closed and a long chain needs no recursion.
            unfilled.append(node)
            return objects.blank(node.value)

        arguments = [make(root) for root in self._roots]
        while unfilled:
            fill(unfilled.pop())
        return arguments


def _holds_inputs(container: Any) -> bool:
    found = []

    def look(_: str, value: Any) -> Any:
        if isinstance(value, Input):
            found.append(value)
        return value

    tree.replace(container, look)
    return bool(found)
