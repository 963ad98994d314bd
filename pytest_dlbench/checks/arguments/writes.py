"""What a call leaves in the objects that it is given."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.arguments.tree import Leaf
from pytest_dlbench.checks.tensor_names import write_name


def with_own_array(leaf: Leaf) -> Leaf:
    """The leaf with a copy of its array, which may be the user's and about to be put back."""
    if type(leaf.value) is np.ndarray:
        return replace(leaf, value=leaf.value.copy())
    return leaf


def find(
    adapter: Adapter, before: Iterable[Leaf], after: Iterable[Leaf], wanted: Collection[str]
) -> dict[str, Any]:
    """The tensors and counts that one argument holds after a call and did not hold before.

    A tensor that is `wanted` is given even if it was there before, and one that has been taken out
    is given as an empty array.
    """
    old = {leaf.path: leaf.value for leaf in before}
    new = {leaf.path: leaf.value for leaf in after}
    written = _stored(adapter, old, new, wanted)
    for path, value in old.items():
        is_removed = _is_tensor(adapter, value) and not _is_tensor(adapter, new.get(path))
        if is_removed and path not in written:
            written[path] = np.zeros(0, np.float32)
    _rename_entries_keyed_by_dtype(adapter, written, old, new)
    return {write_name(path): value for path, value in written.items()}


def _stored(
    adapter: Adapter, old: Mapping[str, Any], new: Mapping[str, Any], wanted: Collection[str]
) -> dict[str, Any]:
    # Beside tensors, a whole number is a length or a position. Elsewhere it is a statistic.
    has_tensors = any(_is_tensor(adapter, value) for value in (*old.values(), *new.values()))
    stored = {}
    for path, value in new.items():
        if _is_tensor(adapter, value):
            if not _is_same(value, old.get(path)) or write_name(path) in wanted:
                stored[path] = value
        elif type(value) is int and has_tensors and not _is_same(value, old.get(path)):
            stored[path] = value
        else:
            advice = "Keep them in a list, a dict or an ordinary object."
            tree.require_no_hidden_tensor(adapter, path, value, advice, in_callables=False)
    return stored


def _rename_entries_keyed_by_dtype(
    adapter: Adapter, written: dict[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> None:
    """A pool of buffers files one under its dtype, which differs between kernel and reference.

    Such an entry gets a path that is the same for both.
    """
    added = [path for path in written if path not in old]
    counts = Counter(map(_without_dtype, added))
    untouched = {
        _without_dtype(path): path
        for path, value in old.items()
        if _is_tensor(adapter, value) and new.get(path) is value
    }
    for path in added:
        shared = _without_dtype(path)
        if shared != path and counts[shared] == 1:
            # If the pool came with this entry in another dtype, the other of the two uses that.
            written[untouched.get(shared, shared)] = written.pop(path)


def _without_dtype(path: str) -> str:
    return re.sub(r"\[.*\]", lambda keys: re.sub(r"b?float(16|32|64)", "float", keys[0]), path)


def _is_tensor(adapter: Adapter, value: object) -> bool:
    return adapter.is_tensor(value) or tree.is_array(value)


def _is_same(value: Any, before: Any) -> bool:
    if type(value) in (int, np.ndarray) and type(before) is type(value):
        return value is before or np.array_equal(value, before)
    return value is before
