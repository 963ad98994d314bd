"""Arguments that the code under test has not seen, for code that remembers its answers.

They stay close to the timed values. Floats keep their signs, zeros, order and peak, and indices
reach the same rows, so that plain code takes the same branches and finds the same data warm.
Code that is known to remember is timed with every row new, since it may remember each row apart.
"""

from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import Array, SupportsLargeTensors, require
from pytest_dlbench.checks import (
    Case,
    Request,
    Slot,
    StagedTensors,
    clipped,
    conform,
    draw_argument,
)
from pytest_dlbench.inputs import Offsets

# Scaling down by up to a tenth leaves most domains intact, and no cache takes it for equality.
_LEAST_FACTOR = 0.9
# Half precisions hold few of those factors, so this many elements each get one of their own.
_SCALED_APART = 16
# So few indices have too few orders, and are drawn again.
_FEW_INDICES = 64
# A processor learns the branches that a thousand indices cause, so only this many change places.
_MOVED = 16
# In a larger tensor the same share does, 16 in 1,024, so that the share of new rows does not fall.
_MOVED_ONE_IN = 64
# A shorter last axis holds the parts of one thing, such as an edge's ends or a box's corners.
_SHORTEST_ROW = 8
# Scaling leaves a tensor of zeros as it is, so that gets this small value first.
_INSTEAD_OF_ZERO = 1e-3


