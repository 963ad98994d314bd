"""The indices that a top-k, a sort or an argmax returns, where several choices are right.

Code often ranks weights, such as a softmax's or a sigmoid's, and not the scores themselves. Scores
that differ can give equal weights, by rounding, saturation or underflow. No small step in the
inputs shows such a tie, so the search for kinks cannot.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tolerance import is_float

# Two weights that round to one number are at most an epsilon apart, and each may have been
# rounded once before.
_TIE_EPSILONS = 2
# Scores further apart than this many epsilons of the largest are in their order for any correct
# code. It is twice as far as the search for kinks moves them, one up and one down.
_DISTINCT_EPSILONS = 16
# A weight is a probability, which some routers multiply by up to this much.
_LARGEST_WEIGHT = 16
# So many indices rank an input by chance at most once in 65,536 times.
_NO_CHANCE = 16


def with_ties_resolved(expected: Expectation, got: Arrays) -> Arrays:
    """The kernel's tensors, with the truth's index wherever its own is as good.

    Raises `Fault` for indices that no way of breaking ties would give.
    """
    resolved = dict(got)
    for name in got.keys() & expected.outcome.outputs.keys():
        array = got[name]
        truth = expected.truth[name]
        are_indices = array.dtype.kind in "iu" and truth.dtype.kind in "iu"
        if are_indices and not np.array_equal(array, truth):
            resolved[name] = np.where(_equally_good(expected, name, array), truth, array)
    return resolved


def _equally_good(expected: Expectation, name: str, array: Array) -> Array:
    truth = expected.truth[name]
    outputs = (expected.truth[other] for other in expected.outcome.outputs)
    weights = [one for one in outputs if is_float(one) and one.shape == truth.shape]
    rankings = list(_rankings(expected, truth))
    if not rankings:
        return _beside_tied_weights(expected, array, truth, weights)
    valid = [ranking for ranking in rankings if not ranking.rules_out(array).any()]
    if not valid:
        raise Fault(
            f"{name} is wrong",
            f"{rankings[0].rules_out(array).sum()} of {array.size} elements differ, "
            "and no way of breaking ties gives them",
            tensor=name,
            evidence=lambda: (array, truth),
            doubtful=not _is_surely_a_ranking(expected, rankings[0]),
        )
    ranking = valid[0]
    is_tied = np.asarray(ranking.scores_at(array) == ranking.scores_at(truth))
    if any(np.array_equal(one, ranking.scores_at(truth)) for one in weights):
        # The scores themselves are returned, so they are what is ranked.
        return is_tied
    narrow = expected.reference_at_precision.get(name, truth)
    if not (ranking.is_exact and np.array_equal(narrow, truth)):
        return ranking.ties(array, saturates=True)  # The reference ranks weights itself.
    # Weights are picked from the top. With none returned, a tie among large scores is an overflow,
    # and standard values have to be in their exact order.
    returns_weights = any(0 <= one.min() <= one.max() <= _LARGEST_WEIGHT for one in weights)
    if ranking.sign > 0 and (returns_weights or expected.is_extreme):
        return ranking.ties(array, saturates=returns_weights)
    return is_tied


def _is_surely_a_ranking(expected: Expectation, ranking: "_Ranking") -> bool:
    """A few indices can look like one by chance, and half precision ties what only nearly is."""
    is_sharp = expected.precision == "fp32" and not expected.case.tolerance
    return is_sharp and ranking.is_exact and ranking.truth.size >= _NO_CHANCE


@dataclass(frozen=True)
class _Ranking:
    """An input whose best elements along one axis are the ones that the truth's indices name.

    Attributes:
        scores: The input with that axis last, and with the best element as the greatest.
        best: The scores in the order of the indices, as exact arithmetic ranks them.
    """

    scores: Array
    best: Array
    axis: int
    sign: int
    shape: Shape
    precision: str
    truth: Array

    @property
    def is_exact(self) -> bool:
        return np.array_equal(self._chosen(self.truth), self.best)

    def scores_at(self, indices: Array) -> Array:
        return self._like_indices(self.sign * self._chosen(indices))

    def ties(self, indices: Array, saturates: bool) -> Array:
        """Where the chosen score has the best one's weight, in a softmax or a sigmoid."""
        number = FORMATS[self.precision]
        # The weights are those of the input as it is, whichever end of it is picked.
        scores = self.sign * self.scores
        total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        pair = self.sign * np.stack([self._chosen(indices), self.best])

        def are_equal(weights: Array) -> Array:
            rounding = _TIE_EPSILONS * number.epsilon * weights.max(axis=0) + number.smallest
            return np.asarray(np.abs(weights[0] - weights[1]) <= rounding)

        tied = are_equal(np.exp(pair - total))
        if saturates:
            tied |= are_equal(np.exp(-np.logaddexp(0, -pair)))
        return self._like_indices(tied)

    def rules_out(self, indices: Array) -> Array:
        """Which indices are out of range, repeated, or name a score that is plainly another."""
        rows = self._in_rows(indices)
        invalid = (rows < 0) | (rows >= self.scores.shape[-1]) | _repeats(rows)
        reach = np.abs(self.scores).max(axis=-1, keepdims=True)
        near = _DISTINCT_EPSILONS * FORMATS[self.precision].epsilon * reach
        is_far = self._like_indices(np.abs(self._chosen(indices) - self.best) > near)
        return np.asarray(self._like_indices(invalid) | (is_far & ~self.ties(indices, True)))

    def _chosen(self, indices: Array) -> Array:
        rows = np.clip(self._in_rows(indices), 0, self.scores.shape[-1] - 1)
        return np.take_along_axis(self.scores, rows, axis=-1)

    def _in_rows(self, indices: Array) -> Array:
        return np.moveaxis(indices.reshape(self.shape), self.axis, -1).astype(np.int64)

    def _like_indices(self, rows: Array) -> Array:
        return np.moveaxis(rows, -1, self.axis).reshape(self.truth.shape)


