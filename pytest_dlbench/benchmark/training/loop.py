"""Trains for epochs and seeds. The clock runs while it waits for a batch and while it steps."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array
from pytest_dlbench.benchmark.training import feed
from pytest_dlbench.benchmark.training.plan import Plan
from pytest_dlbench.datasets import Split
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Curve, Epoch, Training
from pytest_dlbench.timing import undisturbed_interpreter

_FIRST_LOSSES = 20


class Learns(Protocol):
    def restart(self, seed: int) -> None: ...

    def begin_epoch(self) -> None: ...

    def stage(self, x: Array, y: Array) -> Any: ...

    def step(self, staged: Any) -> float: ...

    def tester(self) -> Callable[[Array], Array]: ...

    def agreed(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        """What all ranks take this process's epoch for."""


@dataclass(frozen=True)
class Loop:
    """Each step has a `batch` for each of the `workers`. This process takes a `portion`."""

    learner: Learns
    plan: Plan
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
        plan, order = self.plan, feed.Order(self.plan.sampler, self.train.size, seed)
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
            reached = ", ".join(f"{epoch.accuracy:.1%}" for epoch in epochs[-12:])
            raise DlbenchError(
                f"Seed {seed} missed the target of {100 * plan.target:g}% test accuracy on "
                f"{plan.data} in {plan.epochs} epoch{'s' * (plan.epochs > 1)}. "
                f"The last gave {reached}.\n"
                "Allow more epochs, or look at the optimizer and its learning rate."
            )
        return curve

    def _epoch(self, order: feed.Order, where: str) -> tuple[Epoch, list[float]]:
        learner, clock, losses = self.learner, self.clock, list[float]()
        learner.begin_epoch()
        waiting, computing, since = 0.0, 0.0, clock()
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
        return learner.agreed(epoch, losses[:_FIRST_LOSSES])

    def _tested(self, test: Split, where: str) -> tuple[float, float]:
        """Loss and accuracy. The last batch is padded, since another shape would compile."""
        logits_of, starts = self.learner.tester(), range(0, test.size, self.batch)
        rows = [np.arange(start, start + self.batch) % test.size for start in starts]
        loss, right, count = 0.0, 0, 0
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
        plan, epochs = self.plan, [epoch for curve in curves for epoch in curve.epochs]
        last = [curve.epochs[-1] for curve in curves]
        losses = [epoch.test_loss for epoch in last if epoch.test_loss is not None]
        accuracies = [epoch.accuracy for epoch in last if epoch.accuracy is not None]
        bias = None
        if self.train.labels is not None:
            rows = feed.Order(plan.sampler, self.train.size, 0).take(
                self._batches, self.batch * self.workers
            )
            bias = feed.label_bias(self.train.labels, rows)
        is_text, steps = plan.data.kind == "tokens", len(epochs) * self._batches
        found = {
            "accuracy": statistics.median(accuracies) if accuracies else None,
            "perplexity": math.exp(min(statistics.median(losses), 700)) if is_text else None,
            "seconds_to_target": _without_extremes(curves) if plan.target else None,
            "label_bias": bias,
        }
        reasons = {
            "accuracy": f"{plan.data} has no test samples",
            "perplexity": f"{plan.data} is not text",
            "seconds_to_target": "no target= was given",
            "label_bias": f"{plan.data} has no list of one label for each sample",
        }
        return Training(
            data=plan.data.name,
            batch=self.batch,
            batches_per_epoch=self._batches,
            target=plan.target,
            curves=curves,
            seconds=sum(epoch.seconds for epoch in epochs),
            seconds_per_batch=sum(epoch.seconds for epoch in epochs) / steps,
            waiting_per_batch=sum(epoch.waiting for epoch in epochs) / steps,
            missing={name: reasons[name] for name, value in found.items() if value is None},
            **found,  # type: ignore[arg-type]
        )


def _without_extremes(curves: Sequence[Curve]) -> float:
    """The mean without the fastest and the slowest seed, as MLPerf takes it."""
    times = sorted(curve.seconds for curve in curves)
    return statistics.fmean(times[1:-1] or times)
