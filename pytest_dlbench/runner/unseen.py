"""Arguments that the code under test has not seen, for code that remembers its answers.

They stay close to the timed values. Floats keep their signs, zeros, order and peak, and indices
reach the same rows, so that plain code takes the same branches and finds the same data warm.
"""

from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments import Slot
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.side import Staged

# Scaling down by up to a tenth leaves most domains intact, and no cache takes it for equality.
_LEAST_FACTOR = 0.9
# Half precisions hold few of those factors, so this many elements each get one of their own.
_SCALED_APART = 16
# So few indices have too few orders, and are drawn again.
_FEW_INDICES = 64
# A processor learns the branches that a thousand indices cause, so only this many change places.
_MOVED = 16


class Unseen:
    """Hands out stand-ins for `staged`.

    Args:
        new_tensors: False to put the values in the same tensors each time, where they are mutable.
            That changes a tensor's version but not its identity, and a cache may go by either.
        new_values: False for code that refuses other values.
    """

    def __init__(self, case: Case, staged: Staged, new_tensors: bool, new_values: bool) -> None:
        self._new_tensors, self._new_values = new_tensors, new_values
        self._case, self._staged = case, staged
        self._upstream = {name: case.adapter.to_numpy(t) for name, t in staged.upstream.items()}
        # With no seed, since a cache may have met an earlier test's values.
        self._rng = np.random.default_rng()
        self._pool: list[Staged] = []
        slots = case.arguments.slots
        self._varied = [slot for slot in slots if self._is_safe_to_vary(slot)] or slots

    def take(self, count: int) -> list[Staged]:
        """One set of arguments for each of `count` calls."""
        if self._new_tensors:
            # The last ones are alive until now, so these cannot have their addresses.
            self._pool = [self._staged_anew() for _ in range(count)]
            return self._pool
        for staged in self._pool[:count]:
            self._refill(staged)
        self._pool += [self._staged_anew() for _ in range(count - len(self._pool))]
        return self._pool[:count]

    def _staged_anew(self) -> Staged:
        adapter = self._case.adapter
        staged = self._case.kernel.stage(self._values(), self._case.timed)
        for name, array in self._upstream.items():
            info = adapter.describe(self._staged.upstream[name])
            scaled = self._scaled(array, info.dtype)
            staged.upstream[name] = adapter.tensor(scaled, info.dtype, info.device, info.strides)
        return staged

    def _refill(self, staged: Staged) -> None:
        self._case.kernel.refill(staged, self._values())
        for name, array in self._upstream.items():
            scaled = self._scaled(array, self._case.cell.dtype)
            staged.upstream[name] = self._case.adapter.refill(staged.upstream[name], scaled)

    def _values(self) -> dict[str, Array]:
        arrays = dict(self._staged.values)
        if self._new_values:
            arrays |= {slot.name: self._other(slot, arrays[slot.name]) for slot in self._varied}
        return arrays

    def _is_safe_to_vary(self, slot: Slot) -> bool:
        """Masks, and integers that were given, often say how much work there is."""
        if slot.floating:
            return slot.spec is not None or bool(self._staged.values[slot.name].any())
        return slot.spec is not None and not slot.spec.mask

    def _other(self, slot: Slot, array: Array) -> Array:
        dtype, spec = slot.dtype or self._case.cell.dtype, slot.spec
        if slot.floating and spec is None and not array.any():
            return self._scaled(np.full_like(array, 1e-3), dtype)
        if slot.floating:
            # Towards the number in its range that is nearest to zero.
            centre = values.clipped(np.zeros((), array.dtype), spec, dtype)
            if centre:
                return values.clipped(centre + self._scaled(array - centre, dtype), spec, dtype)
            return _with_same_peak(self._scaled(array, dtype), array)
        if spec and array.size <= _FEW_INDICES:
            example = replace(self._case.timed, seed=int(self._rng.integers(2**32)))
            return values.argument(slot, example, dtype)
        return self._reordered(array)

    def _scaled(self, array: Array, dtype: str) -> Array:
        if not self._new_values:
            return array
        scaled = np.asarray(array * self._rng.uniform(_LEAST_FACTOR, 1), array.dtype)
        if dtype in ("fp16", "bf16"):
            count = min(scaled.size, _SCALED_APART)
            scaled.flat[:count] *= self._rng.uniform(_LEAST_FACTOR, 1, count)
        return scaled

    def _reordered(self, array: Array) -> Array:
        """Along the longest axis, which keeps the two ends of an edge together."""
        if array.size < 2 or array.dtype.kind not in "iub":
            return array
        axis = int(np.argmax(array.shape))
        steps = np.diff(array.astype(np.int64), axis=axis)
        if (steps >= 0).all() or (steps <= 0).all():
            return array  # Offsets and positions mean nothing in another order.
        order = np.arange(array.shape[axis])
        moved = self._rng.choice(order, min(len(order), _MOVED), replace=False)
        order[moved] = self._rng.permutation(moved)
        return np.asarray(array.take(order, axis))


def _with_same_peak(scaled: Array, array: Array) -> Array:
    """Some code picks its scale, or its number of steps, by the largest magnitude."""
    if np.count_nonzero(array.flat[:_SCALED_APART]) > 1:  # Or nothing else might have changed.
        peak = int(np.argmax(np.abs(array)))
        scaled.flat[peak] = array.flat[peak]
    return scaled
