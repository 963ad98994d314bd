"""A few numbers that stand for a large gradient: its products with random signs, from both sides.

This is Freivalds' test of a matrix. A sketch is linear, and has the gradient's root mean square, so
a wrong factor or added noise is as large in it as in the gradient. So is a wrong row or column. One
wrong element is smaller by the square root of the shorter side.
"""

import math
from functools import cached_property

import numpy as np

from pytest_dlbench.adapter import Array, Shape, SupportsLargeTensors, Tensor
from pytest_dlbench.checks import thresholds, values
from pytest_dlbench.checks.stored_weights import as_stored

# A row's error is under a quarter of its size in all of this many products once in 650 times.
_PRODUCTS = 4


class Sketch:
    """Reduces one weight's gradient. The weight is seen as the most nearly square matrix."""

    def __init__(self, name: str, shape: Shape) -> None:
        self._name = name
        self._shape = shape
        splits = [(math.prod(shape[:i]), math.prod(shape[i:])) for i in range(1, len(shape))]
        self._rows, self._columns = min(splits, key=sum)
        self.size = _PRODUCTS * (self._rows + self._columns)

    @property
    def norm_ratio(self) -> float:
        """A gradient's L2 norm over its sketch's."""
        return math.sqrt(self._rows * self._columns / self.size)

    @cached_property
    def _signs(self) -> tuple[Array, Array]:
        rng = values.generator(0, f"sketch of {self._name}")
        shapes = (_PRODUCTS, self._rows), (self._columns, _PRODUCTS)
        left, right = (2 * rng.integers(2, size=shape, dtype=np.int8) - 1 for shape in shapes)
        return left, right

    def _factors(self) -> tuple[Array, Array]:
        left, right = self._signs
        return left / math.sqrt(self._rows), right / math.sqrt(self._columns)

    def of(self, adapter: SupportsLargeTensors, gradient: Tensor) -> Array:
        """It is computed in float64, where the gradient is."""
        device = adapter.describe(gradient).device
        left, right = (adapter.tensor(factor, "fp64", device) for factor in self._factors())
        matrix = adapter.arrays.reshape(adapter.detached(gradient), (self._rows, self._columns))
        # A product's gradient often lies transposed, and is then best read by its columns.
        strides = adapter.describe(matrix).strides
        if strides and strides[0] < strides[1]:
            of_columns, of_rows = _products(adapter, matrix.T, right.T, left.T)
            return np.concatenate([of_rows.T.reshape(-1), of_columns.T.reshape(-1)])
        of_rows, of_columns = _products(adapter, matrix, left, right)
        return np.concatenate([of_rows.reshape(-1), of_columns.reshape(-1)])

    def moved(self, start: Array, step: Array) -> Array:
        """`start` plus the matrix whose product with any gradient is `step` times its sketch."""
        left, right = self._factors()
        of_rows, of_columns = np.split(step, [_PRODUCTS * self._rows])
        tall = np.hstack([of_rows.reshape(self._rows, _PRODUCTS), left.T])
        wide = np.vstack([right.T, of_columns.reshape(_PRODUCTS, self._columns)])
        if stored := as_stored(start):
            return stored.shifted(tall, wide)
        return np.asarray(start + (tall @ wide).reshape(self._shape))


def _products(
    adapter: SupportsLargeTensors, matrix: Tensor, left: Tensor, right: Tensor
) -> tuple[Array, Array]:
    """`matrix @ right` and `left @ matrix`, with no copy of the whole matrix in float64."""
    rows, columns = matrix.shape
    info = adapter.describe(matrix)
    is_wide = info.dtype == "fp64"
    step = rows if is_wide else max(thresholds.piece_size(info.device) // columns, 1)
    of_rows = []
    of_columns = 0
    for start in range(0, rows, step):
        piece = matrix[start : start + step]
        if not is_wide:
            piece = adapter.cast(piece, "fp64")
        of_rows.append(piece @ right)
        of_columns = of_columns + left[:, start : start + step] @ piece
    return adapter.to_numpy(adapter.arrays.concatenate(of_rows)), adapter.to_numpy(of_columns)
