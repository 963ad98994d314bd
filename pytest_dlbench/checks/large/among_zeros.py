"""Runs the kernel far above its timed size, on a small example that is spread among zeros.

The example's rows go first, last, and where a 32-bit offset would wrap. On a CPU the zeros around
them take no memory. A trial on the oracle shows which results those zeros leave as they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, Shape, SupportsLargeTensors, is_out_of_memory, require
from pytest_dlbench.checks import examples, layouts, tolerance
from pytest_dlbench.checks.arguments import Arguments, Sizes, Slot
from pytest_dlbench.checks.arguments.slots import sizes_of
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.device_execution import DeviceExecution
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Place
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker
from pytest_dlbench.checks.large.memory import within_memory
from pytest_dlbench.checks.large.slicing import wrapping_rows
from pytest_dlbench.checks.request import Outcome, Request, Values, mapped
from pytest_dlbench.checks.tensor_names import gradient_name, write_name
from pytest_dlbench.dims import Dim, DimExpression, dims_in

# The rows of the small example along each dimension that grows, and of the trial.
_ROWS = 12
_TRIAL_ROWS = 3 * _ROWS + 1
_MOST_TRIAL_ELEMENTS = 2**23
# In the trial, a row's own results may differ by fp32's rounding, as some references compute in
# fp32. A sum may not, since whatever each zero adds to it grows with the size.
_SAME_ROW = 1e-6
_SAME_SUM = 1e-12
# An upstream gradient is standard normal, and stays below this.
_LARGEST_UPSTREAM = 8

# For each axis of a tensor, the name of the growing `Dim` that it is, if any.
Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Placement:
    """How the tensors of one phase grow, and which of them can be compared.

    Attributes:
        small: The sizes of the small example.
        averages: Whether the outputs that do not grow are means over all rows.
        compared, changed: The results that the zeros leave as they are, and the others.
    """

    case: Case
    small: Sizes
    growing: Sequence[Dim]
    axes: Mapping[str, Axes]
    averages: bool = False
    compared: frozenset[str] = frozenset()
    changed: frozenset[str] = frozenset()

    def values(self, example: Example, seed: int) -> Values:
        """Some index always points at the last row."""
        values = self.case.values(example, seed)
        for slot in self.case.arguments.slots:
            if dim := self._indexed(slot):
                indices = values[slot.name]
                last = self.small[dim] - 1
                if not (indices == last).any():
                    indices.flat[-1] = last
        return values

    def _indexed(self, slot: Slot) -> str | None:
        integers = slot.spec.integers if slot.spec else None
        return integers.name if isinstance(integers, Dim) and integers in self.growing else None

    def positions(self, sizes: Sizes) -> dict[str, Array]:
        """Where the small example's rows go, along each dimension."""
        shapes = self.case.arguments.shapes(sizes)
        indexed = set(map(self._indexed, self.case.arguments.slots))
        found = {}
        for dim in self.growing:
            size = sizes[dim.name]
            # Indices that are zeros point at the first row, so that has to be left to them.
            first = 1 if dim.name in indexed else 0
            wraps = [
                row
                for name, shape in shapes.items()
                for at, axis in enumerate(self.axes[name])
                if axis == dim.name
                for row in wrapping_rows(shape, at)
            ]
            count = self.small[dim.name]
            spread = np.linspace(size - 2, first, 2 * count).astype(int)[::2]
            wanted = [
                size - 1,
                first,
                *wraps,
                *(row + 1 for row in wraps),
                *spread,
                *range(count + 1),
            ]
            rows = dict.fromkeys(int(row) for row in wanted if first <= row < size)
            found[dim.name] = np.sort(list(rows)[:count])
        return found

    def place(self, name: str, small_shape: Shape, sizes: Sizes) -> Place:
        """Of one of the small example's tensors, in the large one."""
        positions = self.positions(sizes)
        axes = list(zip(self.axes.get(name, (None,) * len(small_shape)), small_shape, strict=True))
        return Place(
            tuple(size if dim is None else sizes[dim] for dim, size in axes),
            [range(size) if dim is None else positions[dim].tolist() for dim, size in axes],
        )

    def inputs(self, values: Values, sizes: Sizes) -> dict[str, tuple[Array, Place]]:
        """Each argument's values, with indices that follow their rows, and where they go."""
        found = {}
        for slot in self.case.arguments.slots:
            array = values[slot.name]
            if dim := self._indexed(slot):
                moved = self.positions(sizes)[dim][np.maximum(array, 0)]
                array = np.where(array < 0, array, moved).astype(array.dtype)
            found[slot.name] = array, self.place(slot.name, array.shape, sizes)
        return found

    def upstream(self, request: Request, sizes: Sizes) -> dict[str, tuple[Array, Place]]:
        """The same for the upstream gradients that the request has drawn."""
        found = {}
        for (name, shape), array in request.drawn.items():
            if self.averages and not any(self.axes[name]):
                array = np.asarray(array * self.growth(sizes))
            found[name] = array, self.place(name, shape, sizes)
        return found

    def growth(self, sizes: Sizes) -> float:
        return math.prod(sizes[dim.name] / self.small[dim.name] for dim in self.growing)

    def reaches(self, sizes: Sizes, dtypes: Sequence[str]) -> bool:
        """Whether the example fits in these sizes, and its upstream gradient in these dtypes."""
        if any(sizes[dim.name] <= self.small[dim.name] for dim in self.growing):
            return False
        largest = _LARGEST_UPSTREAM * self.growth(sizes)
        return not self.averages or all(largest < tolerance.overflow_limit(d) for d in dtypes)


