"""Reduces tensors to a few numbers on their own device, a piece at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from pytest_dlbench.adapter import Array, SupportsLargeTensors, Tensor
from pytest_dlbench.checks import thresholds, tolerance
from pytest_dlbench.checks.tolerance import Errors
from pytest_dlbench.inputs import FP8_DTYPES


@dataclass(frozen=True)
class Magnitude:
    """A tensor's root mean square, its share of elements that are not zero, and their count."""

    size: float
    density: float
    count: int


@dataclass(frozen=True)
class DeviceMeasures:
    """The reductions of `tolerance`, for tensors on one device."""

    adapter: SupportsLargeTensors
    device: str

    def magnitude(self, tensor: Tensor) -> Magnitude:
        arrays = self.adapter.arrays
        squares = 0.0
        nonzero = 0
        with self.adapter.in_float64():
            for piece in self._pieces(tensor, "fp64"):
                squares += float(arrays.vdot(piece, piece))
                nonzero += int(arrays.count_nonzero(piece))
        count = math.prod(tensor.shape)
        return Magnitude(math.sqrt(squares / max(count, 1)), nonzero / max(count, 1) or 1.0, count)

    def errors(self, got: Tensor, truth: Tensor, scale: float, density: float) -> Errors:
        with self.adapter.in_float64():
            pairs = zip(self._pieces(got, "fp64"), self._pieces(truth, "fp64"), strict=True)
            count = math.prod(truth.shape)
            return tolerance.measure_pieces(pairs, count, scale, density, self.adapter.arrays)

    def count_different(self, one: Tensor, other: Tensor) -> int:
        dtype = self._exact_dtype(one)
        pairs = zip(self._pieces(one, dtype), self._pieces(other, dtype), strict=True)
        return sum(int(self.adapter.arrays.count_nonzero(a != b)) for a, b in pairs)

    def checksum(self, tensor: Tensor) -> str:
        """Changes with any element's value or position. It is text, so that NaN equals NaN."""
        weights = _checksum_weights(self.adapter, self.device, thresholds.piece_size(self.device))
        pieces = self._pieces(tensor, "fp32")
        return repr([float(self.adapter.arrays.vdot(p, weights[: len(p)])) for p in pieces])

    def on_host(self, tensor: Tensor) -> Iterator[Array]:
        """Its exact values, a piece at a time."""
        return map(self.adapter.to_numpy, self._pieces(tensor, self._exact_dtype(tensor)))

    def _exact_dtype(self, tensor: Tensor) -> str:
        dtype = self.adapter.describe(tensor).dtype
        return "fp32" if dtype in FP8_DTYPES else dtype  # Those have hardly any operators.

    def worst_rows(self, got: Tensor, truth: Tensor) -> tuple[slice, ...]:
        """The index of a piece that holds the largest error, found by halving the longest axis."""
        index = [range(size) for size in truth.shape]

        def as_slices(ranges: list[range]) -> tuple[slice, ...]:
            return tuple(slice(one.start, one.stop) for one in ranges)

        def error(ranges: list[range]) -> float:
            return self.errors(got[as_slices(ranges)], truth[as_slices(ranges)], 1.0, 1.0).worst

        while math.prod(map(len, index)) > thresholds.HOST_EXAMPLE:
            at = max(range(len(index)), key=lambda axis: len(index[axis]))
            middle = len(index[at]) // 2
            halves = (index[at][:middle], index[at][middle:])
            index = max(([*index[:at], half, *index[at + 1 :]] for half in halves), key=error)
        return as_slices(index)

    def _pieces(self, tensor: Tensor, dtype: str) -> Iterator[Tensor]:
        """Flat, and in `dtype`. A tensor with gaps is never copied whole."""
        adapter = self.adapter
        size = thresholds.piece_size(self.device)
        count = math.prod(tensor.shape)
        if count <= size:
            if count:
                same = adapter.describe(tensor).dtype == dtype
                yield adapter.arrays.reshape(tensor if same else adapter.cast(tensor, dtype), (-1,))
            return
        rows = tensor.shape[0]
        step = size // (count // rows)
        for start in range(0, rows, step or 1):
            yield from self._pieces(tensor[start : start + step] if step else tensor[start], dtype)


@lru_cache(maxsize=1)
def _checksum_weights(adapter: SupportsLargeTensors, device: str, count: int) -> Tensor:
    return 1 + adapter.random("uniform", count, 0, device)
