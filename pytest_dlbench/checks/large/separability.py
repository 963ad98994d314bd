"""Finds, on small examples, the axes along which the reference can be run in slices.

An axis separates if the reference gives the same for a few rows together as for those rows apart:
row by row, or as a sum or a mean over them. That has to hold for every output and gradient.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from pytest_dlbench.adapter import Array, Shape, is_out_of_memory
from pytest_dlbench.checks import examples, thresholds, tolerance, values
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.large.slicing import SeparableAxis, Slice, Slicing
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.tensor_names import gradient_name, write_name
from pytest_dlbench.dims import Dim, DimExpression, Size, dims_in, size_at

# Plain ints of one size may be one axis or several. This many ways to read them are tried.
_MOST_READINGS = 8
# A fixed size above this is cut for the trial, if the reference takes that. The cut sizes differ
# from each other, as the real ones do.
_LONG = 16
_FIRST_CUT_SIZE = 4

# The size of each argument's axes.
Shapes = Mapping[str, Shape]


def values_in_shapes(case: Case, shapes: Shapes, example: Example, seed: int) -> dict[str, Array]:
    """The example's values in these shapes, which the test need not have declared."""
    found = case.variable_values(example, seed) | case.derived_values(example)
    for slot in case.arguments.slots:
        if slot.name in found:
            continue
        shape = shapes[slot.name]
        given = None if slot.given is None else np.asarray(slot.given[tuple(map(slice, shape))])
        cut = replace(slot, dims=shape, given=given)
        found[slot.name] = values.argument(cut, example, case.cell.dtype)
    return found


def small_values(case: Case, shapes: Shapes, example: Example, largest_index: int) -> Values:
    """With no index above `largest_index`: one beyond a cut axis would kill a GPU's context."""
    found = values_in_shapes(case, shapes, example, seed=0)
    for slot in case.arguments.slots:
        array = found[slot.name]
        if array.dtype.kind in "iu" and not slot.has_structure:
            count = min(largest_index, int(array.max(initial=0))) + 1
            wrapped = np.where(array < 0, array, array.astype(np.int64) % count)
            found[slot.name] = wrapped.astype(array.dtype)
    return found


def cut_shapes(case: Case) -> Iterator[dict[str, Shape]]:
    """Ever larger shapes for a trial of the reference: it may insist on some of the fixed sizes."""
    slots = case.arguments.slots
    sizes = examples.least_sizes(case.arguments)
    fixed = sorted({dim for slot in slots for dim in slot.dims if isinstance(dim, int)})
    long = [size for size in fixed if size > _LONG]
    last = {slot.dims[-1] for slot in slots if len(slot.dims) > 1}
    if case.arguments.has_structure:
        long = []
    choices = [long, [size for size in long if size not in last], []]
    for index, chosen in enumerate(choices):
        if chosen not in choices[:index]:
            cut = {size: min(size, _FIRST_CUT_SIZE + at) for at, size in enumerate(chosen)}
            yield {slot.name: _cut_shape(slot, sizes, cut) for slot in slots}


def _cut_shape(slot: Slot, sizes: Mapping[str, int], cut: Mapping[int, int]) -> Shape:
    return tuple(
        cut.get(dim, dim) if isinstance(dim, int) else size_at(dim, sizes) for dim in slot.dims
    )


