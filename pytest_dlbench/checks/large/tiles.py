"""Runs the kernel at its declared shape on a small block of values, repeated to fill that shape.

Along a separable axis every repeat has the block's own results. So the truth is computed for the
block alone, and the kernel's answer is read from its last repeat.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array, SupportsLargeTensors, Tensor, TensorInfo, require
from pytest_dlbench.checks import examples, layouts, tolerance
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.device_execution import DeviceExecution
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.guards import GuardedExecution, MemoryGuards
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.large.separability import Shapes, values_in_shapes
from pytest_dlbench.checks.large.slicing import SeparableAxis, Slice, Slicing
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values, mapped
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.inputs import FP8_DTYPES

# A block has about so many elements, and from 2 to 16 rows. Zero rows and ignored labels need two.
_BLOCK_ELEMENTS = 2**15
_LEAST_ROWS = 2
_MOST_ROWS = 16


@dataclass(frozen=True)
class Tiling:
    """The axes along which a block is repeated, the longest first, and its rows along each.

    Only along the first axis may the rows leave a remainder.
    """

    slicing: Slicing
    rows: tuple[int, ...]

    @classmethod
    def of(cls, slicing: Slicing, shapes: Shapes) -> "Tiling | None":
        """None if no axis separates, or one does only in groups."""
        if not slicing.axes or any(axis.groups for axis in slicing.axes):
            return None
        first, *others = sorted(slicing.axes, key=lambda axis: -axis.length(shapes))
        rows = {}
        for at, axis in enumerate(others):
            dividing = [n for n in (2 * axis.least, axis.least) if axis.length(shapes) % n == 0]
            if dividing:
                rows[at] = dividing[0]
        slicing = Slicing([first, *(others[at] for at in rows)])
        count = _LEAST_ROWS * first.least
        while count < min(_MOST_ROWS, first.length(shapes) // _MOST_ROWS):
            if slicing.slice_elements(shapes, [2 * count, *rows.values()]) > _BLOCK_ELEMENTS:
                break
            count *= 2
        return cls(slicing, (count, *rows.values()))

    @property
    def first(self) -> SeparableAxis:
        return self.slicing.axes[0]


@dataclass(frozen=True)
class TiledKernel:
    """The kernel as an `Evaluator` of blocks. `oracle` gives the oracle of a request.

    It returns NaNs for a tensor whose repeats differ, and a sum of equal terms rounds worse than
    a real one. So such faults have to be confirmed on the whole example.
    """

    case: Case
    tiling: Tiling
    oracle: Callable[[Request], Oracle]
    seed: int

    @property
    def dtype(self) -> str:
        return self.case.kernel.dtype

    def values(self, example: Example) -> Values:
        shapes = self.case.arguments.shapes(example.sizes)
        block = self.tiling.slicing.shapes(shapes, self.tiling.rows)
        return values_in_shapes(self.case, block, example, self.seed)

    def run(self, values: Values, request: Request, into: StagedTensors | None = None) -> Outcome:
        """`values` may be several blocks in a row. They may go `into` used buffers."""
        call = _TiledCall(self, values, request, into)
        return call.run(call.arguments())

    def run_each(self, values: Values, requests: Mapping[str, Request]) -> dict[str, Outcome]:
        """Several phases of one example, on the same tensors."""
        calls = {phase: _TiledCall(self, values, one, None) for phase, one in requests.items()}
        tensors = next(iter(calls.values())).arguments()
        return {phase: call.run(tensors) for phase, call in calls.items()}


class _GuardedTiles(GuardedExecution, DeviceExecution):
    """A guarded execution on the device, whose outcome is what `read` makes of each tensor."""

    def __init__(self, *args: Any, read: Callable[[str, Any], Array], **options: Any) -> None:
        super().__init__(*args, **options)
        self._read_block = read

    def run(self) -> Outcome:
        return mapped(super().run(), self._request, self._read_block)


class _TiledCall:
    """One call. The repeats end with the tensor, so that a remainder comes first."""

    def __init__(
        self, tiled: TiledKernel, values: Values, request: Request, into: StagedTensors | None
    ) -> None:
        self._into = into
        self._case = tiled.case
        self._kernel = tiled.case.kernel
        self._adapter = require(tiled.case.adapter, SupportsLargeTensors)
        self._oracle = tiled.oracle(request)
        self._slicing = tiled.tiling.slicing
        self._values = values
        self._request = request
        self._shapes = tiled.case.arguments.shapes(request.example.sizes)
        block = {name: values[name].shape for name in self._shapes}
        self._rows = [axis.length(block) for axis in self._slicing.axes]
        self._lengths = [axis.length(self._shapes) for axis in self._slicing.axes]
        self._remainder = self._lengths[0] % self._rows[0]
        pairs = zip(self._lengths, self._rows, strict=True)
        self._last = Slice(tuple((length - rows, length) for length, rows in pairs))

    def arguments(self) -> dict[str, Tensor]:
        return {slot.name: self._argument(slot) for slot in self._case.arguments.slots}

    def run(self, tensors: dict[str, Tensor]) -> Outcome:
        example = replace(self._request.example, on_device=True)
        request = replace(self._request, example=example)
        if request.meanwhile is not None:
            request = replace(request, meanwhile=self._case.values(example))
        variables = {name: a for name, a in self._values.items() if name not in self._shapes}
        with self._kernel.context(example):
            staged = StagedTensors(variables, tensors)
            options = {"make_upstream": self._upstream, "watched": self._last_repeat}
            guards = self._kernel.guards
            if isinstance(guards, MemoryGuards) and self._is_guarded:
                make = partial(
                    _GuardedTiles, self._kernel, staged, request, read=self._read, **options
                )
                return guards.watch_over(self._kernel, request, make)
            execution = DeviceExecution(
                self._kernel, staged, request, self._upstream, self._last_repeat
            )
            return mapped(execution.run(), request, self._read)

    @property
    def _is_guarded(self) -> bool:
        """Guards copy every tensor, so of the shared calls only the first gets them."""
        example = self._request.example
        is_expanded = any(map(layouts.is_expanded, example.layouts.values()))
        return example.regime in (examples.ZEROS, examples.PLAIN) and not (
            is_expanded or self._into
        )

    def _last_repeat(self, name: str, tensor: Tensor) -> Tensor:
        return self._slicing.cut(name, tensor, self._last)

    def _argument(self, slot: Slot) -> Tensor:
        tensor = self._repeated(slot.name, self._values[slot.name], self._kernel.dtype_of(slot))
        if self._into:
            return self._adapter.copy_into(self._into.tensors[slot.name], tensor)
        return self._kernel.in_layout(slot, self._request.example, tensor)

    def _repeated(self, name: str, block: Array, dtype: str) -> Tensor:
        adapter = self._adapter
        tensor = adapter.tensor(block, dtype, self._case.cell.device)
        repeats = [1] * block.ndim
        for axis, length, rows in zip(self._slicing.axes, self._lengths, self._rows, strict=True):
            if (position := axis.position_in(name)) is not None:
                repeats[position] = math.ceil(length / rows)
        if max(repeats, default=1) == 1:
            return tensor
        tensor = adapter.arrays.tile(tensor, repeats)
        position = self._slicing.axes[0].position_in(name)
        if self._remainder and position is not None:
            start = self._rows[0] - self._remainder
            return adapter.cast(tensor[(*[slice(None)] * position, slice(start, None))], dtype)
        return tensor

    # The upstream gradient, and what it makes of the gradients

    @cached_property
    def _repeats_upstream(self) -> bool:
        """Otherwise all repeats but the last get zeros, and add nothing to a gradient's sum."""
        is_expanded = layouts.is_expanded(self._request.upstream_layout)
        return is_expanded or any(map(self._slicing.is_summed, self._request.outputs))

    def _upstream(self, name: str, info: TensorInfo) -> Tensor:
        tensor = self._contiguous_upstream(name, info)
        if self._into and name in self._into.upstream:
            return self._adapter.copy_into(self._into.upstream[name], tensor)
        return self._kernel.upstream_in_layout(self._request, tensor)

    def _contiguous_upstream(self, name: str, info: TensorInfo) -> Tensor:
        shape = self._slicing.shapes({name: info.shape}, self._rows)[name]
        block = self._request.upstream(name, shape)
        if self._repeats_upstream:
            # A mean divides by the rows of all repeats, and the block's truth by its own.
            return self._repeated(
                name, np.asarray(block / self._weight(name, self._last)), info.dtype
            )
        everything = [np.arange(size) for size in info.shape]
        index = self._slicing.index(name, self._last)
        everything[: len(index)] = [
            along[cut] for along, cut in zip(everything, index, strict=False)
        ]
        return self._adapter.mostly_zeros(
            info.shape, np.ix_(*everything), block, info.dtype, info.device
        )

    def _weight(self, name: str, part: Slice) -> float:
        labels = {
            axis.labels: self._adapter.to_numpy(
                self._repeated(axis.labels, self._values[axis.labels], "int64")
            )
            for axis in self._slicing.axes
            if axis.labels
        }
        return self._slicing.mean_weights(part, self._shapes, labels).get(name, 1.0)

    # Reading the results

    def _read(self, name: str, tensor: Any) -> Array:
        if name.startswith(UPSTREAM):
            return np.zeros(0)  # It was overwritten, which is a fault whatever it holds.
        if not self._adapter.is_tensor(tensor):
            return np.asarray(tensor)
        block = self._adapter.to_numpy(self._last_repeat(name, tensor))
        if name in self._gradient_names and not self._repeats_upstream:
            return block
        # In used buffers, any row may be a stale one.
        if self._into and not self._repeats_agree(name, tensor):
            return np.full(block.shape, np.nan)
        if self._slicing.is_summed(name):
            return self._share_of_sum(name, block)
        return block

    @cached_property
    def _gradient_names(self) -> set[str]:
        return set(map(self._request.gradient_name, self._request.sources))

    def _repeats_agree(self, name: str, tensor: Tensor) -> bool:
        """Whether each element's extremes over the repeats are within the floor of each other."""
        arrays = self._adapter.arrays
        if self._adapter.describe(tensor).dtype in ("bool", *FP8_DTYPES):
            tensor = self._adapter.cast(tensor, "bf16")  # It holds them exactly, and has extremes.
        whole_repeats = Slice(((self._remainder, self._lengths[0]),))
        high = low = Slicing(self._slicing.axes[:1]).cut(name, tensor, whole_repeats)
        for axis, rows in zip(self._slicing.axes, self._rows, strict=True):
            if (at := axis.position_in(name)) is not None and math.prod(high.shape):
                shape = (*high.shape[:at], -1, rows, *high.shape[at + 1 :])
                high = arrays.amax(arrays.reshape(high, shape), at)
                low = arrays.amin(arrays.reshape(low, shape), at)
        to_numpy = self._adapter.to_numpy
        floor = FORMATS[self._case.cell.precision].floor
        return high is low or _is_within(to_numpy(high), to_numpy(low), floor)

    def _share_of_sum(self, name: str, total: Array) -> Array:
        """One block's share of a sum over all repeats.

        Equal terms round alike, and soon overflow fp16. Where that accounts for the sum, this is
        the truth.
        """
        axes = zip(self._slicing.axes, self._lengths, self._rows, strict=True)
        counts = [n // rows if axis.position_in(name) is None else 1 for axis, n, rows in axes]
        truth = self._truth.get(name)
        if truth is None or truth.shape != total.shape:
            return total
        remainder = self._from_remainder(name) * math.prod(counts[1:])
        factor = math.prod(counts) * self._weight(name, self._last)
        expected = np.asarray(factor * truth + remainder)
        dtype = self._case.cell.dtype
        if tolerance.abs_max(expected) > tolerance.overflow_limit(dtype):
            return truth
        terms = max(map(math.prod, self._shapes.values())) / max(total.size, 1)
        floor = max(
            tolerance.floor(self._case.cell.precision, terms),
            tolerance.floor_for_equal_terms(math.prod(counts) * self._rows[0]),
        )
        if _is_within(total, expected, floor):
            return truth
        return np.asarray((total - remainder) / factor)

    @cached_property
    def _truth(self) -> Values:
        return self._request.tensors(self._oracle.evaluate(self._values, self._oracles_request))

    @property
    def _oracles_request(self) -> Request:
        return replace(self._request, meanwhile=None)

    def _from_remainder(self, name: str) -> Array | float:
        if not self._remainder or self._slicing.axes[0].position_in(name) is not None:
            return 0.0
        in_whole = Slice(((0, self._remainder), *self._last.rows[1:]))
        return self._truth_of_remainder[name] * self._weight(name, in_whole)

    @cached_property
    def _truth_of_remainder(self) -> Values:
        slicing = Slicing(self._slicing.axes[:1])
        rows = self._rows[0]
        part = Slice(((rows - self._remainder, rows),))
        values, request = slicing.cut_example(self._values, self._oracles_request, part)
        return request.tensors(self._oracle.evaluate(values, request))


def _is_within(got: Array, truth: Array, floor: float) -> bool:
    if np.array_equal(got, truth, equal_nan=tolerance.is_float(truth)):
        return True
    if not tolerance.is_float(got):
        return False
    errors = tolerance.measure(got, truth, tolerance.rms(truth) or 1.0, tolerance.density(truth))
    return errors.excess(tolerance.allowance(floor, tolerance.Errors())) <= 1