class UnseenArguments:
    """Hands out stand-ins for `staged`.

    Args:
        new_tensors: False to put the values in the same tensors each time, where they are mutable.
            That changes a tensor's version but not its identity, and a cache may go by either.
        new_values: False for code that refuses other values.
        every_row: True to leave no row as it was, which would slow plain code's branches too.
    """

    def __init__(
        self,
        case: Case,
        staged: StagedTensors,
        new_tensors: bool,
        new_values: bool,
        every_row: bool = False,
    ) -> None:
        self._case = case
        self._staged = staged
        self._new_tensors = new_tensors
        self._new_values = new_values
        self._every_row = every_row
        self._on_device = case.timed.on_device
        self._arrays = case.values(case.timed) if self._on_device else staged.values
        self._upstream = {}
        if not self._on_device:
            self._upstream = {name: case.adapter.to_numpy(t) for name, t in staged.upstream.items()}
        # With no seed, since a cache may have met an earlier test's values.
        self._rng = np.random.default_rng()
        self._pool: list[StagedTensors] = []
        slots = case.arguments.slots
        self._varied = [slot for slot in slots if self._is_safe_to_vary(slot)] or slots

    def take(self, count: int) -> list[StagedTensors]:
        """One set of arguments for each of `count` calls."""
        if self._new_tensors:
            # The last ones are alive until now, so these cannot have their addresses.
            self._pool = [self._staged_anew() for _ in range(count)]
            return self._pool
        for staged in self._pool[:count]:
            self._refill(staged)
        self._pool += [self._staged_anew() for _ in range(count - len(self._pool))]
        return self._pool[:count]

    def _staged_anew(self) -> StagedTensors:
        if self._on_device:
            return self._drawn_on_device()
        adapter = self._case.adapter
        staged = self._case.kernel.stage(self._values(), self._case.timed)
        for name, array in self._upstream.items():
            info = adapter.describe(self._staged.upstream[name])
            scaled = self._scaled(array, info.dtype)
            staged.upstream[name] = adapter.tensor(scaled, info.dtype, info.device, info.strides)
        return staged

    def _drawn_on_device(self) -> StagedTensors:
        """Large tensors are drawn afresh, which takes less than a trip to the host."""
        case = self._case
        example = case.timed
        if self._new_values:
            example = replace(example, seed=int(self._rng.integers(2**31)))
        staged = case.kernel.stage(self._values(), example)
        request = Request(example, case.cell.dtype, training=True, record=True)
        for name, tensor in self._staged.upstream.items():
            case.kernel.upstream(staged, request, name, case.adapter.describe(tensor))
        return staged

    def _refill(self, staged: StagedTensors) -> None:
        if self._on_device:
            new = self._drawn_on_device()
            copy_into = require(self._case.adapter, SupportsLargeTensors).copy_into
            for old, others in ((staged.tensors, new.tensors), (staged.upstream, new.upstream)):
                old |= {name: copy_into(old[name], tensor) for name, tensor in others.items()}
            return
        self._case.kernel.refill(staged, self._values())
        for name, array in self._upstream.items():
            scaled = self._scaled(array, self._case.cell.dtype)
            staged.upstream[name] = self._case.adapter.refill(staged.upstream[name], scaled)

    def _values(self) -> dict[str, Array]:
        arrays = dict(self._arrays)
        if self._new_values:
            on_host = (slot for slot in self._varied if slot.name in arrays)
            arrays |= {slot.name: self._other(slot, arrays[slot.name]) for slot in on_host}
        return arrays

    def _is_safe_to_vary(self, slot: Slot) -> bool:
        """Integers and masks that were given may have a structure that nothing declares."""
        if isinstance(slot.spec, Offsets) or (slot.feeds_derived and not slot.floating):
            return False
        if slot.floating:
            return slot.spec is not None or bool(self._arrays[slot.name].any())
        return slot.spec is not None

    def _other(self, slot: Slot, array: Array) -> Array:
        dtype = slot.dtype or self._case.cell.dtype
        spec = slot.spec
        if isinstance(spec, Offsets):
            return array
        if slot.floating and spec is None and not array.any():
            return self._scaled(np.full_like(array, _INSTEAD_OF_ZERO), dtype)
        if slot.floating:
            # Towards the number in its range that is nearest to zero.
            centre = clipped(np.zeros((), array.dtype), spec, dtype)
            if centre:
                return clipped(centre + self._scaled(array - centre, dtype), spec, dtype)
            return _with_same_peak(self._scaled(array, dtype), array)
        if spec is None:
            return self._reordered(array)
        if spec.mask:
            return conform(slot.layout, self._moved_within_rows(array))
        if self._every_row or array.size <= _FEW_INDICES:
            example = replace(self._case.timed, seed=int(self._rng.integers(2**32)))
            return draw_argument(slot, example, dtype)
        return conform(slot.layout, self._moved_across_rows(array))

    def _moved_across_rows(self, array: Array) -> Array:
        flat = array.flatten()
        moved = self._rng.choice(flat.size, _moved_count(array), replace=False)
        flat[moved] = self._rng.permutation(flat[moved])
        return flat.reshape(array.shape)

    def _moved_within_rows(self, mask: Array) -> Array:
        """Each row keeps its count, which says how much work there is and what shapes arise."""
        if mask.size < 2:
            return mask
        length = next(size for size in reversed(mask.shape) if size > 1)
        rows = mask.flatten().reshape(-1, length)
        if self._every_row:
            return self._rng.permuted(rows, axis=1).reshape(mask.shape)
        columns = self._rng.choice(length, min(length, _MOVED), replace=False)
        count = min(len(rows), _moved_count(mask) // len(columns))
        moved = np.ix_(self._rng.choice(len(rows), count, replace=False), columns)
        rows[moved] = self._rng.permuted(rows[moved], axis=1)
        return rows.reshape(mask.shape)

    def _scaled(self, array: Array, dtype: str) -> Array:
        if not self._new_values:
            return array
        scaled = np.asarray(array * self._rng.uniform(_LEAST_FACTOR, 1), array.dtype)
        if dtype in ("fp16", "bf16"):
            count = scaled.size if self._every_row else min(scaled.size, _SCALED_APART)
            scaled.flat[:count] *= self._rng.uniform(_LEAST_FACTOR, 1, count)
        return scaled

    def _reordered(self, array: Array) -> Array:
        """Along the rows, or if they are short the longest axis, so an edge keeps its ends."""
        if array.size < 2 or array.dtype.kind not in "iub":
            return array
        axis = -1 if array.shape[-1] >= _SHORTEST_ROW else int(np.argmax(array.shape))
        steps = np.diff(array.astype(np.int64), axis=axis)
        if (steps >= 0).all() or (steps <= 0).all():
            return array  # Offsets and positions mean nothing in another order.
        order = np.arange(array.shape[axis])
        count = len(order) if self._every_row else min(len(order), _MOVED)
        moved = self._rng.choice(order, count, replace=False)
        order[moved] = self._rng.permutation(moved)
        return np.asarray(array.take(order, axis))


def _moved_count(array: Array) -> int:
    return max(_MOVED, array.size // _MOVED_ONE_IN)


def _with_same_peak(scaled: Array, array: Array) -> Array:
    """Some code picks its scale, or its number of steps, by the largest magnitude."""
    if np.count_nonzero(array.flat[:_SCALED_APART]) > 1:  # Or nothing else might have changed.
        peak = int(np.argmax(np.abs(array)))
        scaled.flat[peak] = array.flat[peak]
    return scaled
