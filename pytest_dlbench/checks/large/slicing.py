"""Cuts a call into slices along the axes where its rows do not depend on each other."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import gradient_name, write_name

# The rows from `start` up to `stop`, along one axis.
Rows = tuple[int, int]

# An offset in a signed or unsigned 32-bit integer wraps at one of these, in elements or in bytes.
WRAPS = (2**31, 2**32)


@dataclass(frozen=True)
class SeparableAxis:
    """One axis of a call, along which each row's results depend on that row alone.

    Attributes:
        name: Its `Dim`'s name, or words that say which axis it is.
        arguments: Where it lies in each argument that has it. The others are shared by all rows.
        outputs: The same for the outputs. The others are a sum or a mean over the rows.
        averaged: The outputs that are a mean.
        labels: The argument whose negative labels the mean leaves out, if it does.
        least, step: The rows that a slice has at least, and what they are a multiple of.
        groups: The tensors that have a group of elements for each row, as grouped heads do, and
            the argument whose group is as large. The first argument is not among them.
        group_sizes: Those groups' sizes by argument, once `at` has been given the shapes.
    """

    name: str
    arguments: Mapping[str, int]
    outputs: Mapping[str, int] = field(default_factory=dict)
    averaged: frozenset[str] = frozenset()
    labels: str | None = None
    least: int = 1
    step: int = 1
    groups: Mapping[str, str] = field(default_factory=dict)
    group_sizes: Mapping[str, int] = field(default_factory=dict)

    def at(self, shapes: Mapping[str, Shape]) -> "SeparableAxis":
        """For a call with these shapes."""
        sizes = {
            name: shapes[name][self.arguments[name]] // self.length(shapes)
            for name in self.groups.values()
        }
        return replace(self, group_sizes=sizes)

    def per_row(self, name: str) -> int:
        """How many elements a tensor has along this axis for each row."""
        return self.group_sizes[self.groups[name]] if name in self.groups else 1

    def position_in(self, name: str) -> int | None:
        """Where it lies in an argument, an output, a gradient or a write. None for a sum."""
        for argument, position in self.arguments.items():
            if name in (argument, gradient_name(argument), write_name(argument)):
                return position
        return self.outputs.get(name)

    def length(self, shapes: Mapping[str, Shape]) -> int:
        name, position = next(iter(self.arguments.items()))
        return shapes[name][position]

    def ranges(self, start: int, stop: int, rows: int) -> list[Rows]:
        """Of about so many rows each. A last one that would be too short joins its neighbour."""
        rows = max(rows // self.step * self.step, self.least)
        starts = list(range(start, stop, rows))
        if len(starts) > 1 and stop - starts[-1] < self.least:
            starts.pop()
        return list(zip(starts, [*starts[1:], stop], strict=True))


@dataclass(frozen=True)
class Slice:
    """Some rows along each of the axes that a call is cut along."""

    rows: tuple[Rows, ...] = ()


@dataclass(frozen=True)
class Slicing:
    """The axes that a call is cut along. With none, its one slice is the whole."""

    axes: Sequence[SeparableAxis] = ()

    def index(self, name: str, part: Slice) -> tuple[slice, ...]:
        """Selects a tensor's share of a slice."""
        chosen = {}
        for axis, rows in zip(self.axes, part.rows, strict=True):
            if (position := axis.position_in(name)) is not None:
                chosen[position] = slice(*(row * axis.per_row(name) for row in rows))
        return tuple(chosen.get(at, slice(None)) for at in range(max(chosen, default=-1) + 1))

    def cut(self, name: str, tensor: Any, part: Slice) -> Any:
        index = self.index(name, part)
        return tensor[index] if index else tensor

    def cut_example(self, values: Values, request: Request, part: Slice) -> tuple[Values, Request]:
        """A slice of an example on the host, with its share of the upstream gradients so far."""
        shapes = {name: array.shape for name, array in values.items()}
        upstream = {name: self.cut(name, array, part) for (name, _), array in request.drawn.items()}
        cut = {name: self.cut(name, array, part) for name, array in values.items()}
        return cut, with_upstream(request, upstream, self.mean_weights(part, shapes, values))

    def is_summed(self, name: str) -> bool:
        """Whether several slices add up to the same elements of this tensor."""
        return any(axis.position_in(name) is None for axis in self.axes)

    def shapes(self, shapes: Mapping[str, Shape], rows: Sequence[int]) -> dict[str, Shape]:
        """These tensors' shapes with so many rows along each axis."""
        found = {}
        for name, shape in shapes.items():
            cut = list(shape)
            for axis, count in zip(self.axes, rows, strict=True):
                if (position := axis.position_in(name)) is not None:
                    cut[position] = count * axis.per_row(name)
            found[name] = tuple(cut)
        return found

    def slice_elements(self, shapes: Mapping[str, Shape], rows: Sequence[int]) -> int:
        """In the arguments of a slice with so many rows along each axis."""
        return sum(map(math.prod, self.shapes(shapes, rows).values()))

    def mean_weights(
        self, part: Slice, shapes: Mapping[str, Shape], labels: Mapping[str, Array]
    ) -> dict[str, float]:
        """For each output that is a mean, this slice's weight in it."""
        weights: dict[str, float] = {}
        for axis, (start, stop) in zip(self.axes, part.rows, strict=True):
            if axis.labels:
                # Labels are counted over the slice as a whole, and so once for all the axes.
                counted = labels[axis.labels] >= 0
                share = self.cut(axis.labels, counted, part).sum() / max(counted.sum(), 1)
                return dict.fromkeys(axis.averaged, float(share))
            for name in axis.averaged:
                weights[name] = weights.get(name, 1.0) * (stop - start) / axis.length(shapes)
        return weights

    def rows_for(self, shapes: Mapping[str, Shape], elements: int) -> list[int]:
        """The rows along each axis for slices of about so many elements, the first axis first."""
        rows = [axis.length(shapes) for axis in self.axes]
        for at, axis in enumerate(self.axes):
            while rows[at] > axis.least and self.slice_elements(shapes, rows) > elements:
                rows[at] = max(rows[at] // 2, axis.least)
        return rows

    def shared_elements(self, shapes: Mapping[str, Shape]) -> int:
        """In the arguments that every slice has whole."""
        return self.slice_elements(shapes, [0] * len(self.axes))

    def rows_beside_shared(self, shapes: Mapping[str, Shape], elements: int) -> list[int]:
        """What all rows share is worked on again for each slice, so one is at least as large."""
        return self.rows_for(shapes, max(elements, 2 * self.shared_elements(shapes)))

    def whole(self, shapes: Mapping[str, Shape]) -> Slice:
        return Slice(tuple((0, axis.length(shapes)) for axis in self.axes))

    def slices(self, shapes: Mapping[str, Shape], rows: Sequence[int]) -> list[Slice]:
        """All of the call."""
        ranges = [
            axis.ranges(0, axis.length(shapes), count)
            for axis, count in zip(self.axes, rows, strict=True)
        ]
        return [Slice(one) for one in product(*ranges)]

    def most_telling_first(
        self, parts: list[Slice], shapes: Mapping[str, Shape], seed: int
    ) -> tuple[list[Slice], int]:
        """The last, the first and those where an offset would wrap, then the rest at random.

        It also returns how many come before the rest.
        """
        wraps = set(self._wrapping_rows(shapes))

        def holds_a_wrap(part: Slice) -> bool:
            return any(part.rows[at][0] <= row <= part.rows[at][1] for at, row in wraps)

        telling = dict.fromkeys([parts[-1], parts[0], *filter(holds_a_wrap, parts)])
        rest = [parts[at] for at in np.random.default_rng(seed).permutation(len(parts))]
        return list(telling | dict.fromkeys(rest)), len(telling)

    def _wrapping_rows(self, shapes: Mapping[str, Shape]) -> Iterator[tuple[int, int]]:
        for at, axis in enumerate(self.axes):
            for name, position in axis.arguments.items():
                for row in wrapping_rows(shapes[name], position):
                    yield at, row // axis.per_row(name)


def with_upstream(request: Request, upstream: Values, weights: Mapping[str, float]) -> Request:
    """The request with these upstream gradients, each times its weight if it has one."""
    drawn = {
        (name, array.shape): np.asarray(array * weights.get(name, 1.0))
        for name, array in upstream.items()
    }
    return replace(request, drawn=drawn)


def wrapping_rows(shape: Shape, position: int) -> Iterator[int]:
    """The rows along an axis in which a contiguous tensor's offset first passes 32 bits."""
    stride = math.prod(shape[position + 1 :])
    for wrap, element_bytes in product(WRAPS, (1, 2, 4)):
        offset = wrap // element_bytes
        if offset < math.prod(shape):
            yield offset // stride % shape[position]
