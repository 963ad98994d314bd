"""Kinks and ties, where more than one answer is right.

An element is *at* a kink if the truth jumps when the inputs move by next to nothing. Any valid
subgradient is right there, so such elements are set aside and tested by `subgradients`. An element
is *near* a kink if the truth jumps within a few rounding errors, and may then land on either side.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.kernel import subgradients
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tolerance import is_float

# Each round of the search costs four evaluations of the truth. These counts are all empirical, and
# bound that cost. The first rounds try the three kinds of tie-breaking step, so none is skipped.
_FIRST_ROUNDS = 3
_MOST_ROUNDS_IF_SMALL = 64
_MOST_ROUNDS_IF_LARGE = 16
# A real fault stays whatever is tried, so the search gives up after this many rounds in a row
# that leave `_STALLED` of the error. The key is (the example is small, a kink has been seen).
_PATIENCE = {(True, True): 24, (True, False): 8, (False, True): 3, (False, False): 0}
_STALLED = 0.98

# How many epsilons the inputs move, to find the kinks that rounding could cross, as in
# `relus_that_flip`. Later rounds reach further. Empirical.
_EPSILONS_AT_FIRST = 2
_EPSILONS_LATER = 4
# An element may be off by this many times the largest change that was seen in it, since random
# steps need not find the largest that there is. Empirical.
_JUMP_MARGIN = 4
_BEND_MARGIN = 2


@dataclass(frozen=True)
class Adjusted:
    """The kernel's tensors, moved towards the truth as far as kinks account for their errors.

    Attributes:
        at_kinks: With only the elements that are at a kink moved.
        near_kinks: With those near a kink moved too.
    """

    at_kinks: Arrays
    near_kinks: Arrays
    saw_kinks: bool = False


def adjust(expected: Expectation, got: Arrays, outside: Sequence[str]) -> Adjusted:
    """Look for kinks until they account for the tensors that are `outside` the tolerance.

    Raises `Fault` if the kernel's choice at a kink is not a subgradient.
    """
    adjusted = Adjusted(got, got)
    if _truth_has_changed(expected, outside):
        return adjusted
    search = _KinkSearch(expected, got, outside)
    rounds = _MOST_ROUNDS_IF_SMALL if expected.is_small else _MOST_ROUNDS_IF_LARGE
    all_steps = subgradients.tie_breaking_steps(expected, search.errors)
    previous = math.inf
    stalled = 0
    for number, steps in enumerate(islice(all_steps, rounds)):
        search.look_for_jumps(steps)
        search.look_for_bends(number)
        adjusted, unexplained = search.adjusted()
        explained = (expected.excess(name, adjusted.near_kinks[name]) <= 1 for name in outside)
        if number + 1 >= _FIRST_ROUNDS and all(explained):
            break
        stalled = stalled + 1 if unexplained > _STALLED * previous else 0
        previous = unexplained
        patience = _PATIENCE[expected.is_small, adjusted.saw_kinks]
        if number + 1 >= _FIRST_ROUNDS and stalled >= patience:
            return adjusted
    search.require_subgradients()
    return adjusted


def _truth_has_changed(expected: Expectation, names: Sequence[str]) -> bool:
    """If the truth is the kernel's own and changes with use, every sample would seem a jump."""
    again = expected.truth_at(expected.values)
    return any(expected.excess(name, again[name]) > 1 for name in again.keys() & names)