def _rankings(expected: Expectation, truth: Array) -> Iterator[_Ranking]:
    """Every way in which the truth's indices rank one of the inputs."""
    for array in expected.values.values():
        if not (is_float(array) and array.size and np.isfinite(array).all()):
            continue
        for axis, shape in _axes(array.shape, truth.shape):
            for sign in (1, -1):
                scores = sign * np.moveaxis(array, axis, -1).astype(np.float64)
                best = -np.sort(-scores, axis=-1)[..., : shape[axis]]
                ranking = _Ranking(scores, best, axis, sign, shape, "fp64", truth)
                if not ranking.rules_out(truth).any():
                    yield _Ranking(scores, best, axis, sign, shape, expected.precision, truth)


def _axes(scores: Shape, indices: Shape) -> Iterator[tuple[int, Shape]]:
    """The axes that the indices could run along, each with their shape if that axis is kept."""
    for axis, length in enumerate(scores):
        others = (*scores[:axis], *scores[axis + 1 :])
        if indices == others:
            yield axis, (*scores[:axis], 1, *scores[axis + 1 :])
        elif len(indices) == len(scores):
            fits = (*indices[:axis], *indices[axis + 1 :]) == others
            if fits and indices[axis] <= length:
                yield axis, indices


def _repeats(rows: Array) -> Array:
    """Which indices have come before in their row."""
    order = np.argsort(rows, axis=-1, kind="stable")
    ordered = np.take_along_axis(rows, order, axis=-1)
    again = np.zeros(rows.shape, bool)
    np.put_along_axis(again, order[..., 1:], ordered[..., 1:] == ordered[..., :-1], axis=-1)
    return again


def _beside_tied_weights(
    expected: Expectation, array: Array, truth: Array, weights: list[Array]
) -> Array:
    """Where the scores are computed inside, the weights that are returned show the ties.

    An index may then be any that is new to its row. The weights are compared in their own right.
    """
    tied = np.zeros(truth.shape, bool)
    if not truth.ndim or _repeats(truth).any():
        return tied
    number = FORMATS[expected.precision]
    for one in weights:
        steps = np.diff(one, axis=-1)
        if truth.ndim > 1 and ((steps <= 0).all() or (steps >= 0).all()):
            equal = np.abs(steps) <= _TIE_EPSILONS * number.epsilon * np.abs(one[..., 1:])
            tied[..., 1:] |= equal
            tied[..., :-1] |= equal
            tied |= np.abs(one) <= number.smallest
    longest = max(max(values.shape, default=1) for values in expected.values.values())
    in_range = (array >= 0) & (array < max(longest, truth.max() + 1))
    return np.asarray(tied & in_range & ~_repeats(array).any(axis=-1, keepdims=True))
