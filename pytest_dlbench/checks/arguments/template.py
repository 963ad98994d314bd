"""Makes the arguments for each call: the user's objects, or copies that hold dlbench's tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Pytree
from pytest_dlbench.checks.arguments import objects, tree
from pytest_dlbench.checks.arguments.objects import ATOMS, LARGE_CONTAINER, Contents
from pytest_dlbench.inputs import Input

# An array is compared as one run of bytes, so it takes many more elements to be as slow to watch
# as a large container.
_LARGE_ARRAY = 100 * LARGE_CONTAINER


@dataclass(frozen=True)
class Location:
    """Where in the arguments something is.

    Attributes:
        in_object: Inside an ordinary object or a pytree, and not in containers alone.
        is_private: Inside something that is no container, whose attributes are not arguments.
        trainable: Inside a pytree that holds weights.
        is_held: Like `in_object`, but the parts of a tensor, such as a sparse one, do not count.
    """

    name: str
    in_object: bool = False
    is_private: bool = False
    trainable: bool = False
    is_held: bool = False

    def after(self, step: str) -> "Location":
        """The same, with one more step in its name."""
        name = self.name + step
        return Location(name, self.in_object, self.is_private, self.trainable, self.is_held)


@dataclass(eq=False)
class _Node:
    """One of the user's objects, as it was given.

    Attributes:
        slot: The name of the tensor that stands in for it, if one does.
        pytree, contents: Its parts, if the framework or `objects` can open it.
        children: By position among its parts.
        is_copied: Whether each call gets a new one.
    """

    value: Any
    slot: str | None = None
    pytree: Pytree | None = None
    contents: Contents | None = None
    children: dict[int, "_Node"] = field(default_factory=dict)
    is_copied: bool = False


# An object that has yet to be visited: its parent, its position there, its location and itself.
_Unvisited = tuple[_Node, int, Location, Any]


class Template:
    """The structure of the user's arguments, from which each call's are built.

    An object is copied if it holds a tensor or a call has changed it, and else passed as it is.

    Args:
        slot_for: Sees every value. Returns the name of the tensor that stands in for it, or None.
    """

    def __init__(
        self,
        adapter: Adapter,
        arguments: dict[str, Any],
        slot_for: Callable[[Location, Any], str | None],
    ) -> None:
        self._adapter = adapter
        self._slot_for = slot_for
        self._opened: dict[int, _Node] = {}
        self._parents: dict[_Node, list[_Node]] = defaultdict(list)
        self._roots = self._visit_all(arguments)

    def _visit_all(self, arguments: dict[str, Any]) -> list[_Node]:
        """Depth first and in order, with no recursion, since a chain of objects may be long."""
        top = _Node(None)
        pending: list[_Unvisited] = [
            (top, position, Location(name), value)
            for position, (name, value) in enumerate(arguments.items())
        ]
        pending.reverse()
        always_copied = []
        while pending:
            parent, position, location, value = pending.pop()
            node = self._opened.get(id(value))
            if node is None or self._needs_own_tensors(node, parent):
                node = _Node(value)
                pending += reversed(self._visit(node, location))
                if node.slot or node.pytree or objects.is_random_generator(value):
                    always_copied.append(node)
            parent.children[position] = node
            self._parents[node].append(parent)
        self._copy_from_now_on(always_copied)
        return list(top.children.values())

    def _visit(self, node: _Node, location: Location) -> list[_Unvisited]:
        """Find out what the node is. Returns those of its parts that need a visit too."""
        adapter, value = self._adapter, node.value
        node.pytree = tree.open_pytree(adapter, value)
        # A tensor that is a pytree, such as a sparse one, has slots for its parts instead.
        if not (node.pytree and adapter.is_tensor(value)):
            node.slot = self._slot_for(location, value)
        if node.slot or type(value) in ATOMS or (adapter.is_module(value) and not node.pytree):
            return []
        parts = self._open(node, location)
        inside = self._location_inside(node, location)
        return [
            (node, position, inside.after(step), part)
            for position, (step, part) in enumerate(parts)
            if step is not None and not (inside.is_private and objects.is_flat(part))
        ]

    def _open(self, node: _Node, location: Location) -> Iterable[tuple[str | None, Any]]:
        """The node's parts, each with the step that leads to it."""
        self._opened[id(node.value)] = node
        if node.pytree:
            return node.pytree.children.items()
        node.contents = objects.contents(node.value)
        if node.contents:
            steps = tree.path_steps(node.value, node.contents)
            return zip(steps, node.contents.values, strict=True)
        advice = "Pass them in a list, a dict or an ordinary object, and build it in the call."
        tree.require_no_hidden_tensor(
            self._adapter, location.name, node.value, advice, in_callables=False
        )
        return []

    def _location_inside(self, node: _Node, location: Location) -> Location:
        is_container = objects.is_container(node.value)
        # A pytree's parts may have to be laid out just so, as a packed sequence's do.
        in_object = location.in_object or bool(node.pytree) or not is_container
        return Location(
            location.name,
            in_object=in_object,
            is_private=location.is_private or not is_container,
            trainable=location.trainable or bool(node.pytree and node.pytree.trainable),
            is_held=location.is_held or (in_object and not self._adapter.is_tensor(node.value)),
        )

    def _needs_own_tensors(self, node: _Node, parent: _Node) -> bool:
        """The same list of Inputs, given twice, stands for two lists of tensors.

        A list that holds itself is a cycle, and stays one list.
        """
        ancestor = parent
        while ancestor is not node and self._parents[ancestor]:
            ancestor = self._parents[ancestor][0]
        return ancestor is not node and _holds_inputs(node.value)

    def is_original(self, value: object) -> bool:
        """Whether it is one of the user's own objects, and not a copy."""
        return id(value) in self._opened

    def is_large_constant(self, value: object) -> bool:
        """Whether it is large, holds no tensor, and has not been seen to change."""
        node = self._opened.get(id(value))
        if node is None or node.is_copied:
            return False
        if isinstance(value, np.ndarray):
            return value.size > _LARGE_ARRAY
        if node.contents:
            return len(node.contents.items) > LARGE_CONTAINER
        return isinstance(value, set) and len(value) > LARGE_CONTAINER

    def note_changed(self, values: Iterable[Any]) -> None:
        """A call has changed these objects, so later calls get copies of them."""
        nodes = [self._opened[id(value)] for value in values if self.is_original(value)]
        self._copy_from_now_on(nodes)

    def copy_everything(self) -> None:
        """No call gets one of the given objects themselves, if it can be opened."""
        self._copy_from_now_on([node for node in self._opened.values() if node.contents])

    def _copy_from_now_on(self, pending: list[_Node]) -> None:
        """Whatever holds one of these nodes is then copied too."""
        while pending:
            node = pending.pop()
            if not node.is_copied:
                node.is_copied = True
                pending += self._parents[node]

    def build(self, tensor_for: Callable[[str], Any]) -> list[Any]:
        """The arguments, with `tensor_for(name)` in each slot."""
        return _Builder(tensor_for).build(self._roots)