class _KinkSearch:
    """Gathers, for each element, how far the truth moves when the inputs barely do.

    Attributes:
        errors: The kernel's tensors less the truth, for the gradients and the tensors in question.
    """

    def __init__(self, expected: Expectation, got: Arrays, outside: Sequence[str]) -> None:
        self._expected = expected
        self._got = got
        self._outside = outside
        names = [name for name in got if name in outside or name in expected.gradient_sources]
        self._gradients = [name for name in names if name in expected.gradient_sources]
        self._truth = {
            name: expected.where_defined(name, expected.truth[name]).astype(np.float64)
            for name in names
        }
        self.errors = {
            name: expected.where_defined(name, got[name]) - self._truth[name] for name in names
        }
        self._jumps = {name: np.zeros(truth.shape) for name, truth in self._truth.items()}
        self._bends = {name: np.zeros(truth.shape) for name, truth in self._truth.items()}
        self._at_kink: Arrays = {}
        self._tied_sums = subgradients.TiedSums(expected, self._gradients)

    def look_for_jumps(self, steps: Arrays) -> None:
        """Note how the truth changes over these tiny steps, which break ties."""
        # An output is exact at a tie. Only a gradient, or the choice of an index, is free.
        may_jump = {
            name: truth
            for name, truth in self._truth.items()
            if name in self._gradients or not self._is_float(name)
        }
        for changes in self._expected.differences(steps).one_sided(may_jump):
            for name, change in changes.items():
                self._jumps[name] = np.fmax(self._jumps[name], np.abs(change))
            self._tied_sums.observe(changes)

    def look_for_bends(self, round_number: int) -> None:
        """Note how far the truth is from a straight line, within a few rounding errors."""
        expected = self._expected
        epsilons = _EPSILONS_AT_FIRST if round_number < _FIRST_ROUNDS else _EPSILONS_LATER
        size = epsilons * FORMATS[expected.precision].epsilon
        steps = expected.perturbation(f"kink {round_number}", size, at_least_median=True)
        differences = expected.differences(steps)
        bends = {
            name: differences.second(name, truth)
            for name, truth in self._truth.items()
            if differences.has(name)
        }
        for name, bend in bends.items():
            self._bends[name] = np.fmax(self._bends[name], np.abs(bend))
        self._tied_sums.observe(bends)

    def adjusted(self) -> tuple[Adjusted, float]:
        """What the kinks found so far account for, and the sum of the errors that are left."""
        self._at_kink = {name: self._elements_at_a_kink(name) for name in self.errors}
        after_jumps = {name: self._errors_after_jumps(name) for name in self.errors}
        after_bends = {name: self._errors_after_bends(name, e) for name, e in after_jumps.items()}
        saw_kinks = any(
            self._at_kink[name].any() or subgradients.is_jump(self._expected, name, bends).any()
            for name, bends in self._bends.items()
        )
        adjusted = Adjusted(self._truth_plus(after_jumps), self._truth_plus(after_bends), saw_kinks)
        return adjusted, sum(tolerance.abs_sum(after_bends[name]) for name in self._outside)

    def require_subgradients(self) -> None:
        """Test the gradients' elements that differ from the truth and were set aside."""
        if any((self._at_kink[name] & self._is_wrong(name)).any() for name in self._gradients):
            self._tied_sums.require_equal(self._got, self.errors, self._at_kink)
            subgradients.require_between_slopes(self._expected, trust_truth=True)

    def _is_float(self, name: str) -> bool:
        return is_float(self._expected.truth[name])

    def _is_wrong(self, name: str) -> Array:
        allowed = self._expected.allowed(name).worst * self._expected.element_scales(name)
        return np.asarray(np.abs(self.errors[name]) > allowed)

    def _elements_at_a_kink(self, name: str) -> Array:
        expected = self._expected
        if not self._is_float(name):
            return np.asarray(self._jumps[name] > 0)
        at_kink = subgradients.is_jump(expected, name, self._jumps[name])
        if name in self._gradients:
            # Among many tied elements, sampling may never pick the one that the kernel picked.
            inputs = expected.values[expected.gradient_sources[name]]
            wrong = self._is_wrong(name)
            at_kink = at_kink | (wrong & np.isin(inputs, inputs[at_kink & wrong]))
        return at_kink

    def _errors_after_jumps(self, name: str) -> Array:
        reduced = _reduced(self.errors[name], _JUMP_MARGIN * self._jumps[name])
        return np.where(self._at_kink[name], 0, reduced)

    def _errors_after_bends(self, name: str, errors: Array) -> Array:
        reduced = _reduced(errors, _BEND_MARGIN * self._bends[name])
        if self._is_float(name):
            return reduced
        # An index that rounding can change may change to any other.
        return np.where(self._bends[name] > 0, 0, reduced)

    def _truth_plus(self, errors: Arrays) -> Arrays:
        tensors = {}
        for name, error in errors.items():
            dtype = np.float64 if self._is_float(name) else self._expected.truth[name].dtype
            tensors[name] = np.asarray(self._truth[name] + error, dtype)
        return tensors


def _reduced(errors: Array, slack: Array) -> Array:
    """Each error brought closer to zero by its slack."""
    return np.asarray(errors - np.clip(errors, -slack, slack))
