"""Finds each `Choice` in a call's arguments, and the combinations of values that are checked."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations, product
from typing import Any

from pytest_dlbench.checks.arguments import tree
from pytest_dlbench.checks.tensor_names import input_name
from pytest_dlbench.inputs import Choice, Derived, Input

# For each choice, in the order in which they were found, the index of one of its values.
Combination = tuple[int, ...]
# A choice's position, and the index of one of its values.
_Pick = tuple[int, int]

_LONGEST_VALUE = 40


class Choices:
    """The choices in one call's arguments. `timed` has the first value of each."""

    def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._args = args
        self._kwargs = kwargs
        self._names: dict[Choice, str] = {}
        for position, value in enumerate(args):
            tree.replace(value, partial(self._note, input_name(position)))
        for keyword, value in kwargs.items():
            tree.replace(value, partial(self._note, keyword))
        self.timed: Combination = (0,) * len(self._names)

    def _note(self, name: str, path: str, value: Any) -> Any:
        if isinstance(value, Choice):
            self._names.setdefault(value, name + path)
            tree.replace(value.values, partial(self._note, name + path))
        elif isinstance(value, Derived):
            tree.replace(value.sources, partial(self._note, f"{name}{path}.sources"))
        return value

    def arguments(self, combination: Combination) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """The call's args and kwargs, with a value in the place of each choice."""
        if not combination:
            return self._args, self._kwargs
        indices = dict(zip(self._names, combination, strict=True))
        remade: dict[Derived, Derived] = {}

        def chosen(_: str, value: Any) -> Any:
            if isinstance(value, Choice):
                return tree.replace(value.values[indices[value]], chosen)
            if isinstance(value, Derived):
                sources = tree.replace(value.sources, chosen)
                return remade.setdefault(value, Derived(value.fn, *sources, grad=value.grad))
            return value

        return tree.replace(list(self._args), chosen), tree.replace(dict(self._kwargs), chosen)

    def others(self) -> Iterator[Combination]:
        """With `timed`, they have every value, and every pair of values of two choices."""
        picks = [
            [(at, index) for index in range(len(one.values))] for at, one in enumerate(self._names)
        ]
        wanted = {frozenset([pick]) for some in picks for pick in some}
        for first, second in combinations(picks, 2):
            wanted |= set(map(frozenset, product(first, second)))
        combination = self.timed
        while wanted := {one for one in wanted if not one <= set(enumerate(combination))}:
            combination = _covering_most(picks, wanted)
            yield combination

    def describe(self, combination: Combination) -> str:
        """Such as "causal=False, window=16"."""
        pairs = zip(self._names.items(), combination, strict=True)
        return ", ".join(f"{name}={_text(choice.values[index])}" for (choice, name), index in pairs)


def _covering_most(picks: list[list[_Pick]], wanted: set[frozenset[_Pick]]) -> Combination:
    """It starts from one wanted pair, and each other choice adds as many more as it can."""
    taken = set(max(wanted, key=lambda one: (len(one), sorted(one))))
    for some in picks:
        if taken.isdisjoint(some):
            taken.add(max(some, key=lambda pick: sum(one <= taken | {pick} for one in wanted)))
    return tuple(index for _, index in sorted(taken))


def _text(value: Any) -> str:
    if isinstance(value, Input | Derived):
        return f"{type(value).__name__}(…)"
    text = getattr(value, "__name__", None) or " ".join(repr(value).split())
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
