"""Makes the arguments that a test declares as `Derived`, for the timed example and each drawn one.

The check treats what was made as given tensors, which it never varies by themselves.
"""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, is_out_of_memory
from pytest_dlbench.checks import examples, layouts, values
from pytest_dlbench.checks.arguments import MADE, Arguments, Builder, Sizes, Slot, tree
from pytest_dlbench.checks.arguments.slots import (
    SlotCollector,
    distinct_dims,
    generated_slot,
    sizes_of,
)
from pytest_dlbench.checks.arguments.template import Location, Template
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, summary
from pytest_dlbench.checks.implementation import SEED_LIMIT
from pytest_dlbench.checks.tensor_names import input_name, is_within
from pytest_dlbench.dims import Dim, DimExpression, Size, size_at
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Derived, Input
from pytest_dlbench.settings import Cell

# The same example is asked for several times in a row, and by turns with one or two others.
_EXAMPLES_KEPT = 4


class DerivedArguments:
    """A call's arguments as the test wrote them. Any number of them may be or hold a `Derived`."""

    def __init__(
        self, adapter: Adapter, cell: Cell, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._adapter = adapter
        self._cell = cell
        self._count = len(args)
        self._keywords = list(kwargs)
        self._written = {input_name(position): value for position, value in enumerate(args)}
        self._written |= {input_name(keyword): value for keyword, value in kwargs.items()}
        self.made_when_timed: dict[str, Any] = {}
        self._derived: dict[str, Derived] = {}
        self._direct: dict[int, str] = {}
        # By the identity of each `Input` that some `Derived` is made from.
        self._sources: dict[int, Slot] = {}
        self._sizes: list[Size | None] = []
        self._slots: set[str] = set()
        self._fresh: set[str] = set()
        self._recent: dict[str, dict[str, Array]] = {}
        for name, value in self._written.items():
            tree.replace(value, partial(self._note_argument, name))
        for path, derived in self._derived.items():
            self._note_sources(path, derived)

    def _note_argument(self, name: str, path: str, value: Any) -> Any:
        if isinstance(value, Derived):
            self._derived[name + path] = value
        elif isinstance(value, Input):
            self._direct.setdefault(id(value), name + path)
        return value

    def _note_sources(self, name: str, derived: Derived) -> None:
        def note(path: str, value: Any) -> Any:
            if isinstance(value, Derived):
                self._note_sources(name + path, value)
            elif isinstance(value, Dim | DimExpression):
                self._sizes.append(value)
            elif isinstance(value, Input) and id(value) not in self._sources:
                own_name = self._direct.get(id(value), f"source {path} of {name}")
                self._sources[id(value)] = slot = generated_slot(Location(own_name), value)
                self._sizes += sizes_of([slot])
            return value

        tree.replace(derived.sources, note)

    def arguments(self, inplace: bool | Collection[int | str]) -> Arguments:
        """With what is made for the timed example in the place of each `Derived`."""
        sizes = {dim.name: dim.size for dim in distinct_dims(self._sizes)}
        timed = Example(sizes, seed=0, timed_values=True)
        try:
            self.made_when_timed = self._make(timed)
        except Discard as discard:
            raise DlbenchError(f"At the timed sizes, {discard}. Mend it.") from discard.__cause__
        given = list((self._written | self.made_when_timed).values())
        keywords = dict(zip(self._keywords, given[self._count :], strict=True))
        arguments = Arguments(self._adapter, given[: self._count], keywords, inplace)
        if self._derived:
            self._mark(arguments, timed)
        return arguments

    def _mark(self, arguments: Arguments, timed: Example) -> None:
        feeding = {slot.name for slot in self._sources.values()}
        for index, slot in enumerate(arguments.slots):
            if derived := self._maker_of(slot):
                dtype = None if slot.given_dtype == self._cell.dtype else slot.given_dtype
                flagged = derived.grad and slot.floating
                arguments.slots[index] = replace(
                    slot, dtype=dtype, flagged=flagged, is_derived=True
                )
                self._slots.add(slot.name)
            elif slot.name in feeding:
                arguments.slots[index] = replace(slot, feeds_derived=True)
        # One that holds tensors gets copies of them. Any other may be something that has no copy.
        with_tensors = {arguments.owner(name) for name in self._slots}
        self._fresh = set(filter(arguments.is_declared, self._owners - with_tensors))
        hidden = [slot for key, slot in self._sources.items() if key not in self._direct]
        builders = {name: partial(self._build_afresh, name, timed) for name in self._fresh}
        arguments.note_derived(hidden, self._sizes or [1], builders)
        self._estimate_shapes(arguments)

    def _maker_of(self, slot: Slot) -> Derived | None:
        makers = (one for path, one in self._derived.items() if is_within(slot.name, path))
        return None if slot.spec else next(makers, None)

    @property
    def _owners(self) -> set[str]:
        """The arguments that are or hold a `Derived`."""
        return {name for name in self._written if any(is_within(p, name) for p in self._derived)}

    def _estimate_shapes(self, arguments: Arguments) -> None:
        """How they grow shows from a second, small example. That sets how large drawn ones get."""
        dims = distinct_dims(self._sizes)
        small = arguments.possible(examples.small_sizes(arguments.dims))
        with suppress(Discard):
            arrays = self.values(Example(small, seed=0))
            for index, slot in enumerate(arguments.slots):
                if slot.is_derived and arrays[slot.name].ndim == len(slot.dims):
                    pairs = zip(slot.shape({}), arrays[slot.name].shape, strict=True)
                    grown = tuple(_size_like(timed, size, dims, small) for timed, size in pairs)
                    arguments.slots[index] = replace(slot, dims=grown)

    def values(self, example: Example) -> dict[str, Array]:
        """Of the tensors that are made for an example, with the entry `MADE` for all the rest.

        The timed ones are in their slots already. Raises `Discard` if a function raises.
        """
        if not self._derived or (example.timed_values and self._has_timed_sizes(example)):
            return {}
        key = repr((example.sizes, example.seed, example.regime, example.segments))
        if key not in self._recent:
            self._recent[key] = self._values(example)
            if len(self._recent) > _EXAMPLES_KEPT:
                del self._recent[next(iter(self._recent))]
        return self._recent[key]

    def _has_timed_sizes(self, example: Example) -> bool:
        return all(example.sizes[dim.name] == dim.size for dim in distinct_dims(self._sizes))

    def _values(self, example: Example) -> dict[str, Array]:
        collector = SlotCollector(self._adapter)
        builders: dict[str, Builder] = {}
        for name, made in self._make(example).items():
            template = Template(self._adapter, {name: made}, collector.slot_for)
            template.copy_everything()
            builders[name] = partial(_build, template)
        builders |= {name: partial(self._build_afresh, name, example) for name in self._fresh}
        arrays = {
            s.name: s.given for s in collector.slots if s.given is not None and self._maker_of(s)
        }
        if arrays.keys() != self._slots:
            raise Discard("a Derived made other tensors than at the timed sizes", for_shape=True)
        return arrays | {MADE: np.array(builders, dtype=object)}

    def _build_afresh(self, name: str, example: Example, tensors: Mapping[str, Any]) -> Any:
        made = self._make(example, [name])
        return _build(Template(self._adapter, made, SlotCollector(self._adapter).slot_for), tensors)

    def _make(self, example: Example, names: Collection[str] | None = None) -> dict[str, Any]:
        """The arguments that are or hold a `Derived`, with what it makes in its place."""
        made: dict[Derived, Any] = {}

        def source(_: str, value: Any) -> Any:
            if isinstance(value, Dim | DimExpression):
                return size_at(value, example.sizes)
            if isinstance(value, Input):
                return self._tensor(self._sources[id(value)], example)
            return result("", value)

        def result(_: str, value: Any) -> Any:
            if not isinstance(value, Derived):
                return value
            if value not in made:
                made[value] = self._call(value, tree.replace(value.sources, source), example)
            return made[value]

        wanted = self._owners if names is None else names
        return {n: tree.replace(value, result) for n, value in self._written.items() if n in wanted}

    def _tensor(self, slot: Slot, example: Example) -> Any:
        cell = self._cell
        array = values.argument(slot, example, cell.dtype)
        strides = layouts.strides(slot.layout, array.shape) if self._adapter.has_strides else None
        return self._adapter.tensor(array, slot.dtype or cell.dtype, cell.device, strides)

    def _call(self, derived: Derived, sources: Sequence[Any], example: Example) -> Any:
        """It is seeded, so that a replay and a rival get the same."""
        seed = example.seed % SEED_LIMIT
        self._adapter.seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            with self._adapter.no_gradients():
                return derived.fn(*sources)
        except Exception as error:
            if is_out_of_memory(self._adapter, error):
                raise
            name = getattr(derived.fn, "__name__", type(derived.fn).__name__)
            raise Discard(f"Derived({name}) raised {summary(error)}", for_shape=True) from error


def _build(template: Template, tensors: Mapping[str, Any]) -> Any:
    [argument] = template.build(tensors.__getitem__)
    return argument


def _size_like(timed: int, small: int, dims: Sequence[Dim], small_sizes: Sizes) -> Size:
    """In proportion to the `Dim` that changed most like it, between the timed and small sizes."""
    if timed == small or not dims or not timed * small:
        return timed

    def mismatch(dim: Dim) -> float:
        return abs(math.log(timed / small * small_sizes[dim.name] / dim.size))

    dim = min(dims, key=mismatch)
    return dim * timed // dim.size
