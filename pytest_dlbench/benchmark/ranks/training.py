"""Trains a scheme's replicas on data."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, cast

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.training.learner import StepLearner
from pytest_dlbench.benchmark.training.setup import TrainingSetup
from pytest_dlbench.checks import ReplicaComparison, ReplicatedModel
from pytest_dlbench.communication import CompressedReplicas, ExchangeReading
from pytest_dlbench.compressors import Compressor
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.results.records import Epoch, Training, from_json, to_json
from pytest_dlbench.schemes import ParameterServerStrategy, Scheme


def train_replicas(
    model: ReplicatedModel,
    setup: TrainingSetup,
    scheme: Scheme,
    readings: list[ExchangeReading],
    progress: Callable[[str], None],
) -> Training:
    """Each worker takes its own part of every batch. A compressor's steps go into `readings`."""
    if isinstance(scheme, ParameterServerStrategy):
        raise CannotRun("ParameterServerStrategy is timed, and does not train on data here")
    loop = setup.loop(model.step, progress)
    workers = scheme.workers(model.ranks.size)
    rows = loop.batch * max(workers // model.ranks.size, 1)
    start = max(model.ranks.rank - scheme.servers, 0) * rows
    with ExitStack() as meters:
        learner = _ReplicaLearner(model, scheme, cast(StepLearner, loop.learner), meters)
        loop = replace(loop, learner=learner, workers=workers, portion=slice(start, start + rows))
        training = loop.run()
    for of_one_seed in learner.readings:
        readings += of_one_seed
    return training


class _ReplicaLearner:
    """A scheme's replicas as a `Learner`. `plain` prepares their batches, and tests them."""

    def __init__(
        self, model: ReplicatedModel, scheme: Scheme, plain: StepLearner, meters: ExitStack
    ) -> None:
        self._model = model
        self._ranks = model.ranks
        self._adapter = model.step.case.adapter
        self._scheme = scheme
        self._plain = plain
        self._meters = meters
        self.readings: list[list[ExchangeReading]] = []

    def restart(self, seed: int) -> None:
        self._meters.close()
        self._replicas = self._model.replicas(self._scheme, seed)
        self._comparison = ReplicaComparison(self._model, self._scheme, self._replicas)
        self._comparison.require_equal_start()
        if self._adapter.seeds_cheaply:
            self._adapter.seed(seed * self._ranks.size + self._ranks.rank)
        if isinstance(self._scheme, Compressor):
            meter = cast(CompressedReplicas, self._replicas).metered(timed=False)
            self.readings.append(self._meters.enter_context(meter))

    def begin_epoch(self) -> None:
        self._ranks.share(None, "the start of an epoch")

    def stage(self, x: Array, y: Array) -> Any:
        count = len(self._replicas.numbers)
        staged = map(self._plain.stage, np.split(x, count), np.split(y, count))
        return [(inputs, *labels.values()) for labels, inputs in staged]

    def step(self, staged: Any) -> float:
        loss = self._replicas.step(staged)
        return 0.0 if loss is None else float(self._adapter.to_numpy(loss))

    def tester(self) -> Callable[[Array], Array]:
        variables = self._comparison.require_in_step("after an epoch")[0]
        return self._plain.tester(self._model.by_name(variables))

    def combined(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        """The slowest rank's time, the workers' mean loss, and the first rank's accuracy."""
        shared = self._ranks.share([to_json(epoch), losses], "the end of an epoch")
        epochs = [from_json(Epoch, fields) for fields, _ in shared]
        slowest = max(epochs, key=lambda one: one.seconds)
        first_worker = self._scheme.servers
        loss = statistics.fmean(one.loss for one in epochs[first_worker:])
        mean_losses = np.mean([own for _, own in shared[first_worker:]], axis=0)
        whole = replace(epochs[0], seconds=slowest.seconds, waiting=slowest.waiting, loss=loss)
        return whole, mean_losses.tolist()
