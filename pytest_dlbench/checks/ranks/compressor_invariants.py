"""What any compressor owes, when there is no reference to say what it should give.

The ranks' gradients are drawn independently and evenly about zero. So a product with one of them
measures how much of it is in the result, and what chance alone would give is known.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.faults import Fault

# In standard deviations of a product by chance.
_SURELY = 6
_ANOTHER_SIZE = "If another size is meant, give keeps_scale=False."


@dataclass(frozen=True)
class _Fit:
    """Sums over a result and its target, for each parameter or for them all.

    A compressor keeps a part of its target, and then `product` is `own`, or it adds noise to all of
    it, and then `product` is `whole`.
    """

    product: Array
    own: Array
    whole: Array
    variance: Array

    def __add__(self, other: "_Fit") -> "_Fit":
        return _Fit(*map(np.add, vars(self).values(), vars(other).values()))

    @property
    def total(self) -> "_Fit":
        return _Fit(*(np.asarray(part.sum()) for part in vars(self).values()))

    def is_exactly_to_scale(self) -> bool:
        chance = _SURELY * np.sqrt(self.variance)
        kept = abs(self.product - self.own) < 0.2 * self.own
        return bool(kept or abs(self.product - self.whole) < 0.05 * self.whole + chance)

    def is_about_to_scale(self) -> bool:
        return bool(1 / 1.6 < self.product / min(self.own, self.whole) < 1.6)


class Likeness:
    """Takes each step's result. Raises `Fault`, there or at the end.

    Args:
        sizes: Each parameter's number of elements, by its name.
        averages: The compressor takes the mean itself, as a hook does.
    """

    def __init__(self, sizes: Mapping[str, int], averages: bool, keeps_scale: bool) -> None:
        self._names, self._sizes = list(sizes), np.array(list(sizes.values()))
        self._starts = [0, *accumulate(sizes.values())][:-1]
        self._averages, self._keeps_scale = averages, keeps_scale
        self._fits = [_Fit(*np.zeros((4, len(sizes))))] * 2
        self._owed: Array = np.zeros(1)
        self._says: Array = np.zeros(1)
        self._sent: Array = np.zeros(len(sizes))
        self._steps, self._lean, self._mass = 0, 0.0, 0.0

    def _each(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, dtype=float)

    def add(self, got: Array, drawn: Array) -> None:
        """`drawn` has a row for each rank."""
        mean, own = drawn.mean(0), self._each(got * got)
        # With error feedback, what is compressed is the mean and all that was held back.
        targets, self._owed = (mean, mean + self._owed), self._owed + mean - got
        fits = [
            _Fit(self._each(got * t), own, whole := self._each(t * t), own * whole / self._sizes)
            for t in targets
        ]
        self._fits = [before + now for before, now in zip(self._fits, fits, strict=True)]
        self._says, self._sent = self._says + drawn @ got, self._sent + self._each(got != 0)
        self._lean, self._mass = self._lean + got.sum(), self._mass + np.abs(got).sum()
        self._steps += 1
        _require_equal_say(drawn @ got, math.sqrt(own.sum()))
        _require_equal_say(self._says, self._chance)
        # At each step, since a fault with error feedback soon grows until nothing else shows.
        self._require_each_parameter()
        self._require_both_signs()
        self._require_scale(self._fits, "the gradient")
        if self._averages:
            self._require_scale(fits, f"the gradient of step {self._steps}")

    @property
    def _chance(self) -> float:
        return math.sqrt(self._fits[0].own.sum())

    @property
    def is_shown(self) -> bool:
        """Whether enough came through to tell the result from noise."""
        return bool(self._says.min() > 2 * _SURELY * self._chance)

    def finish(self) -> None:
        offered = self._sizes * self._steps
        rate = (self._sent / offered)[self._sent > 0].min(initial=1.0)
        self._blame((self._sent == 0) & (rate * offered > 25), "nothing of it ever comes out")

    def _blame(self, wrong: Array, detail: str) -> None:
        if wrong.any():
            name = self._names[int(wrong.argmax())]
            raise Fault(f"the gradient of {name} is wrong", detail, tensor=name)

    def _require_both_signs(self) -> None:
        if abs(self._lean) > max(0.6 * self._mass, _SURELY * self._chance):
            sign = "positive" if self._lean > 0 else "negative"
            raise Fault(f"the result is mostly {sign}", "the gradients are as often of either sign")

    def _require_each_parameter(self) -> None:
        """Or a large one that is right would hide a small one that is not."""
        plain, fed = self._fits
        due = [np.minimum(fit.own, fit.whole) for fit in self._fits]
        if not self._keeps_scale:
            due = [
                d * max(fit.product.sum(), 0) / (d.sum() or 1)
                for d, fit in zip(due, self._fits, strict=True)
            ]
        chance = np.sqrt(plain.variance)
        self._blame(plain.product < -_SURELY * chance, "it comes out negated")
        low = (plain.product < due[0] / 4) & (fed.product < due[1] / 4)
        sure = (plain.product + 5 * chance < 0.6 * due[0]) & (self._sent >= 30)
        self._blame(low & sure, "what comes out is unlike what went in")

    def _require_scale(self, fits: Sequence[_Fit], what: str) -> None:
        totals = [each.total for each in fits]
        fit, right = (
            totals[0],
            _Fit.is_exactly_to_scale if self._averages else _Fit.is_about_to_scale,
        )
        # What has no relation to the mean has no size to speak of.
        related = fit.product > 2 * _SURELY * np.sqrt(fit.variance)
        if not (self._keeps_scale and related) or any(map(right, totals)):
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
        detail = f"it is about {fit.own / fit.product:.2g} times the size of the mean"
        raise Fault(f"{what} is wrong", detail, advice=f"{advice} {_ANOTHER_SIZE}")


def _require_equal_say(says: Array, chance: float) -> None:
    if np.ptp(says) > 0.3 * abs(says.mean()) + _SURELY * math.sqrt(2) * chance:
        shares = ", ".join(f"{max(say, 0) / np.abs(says).sum():.0%}" for say in says)
        detail = f"the ranks' shares in the result are {shares}"
        raise Fault(f"rank {says.argmin()}'s gradient is dropped or slighted", detail)
