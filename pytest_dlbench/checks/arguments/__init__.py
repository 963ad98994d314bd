"""The arguments of the call under test, with a slot for every tensor."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_dlbench.adapter import FLOATS, Adapter, Array
from pytest_dlbench.checks.arguments import tree, writes
from pytest_dlbench.checks.arguments.snapshot import Snapshot
from pytest_dlbench.checks.arguments.template import Location, Template
from pytest_dlbench.checks.arguments.tree import Leaf
from pytest_dlbench.checks.faults import summary
from pytest_dlbench.checks.tensor_names import UPSTREAM, written_path
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.inputs import INTEGER_DTYPES, Dim, Input

_VARIED_DTYPES = (*FLOATS, *INTEGER_DTYPES, "uint16", "uint32", "uint64", "bool")

# Going through a vocabulary or a large array around every call would take minutes.
_CALLS_THAT_WATCH_ALL = 2

Sizes = Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Slot:
    """One tensor argument: generated from `spec`, or `given` by the user.

    Attributes:
        dtype: None if it follows the precision.
        flagged: Whether the user asked for its gradient.
        in_object: Whether it lies inside an ordinary object or a pytree.
        is_held: The same, unless that is itself a tensor, as a sparse one is.
        given_dtype: The dtype that the user's tensor has.
        is_kept: Whether it is a table of constants, which no side casts.
    """

    name: str
    dims: tuple[Dim | int, ...]
    dtype: str | None
    flagged: bool
    spec: Input | None = None
    given: Array | None = field(default=None, repr=False)
    strides: tuple[int, ...] | None = None
    in_object: bool = False
    is_held: bool = False
    given_dtype: str | None = None
    is_kept: bool = False

    @property
    def floating(self) -> bool:
        return not self.is_kept and (self.dtype is None or self.dtype in FLOATS)

    @property
    def layout(self) -> str:
        return self.spec.layout if self.spec else "contiguous"

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[dim.name] if isinstance(dim, Dim) else int(dim) for dim in self.dims)


class Arguments:
    """The user's objects are never handed to a call that is known to change them.

    Attributes:
        constants: What is no tensor, through every level of containers.
        private_modules: The modules that ordinary objects hold.
        inplace: The tensors that the user has declared to be overwritten.
        changed: The arguments, such as "input 1", whose objects some call has changed.
        copied: Further tensors that a call gets copies of, since autograd would refuse its write.
    """

    def __init__(
        self,
        adapter: Adapter,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inplace: bool | Collection[int | str] = False,
    ) -> None:
        self._adapter = adapter
        self._given: dict[int, tuple[Any, str]] = {}
        self.slots: list[Slot] = []
        self.constants: dict[str, Any] = {}
        self.private_modules: dict[str, Any] = {}
        self.changed: set[str] = set()
        self.copied: set[str] = set()
        self._count, self._keywords = len(args), list(kwargs)
        keys: list[int | str] = [*range(len(args)), *kwargs]
        self._names = [f"input {key}" for key in keys]
        named = dict(zip(self._names, (*args, *kwargs.values()), strict=True))
        self._template = Template(adapter, named, self._take)
        self._as_found, self._calls = Snapshot(named.values(), self.is_leaf), 0
        self.dims = self._collect_dims()
        declared = _declared(inplace, keys)
        self._declared = {f"input {key}" for key in declared}
        self.inplace = {slot.name for slot in self.slots if self.is_declared(slot.name)}
        if "upstream" in declared:
            self.inplace.add(UPSTREAM)

    @property
    def timed_sizes(self) -> dict[str, int]:
        return {dim.name: dim.size for dim in self.dims}

    @property
    def differentiated(self) -> list[str]:
        """The arguments whose gradients are timed. If none asks for one, all given tensors do."""
        flagged = [slot.name for slot in self.slots if slot.flagged]
        return flagged or self.unflagged

    @property
    def unflagged(self) -> list[str]:
        return [s.name for s in self.slots if s.floating and not s.spec and not s.flagged]

    @property
    def unasked(self) -> list[str]:
        """The tensors whose gradients are checked if there are any, though nobody asked for them.

        Where a tensor can ask, one in an object that does not is a constant to the object's code,
        which is free to detach it or to read it as a number.
        """
        if not getattr(self._adapter, "flags_gradients", False):
            return self.unflagged
        held = {slot.name for slot in self.slots if slot.is_held}
        return [name for name in self.unflagged if name not in held]

    def keep_dtypes(self, names: Collection[str]) -> None:
        """Leave these floating-point tensors in the dtypes that they came in, and cast the rest."""
        for index, slot in enumerate(self.slots):
            if slot.name in names:
                self.slots[index] = replace(slot, dtype=slot.given_dtype, is_kept=True)
            elif slot.is_kept:
                self.slots[index] = replace(slot, dtype=None, is_kept=False)

    @property
    def overwritten(self) -> set[str]:
        """The tensors that stand for the objects which calls change, so each needs a new `fill`.

        An object with no tensor of its own, such as an empty cache, is stood for by all of them.
        """
        own = {slot.name for slot in self.slots if self.owner(slot.name) in self.changed}
        return own or {slot.name for slot in self.slots if self.changed}

    def note_overwritten(self, names: Collection[str]) -> None:
        """An object whose tensor is overwritten has changed, as if that had been replaced."""
        owners = ((self.owner(name), name) for name in names)
        self.changed |= {owner for owner, name in owners if owner and owner != name}

    def owner(self, path: str) -> str | None:
        """The argument that a path leads into: "input 1" for "input 1.keys[0]"."""
        inside = (n for n in self._names if path == n or path.startswith((f"{n}[", f"{n}.")))
        return next(inside, None)

    def is_declared(self, path: str) -> bool:
        return self.owner(path) in self._declared

    def fill(
        self, tensors: Mapping[str, Any], used: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """With new objects around the tensors, and in place of those that calls change.

        Args:
            used: Arguments to pass as they are, by name.
        """
        filled = self._template.build(tensors.__getitem__)
        for name, value in (used or {}).items():
            filled[self._names.index(name)] = value
        return self._split(filled)

    def copies(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The objects that `fill` makes anew, by name."""
        filled = zip(self._names, self._template.build(tensors.__getitem__), strict=True)
        return {
            name: value
            for name, value in filled
            if not (self.is_leaf(value) or self._template.is_original(value))
        }

    def _split(self, filled: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        return filled[: self._count], dict(zip(self._keywords, filled[self._count :], strict=True))

    def call(
        self, fn: Callable[..., Any], tensors: Mapping[str, Any], wanted: Collection[str] = ()
    ) -> tuple[list[Leaf], dict[str, Any]]:
        """What `fn` returns, and what it writes into objects. The user's own are then put back."""
        adapter, template = self._adapter, self._template
        filled = template.build(tensors.__getitem__)
        self._calls += 1
        snapshots = [Snapshot([argument], self._is_unwatched) for argument in filled]
        after: dict[int, list[Leaf]] = {}
        try:
            args, kwargs = self._split(filled)
            returned = tree.outputs(adapter, fn(*args, **kwargs))
        finally:
            asked = {self.owner(written_path(name)) for name in wanted}
            changes = [snapshot.changed() for snapshot in snapshots]
            for index, name in enumerate(self._names):
                if changes[index] or name in asked:
                    after[index] = [
                        writes.kept(leaf) for leaf in tree.leaves(adapter, filled[index], name)
                    ]
            for name, snapshot, changed in zip(self._names, snapshots, changes, strict=True):
                if changed:
                    self.changed.add(name)
                    template.note_changed(changed)
                    snapshot.restore(template.is_original)
        written: dict[str, Any] = {}
        as_given = template.build(tensors.__getitem__) if after else []
        for index, leaves in after.items():
            before = tree.leaves(adapter, as_given[index], self._names[index])
            written |= writes.found(adapter, before, leaves, wanted)
        return returned, written

    def restore(self) -> None:
        """Undo what no single call was seen to change."""
        self._as_found.restore(self._template.is_original)

    def _is_unwatched(self, value: object) -> bool:
        is_settled = self._calls > _CALLS_THAT_WATCH_ALL and self._template.is_bulk(value)
        return is_settled or self.is_leaf(value)

    def is_leaf(self, value: object) -> bool:
        return self._adapter.is_tensor(value) or self._adapter.is_module(value)

    def _take(self, place: Location, value: Any) -> str | None:
        adapter, name = self._adapter, place.name
        if isinstance(value, Dim):
            raise DlbenchError(
                f"{name} is a bare Dim. Wrap it as Input({value.name.upper()}) for a tensor, "
                "or read the size from a tensor's shape inside the function."
            )
        if isinstance(value, Input):
            dtype = value.dtype or ("bool" if value.mask else None if value.floating else "int64")
            flagged = value.floating and value.grad
            self.slots.append(
                Slot(name, value.dims, dtype, flagged, value, in_object=place.in_object)
            )
            return name
        is_module = adapter.is_module(value)
        # Where tensors are immutable, none can stand in for a variable that its object assigns to.
        is_borrowed = place.in_object and is_module and self._is_immutable(value)
        if not adapter.is_tensor(value) or is_borrowed:
            if not place.is_private:
                self.constants[name] = value
            elif is_module:
                self.private_modules[name] = value
            return None
        if place.is_held and id(value) not in self._given and not self._needs_slot(value):
            return None  # Such as a quantized or a meta tensor. Every side gets the user's own.
        if id(value) not in self._given:
            # The tensor is kept, or the id of one that a pytree has just made could come again.
            self._given[id(value)] = value, name
            self.slots.append(self._given_slot(place, value))
        return self._given[id(value)][1]

    def _needs_slot(self, tensor: Any) -> bool:
        try:
            self._adapter.to_numpy(tensor)
        except (RuntimeError, TypeError):
            # One that asks for a gradient must not go unchecked, and is refused later.
            return self._adapter.describe(tensor).wants_gradient
        return True

    def _is_immutable(self, value: Any) -> bool:
        return self._adapter.is_tensor(value) and self._adapter.copy(value) is value

    def _given_slot(self, place: Location, tensor: Any) -> Slot:
        advice = "Close over it, or pass real tensors and build it inside the function."
        try:
            info, array = self._adapter.describe(tensor), self._adapter.to_numpy(tensor)
        except (RuntimeError, TypeError) as error:
            raise DlbenchError(
                f"{place.name} is a tensor that dlbench cannot read ({summary(error)}). {advice}"
            ) from error
        # In an object, one of another dtype is a table of constants, and keeps its dtype.
        if info.dtype not in _VARIED_DTYPES and (info.wants_gradient or not place.in_object):
            raise DlbenchError(
                f"{place.name} is a {info.dtype} tensor, which dlbench cannot vary. {advice}"
            )
        dtype = None if info.dtype in FLOATS else info.dtype
        flagged = (info.wants_gradient or place.trainable) and dtype is None
        return Slot(
            place.name,
            info.shape,
            dtype,
            flagged,
            None,
            array,
            info.strides,
            place.in_object,
            place.is_held,
            info.dtype,
        )

    def _collect_dims(self) -> tuple[Dim, ...]:
        dims: dict[str, Dim] = {}
        for slot in self.slots:
            for dim in (*slot.dims, slot.spec and slot.spec.integers):
                if isinstance(dim, Dim) and dims.setdefault(dim.name, dim) != dim:
                    raise DlbenchError(
                        f"Two different Dims are both called {dim.name!r}: {dims[dim.name]} and "
                        f"{dim}. Use one Dim for both, or rename one."
                    )
        return tuple(dims.values())


def _declared(inplace: bool | Collection[int | str], known: list[int | str]) -> list[int | str]:
    choices = [*known, "upstream"]
    if isinstance(inplace, bool):
        return choices if inplace else []
    keys: list[int | str] = [inplace] if isinstance(inplace, int | str) else list(inplace)
    for key in keys:
        if key not in choices:
            raise unknown("argument in inplace=", key, map(str, choices))
    return keys
