"""Whether the replicas of a model are still equal and finite."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.ranks.replicated_model import ReplicatedModel, Variables
from pytest_dlbench.communication import Replicas, name_ranks
from pytest_dlbench.schemes import Scheme

_START_ALIKE = "Seed every rank alike before the model is made, or broadcast rank 0's weights."


def checksums(arrays: Sequence[Array]) -> list[int]:
    return [zlib.crc32(np.ascontiguousarray(array).data) for array in arrays]


@dataclass(frozen=True)
class ReplicaComparison:
    """Compares one scheme's replicas across all ranks, so all raise `CheckFailed` or none does."""

    model: ReplicatedModel
    scheme: Scheme
    replicas: Replicas

    def require_equal_start(self) -> list[Variables]:
        """Returns this process's variables. Under any scheme, replicas have to start alike."""
        return self._require("at the start", must_be_equal=True, advice=_START_ALIKE)

    def require_in_step(self, when: str) -> list[Variables]:
        """Returns this process's variables. Only a synchronous scheme keeps its replicas equal."""
        return self._require(when, must_be_equal=self.scheme.synchronous)

    def of_every_replica(self, own: Sequence[Any], label: str) -> list[Any]:
        """`own` has a value for each of this process's replicas."""
        return [value for values in self.model.ranks.share(own, label) for value in values]

    @property
    def reporter(self) -> FailureReporter:
        return FailureReporter(self.model.step.case.cell.precision, self.model.seed)

    def fail(self, fault: Fault) -> NoReturn:
        when = f"{self.scheme} on {self.model.ranks.size} ranks"
        self.reporter.fail(fault, self.model.step.case.timed, when)

    def _require(self, when: str, must_be_equal: bool, advice: str = "") -> list[Variables]:
        held = self.replicas.variables()
        own = [
            (checksums(weights), all(np.isfinite(array).all() for array in weights))
            for weights, _ in held
        ]
        sums, finite = zip(*self.of_every_replica(own, "comparing replicas"), strict=True)
        if not all(finite):
            detail = "the exchange gave a NaN, or the learning rate is too high"
            self.fail(Fault(f"the weights are not finite {when}", detail))
        if not must_be_equal:
            return held
        for index, name in enumerate(self.model.step.case.trainable):
            differing = [rank for rank, own in enumerate(sums) if own[index] != sums[0][index]]
            if differing:
                claim = f"the replicas are not equal {when}"
                detail = f"{name} on {name_ranks(differing)} differs from rank 0's"
                self.fail(Fault(claim, detail, tensor=name, advice=advice))
        return held