class AxisFinder:
    """Tries the axes of one call on its oracle.

    With `only_dims`, the oracle runs the kernel itself, which must see only declared sizes.
    """

    def __init__(self, case: Case, oracle: Oracle, request: Request, only_dims: bool) -> None:
        self._case = case
        self._slots = case.arguments.slots
        self._oracle = oracle
        example = request.example
        plain = Example(
            examples.least_sizes(case.arguments), example.seed, evaluation=example.evaluation
        )
        self._request = replace(request, example=plain, record=bool(request.sources))
        self._only_dims = only_dims or case.arguments.has_structure
        self._has_given_up = False
        # For each axis that was tried: the length that it was tried for, and the result.
        self._tried: dict[str, tuple[int, SeparableAxis | None]] = {}
        self._floor = max(FORMATS[side.dtype].floor for side in (oracle.outputs, oracle.gradients))

    def slicing(self, shapes: Shapes, elements: int, only_fixed: bool = False) -> Slicing:
        """As few axes as bring a slice of a call with these shapes down to so many elements."""
        if self._has_given_up:
            return Slicing()
        chosen: list[SeparableAxis] = []
        size = Slicing().slice_elements(shapes, [])
        for candidate in self._candidates(shapes, only_fixed):
            if size <= elements:
                break
            places = set(candidate.arguments.items())
            if any(places & set(axis.arguments.items()) for axis in chosen):
                continue
            axes = [*chosen, candidate]
            smaller = Slicing(axes).slice_elements(shapes, [axis.least for axis in axes])
            if 2 * smaller <= size and (axis := self._verified(candidate, shapes)):
                chosen.append(axis.at(shapes))
                size = smaller
        return Slicing(chosen)

    def give_up(self) -> None:
        """From now on no axis separates, since real values have shown the trials to be wrong."""
        self._has_given_up = True

    def _candidates(self, shapes: Shapes, only_fixed: bool) -> list[SeparableAxis]:
        """Outer axes come first, since their slices are contiguous. Then those that share least."""
        found = [] if only_fixed else list(self._dim_axes())
        if not self._only_dims:
            found += self._fixed_axes()
        long_enough = [axis.at(shapes) for axis in found if axis.length(shapes) >= 2 * axis.least]

        def order(axis: SeparableAxis) -> tuple[bool, int, int]:
            shared = Slicing([axis]).slice_elements(shapes, [0])
            shares_most = 2 * shared > Slicing().slice_elements(shapes, [])
            return shares_most, max(axis.arguments.values()), shared

        return sorted(long_enough, key=order)

    def _dim_axes(self) -> Iterator[SeparableAxis]:
        arguments = self._case.arguments
        bound = arguments.bound_dims | set(dims_in(*(spec.integers for spec in arguments.specs)))
        for dim in arguments.dims:
            if dim not in bound and (axis := self._dim_axis(dim)):
                yield axis

    def _dim_axis(self, dim: Dim) -> SeparableAxis | None:
        """Each argument may have it once, as it is or as a factor. One has to have it as it is."""
        plain: dict[str, int] = {}
        grouped: dict[str, int] = {}
        for slot in self._slots:
            places = [at for at, size in enumerate(slot.dims) if dim in dims_in(size)]
            if len(places) > 1 or not all(_is_multiple(slot.dims[at], dim) for at in places):
                return None
            for at in places:
                (plain if slot.dims[at] == dim else grouped)[slot.name] = at
        if not plain:
            return None
        groups = {
            name: argument
            for argument in grouped
            for name in (argument, gradient_name(argument), write_name(argument))
        }
        return SeparableAxis(
            dim.name, plain | grouped, least=dim.nearest(1), step=dim.multiple_of, groups=groups
        )

    def _fixed_axes(self) -> Iterator[SeparableAxis]:
        """For each size, the arguments that have it take one such axis each, or are shared."""
        sizes = (dim for slot in self._slots for dim in slot.dims if not isinstance(dim, Dim))
        for size in dict.fromkeys(sizes):
            options = {
                slot.name: [*(at for at, dim in enumerate(slot.dims) if dim == size), None]
                for slot in self._slots
                if size in slot.dims
            }
            for reading in islice(product(*options.values()), _MOST_READINGS):
                pairs = zip(options, reading, strict=True)
                if arguments := {name: at for name, at in pairs if at is not None}:
                    name, at = next(iter(arguments.items()))
                    yield SeparableAxis(f"axis {at} of {name}", arguments)

    def _verified(self, axis: SeparableAxis, shapes: Shapes) -> SeparableAxis | None:
        """The axis with the part that each output plays, or None if it does not separate."""
        key = repr(axis.arguments)
        length, found = self._tried.get(key, (0, axis))
        if found and length < axis.length(shapes):
            found = self._try(axis, axis.length(shapes))
            self._tried[key] = axis.length(shapes), found
        return found

    def _try(self, axis: SeparableAxis, real_length: int) -> SeparableAxis | None:
        length = min(3 * axis.least, real_length)
        parts = [Slice(((0, axis.least),)), Slice(((axis.least, length),))]
        for shapes in self._trial_shapes():
            axis = axis.at(shapes)
            given = self._trial_values(axis, _with_length(shapes, axis, length), 0, examples.PLAIN)
            whole = self._evaluate(given)
            first = self._evaluate(Slicing([axis]).cut_example(given, self._request, parts[0])[0])
            if whole is None or first is None:
                continue
            for reading in self._readings(axis, given, whole, first):
                if self._agrees(Slicing([reading]), given, whole, parts):
                    return reading if self._holds_when_long(reading, shapes, real_length) else None
            return None
        return None

    def _holds_when_long(self, axis: SeparableAxis, shapes: Shapes, real_length: int) -> bool:
        """Rows may depend on each other only from afar, on their labels, or on large values."""
        slicing = Slicing([axis])
        per_row = slicing.slice_elements(shapes, [1]) - slicing.slice_elements(shapes, [0])
        length = thresholds.HOST_EXAMPLE // per_row // axis.step * axis.step
        length = min(real_length, max(length, 3 * axis.least))
        long = _with_length(shapes, axis, length)
        # No index leads along this axis, or the first trial would have failed.
        others = (
            size
            for name, shape in long.items()
            for at, size in enumerate(shape)
            if at != axis.position_in(name)
        )
        largest_index = min(others, default=1) - 1
        parts = [Slice((rows,)) for rows in axis.ranges(0, length, length // 2 - 1)]
        for regime in (examples.PLAIN, examples.LARGE_30):
            given = self._trial_values(axis, long, largest_index, regime)
            whole = self._evaluate(given)
            if whole is None and regime != examples.PLAIN:
                continue
            if whole is None or not self._agrees(slicing, given, whole, parts):
                return False
        return True

    def _trial_shapes(self) -> list[dict[str, Shape]]:
        every = list(cut_shapes(self._case))
        return every[-1:] if self._only_dims else every

    def _trial_values(
        self, axis: SeparableAxis, shapes: Shapes, largest_index: int, regime: str
    ) -> Values:
        """With the last row's label ignored, wherever the real labels may be."""
        example = replace(self._request.example, regime=regime)
        given = dict(small_values(self._case, shapes, example, largest_index))
        for slot in self._slots:
            if slot.name in axis.arguments and (ignored := _ignored_label(slot)) is not None:
                labels = np.maximum(given[slot.name], 0)
                if labels.shape[axis.arguments[slot.name]] > 2 * axis.least:
                    np.moveaxis(labels, axis.arguments[slot.name], 0)[-1] = ignored
                given[slot.name] = labels
        return given

    def _readings(
        self, axis: SeparableAxis, given: Values, whole: "_Answer", first: "_Answer"
    ) -> Iterator[SeparableAxis]:
        """The outputs that have no rows of their own may each be a sum or a mean."""
        with_rows = _with_outputs(axis, whole.outputs, first.outputs)
        if with_rows is None:
            return
        axis = with_rows
        reduced = [name for name in whole.outputs if name not in axis.outputs]
        labels = [name for name in axis.arguments if given[name].dtype.kind == "i"]
        for means in islice(product((False, True), repeat=len(reduced)), _MOST_READINGS):
            averaged = frozenset(name for name, mean in zip(reduced, means, strict=True) if mean)
            for counted in (None, *labels) if averaged else (None,):
                yield replace(axis, averaged=averaged, labels=counted)

    def _agrees(
        self, slicing: Slicing, given: Values, whole: "_Answer", parts: Sequence[Slice]
    ) -> bool:
        combined = {name: np.zeros(array.shape) for name, array in whole.tensors.items()}
        shapes = {name: array.shape for name, array in given.items()}
        for part in parts:
            weights = slicing.mean_weights(part, shapes, given)
            answer = self._evaluate(*slicing.cut_example(given, whole.request, part))
            if answer is None or answer.tensors.keys() != combined.keys():
                return False
            for name, array in answer.tensors.items():
                place = slicing.cut(name, combined[name], part)
                if place.shape != array.shape:
                    return False
                place += array * weights.get(name, 1.0)
        return all(self._is_close(combined[name], whole.tensors[name]) for name in combined)

    def _is_close(self, got: Array, truth: Array) -> bool:
        if not np.array_equal(np.isfinite(got), np.isfinite(truth)):
            return False
        truth = tolerance.finite_part(truth * 1.0)
        scale = max(tolerance.rms(truth), tolerance.CANCELLED_IN_FP64)
        return tolerance.measure(tolerance.finite_part(got), truth, scale).l2 <= self._floor

    def _evaluate(self, given: Values, request: Request | None = None) -> "_Answer | None":
        """None if the oracle refuses these shapes. By default the upstream gradients are new."""
        request = request or replace(self._request, drawn={})
        try:
            outcome = self._oracle.evaluate(given, request)
        except Exception as error:
            if is_out_of_memory(self._case.adapter, error):
                raise
            return None
        return _Answer(outcome.outputs, request.tensors(outcome), request)


class _Answer(NamedTuple):
    """What an oracle gave, and the request, which holds the upstream gradients that it used."""

    outputs: Values
    tensors: Values
    request: Request


def _with_outputs(axis: SeparableAxis, whole: Values, first: Values) -> SeparableAxis | None:
    """With the outputs whose shapes follow the rows. `first` has those of the least slice."""
    outputs = {}
    groups = dict(axis.groups)
    for name, array in whole.items():
        other = first.get(name)
        if other is None or other.ndim != array.ndim:
            return None
        differing = [at for at in range(array.ndim) if array.shape[at] != other.shape[at]]
        if differing:
            outputs[name] = differing[0]
            per_row = other.shape[differing[0]] // axis.least
            alike = [one for one, size in axis.group_sizes.items() if size == per_row > 1]
            if alike:
                groups[name] = alike[0]
    return replace(axis, outputs=outputs, groups=groups)


def _is_multiple(size: Size, dim: Dim) -> bool:
    """Whether it is the `Dim` times something that does not depend on it."""
    if not isinstance(size, DimExpression) or size.symbol != "*":
        return size == dim
    factors = [factor for factor in (size.left, size.right) if dim in dims_in(factor)]
    return len(factors) == 1 and _is_multiple(factors[0], dim)


def _with_length(shapes: Shapes, axis: SeparableAxis, length: int) -> dict[str, Shape]:
    return Slicing([axis]).shapes(shapes, [length])


def _ignored_label(slot: Slot) -> int | None:
    if slot.spec is not None:
        return slot.spec.ignore
    if slot.given is not None and slot.given.dtype.kind == "i" and slot.given.min(initial=0) < 0:
        return int(slot.given.min())
    return None
