"""Tells whether repeated indices are what a kernel fails on, and so what `distinct=` would cure."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from pytest_dlbench.checks import values
from pytest_dlbench.checks.arguments import Slot, size_rules
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Input, SizeRule

# With more tensors of indices, only each alone and all together are tried.
_MOST_COMBINED = 2


def advice(checker: ExampleChecker, failing: Sequence[Example], order: int) -> str:
    """For the fewest tensors whose repeats these examples all fail on. It is empty for none."""
    slots = [slot for slot in checker.case.arguments.slots if _repeats(slot, failing[0])]
    counts = dict.fromkeys([*range(1, min(len(slots), _MOST_COMBINED) + 1), len(slots)])
    for chosen in (some for count in counts if count for some in combinations(slots, count)):
        distinct = [_without_repeats(checker, chosen, example) for example in failing]
        if all(example and checker.passes(example, order) for example in distinct):
            names = " and ".join(slot.name for slot in chosen)
            return (
                f"It passes when no value of {names} repeats. If none can, declare that with "
                "Input(..., distinct=True)."
            )
    return ""


def _repeats(slot: Slot, example: Example) -> bool:
    if slot.spec is None or slot.spec.integers is None or slot.has_structure:
        return False
    array = values.argument(slot, example, "fp32")
    return np.unique(array).size < array.size


def _without_repeats(
    checker: ExampleChecker, slots: Sequence[Slot], example: Example
) -> Example | None:
    """None if the declared sizes leave no room for that, or only with a single index."""
    rules = [rule for spec in checker.case.arguments.specs for rule in spec.size_rules()]
    try:
        rules += [rule for slot in slots for rule in _rules_if_distinct(slot)]
    except DlbenchError:
        return None
    sizes = size_rules.nearest_possible(rules, example.sizes)
    if sizes is None or any(np.prod(slot.shape(sizes)) < 2 for slot in slots):
        return None
    names = frozenset(slot.name for slot in slots)
    layouts = {name: layout for name, layout in example.layouts.items() if name not in names}
    return replace(example, sizes=sizes, distinct=names, layouts=layouts, timed_values=False)


def _rules_if_distinct(slot: Slot) -> list[SizeRule]:
    """Raises `DlbenchError` if it cannot be declared so at the timed sizes."""
    assert slot.spec is not None
    spec = slot.spec
    return list(Input(*spec.dims, low=spec.low, integers=spec.integers, distinct=True).size_rules())
