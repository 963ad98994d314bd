"""Trains for epochs and seeds. The clock runs while it waits for a batch and while it steps."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.training import feed
from pytest_dlbench.benchmark.training.plan import TrainingPlan
from pytest_dlbench.datasets import Split
from pytest_dlbench.devices.monitor import Monitor
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Curve, Epoch, LabelBias, Training
from pytest_dlbench.timing import undisturbed_interpreter

_FIRST_LOSSES = 20
_EPOCHS_SHOWN = 12
# Beyond this, the perplexity overflows a float.
_LARGEST_LOSS = 700


class Learner(Protocol):
    """What the loop trains: a step in one process, or replicas on ranks."""

    def restart(self, seed: int) -> None: ...

    def begin_epoch(self) -> None: ...

    def stage(self, x: Array, y: Array) -> Any: ...

    def step(self, staged: Any) -> float: ...

    def tester(self) -> Callable[[Array], Array]: ...

    def combined(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        """The epoch and its first losses over all the ranks, given this process's."""


@dataclass(frozen=True)
class TrainingLoop:
    """Trains a learner as a plan says.

    Each step has a `batch` for each of the `workers`, and this process takes a `portion` of that.
    """

    learner: Learner
    plan: TrainingPlan
    train: Split
    test: Split | None
    batch: int
    progress: Callable[[str], None] = lambda text: None
    clock: Callable[[], float] = time.perf_counter
    workers: int = 1
    portion: slice = field(default_factory=lambda: slice(None))

    def run(self) -> Training:
        """Raises `DlbenchError` if a seed diverges or misses the target."""
        if self.plan.target and self.test is None:
            raise DlbenchError(f"{self.plan.data} has no test samples to reach a target on.")
        return self._record([self._curve(seed) for seed in self.plan.each_seed])

    @property
    def _batches(self) -> int:
        return self.plan.batches(self.train.size, self.batch * self.workers)

    def _curve(self, seed: int) -> Curve:
        plan = self.plan
        order = feed.SampleOrder(plan.sampler, self.train.size, seed)
        self.learner.restart(seed)
        epochs: list[Epoch] = []
        first: list[float] = []
        while len(epochs) < plan.epochs:
            epoch, losses = self._epoch(order, f"seed {seed}, epoch {len(epochs) + 1}")
            epochs.append(epoch)
            first += losses[: _FIRST_LOSSES - len(first)]
            if plan.target and (epoch.accuracy or 0) >= plan.target:
                break
        curve = Curve(seed, epochs, first)
        if plan.target and (epochs[-1].accuracy or 0) < plan.target:
            reached = ", ".join(f"{epoch.accuracy:.1%}" for epoch in epochs[-_EPOCHS_SHOWN:])
            allowed = "1 epoch" if plan.epochs == 1 else f"{plan.epochs} epochs"
            raise DlbenchError(
                f"Seed {seed} missed the target of {100 * plan.target:g}% test accuracy on "
                f"{plan.data} in {allowed}. The last gave {reached}.\n"
                "Allow more epochs, or look at the optimizer and its learning rate."
            )
        return curve

    def _epoch(self, order: feed.SampleOrder, where: str) -> tuple[Epoch, list[float]]:
        learner = self.learner
        clock = self.clock
        losses: list[float] = []
        learner.begin_epoch()
        waiting = 0.0
        computing = 0.0
        since = clock()
        rows = order.take(self._batches, self.batch * self.workers)[:, self.portion]
        with closing(feed.batches(self.train, rows)) as batches, undisturbed_interpreter():
            for x, y in batches:
                staged = learner.stage(x, y)
                ready = clock()
                losses.append(learner.step(staged))
                computing += clock() - ready
                waiting += ready - since
                if not math.isfinite(losses[-1]):
                    raise DlbenchError(
                        f"Training diverged: the loss is {losses[-1]} in {where}, batch "
                        f"{len(losses)}. Lower the learning rate, or clip the gradients."
                    )
                self.progress(f"{where}, batch {len(losses)} of {len(rows)}")
                gc.collect(0)
                since = clock()
        tested = self._tested(self.test, where) if self.test else (None, None)
        epoch = Epoch(waiting + computing, waiting, statistics.fmean(losses), *tested)
        return learner.combined(epoch, losses[:_FIRST_LOSSES])

    def _tested(self, test: Split, where: str) -> tuple[float, float]:
        """Loss and accuracy. The last batch is padded, since another shape would compile."""
        logits_of = self.learner.tester()
        starts = range(0, test.size, self.batch)
        rows = [np.arange(start, start + self.batch) % test.size for start in starts]
        loss = 0.0
        right = 0
        count = 0
        with closing(feed.batches(test, rows)) as batches:
            for start, (x, y) in zip(starts, batches, strict=True):
                self.progress(f"{where}, testing")
                real = test.size - start
                logits, labels = logits_of(x)[:real], y[:real]
                if not np.isfinite(logits).all():
                    raise DlbenchError(
                        f"Training diverged: the test outputs are not finite after {where}. "
                        "Lower the learning rate, or clip the gradients."
                    )
                chosen = np.take_along_axis(logits, labels[..., None], axis=-1)[..., 0]
                loss += float((special.logsumexp(logits, axis=-1) - chosen).sum(dtype=float))
                right += int((logits.argmax(axis=-1) == labels).sum())
                count += labels.size
        return loss / count, right / count

    def _record(self, curves: list[Curve]) -> Training:
        plan = self.plan
        epochs = [epoch for curve in curves for epoch in curve.epochs]
        seconds = sum(epoch.seconds for epoch in epochs)
        steps = len(epochs) * self._batches
        last_epochs = [curve.epochs[-1] for curve in curves]
        training = Training(
            data=plan.data.name,
            batch=self.batch,
            batches_per_epoch=self._batches,
            target=plan.target,
            curves=curves,
            seconds=seconds,
            seconds_per_batch=seconds / steps,
            waiting_per_batch=sum(epoch.waiting for epoch in epochs) / steps,
            accuracy=_accuracy(last_epochs),
            perplexity=_perplexity(last_epochs) if plan.data.kind == "tokens" else None,
            seconds_to_target=_without_extremes(curves) if plan.target else None,
            label_bias=self._label_bias(),
            missing={},
        )
        reasons = {
            "accuracy": f"{plan.data} has no test samples",
            "perplexity": f"{plan.data} is not text",
            "seconds_to_target": "no target= was given",
            "label_bias": f"{plan.data} has no list of one label for each sample",
        }
        missing = {name: why for name, why in reasons.items() if getattr(training, name) is None}
        return replace(training, missing=missing)

    def _label_bias(self) -> LabelBias | None:
        if self.train.labels is None:
            return None
        order = feed.SampleOrder(self.plan.sampler, self.train.size, 0)
        first_epoch = order.take(self._batches, self.batch * self.workers)
        return feed.label_bias(self.train.labels, first_epoch)


def with_telemetry(
    settings: BenchmarkSettings, train: Callable[[Callable[[str], None]], Training]
) -> Training:
    """Reads a GPU whenever `train` reports its progress, to the function that it is given."""
    if settings.gpu is None:
        return train(settings.progress)
    monitor = Monitor(settings.gpu)
    training = train(monitor.with_readings(settings.progress))
    return replace(training, telemetry=monitor.record())


def _accuracy(epochs: Sequence[Epoch]) -> float | None:
    accuracies = [epoch.accuracy for epoch in epochs if epoch.accuracy is not None]
    return statistics.median(accuracies) if accuracies else None


def _perplexity(epochs: Sequence[Epoch]) -> float:
    loss = statistics.median(epoch.test_loss for epoch in epochs if epoch.test_loss is not None)
    return math.exp(min(loss, _LARGEST_LOSS))


def _without_extremes(curves: Sequence[Curve]) -> float:
    """The mean without the fastest and the slowest seed, as MLPerf takes it."""
    times = sorted(curve.seconds for curve in curves)
    return statistics.fmean(times[1:-1] or times)
