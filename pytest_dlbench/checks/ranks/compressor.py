"""A compressor, on drawn gradients that take the place of the model's own."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pytest_dlbench import compressors
from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.ranks.team import Team
from pytest_dlbench.benchmark.ranks.timer import agree
from pytest_dlbench.checks import values
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.ranks.compressor_invariants import Likeness
from pytest_dlbench.checks.ranks.scheme import digest
from pytest_dlbench.communication import CompressedReplicas

_STEPS = 8
# With no reference, a small model gets more steps, until about this many elements have gone in.
_ELEMENTS, _MOST_STEPS = 300_000, 64
_EXACT, _FP16 = 1e-4, 2e-3


def _flat(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1) for array in arrays], dtype=float)


class CompressorCheck:
    def __init__(self, team: Team, compressor: compressors.Compressor) -> None:
        self._team, self._compressor, self._count = team, compressor, team.ranks.size
        case = team.step.case
        self._shapes = [case.initial[name].shape for name in case.trainable]
        self._lost = [[np.zeros(s, np.float32) for s in self._shapes] for _ in range(self._count)]
        self._excused = 0
        sizes = {name: case.initial[name].size for name in case.trainable}
        averages = not isinstance(compressor, compressors.Pair)
        self._likeness = Likeness(sizes, averages, getattr(compressor, "keeps_scale", True))
        more = 0 if self._reference else min(_ELEMENTS // sum(sizes.values()), _MOST_STEPS)
        self._steps = max(_STEPS, more)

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

    def verify(self, replicas: CompressedReplicas) -> None:
        ranks = self._team.ranks
        [batch] = self._team.batches([ranks.rank], 0)
        for turn in range(1, self._steps + 1):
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
        self._likeness.add(got, drawn)
        if turn < self._steps:
            return
        self._likeness.finish()
        if not self._likeness.is_shown:
            why = "too little of the gradients comes through to tell the result from noise"
            raise cannot_vouch(why, "Use a larger model, or give a reference", self._team.seed)


def _on_an_edge(reference: Callable[[Array], Array], array: Array) -> int:
    """How many elements of its result jump when the input moves by a rounding."""
    nudge = 2e-7 * np.linspace(-1, 1, array.size).reshape(array.shape)
    above, below = (np.asarray(reference(array * (1 + sign * nudge))) for sign in (1, -1))
    return int(np.count_nonzero(np.abs(above - below) > 1e-3))
