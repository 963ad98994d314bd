"""Tells an argument that sets itself up once from one that every call moves on."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter, Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.arguments.snapshot import Snapshot
from pytest_dlbench.checks.implementation import Implementation, as_array
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Request


def warmed(side: Implementation, tensors: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """Used copies of the arguments that a first call changes and a second does not, by name."""
    arguments = side.arguments
    if not (arguments.changed or any(slot.in_object for slot in arguments.slots)):
        return {}
    try:
        with side.adapter.no_gradients():
            return _warmed(side, tensors, request)
    except Exception:
        # Such as a cache that is full after one call. Only calls on fresh copies have to work.
        return {}


def _warmed(side: Implementation, tensors: Mapping[str, Any], request: Request) -> dict[str, Any]:
    adapter, arguments = side.adapter, side.arguments
    own = {name: adapter.copy(tensor) for name, tensor in tensors.items()}
    used = arguments.copies(own)
    if not used:
        return {}
    first, changed = _call(side, own, used, request)
    for name, tensor in tensors.items():
        if not np.array_equal(adapter.to_numpy(own[name]), adapter.to_numpy(tensor), True):
            # A second call would meet other values, such as sorted ones, or a full buffer.
            changed.discard(arguments.owner(name) or name)
            own[name] = adapter.copy(tensor)
    used = {name: used[name] for name in changed}
    if not used:
        return {}
    second, changed_again = _call(side, own, used, request)
    # The check has seen only first calls, so it vouches for later ones only if they agree.
    if not _agree(first, second, FORMATS[request.dtype].floor) and not changed_again:
        return {}
    memos = {name: value for name, value in used.items() if name not in changed_again}
    if memos and changed_again:
        # The arguments that moved on have changed the result. Ask again with fresh ones.
        third, changed_again = _call(side, own, memos, request)
        if changed_again or not _agree(first, third, FORMATS[request.dtype].floor):
            return {}
    return memos if memos and _follows_inputs(side, tensors, memos, request) else {}


def _follows_inputs(
    side: Implementation, tensors: Mapping[str, Any], memos: Mapping[str, Any], request: Request
) -> bool:
    """Whether the used copies give a fresh one's result for other values too.

    If not, they hold the first call's work on its inputs, as a cache that is filled once does.
    """
    adapter, changed = side.adapter, {}
    for slot in side.arguments.slots:
        if not slot.in_object and (slot.floating or slot.spec):
            array = adapter.to_numpy(tensors[slot.name])
            # Both stay inside any declared range. A given tensor is only scaled down.
            changed[slot.name] = np.roll(array, 1) if slot.spec else array * 0.75

    def result(used: Mapping[str, Any]) -> dict[str, Array]:
        own = {name: adapter.copy(tensor) for name, tensor in tensors.items()}
        own |= {name: adapter.refill(own[name], array) for name, array in changed.items()}
        return _call(side, own, used, request)[0]

    return _agree(result({}), result(memos), FORMATS[request.dtype].floor)


def _call(
    side: Implementation, tensors: Mapping[str, Any], used: Mapping[str, Any], request: Request
) -> tuple[dict[str, Array], set[str]]:
    """The outputs, and the names of the `used` arguments that the call changed."""
    adapter, fn = side.adapter, side.prepared(request)
    args, kwargs = side.arguments.fill(tensors, used)
    snapshots = {
        name: Snapshot([value], side.arguments.is_leaf, counts_cached=True)
        for name, value in used.items()
    }
    before = {name: _tensors_in(adapter, value) for name, value in used.items()}
    outputs = {
        name: adapter.to_numpy(value) if adapter.is_tensor(value) else as_array(value)
        for name, value in side.named(fn(*args, **kwargs)).items()
    }
    changed = {
        name
        for name, value in used.items()
        if snapshots[name].changed() or not _agree(before[name], _tensors_in(adapter, value), 0.0)
    }
    return outputs, changed


def _tensors_in(adapter: Adapter, value: Any) -> dict[str, Array]:
    """A position may be a tensor, which moves on in place."""
    return {
        leaf.path: adapter.to_numpy(leaf.value)
        for leaf in tree.leaves(adapter, value)
        if adapter.is_tensor(leaf.value)
    }


def _agree(first: Mapping[str, Array], second: Mapping[str, Array], floor: float) -> bool:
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
