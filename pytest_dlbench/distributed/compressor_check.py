"""A compressor, on drawn gradients that take the place of the model's own.

It loses something by design, so unless it has a reference, what is checked is what any compressor
owes: the same result on every rank, an equal say for each rank, and the size of a mean.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pytest_dlbench import compressors
from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.communication import Compressing
from pytest_dlbench.distributed.lockstep import agree
from pytest_dlbench.distributed.scheme_check import digest
from pytest_dlbench.distributed.team import Team

_STEPS = 8
# In standard deviations of a correlation by chance.
_SURELY = 6
_EXACT, _FP16 = 1e-4, 2e-3


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1) for array in arrays], dtype=float)


class CompressorCheck:
    def __init__(self, team: Team, compressor: compressors.Compressor) -> None:
        self._team, self._compressor, self._count = team, compressor, team.ranks.size
        case = team.step.case
        self._shapes = [case.initial[name].shape for name in case.trainable]
        self._owed: Array | float = 0.0
        self._lost = [[np.zeros(s, np.float32) for s in self._shapes] for _ in range(self._count)]
        self._says, self._chance = np.zeros(self._count), 0.0
        self._excused = 0

    @property
    def against(self) -> str:
        return "a NumPy reference" if self._reference else "what any compressor owes"

    @property
    def _reference(self) -> Callable[[Array], Array] | None:
        if isinstance(self._compressor, compressors.Fp16):
            return np.asarray
        return getattr(self._compressor, "reference", None)

    def _drawn(self, rank: int, turn: int) -> list[Array]:
        rng = values.generator(self._team.batch_seed(rank, turn), "gradients")
        return [np.asarray(rng.standard_normal(shape, np.float32)) for shape in self._shapes]

    def verify(self, replicas: Compressing) -> None:
        ranks = self._team.ranks
        [batch] = self._team.batches([ranks.rank], 0)
        for turn in range(1, _STEPS + 1):
            got = replicas.exchanged(self._drawn(ranks.rank, turn), batch)
            sums = ranks.share(digest(got), "comparing gradients")
            agree(ranks, partial(self._judge, turn, _flat(got), sums))

    def _judge(self, turn: int, got: Array, sums: Sequence[object]) -> None:
        team, drawn = self._team, [self._drawn(rank, turn) for rank in range(self._count)]
        try:
            if not np.isfinite(got).all():
                raise Fault(f"the gradient of step {turn} is wrong", "not finite")
            if any(other != sums[0] for other in sums):
                detail = "so their replicas would drift apart"
                raise Fault(f"the ranks get different gradients in step {turn}", detail)
            if self._reference:
                self._against_reference(turn, got, drawn)
            else:
                self._as_any(turn, got, np.stack([_flat(own) for own in drawn]))
        except Fault as fault:
            case, when = team.step.case, f"{self._compressor} on {self._count} ranks"
            raise failed(fault, case.timed, case.cell.precision, team.seed, when) from None

    def _against_reference(self, turn: int, got: Array, drawn: Sequence[Sequence[Array]]) -> None:
        reference, kept, inputs = self._reference, [], []
        assert reference is not None
        for own, lost in zip(drawn, self._lost, strict=True):
            inputs += (
                given := [gradient + error for gradient, error in zip(own, lost, strict=True)]
            )
            kept.append([np.asarray(reference(array.copy()), np.float32) for array in given])
            if getattr(self._compressor, "error_feedback", False):
                lost[:] = [a - b for a, b in zip(given, kept[-1], strict=True)]
        truth = sum(map(_flat, kept)) / self._count
        allowed = _FP16 * self._count**0.5 if reference is np.asarray else _EXACT
        squares, size = np.sort((got - truth) ** 2), float(np.linalg.norm(truth)) or 1.0

        def error() -> float:
            return math.sqrt(squares[: max(squares.size - self._excused, 0)].sum()) / size

        if error() > allowed:
            # A tie may be broken either way, and error feedback carries that into later steps.
            self._excused += _STEPS * sum(_on_an_edge(reference, array) for array in inputs)
        if error() > allowed:
            raise Fault(f"the gradient of step {turn} is wrong", beyond(error(), allowed))

    def _as_any(self, turn: int, got: Array, drawn: Array) -> None:
        """The gradients are independent, so each rank's say is its product with the result."""
        size = float(np.linalg.norm(got))
        says = drawn @ got
        self._says, self._chance = self._says + says, math.hypot(self._chance, size)
        for found, chance in (says, size), (self._says, self._chance):
            if np.ptp(found) > 0.3 * abs(found.mean()) + _SURELY * math.sqrt(2) * chance:
                shares = ", ".join(f"{max(say, 0) / np.abs(found).sum():.0%}" for say in found)
                detail = f"the ranks' shares in the result are {shares}"
                raise Fault(f"rank {found.argmin()}'s gradient is dropped or slighted", detail)
        if turn == _STEPS and self._says.min() < 2 * _SURELY * self._chance + 1e-30:
            why = "what the compressor gives has hardly anything to do with the gradients"
            raise cannot_vouch(why, "Mend it, or use a larger model", self._team.seed)
        mean = drawn.mean(0)
        with_feedback, self._owed = mean + self._owed, self._owed + mean - got
        # A pair's mean is taken for it, and its own scale is its own affair.
        is_pair = isinstance(self._compressor, compressors.Pair)
        asked = size and not is_pair and getattr(self._compressor, "keeps_scale", True)
        if asked and not any(_is_to_scale(got, target) for target in (mean, with_feedback)):
            times = size**2 / (float(got @ mean) or 1e-30)
            raise Fault(
                f"the gradient of step {turn} is wrong",
                f"it is about {times:.2g} times the size of the mean",
                advice="A DDP hook has to divide by the number of ranks itself. If another "
                "size is meant, give keeps_scale=False.",
            )


def _on_an_edge(reference: Callable[[Array], Array], array: Array) -> int:
    """How many elements of its result jump when the input moves by a rounding."""
    nudge = 2e-7 * np.linspace(-1, 1, array.size).reshape(array.shape)
    above, below = (np.asarray(reference(array * (1 + sign * nudge))) for sign in (1, -1))
    return int(np.count_nonzero(np.abs(above - below) > 1e-3))


def _is_to_scale(got: Array, target: Array) -> bool:
    """Either it keeps a part of the target as it is, or it is the target plus noise."""
    product, own, whole = float(got @ target), float(got @ got), float(target @ target)
    chance = _SURELY * math.sqrt(own / whole / got.size)
    return abs(product / own - 1) < 0.2 or abs(product / whole - 1) < 0.05 + min(chance, 0.2)
