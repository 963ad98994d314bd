"""The arguments of the call under test: finds the tensors in them, and guards the user's objects.

`slots` says what each tensor is, and `template` builds each call's arguments around new ones.
`snapshot` and `writes` show what a call changed. `tree`, `objects` and `references` look into
the user's values. `discovery` finds a callable's modules, and `warm_up` prepares caches for timing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.arguments import size_rules, tree, writes
from pytest_dlbench.checks.arguments.slots import (
    Sizes,
    Slot,
    SlotCollector,
    distinct_dims,
    sizes_of,
)
from pytest_dlbench.checks.arguments.snapshot import Snapshot
from pytest_dlbench.checks.arguments.template import Template
from pytest_dlbench.checks.arguments.tree import Leaf
from pytest_dlbench.checks.tensor_names import UPSTREAM, input_name, is_within, written_path
from pytest_dlbench.dims import Dim, Size, dims_in
from pytest_dlbench.errors import unknown
from pytest_dlbench.inputs import Input, Offsets

__all__ = ["Arguments", "Sizes", "Slot"]

# Builds one argument around a call's tensors.
Builder = Callable[[Mapping[str, Any]], Any]
# An example's values have this entry if a `Derived` made some arguments. It is an array of one
# object, which gives a `Builder` for each such argument by its name.
MADE = "what was derived"

# Later calls pass over large constants. Going through a vocabulary around each would take minutes.
_CALLS_THAT_WATCH_ALL = 2
# What `inplace=` calls the upstream gradient.
_UPSTREAM_KEY = "upstream"


class Arguments:
    """The user's arguments, with a slot for every tensor.

    The user's objects are never handed to a call that is known to change them.

    Attributes:
        constants: What is no tensor, through every level of containers.
        private_modules: The modules that ordinary objects hold.
        sources: The tensors that are drawn only for some `Derived` to be made from them.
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
        self.adapter = adapter
        self._positional = len(args)
        self._keywords = list(kwargs)
        keys: list[int | str] = [*range(len(args)), *kwargs]
        self._names = [input_name(key) for key in keys]
        given = dict(zip(self._names, (*args, *kwargs.values()), strict=True))

        collector = SlotCollector(adapter)
        self._template = Template(adapter, given, collector.slot_for)
        self._as_given = Snapshot(given.values(), self.is_leaf)
        self._calls = 0
        self.slots = collector.slots
        self.constants = collector.constants
        self.private_modules = collector.private_modules
        self.sources: list[Slot] = []
        self._derived_from: list[Size | None] = []
        self._made_when_timed: Mapping[str, Builder] = {}
        self.dims = distinct_dims(sizes_of(self.slots))
        self.changed: set[str] = set()
        self.copied: set[str] = set()

        declared = _declared_keys(inplace, keys)
        self._declared = {input_name(key) for key in declared}
        self.inplace = {slot.name for slot in self.slots if self.is_declared(slot.name)}
        if _UPSTREAM_KEY in declared:
            self.inplace.add(UPSTREAM)

    def note_derived(
        self, sources: Sequence[Slot], sizes: Sequence[Size | None], fresh: Mapping[str, Builder]
    ) -> None:
        """Some arguments are made from these tensors and sizes. `fresh` ones, for every call."""
        self.sources = list(sources)
        self._derived_from = list(sizes)
        self._made_when_timed = fresh
        self.changed |= fresh.keys()
        self.dims = distinct_dims([*sizes_of(self.slots), *sizes])

    @property
    def specs(self) -> list[Input]:
        """Of every tensor that is drawn."""
        return [slot.spec for slot in (*self.slots, *self.sources) if slot.spec]

    @property
    def has_structure(self) -> bool:
        return bool(self._derived_from) or any(slot.has_structure for slot in self.slots)

    @property
    def bound_dims(self) -> set[Dim]:
        """Those that are more than a number of rows, as some values follow from them."""
        structured = (size for slot in self.slots if slot.has_structure for size in slot.dims)
        totals = (spec.integers for spec in self.specs if isinstance(spec, Offsets))
        return set(dims_in(*self._derived_from, *structured, *totals))

    def possible(self, sizes: Sizes) -> Sizes:
        """These sizes, or the nearest at which every tensor can be drawn as it is declared."""
        rules = [rule for spec in self.specs for rule in spec.size_rules()]
        return size_rules.nearest_possible(rules, sizes) or self.timed_sizes

    @property
    def timed_sizes(self) -> dict[str, int]:
        return {dim.name: dim.size for dim in self.dims}

    def shapes(self, sizes: Sizes) -> dict[str, tuple[int, ...]]:
        return {slot.name: slot.shape(sizes) for slot in self.slots}

    @property
    def differentiated(self) -> list[str]:
        """The tensors whose gradients are timed. If none asks for one, all given tensors do."""
        flagged = [slot.name for slot in self.slots if slot.flagged]
        return flagged or self.unflagged

    @property
    def unflagged(self) -> list[str]:
        """The floating-point tensors that the user gave, and that do not ask for a gradient."""
        given = (slot for slot in self.slots if not (slot.spec or slot.is_derived))
        return [
            slot.name for slot in given if slot.floating and not slot.flagged and not slot.dtype
        ]

    @property
    def unasked(self) -> list[str]:
        """The tensors whose gradients are checked if there are any, though nobody asked for them.

        Where a tensor can ask, one in an object that does not is a constant to the object's code,
        which is free to detach it or to read it as a number.
        """
        if not getattr(self.adapter, "flags_gradients", False):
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
        """The tensors in the objects that calls change. Each call then needs a new `fill`.

        If those objects have no tensor, as an empty cache has not, this is every tensor.
        """
        if not self.changed:
            return set()
        inside = {slot.name for slot in self.slots if self.owner(slot.name) in self.changed}
        return inside or {slot.name for slot in self.slots}

    def note_overwritten(self, names: Collection[str]) -> None:
        """Count an object as changed if one of these tensors lies inside it."""
        for name in names:
            owner = self.owner(name)
            if owner and owner != name:
                self.changed.add(owner)

    def owner(self, path: str) -> str | None:
        """The argument that a path leads into: "input 1" for "input 1.keys[0]"."""
        return next((name for name in self._names if is_within(path, name)), None)

    def is_declared(self, path: str) -> bool:
        """Whether `inplace=` names the argument that this path leads into."""
        return self.owner(path) in self._declared

    def inplace_with(self, paths: Collection[str]) -> list[int | str]:
        """The value of `inplace=` that allows writes to these paths, and all that it does now."""
        names = self._declared | {self.owner(path) for path in paths}
        keys: list[int | str] = [*range(self._positional), *self._keywords]
        chosen = [key for key in keys if input_name(key) in names]
        if UPSTREAM in self.inplace or UPSTREAM in paths:
            chosen.append(_UPSTREAM_KEY)
        return chosen

    def is_leaf(self, value: object) -> bool:
        """Whether it is a tensor or a module, which are never looked into."""
        return self.adapter.is_tensor(value) or self.adapter.is_module(value)

    def fill(
        self, tensors: Mapping[str, Any], used: Mapping[str, Any] | None = None
    ) -> tuple[list[Any], dict[str, Any]]:
        """A call's args and kwargs. Objects that hold a tensor or that calls change are new.

        Args:
            used: Arguments to pass as they are, by name.
        """
        return self._split(list((self._build(tensors) | dict(used or {})).values()))

    def copies(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The objects that `fill` makes anew, by name."""
        return {
            name: value
            for name, value in self._build(tensors).items()
            if not (self.is_leaf(value) or self._template.is_original(value))
        }

    def call(
        self,
        fn: Callable[..., Any],
        tensors: Mapping[str, Any],
        wanted: Collection[str] = (),
        values: Mapping[str, Any] | None = None,
    ) -> tuple[list[Leaf], dict[str, Any]]:
        """What `fn` returns, and what it writes into objects. The user's own are then put back.

        Args:
            wanted: Writes to report even if the call leaves those tensors as they were.
            values: The example's, which say what each `Derived` made. By default the timed ones.
        """
        filled = self._build(tensors, values)
        self._calls += 1
        snapshots = {name: Snapshot([value], self._is_unwatched) for name, value in filled.items()}
        try:
            args, kwargs = self._split(list(filled.values()))
            returned = tree.outputs(self.adapter, fn(*args, **kwargs))
        finally:
            after = self._read_and_put_back(filled, snapshots, wanted)
        written: dict[str, Any] = {}
        as_given = self._build(tensors, values) if after else {}
        for name, leaves in after.items():
            before = tree.leaves(self.adapter, as_given[name], name)
            written |= writes.find(self.adapter, before, leaves, wanted)
        return returned, written

    def _read_and_put_back(
        self, filled: Mapping[str, Any], snapshots: Mapping[str, Snapshot], wanted: Collection[str]
    ) -> dict[str, list[Leaf]]:
        """What each argument that changed or is wanted holds after a call."""
        asked = {self.owner(written_path(name)) for name in wanted}
        changes = {name: snapshot.changed() for name, snapshot in snapshots.items()}
        # All are read before any is put back, since two arguments may share an object.
        after = {
            name: list(map(writes.with_own_array, tree.leaves(self.adapter, value, name)))
            for name, value in filled.items()
            if changes[name] or name in asked
        }
        for name, changed in changes.items():
            if changed:
                self.changed.add(name)
                self._template.note_changed(changed)
                snapshots[name].restore(self._template.is_original)
        return after

    def restore(self) -> None:
        """Put the user's objects back as they were given, whatever changed them."""
        self._as_given.restore(self._template.is_original)

    def _build(
        self, tensors: Mapping[str, Any], values: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        built = dict(zip(self._names, self._template.build(tensors.__getitem__), strict=True))
        made = values[MADE].item() if values and MADE in values else self._made_when_timed
        return built | {name: build(tensors) for name, build in made.items()}

    def _split(self, filled: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        kwargs = dict(zip(self._keywords, filled[self._positional :], strict=True))
        return filled[: self._positional], kwargs

    def _is_unwatched(self, value: object) -> bool:
        if self._calls > _CALLS_THAT_WATCH_ALL and self._template.is_large_constant(value):
            return True
        return self.is_leaf(value)


def _declared_keys(inplace: bool | Collection[int | str], keys: list[int | str]) -> list[int | str]:
    """The positions and keywords that `inplace=` names."""
    choices = [*keys, _UPSTREAM_KEY]
    if isinstance(inplace, bool):
        return choices if inplace else []
    declared: list[int | str] = [inplace] if isinstance(inplace, int | str) else list(inplace)
    for key in declared:
        if key not in choices:
            raise unknown("argument in inplace=", key, map(str, choices))
    return declared