def find_placement(
    checker: ExampleChecker, phase: str, growing: Sequence[Dim], sizes: Sizes
) -> Placement | None:
    """None if zeros are not allowed, or if they change every result."""
    case = checker.case
    arguments = case.arguments
    if not _can_grow_among_zeros(arguments, growing):
        return None
    rows = {dim.name: dim.nearest(_ROWS + at) for at, dim in enumerate(growing)}
    small = arguments.possible({**sizes, **rows})
    if any(small[name] != size for name, size in sizes.items() if name not in rows):
        return None
    trial = {
        **sizes,
        **{dim.name: dim.nearest(small[dim.name] * _TRIAL_ROWS // _ROWS) for dim in growing},
    }
    placement = Placement(case, small, growing, _axes_of_arguments(arguments, growing))
    is_cheap = examples.element_count(arguments, trial) <= _MOST_TRIAL_ELEMENTS
    if not (is_cheap and placement.reaches(trial, [])):
        return None
    try:
        return _Trial(checker, phase, placement, trial).best()
    except Exception as error:
        if is_out_of_memory(case.adapter, error):
            raise
        return None  # The oracle refuses these values, or an output grows in some other way.


def _can_grow_among_zeros(arguments: Arguments, growing: Sequence[Dim]) -> bool:
    expressions = [size for size in sizes_of(arguments.slots) if isinstance(size, DimExpression)]
    if arguments.bound_dims.union(dims_in(*expressions)).intersection(growing):
        return False
    return all(_takes_zeros(slot, growing) for slot in arguments.slots)


def _axes_of_arguments(arguments: Arguments, growing: Sequence[Dim]) -> dict[str, Axes]:
    """Their gradients and what is written to them have the same."""
    names: dict[object, str] = {dim: dim.name for dim in growing}
    axes: dict[str, Axes] = {}
    for slot in arguments.slots:
        own = tuple(map(names.get, slot.dims))
        axes |= dict.fromkeys((slot.name, gradient_name(slot.name), write_name(slot.name)), own)
    return axes


def _takes_zeros(slot: Slot, growing: Sequence[Dim]) -> bool:
    spec = slot.spec
    if spec and spec.integers in growing and spec.low:
        return False
    if spec is None or not any(dim in growing for dim in slot.dims):
        return True
    return (spec.low or 0) <= 0 <= (spec.high or 0) and not layouts.is_expanded(slot.layout)


class _Trial:
    """The oracle on the small example, and on the same among a few zeros."""

    def __init__(
        self, checker: ExampleChecker, phase: str, placement: Placement, sizes: Sizes
    ) -> None:
        example = Example(placement.small, checker.seed)
        self._placement = placement
        self._sizes = sizes
        self._request = checker.for_the_truth(checker.first.request(example, phase))
        self._oracle = checker.oracle_of(self._request, phase)
        values = placement.values(example, checker.seed)
        self._truth = self._oracle.evaluate(values, self._request)
        self._among_zeros = {**values, **_with_zeros(placement.inputs(values, sizes))}

    def best(self) -> Placement | None:
        forward = replace(self._request, sources=())
        grown = self._oracle.evaluate(self._among_zeros, forward).outputs
        dims = {
            (self._placement.small[dim.name], self._sizes[dim.name]): dim.name
            for dim in self._placement.growing
        }
        axes = dict(self._placement.axes)
        for name, array in self._truth.outputs.items():
            pairs = zip(array.shape, grown[name].shape, strict=True)
            axes[name] = tuple(
                None if small == large else dims[small, large] for small, large in pairs
            )
        candidates = [replace(self._placement, axes=axes)]
        if self._request.sources and not all(any(axes[name]) for name in grown):
            candidates.append(replace(candidates[0], averages=True))
        best = max(map(self._with_compared, candidates), key=lambda one: len(one.compared))
        return best if best.compared else None

    def _with_compared(self, placement: Placement) -> Placement:
        upstream = _with_zeros(placement.upstream(self._request, self._sizes))
        request = replace(self._request, drawn={(n, a.shape): a for n, a in upstream.items()})
        got = request.tensors(self._oracle.evaluate(self._among_zeros, request))
        compared = set()
        for name, truth in request.tensors(self._truth).items():
            place = placement.place(name, truth.shape, self._sizes)
            if name in got and got[name].shape == place.shape:
                error = tolerance.rms(got[name][np.ix_(*place.positions)] * 1.0 - truth)
                same = _SAME_SUM if place.shape == truth.shape else _SAME_ROW
                if error <= same * tolerance.rms(truth):
                    compared.add(name)
        names = request.tensors(self._truth).keys() - map(gradient_name, self._truth.missing)
        return replace(
            placement, compared=frozenset(names & compared), changed=frozenset(names - compared)
        )


def _with_zeros(parts: Mapping[str, tuple[Array, Place]]) -> dict[str, Array]:
    found = {}
    for name, (array, place) in parts.items():
        found[name] = np.zeros(place.shape, np.result_type(array))
        found[name][np.ix_(*place.positions)] = array
    return found


@dataclass(frozen=True)
class KernelAmongZeros:
    """An implementation at `sizes`, as an `Evaluator` of the small example.

    The truth stands in for the results that cannot be compared.
    """

    checker: ExampleChecker
    implementation: Implementation
    phase: str
    placement: Placement
    sizes: Sizes

    @property
    def dtype(self) -> str:
        return self.implementation.dtype

    @cached_property
    def _adapter(self) -> SupportsLargeTensors:
        return require(self.implementation.adapter, SupportsLargeTensors)

    def values(self, example: Example) -> Values:
        return self.placement.values(example, self.checker.seed)

    def run(self, values: Values, request: Request) -> Outcome:
        # The oracle goes first, which also draws the upstream gradients.
        oracle = self.checker.oracle_of(request, self.phase)
        truth = request.tensors(oracle.evaluate(values, self.checker.for_the_truth(request)))
        large = replace(request, example=replace(request.example, sizes=self.sizes))
        with self.implementation.context(large.example):
            staged = self._stage(values, large)
            with within_memory(self.checker.case):
                outcome = DeviceExecution(self.implementation, staged, large).run()

        def read(name: str, tensor: Any) -> Array:
            if name not in self.placement.compared:
                return truth.get(name, np.zeros(0))
            place = self.placement.place(name, truth[name].shape, self.sizes)
            if tuple(tensor.shape) != place.shape:
                return np.broadcast_to(np.zeros((), np.float32), tuple(tensor.shape))
            return self._gathered(tensor, place)

        return mapped(outcome, request, read)

    def _stage(self, values: Values, request: Request) -> StagedTensors:
        implementation = self.implementation
        inputs = self.placement.inputs(values, self.sizes)
        staged = StagedTensors({name: a for name, a in values.items() if name not in inputs}, {})
        for slot in implementation.arguments.slots:
            tensor = self._among_zeros(*inputs[slot.name], implementation.dtype_of(slot))
            staged.tensors[slot.name] = implementation.in_layout(slot, request.example, tensor)
        for name, (array, place) in self.placement.upstream(request, self.sizes).items():
            staged.upstream[name] = self._among_zeros(
                array, place, self.checker.first.infos[name].dtype
            )
        return staged

    def _among_zeros(self, array: Array, place: Place, dtype: str) -> Any:
        device = self.implementation.device
        if place.shape == array.shape:
            return self._adapter.tensor(array, dtype, device)
        return self._adapter.mostly_zeros(
            place.shape, np.ix_(*place.positions), array, dtype, device
        )

    def _gathered(self, tensor: Any, place: Place) -> Array:
        for at, positions in enumerate(place.positions):
            if len(positions) < place.shape[at]:
                before = [slice(None)] * at
                rows = [tensor[(*before, slice(row, row + 1))] for row in positions]
                tensor = self._adapter.arrays.concatenate(rows, axis=at)
        return self.implementation.as_array(tensor)
