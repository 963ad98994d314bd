"""A scheme's replicas as something that the training loop can train."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.ranks.team import Team
from pytest_dlbench.checks.ranks.scheme import SchemeCheck
from pytest_dlbench.communication import CompressedReplicas, ExchangeReading
from pytest_dlbench.compressors import Compressor
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.results.records import Epoch, Training, from_json, to_json
from pytest_dlbench.schemes import ParameterServerStrategy, Scheme


def train(
    team: Team, scheme: Scheme, readings: list[ExchangeReading], progress: Callable[[str], None]
) -> Training:
    """Each worker takes its own part of every batch. A compressor's steps go into `readings`."""
    if isinstance(scheme, ParameterServerStrategy):
        raise CannotRun("ParameterServerStrategy is timed, and does not train on data here")
    loop, workers = team.fit.loop(team.step, progress), scheme.workers(team.ranks.size)
    each = loop.batch * max(workers // team.ranks.size, 1)
    start = max(team.ranks.rank - scheme.servers, 0) * each
    with ExitStack() as meters:
        learner = _Learner(team, scheme, loop.learner, meters)
        shared = replace(loop, learner=learner, workers=workers, portion=slice(start, start + each))
        training = shared.run()
    readings += [reading for run in learner.readings for reading in run]
    return training


class _Learner:
    """`plain` prepares batches, and tests with a replica's weights."""

    def __init__(self, team: Team, scheme: Scheme, plain: Any, meters: ExitStack) -> None:
        self._team, self._scheme, self._plain, self._meters = team, scheme, plain, meters
        self.readings: list[list[ExchangeReading]] = []

    def restart(self, seed: int) -> None:
        self._meters.close()
        self._replicas = self._team.replicas(self._scheme, seed)
        self._check = SchemeCheck(self._team, self._scheme, self._replicas)
        self._check.require_equal("at the start")
        if (adapter := self._team.step.case.adapter).seeds_cheaply:
            adapter.seed(seed * self._team.ranks.size + self._team.ranks.rank)
        if isinstance(self._scheme, Compressor):
            self.readings.append(
                self._meters.enter_context(
                    cast(CompressedReplicas, self._replicas).metered(timed=False)
                )
            )

    def begin_epoch(self) -> None:
        self._team.ranks.share(None, "the start of an epoch")

    def stage(self, x: Array, y: Array) -> Any:
        count = len(self._replicas.numbers)
        staged = map(self._plain.stage, np.split(x, count), np.split(y, count))
        return [(inputs, *labels.values()) for labels, inputs in staged]

    def step(self, staged: Any) -> float:
        loss = self._replicas.step(staged)
        return 0.0 if loss is None else float(self._team.step.case.adapter.to_numpy(loss))

    def tester(self) -> Callable[[Array], Array]:
        [variables, *_] = self._check.require_equal("after an epoch")
        logits: Callable[[Array], Array] = self._plain.tester(self._team.named(variables))
        return logits

    def agreed(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        """The slowest rank's time, the workers' mean loss, and the first rank's accuracy."""
        every = self._team.ranks.share([to_json(epoch), losses], "the end of an epoch")
        epochs, workers = [from_json(Epoch, own) for own, _ in every], every[self._scheme.servers :]
        slowest = max(epochs, key=lambda own: own.seconds)
        loss = statistics.fmean(own["loss"] for own, _ in workers)
        whole = replace(epochs[0], seconds=slowest.seconds, waiting=slowest.waiting, loss=loss)
        return whole, np.mean([own for _, own in workers], axis=0).tolist()
