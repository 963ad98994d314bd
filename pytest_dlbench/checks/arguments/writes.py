"""What a call leaves in the objects that it is given."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Adapter
from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.arguments.tree import Leaf
from pytest_dlbench.checks.tensor_names import write_name


def _without_dtype(path: str) -> str:
    """A pool files a tensor under its dtype, which is not the same on every side."""
    return re.sub(r"\[.*\]", lambda keys: re.sub(r"b?float(16|32|64)", "float", keys[0]), path)


def kept(leaf: Leaf) -> Leaf:
    """With its own copy of an array, which may be the user's and about to be put back."""
    return replace(leaf, value=leaf.value.copy()) if type(leaf.value) is np.ndarray else leaf


def found(
    adapter: Adapter, before: Iterable[Leaf], after: Iterable[Leaf], wanted: Collection[str]
) -> dict[str, Any]:
    """The tensors and counts that one argument holds after a call and did not hold before.

    A tensor that is `wanted` is given even if it was there before, and one that has been taken out
    is given as an empty array.
    """

    def is_tensor(value: object) -> bool:
        return adapter.is_tensor(value) or tree.is_array(value)

    old = {leaf.path: leaf.value for leaf in before}
    new = {leaf.path: leaf.value for leaf in after}
    # Beside tensors, a whole number is a length or a position. Elsewhere it is a statistic.
    has_tensors = any(map(is_tensor, (*old.values(), *new.values())))
    written = {}
    for path, value in new.items():
        if is_tensor(value):
            if not _is_same(value, old.get(path)) or write_name(path) in wanted:
                written[path] = value
        elif type(value) is int and has_tensors and not _is_same(value, old.get(path)):
            written[path] = value
        else:
            advice = "Keep them in a list, a dict or an ordinary object."
            tree.require_no_hidden_tensor(adapter, path, value, advice, functions=False)
    for path, value in old.items():
        if is_tensor(value) and path not in written and not is_tensor(new.get(path)):
            written[path] = np.zeros(0, np.float32)
    added = [path for path in written if path not in old]
    counts = Counter(map(_without_dtype, added))
    untouched = {
        _without_dtype(path): path
        for path, value in old.items()
        if is_tensor(value) and new.get(path) is value
    }
    for path in added:
        shared = _without_dtype(path)
        if shared != path and counts[shared] == 1:
            # If the pool came with this entry in another dtype, the other side is using that one.
            written[untouched.get(shared, shared)] = written.pop(path)
    return {write_name(path): value for path, value in written.items()}


def _is_same(value: Any, before: Any) -> bool:
    if type(value) in (int, np.ndarray) and type(before) is type(value):
        return value is before or np.array_equal(value, before)
    return value is before
