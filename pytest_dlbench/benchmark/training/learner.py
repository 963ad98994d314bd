"""The step that was checked, turned to real batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import Example, Request, TrainingStep, Values
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Epoch

# Each epoch takes a seed or two, and no two runs may share one.
_SEEDS_FOR_A_RUN = 2**20


class StepLearner:
    """A `Learner` in one process.

    `weights` gives the variables to start from for a seed. With `channels_last`, the model takes
    images as NHWC, while the data has them as NCHW.
    """

    def __init__(
        self, step: TrainingStep, weights: Callable[[int], Values], channels_last: bool
    ) -> None:
        self._case = step.case
        self._trainer = step.trainer
        self._warm_up = step.run
        self._weights = weights
        self._channels_last = channels_last
        self._output, shape = step.logits
        self._label_shape = shape[:-1]
        [self._input] = step.case.arguments.slots
        self._tester = replace(step.case.kernel, mode=step.case.cell.mode, compiled={})
        self._seed = 0

    def restart(self, seed: int) -> None:
        """Seeding empties TensorFlow's cache of kernels, so an untimed step follows it."""
        self._seed = seed * _SEEDS_FOR_A_RUN
        weights = self._weights(seed)
        self._case.kernel.load(weights, replace(self._request(training=True), seeded=True))
        self._warm_up()
        self._case.kernel.load(weights, self._request(training=True))
        self._trainer.reset()

    def _request(self, training: bool) -> Request:
        self._seed += 1  # Or every epoch would have the same dropout masks.
        example = Example({}, self._seed)
        return Request(example, self._case.cell.dtype, training, record=training, seeded=False)

    def begin_epoch(self) -> None:
        self._case.kernel.prepared(self._request(training=True))

    def _tensor(self, x: Array) -> Any:
        case = self._case
        x = x.transpose(0, 2, 3, 1) if self._channels_last else x
        return case.adapter.tensor(x, self._input.dtype or case.cell.dtype, case.cell.device)

    def stage(self, x: Array, y: Array) -> tuple[Any, ...]:
        """On the device."""
        if y.shape != self._label_shape:
            raise DlbenchError(
                f"The model's logits call for labels of shape {list(self._label_shape)}, and the "
                f"data has {list(y.shape)}."
            )
        labels = self._case.adapter.tensor(y, "int64", self._case.cell.device)
        return {self._output: labels}, self._tensor(x)

    def step(self, staged: tuple[Any, ...]) -> float:
        """Reading the loss waits for the device, and so for the whole step."""
        return float(self._case.adapter.to_numpy(self._trainer.step(*staged)))

    def combined(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        return epoch, losses

    def tester(self, variables: Values | None = None) -> Callable[[Array], Array]:
        """Takes a batch to its logits, in evaluation mode, with the trained or given variables."""
        adapter = self._case.adapter
        request = self._request(training=False)
        fn = self._tester.load(variables, request) if variables else self._tester.prepared(request)

        def logits(x: Array) -> Array:
            with adapter.no_gradients():
                return adapter.to_numpy(self._tester.named(fn(self._tensor(x)))[self._output])

        return logits
