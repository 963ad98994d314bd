"""The check of a compressor, on drawn gradients that take the place of the model's own."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pytest_dlbench import compressors
from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import values
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.ranks.compressor_invariants import CompressorInvariants
from pytest_dlbench.checks.ranks.group import failing_together
from pytest_dlbench.checks.ranks.replicas import ReplicaComparison, checksums
from pytest_dlbench.checks.ranks.replicated_model import ReplicatedModel
from pytest_dlbench.checks.ranks.scheme_checker import SchemeChecker
from pytest_dlbench.communication import CompressedReplicas, Replicas
from pytest_dlbench.results.records import Check

# The same DDP with nothing compressed.
UNCOMPRESSED = compressors.Compressor()

# Enough for error feedback to come round several times.
_STEPS = 8
# With no reference, a small model gets more steps, until about this many elements have gone in.
_ELEMENTS_WITHOUT_REFERENCE = 300_000
_MOST_STEPS = 64
# A compressor and its reference differ only by fp32's rounding, with error feedback carrying it on.
# The value is empirical.
_TOLERANCE = 1e-4
# Two of fp16's epsilons for each rank. Their errors add as a square root.
_FP16_TOLERANCE = 2e-3
# An element is on a tie if a change of two fp32 epsilons in the input moves it by this much.
_TIE_NUDGE = 2e-7
_TIE_JUMP = 1e-3


class CompressorChecker(Checker):
    """Checks DDP around the model with nothing compressed, and then the compressor alone.

    Its record adds to `model_check`, which is that of the plain model's step.
    """

    def __init__(
        self, model: ReplicatedModel, compressor: compressors.Compressor, model_check: Check | None
    ) -> None:
        case = model.step.case
        self._model = model
        self._ranks = model.ranks
        self._compressor = compressor
        self._model_check = model_check
        self._reporter = FailureReporter(case.cell.precision, model.seed)
        self._shapes = [case.initial[name].shape for name in case.trainable]
        self._reference = _reference_of(compressor)
        # For each rank and tensor: what the reference has held back, under error feedback.
        self._held_back = [
            [np.zeros(shape, np.float32) for shape in self._shapes] for _ in range(self._ranks.size)
        ]
        self._excused_elements = 0
        sizes = {name: case.initial[name].size for name in case.trainable}
        self._invariants = CompressorInvariants(
            sizes,
            averages=not isinstance(compressor, compressors.Pair),
            keeps_scale=getattr(compressor, "keeps_scale", True),
        )
        self._steps = _STEPS
        if not self._reference:
            wanted = _ELEMENTS_WITHOUT_REFERENCE // sum(sizes.values())
            self._steps = max(_STEPS, min(wanted, _MOST_STEPS))

    def check(self) -> Check:
        earlier = SchemeChecker(self._model, UNCOMPRESSED, self._model_check).check()
        start = time.perf_counter()
        replicas = cast(CompressedReplicas, self._model.replicas(self._compressor))
        [batch] = self._model.batches([self._ranks.rank], 0)
        for number in range(1, self._steps + 1):
            got = replicas.exchanged(self._drawn(self._ranks.rank, number), batch)
            self._check_step(number, got)
        against = "a NumPy reference" if self._reference else "what any compressor owes"
        return replace(
            earlier,
            against=f"{earlier.against}; the compressor against {against}",
            seconds=earlier.seconds + time.perf_counter() - start,
        )

    def replicas_for_timing(self) -> Replicas:
        """New replicas, which `check_again` later compares."""
        replicas = self._model.replicas(self._compressor)
        self._timed = ReplicaComparison(self._model, self._compressor, replicas)
        return replicas

    def check_again(self) -> None:
        self._timed.require_in_step("after timing")

    def _drawn(self, rank: int, number: int) -> list[Array]:
        rng = values.generator(self._model.batch_seed(rank, number), "gradients")
        return [np.asarray(rng.standard_normal(shape, np.float32)) for shape in self._shapes]

    def _check_step(self, number: int, gradients: Sequence[Array]) -> None:
        sums = self._ranks.share(checksums(gradients), "comparing gradients")
        got = _flattened(gradients)
        drawn = [self._drawn(rank, number) for rank in range(self._ranks.size)]
        example = self._model.step.case.timed
        when = f"{self._compressor} on {self._ranks.size} ranks"
        with failing_together(self._ranks), self._reporter.comparing(example, when):
            if not np.isfinite(got).all():
                raise Fault(f"the gradient of step {number} is wrong", "not finite")
            if any(other != sums[0] for other in sums):
                detail = "so their replicas would drift apart"
                raise Fault(f"the ranks get different gradients in step {number}", detail)
            if self._reference:
                self._compare_with(self._reference, number, got, drawn)
            else:
                self._check_invariants(number, got, np.stack([_flattened(own) for own in drawn]))

    def _compare_with(
        self,
        reference: Callable[[Array], Array],
        number: int,
        got: Array,
        drawn: Sequence[Sequence[Array]],
    ) -> None:
        inputs = []
        outputs = []
        for own, held_back in zip(drawn, self._held_back, strict=True):
            given = [gradient + held for gradient, held in zip(own, held_back, strict=True)]
            kept = [np.asarray(reference(array.copy()), np.float32) for array in given]
            if getattr(self._compressor, "error_feedback", False):
                held_back[:] = [whole - part for whole, part in zip(given, kept, strict=True)]
            inputs += given
            outputs.append(_flattened(kept))
        truth = np.mean(outputs, axis=0)
        allowed = _TOLERANCE
        if isinstance(self._compressor, compressors.Fp16):
            allowed = _FP16_TOLERANCE * self._ranks.size**0.5
        if self._error(got, truth) > allowed:
            # A tie may be broken either way, and error feedback carries that into later steps.
            self._excused_elements += _STEPS * sum(tie_count(reference, one) for one in inputs)
        if (error := self._error(got, truth)) > allowed:
            raise Fault(f"the gradient of step {number} is wrong", beyond(error, allowed))

    def _error(self, got: Array, truth: Array) -> float:
        """The relative L2 error, without the worst elements where ties excuse some."""
        squares = np.sort((got - truth) ** 2)
        counted = squares[: max(squares.size - self._excused_elements, 0)]
        return math.sqrt(counted.sum()) / (float(np.linalg.norm(truth)) or 1.0)

    def _check_invariants(self, number: int, got: Array, drawn: Array) -> None:
        self._invariants.add(got, drawn)
        if number < self._steps:
            return
        self._invariants.finish()
        if not self._invariants.is_shown:
            why = "too little of the gradients comes through to tell the result from noise"
            self._reporter.give_up(why, "Use a larger model, or give a reference")


def _reference_of(compressor: compressors.Compressor) -> Callable[[Array], Array] | None:
    if isinstance(compressor, compressors.Fp16):
        return np.asarray
    return getattr(compressor, "reference", None)


def _flattened(arrays: Sequence[Array]) -> Array:
    return np.concatenate([array.reshape(-1) for array in arrays], dtype=float)


def tie_count(reference: Callable[[Array], Array], array: Array) -> int:
    """How many elements of its result jump when the input moves by a rounding."""
    nudge = _TIE_NUDGE * np.linspace(-1, 1, array.size).reshape(array.shape)
    above = np.asarray(reference(array * (1 + nudge)))
    below = np.asarray(reference(array * (1 - nudge)))
    return int(np.count_nonzero(np.abs(above - below) > _TIE_JUMP))
