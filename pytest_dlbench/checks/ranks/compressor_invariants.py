"""What any compressor has to do, when there is no reference to say what it should give.

The ranks' gradients are drawn independently and evenly about zero. So a product with one of them
measures how much of it is in the result, and what chance alone would give is known.

The shares below are empirical. tests/checks/test_compressor_invariants.py has the published
compressors that have to pass them, and the faults that must not.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.faults import Fault

# Beyond this many standard deviations, a product is not chance: that happens once in 10**9.
_SURELY = 6
# A hook's product may be this far from that of a kept part, or from that of the whole mean.
_KEPT_PART_TOLERANCE = 0.2
_WHOLE_TOLERANCE = 0.05
# A pair's result is averaged after each rank's has been compressed, so its scale is less sure.
# This is still well short of the factor of two that one forgotten scaling gives.
_PAIR_SCALE_FACTOR = 1.6
# The most that the ranks' shares in the result may differ by, beyond chance.
_RANK_SHARE_TOLERANCE = 0.3
# The most of the result's mass that may lean to one sign.
_MOST_LEAN = 0.6
# A parameter's result is unlike its gradient below this share of the product that is due...
_UNLIKE_SHARE = 0.25
# ...once enough elements came out, and the product is short of a larger share beyond doubt.
_LEAST_ELEMENTS_SENT = 30
_SURE_SHARE = 0.6
_SURE_DEVIATIONS = 5
# A parameter that sent nothing is wrong if the sparsest other one's rate would send this many.
_EXPECTED_ELEMENTS = 25

_ANOTHER_SIZE = "If another size is meant, give keeps_scale=False."


@dataclass(frozen=True)
class _Sums:
    """Sums over a result and its target, for each parameter or for them all.

    A compressor keeps a part of its target, and then `product` equals `result_squares`. Or it adds
    noise to all of it, and then `product` equals `target_squares`. `variance` is the product's, if
    the two have nothing to do with each other.
    """

    product: Array
    result_squares: Array
    target_squares: Array
    variance: Array

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*map(np.add, vars(self).values(), vars(other).values()))

    @property
    def total(self) -> "_Sums":
        return _Sums(*(np.asarray(part.sum()) for part in vars(self).values()))

    @property
    def due(self) -> Array:
        """The least product that a compressor of either kind gives."""
        return np.minimum(self.result_squares, self.target_squares)

    def is_exactly_to_scale(self) -> bool:
        if abs(self.product - self.result_squares) < _KEPT_PART_TOLERANCE * self.result_squares:
            return True
        allowed = _WHOLE_TOLERANCE * self.target_squares + _SURELY * np.sqrt(self.variance)
        return bool(abs(self.product - self.target_squares) < allowed)

    def is_about_to_scale(self) -> bool:
        return bool(1 / _PAIR_SCALE_FACTOR < self.product / self.due < _PAIR_SCALE_FACTOR)


class CompressorInvariants:
    """Takes each step's result. Raises `Fault`, there or at the end.

    `sizes` has each parameter's number of elements. With `averages`, the compressor takes the mean
    itself, as a hook does.
    """

    def __init__(self, sizes: Mapping[str, int], averages: bool, keeps_scale: bool) -> None:
        self._names = list(sizes)
        self._sizes = np.array(list(sizes.values()))
        self._starts = [0, *accumulate(sizes.values())][:-1]
        self._averages = averages
        self._keeps_scale = keeps_scale
        # Against the mean gradient, and against what error feedback would compress instead.
        self._plain = _Sums(*np.zeros((4, len(sizes))))
        self._with_feedback = self._plain
        self._held_back: Array = np.zeros(1)
        self._rank_products: Array = np.zeros(1)
        self._elements_sent: Array = np.zeros(len(sizes))
        self._steps = 0
        self._signed_sum = 0.0
        self._absolute_sum = 0.0

    def add(self, got: Array, drawn: Array) -> None:
        """`drawn` has a row for each rank."""
        mean = drawn.mean(0)
        plain = self._sums(got, mean)
        with_feedback = self._sums(got, mean + self._held_back)
        rank_products = drawn @ got
        self._held_back = self._held_back + mean - got
        self._plain += plain
        self._with_feedback += with_feedback
        self._rank_products = self._rank_products + rank_products
        self._elements_sent = self._elements_sent + self._by_parameter(got != 0)
        self._signed_sum += got.sum()
        self._absolute_sum += np.abs(got).sum()
        self._steps += 1
        _require_equal_shares(rank_products, math.sqrt(plain.result_squares.sum()))
        _require_equal_shares(self._rank_products, self._chance)
        # At each step, since a fault with error feedback soon grows until nothing else shows.
        self._require_each_parameter()
        self._require_both_signs()
        self._require_scale([self._plain, self._with_feedback], "the gradient")
        if self._averages:
            self._require_scale([plain, with_feedback], f"the gradient of step {self._steps}")

    def finish(self) -> None:
        offered = self._sizes * self._steps
        sent = self._elements_sent
        lowest_rate = (sent / offered)[sent > 0].min(initial=1.0)
        silent = (sent == 0) & (lowest_rate * offered > _EXPECTED_ELEMENTS)
        self._fail_if_any(silent, "nothing of it ever comes out")

    @property
    def is_shown(self) -> bool:
        """Whether enough came through to tell the result from noise."""
        return bool(self._rank_products.min() > 2 * _SURELY * self._chance)

    @property
    def _chance(self) -> float:
        """The standard deviation of the results' product with unrelated gradients."""
        return math.sqrt(self._plain.result_squares.sum())

    def _by_parameter(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, dtype=float)

    def _sums(self, got: Array, target: Array) -> _Sums:
        result_squares = self._by_parameter(got * got)
        target_squares = self._by_parameter(target * target)
        variance = result_squares * target_squares / self._sizes
        return _Sums(self._by_parameter(got * target), result_squares, target_squares, variance)

    def _fail_if_any(self, wrong: Array, detail: str) -> None:
        if wrong.any():
            name = self._names[int(wrong.argmax())]
            raise Fault(f"the gradient of {name} is wrong", detail, tensor=name)

    def _require_both_signs(self) -> None:
        if abs(self._signed_sum) > max(_MOST_LEAN * self._absolute_sum, _SURELY * self._chance):
            sign = "positive" if self._signed_sum > 0 else "negative"
            raise Fault(f"the result is mostly {sign}", "the gradients are as often of either sign")

    def _due(self, sums: _Sums) -> Array:
        """For a compressor with a scale of its own, in proportion to all the parameters'."""
        if self._keeps_scale:
            return sums.due
        return np.asarray(sums.due * max(sums.product.sum(), 0) / (sums.due.sum() or 1))

    def _require_each_parameter(self) -> None:
        """Or a large one that is right would hide a small one that is not."""
        product = self._plain.product
        due = self._due(self._plain)
        chance = np.sqrt(self._plain.variance)
        self._fail_if_any(product < -_SURELY * chance, "it comes out negated")
        is_low = product < due * _UNLIKE_SHARE
        is_low &= self._with_feedback.product < self._due(self._with_feedback) * _UNLIKE_SHARE
        is_sure = product + _SURE_DEVIATIONS * chance < _SURE_SHARE * due
        is_sure &= self._elements_sent >= _LEAST_ELEMENTS_SENT
        self._fail_if_any(is_low & is_sure, "what comes out is unlike what went in")

    def _require_scale(self, candidates: Sequence[_Sums], what: str) -> None:
        """The output must be on the scale of the averaged gradient, with error feedback or not.

        This catches a hook that forgets to divide by the number of ranks.
        """
        totals = [sums.total for sums in candidates]
        plain = totals[0]
        # What has no relation to the mean has no size to speak of.
        is_related = plain.product > 2 * _SURELY * np.sqrt(plain.variance)
        if not (self._keeps_scale and is_related):
            return
        is_to_scale = _Sums.is_exactly_to_scale if self._averages else _Sums.is_about_to_scale
        if any(map(is_to_scale, totals)):
            return
        if not self._averages:
            advice = "decompress has to undo any scaling."
        elif self._steps == 1:
            advice = "A DDP hook has to divide by the number of ranks itself, and once."
        else:
            advice = (
                "Its first step passed, so look at its state too: the sign of any error feedback, "
                "and that it is kept by parameter, since DDP reorders its buckets after one step."
            )
        factor = plain.result_squares / plain.product
        detail = f"it is about {factor:.2g} times the size of the mean"
        raise Fault(f"{what} is wrong", detail, advice=f"{advice} {_ANOTHER_SIZE}")


def _require_equal_shares(products: Array, chance: float) -> None:
    """`products` has the result's product with each rank's gradient."""
    # The difference of two products has sqrt(2) times the deviation of one.
    allowed = _RANK_SHARE_TOLERANCE * abs(products.mean()) + _SURELY * math.sqrt(2) * chance
    if np.ptp(products) > allowed:
        total = np.abs(products).sum()
        shares = ", ".join(f"{max(product, 0) / total:.0%}" for product in products)
        detail = f"the ranks' shares in the result are {shares}"
        raise Fault(f"rank {products.argmin()}'s gradient is dropped or slighted", detail)