class _Builder:
    """Makes the arguments of one call.

    A mutable object is first made empty and filled later. That closes a cycle, and lets a long
    chain do without recursion.
    """

    def __init__(self, tensor_for: Callable[[str], Any]) -> None:
        self._tensor_for = tensor_for
        self._made: dict[_Node, Any] = {}
        self._unfilled: list[_Node] = []

    def build(self, roots: Sequence[_Node]) -> list[Any]:
        arguments = [self._value_of(root) for root in roots]
        self._fill(leaving=0)
        return arguments

    def _value_of(self, node: _Node) -> Any:
        if not node.is_copied:
            return node.value
        if node not in self._made:
            self._made[node] = self._copy_of(node)
        return self._made[node]

    def _copy_of(self, node: _Node) -> Any:
        if node.slot:
            return self._tensor_for(node.slot)
        if node.pytree:
            waiting = len(self._unfilled)
            children = self._parts(node, list(node.pytree.children.values()))
            # A pytree's own code may look into its children, so they have to be whole.
            self._fill(leaving=waiting)
            return node.pytree.rebuild(children)
        if node.contents is None:
            if objects.is_copied_whole(node.value):
                return node.value.copy()
            return objects.reseeded(node.value)
        if not objects.is_mutable(node.value):
            return objects.rebuilt(node.value, self._contents_of(node))
        self._unfilled.append(node)
        return objects.empty_like(node.value)

    def _fill(self, leaving: int) -> None:
        """Fill the empty objects, newest first, until only so many are left."""
        while len(self._unfilled) > leaving:
            node = self._unfilled.pop()
            objects.overwrite(self._made[node], self._contents_of(node))

    def _contents_of(self, node: _Node) -> Contents:
        assert node.contents is not None
        return node.contents.with_values(self._parts(node, node.contents.values))

    def _parts(self, node: _Node, originals: Sequence[Any]) -> list[Any]:
        children = {position: self._value_of(child) for position, child in node.children.items()}
        # An attribute that repeats an item has no node of its own, and gets that item's copy.
        by_original = {id(originals[position]): child for position, child in children.items()}
        return [
            children[position] if position in children else by_original.get(id(part), part)
            for position, part in enumerate(originals)
        ]


def _holds_inputs(container: Any) -> bool:
    found = []

    def note(_: str, value: Any) -> Any:
        if isinstance(value, Input):
            found.append(value)
        return value

    tree.replace(container, note)
    return bool(found)
