"""The step that was checked, turned to real batches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.request import Request, Values
from pytest_dlbench.checks.step import Step
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Epoch


class Learner:
    """Args:
    weights: For a seed, the variables to start from.
    channels_last: Whether the model takes images as NHWC, and the data has them as NCHW.
    """

    def __init__(self, step: Step, weights: Callable[[int], Values], channels_last: bool) -> None:
        self._case, self._trainer, self._warm_up = step.case, step.trainer, step.run
        self._weights, self._channels_last = weights, channels_last
        self._output, shape = step.logits
        self._label_shape = shape[:-1]
        [self._input] = step.case.arguments.slots
        self._tester = replace(step.case.kernel, mode=step.case.cell.mode, compiled={})
        self._seed = 0

    def restart(self, seed: int) -> None:
        """Seeding empties TensorFlow's cache of kernels, so an untimed step follows it."""
        self._seed, weights = seed << 20, self._weights(seed)
        self._case.kernel.load(weights, replace(self._request(training=True), seeded=True))
        self._warm_up()
        self._case.kernel.load(weights, self._request(training=True))
        self._trainer.reset()

    def _request(self, training: bool) -> Request:
        self._seed += 1  # Or every epoch would have the same dropout masks.
        example, dtype = Example({}, self._seed), self._case.cell.dtype
        return Request(example, dtype, training, record=training, seeded=False)

    def begin_epoch(self) -> None:
        self._case.kernel.prepared(self._request(training=True))

    def _tensor(self, x: Array) -> Any:
        case, slot = self._case, self._input
        x = x.transpose(0, 2, 3, 1) if self._channels_last else x
        return case.adapter.tensor(x, slot.dtype or case.cell.dtype, case.cell.device)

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

    def agreed(self, epoch: Epoch, losses: list[float]) -> tuple[Epoch, list[float]]:
        return epoch, losses

    def tester(self, variables: Values | None = None) -> Callable[[Array], Array]:
        """Takes a batch to its logits, in evaluation mode, with the trained or given variables."""
        adapter, side, request = self._case.adapter, self._tester, self._request(training=False)
        fn = side.load(variables, request) if variables else side.prepared(request)

        def logits(x: Array) -> Array:
            with adapter.no_gradients():
                return adapter.to_numpy(self._tester.named(fn(self._tensor(x)))[self._output])

        return logits
