"""Tells an argument that sets itself up once from one that every call moves on.

An object that builds a table on first use is timed after that use, as it would run in a model.
One that moves on, such as a cache that grows, has to be made afresh for each call.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array, Tensor
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.arguments import Arguments, tree
from pytest_dlbench.checks.arguments.snapshot import Snapshot

# Gives a user's tensor other values. Scaling down keeps them in any usual range, such as 0 to 1.
_SCALE_DOWN = 0.75

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class WarmUp:
    """Calls the kernel several times on the same objects, to see which of them settle.

    Attributes:
        prepare: Seeds everything, and returns the kernel as a function that gives named arrays.
        floor: The relative error within which two results agree.
    """

    adapter: Adapter
    arguments: Arguments
    tensors: Mapping[str, Tensor]
    prepare: Callable[[], Callable[..., Arrays]]
    floor: float

    def warmed_arguments(self) -> dict[str, Any]:
        """Used copies of the arguments that a first call changes and a second does not, by name."""
        arguments = self.arguments
        if not (arguments.changed or any(slot.in_object for slot in arguments.slots)):
            return {}
        try:
            with self.adapter.no_gradients():
                settled = self._settled()
                return settled if settled and self._follow_inputs(settled) else {}
        except Exception:
            # Such as a cache that is full after one call. Only calls on fresh copies have to work.
            return {}

    def _settled(self) -> dict[str, Any]:
        """The check has seen only first calls, so it vouches for later ones only if they agree."""
        tensors = self._copied_tensors()
        copies = self.arguments.copies(tensors)
        if not copies:
            return {}
        first, changed = self._call(tensors, copies)
        changed -= self._replace_overwritten(tensors)
        used = {name: copies[name] for name in changed}
        if not used:
            return {}
        second, moving = self._call(tensors, used)
        if not moving:
            return used if _agree(first, second, self.floor) else {}
        settled = {name: value for name, value in used.items() if name not in moving}
        if not settled:
            return {}
        # The arguments that moved on have changed the result, so ask again with fresh ones.
        third, moving = self._call(tensors, settled)
        return settled if not moving and _agree(first, third, self.floor) else {}

    def _replace_overwritten(self, tensors: dict[str, Tensor]) -> set[str]:
        """Put new copies in place of those that a call overwrote. Returns their arguments.

        A second call on one of those would meet other values, such as sorted ones or a full buffer.
        """
        adapter = self.adapter
        owners = set()
        for name, original in self.tensors.items():
            now, before = adapter.to_numpy(tensors[name]), adapter.to_numpy(original)
            if not np.array_equal(now, before, equal_nan=True):
                owners.add(self.arguments.owner(name) or name)
                tensors[name] = adapter.copy(original)
        return owners

    def _follow_inputs(self, used: Mapping[str, Any]) -> bool:
        """Whether the used copies give a fresh one's result for other values too.

        If not, they hold the first call's work on its inputs, as a cache that is filled once does.
        """
        other_values = {}
        for slot in self.arguments.slots:
            if not (slot.in_object or slot.has_structure) and (slot.floating or slot.spec):
                array = self.adapter.to_numpy(self.tensors[slot.name])
                # Rolling keeps generated values inside their declared range.
                other_values[slot.name] = np.roll(array, 1) if slot.spec else array * _SCALE_DOWN
        on_fresh = self._outputs_for(other_values, {})
        on_used = self._outputs_for(other_values, used)
        return _agree(on_fresh, on_used, self.floor)

    def _outputs_for(self, values: Arrays, used: Mapping[str, Any]) -> Arrays:
        tensors = self._copied_tensors()
        for name, array in values.items():
            tensors[name] = self.adapter.refill(tensors[name], array)
        outputs, _ = self._call(tensors, used)
        return outputs

    def _copied_tensors(self) -> dict[str, Tensor]:
        return {name: self.adapter.copy(tensor) for name, tensor in self.tensors.items()}

    def _call(
        self, tensors: Mapping[str, Tensor], used: Mapping[str, Any]
    ) -> tuple[Arrays, set[str]]:
        """The outputs, and the names of the `used` arguments that the call changed."""
        # Seeding comes first, since `fill` draws a seed for each generator among the arguments.
        fn = self.prepare()
        args, kwargs = self.arguments.fill(tensors, used)
        snapshots = {
            name: Snapshot([value], self.arguments.is_leaf, counts_cached=True)
            for name, value in used.items()
        }
        # A snapshot does not see into tensors, and a position may be one that moves on in place.
        before = {name: self._tensors_in(value) for name, value in used.items()}
        outputs = fn(*args, **kwargs)
        changed = {
            name
            for name, value in used.items()
            if snapshots[name].changed() or not _agree(before[name], self._tensors_in(value), 0.0)
        }
        return outputs, changed

    def _tensors_in(self, value: Any) -> Arrays:
        return {
            leaf.path: self.adapter.to_numpy(leaf.value)
            for leaf in tree.leaves(self.adapter, value)
            if self.adapter.is_tensor(leaf.value)
        }


def _agree(first: Arrays, second: Arrays, floor: float) -> bool:
    if first.keys() != second.keys():
        return False
    for name, array in first.items():
        if array.shape != second[name].shape:
            return False
        allowed = 0.0
        if array.dtype.kind == "f":
            allowed = floor * tolerance.rms(array[np.isfinite(array)])
        if not np.allclose(second[name], array, rtol=0, atol=allowed, equal_nan=True):
            return False
    return True
