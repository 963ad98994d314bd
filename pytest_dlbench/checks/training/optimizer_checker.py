"""The check of an optimizer, step by step, on drawn shapes and gradients."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import (
    Adapter,
    Array,
    Shape,
    SupportsTraining,
    Tensor,
    is_out_of_memory,
    require,
)
from pytest_dlbench.checks import thresholds, values
from pytest_dlbench.checks.checker import Checker
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Fault, summary
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.training.rules import RuleComparison, Trajectory
from pytest_dlbench.dims import dims_in, size_at
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import Recipe, placed
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import Cell

_CHANGING = "gradients of changing size"
_SPARSE = "zeros in gradients"
_FAINT = "faint gradients"
# One drawn example each. The last is the long run.
_REGIMES = (_CHANGING, _SPARSE, _FAINT, _CHANGING, _CHANGING)
# Gradients so faint that epsilon matters, in formats that can square them.
_FAINT_SCALE = 1e-6
# Sparse gradients have this share of zeros, and at one step nothing else.
_ZERO_SHARE = 0.4
_ALL_ZERO_STEP = 3
# Large weights show weight decay, and small ones leave the update all its digits.
_WEIGHT_SCALES = (1.0, 2**-10, 8.0)
# Momentum first shows in the second step, and a wrong decay of it in the third.
_STEPS_AT_TIMED_SHAPE = 3
_STEPS_AFTER_TIMING = 2
# Long enough for a second moment that decays at 0.99 to part from one at 0.999.
_LONG_RUN = 100
# The most elements to follow in an example, over all its steps.
_MOST_ELEMENTS = 2**22
# In a tensor this large, some element moves in every step of a working optimizer.
_SURE_TO_MOVE = 256


class RunningOptimizer:
    """An optimizer on weights of its own, with the gradients of its last step.

    Attributes:
        first_call: The seconds that its first step took.
        changes_gradients: Whether a step changes the gradients that it is given.
    """

    def __init__(
        self, adapter: Adapter, cell: Cell, recipe: Recipe, shapes: Sequence[Shape], seed: int
    ) -> None:
        self._adapter = require(adapter, SupportsTraining)
        self._cell = cell
        self._shapes = shapes
        rng = values.generator(seed, "weights")
        self.weights: list[Tensor] = []
        for index, shape in enumerate(shapes):
            scale = _WEIGHT_SCALES[(index + seed) % len(_WEIGHT_SCALES)]
            array = np.asarray(scale * rng.standard_normal(shape, np.float32))
            self.weights.append(self._adapter.parameter(array, cell.dtype, cell.device))
        mode = cell.mode or "eager"
        try:
            self.stepper = self._adapter.optimizer(recipe.optimizer, self.weights, mode)
        except (TypeError, ValueError) as error:
            raise DlbenchError(f"The optimizer cannot be made: {summary(error)}.") from error
        self.gradients: list[Tensor] = []
        self.gradient_arrays: list[Array] = []
        self.first_call = 0.0
        self.changes_gradients = False

    def weight_arrays(self) -> list[Array]:
        return [self._adapter.to_numpy(weight) for weight in self.weights]

    def step(self, example: Example, number: int) -> None:
        """On drawn gradients. Raises `Fault` if the optimizer raises."""
        adapter = self._adapter
        cell = self._cell
        self.gradient_arrays = list(self._draw(example, number))
        self.gradients = [adapter.tensor(a, cell.dtype, cell.device) for a in self.gradient_arrays]
        start = time.perf_counter()
        try:
            adapter.timer(cell.device)(lambda: self.stepper.step(self.gradients))
        except Exception as error:
            if is_out_of_memory(adapter, error):
                raise
            raise Fault(f"step {number} raised", summary(error).rstrip(".")) from error
        self.first_call = self.first_call or time.perf_counter() - start
        after = map(adapter.to_numpy, self.gradients)
        self.changes_gradients |= not all(map(np.array_equal, after, self.gradient_arrays))

    def _draw(self, example: Example, number: int) -> Iterator[Array]:
        rng = values.generator(example.seed, f"gradients of step {number}")
        is_faint = example.regime == _FAINT and self._cell.dtype != "fp16"
        for shape in self._shapes:
            array = np.array(rng.standard_normal(shape, np.float32))
            # From a quarter to four times, so that a moment differs from the last gradient.
            array *= 4 ** rng.uniform(-1, 1) * (_FAINT_SCALE if is_faint else 1)
            if example.regime == _SPARSE:
                share = 1 if number == _ALL_ZERO_STEP else _ZERO_SHARE
                array[rng.random(shape) < share] = 0
            yield rounded(array, self._cell.dtype)


class OptimizerChecker(Checker):
    """Checks an optimizer against its rule, on weights like `inputs`.

    `timed` is the optimizer to time. `check` or `start_unchecked` makes it.
    `only_timed_shapes` is for a rival, and for a test's later processes.
    """

    timed: RunningOptimizer

    def __init__(
        self,
        adapter: Adapter,
        cell: Cell,
        recipe: Recipe,
        seed: int,
        inputs: Sequence[Input],
        only_timed_shapes: bool = False,
    ) -> None:
        self._adapter = require(adapter, SupportsTraining)
        self._cell = cell
        self._recipe = recipe
        self._seed = seed
        self._inputs = inputs
        self._only_timed_shapes = only_timed_shapes
        self._reporter = FailureReporter(cell.precision, seed)
        self._dims = list(dict.fromkeys(dim for spec in inputs for dim in dims_in(*spec.dims)))
        self._timed_example = Example({dim.name: dim.size for dim in self._dims}, seed)
        self._regimes: list[str] = []
        self._worst_error = 0.0

    def check(self) -> Check:
        start = time.perf_counter()
        if not self._only_timed_shapes:
            self.check_drawn_shapes()
        drawn_error, self._worst_error = self._worst_error, 0.0
        self.timed = self._new_optimizer(self._timed_example)
        self._follow(self.timed, self._timed_example, _STEPS_AT_TIMED_SHAPE)
        seconds = time.perf_counter() - start
        record = Check.of_values("NumPy update rule", self._seed, len(self._regimes), seconds)
        regimes = list(dict.fromkeys(self._regimes))
        return replace(
            record,
            regimes=regimes,
            worst_error=max(drawn_error, self._worst_error),
            timed_errors={"train": self._worst_error},
        )

    def start_unchecked(self) -> None:
        self.timed = self._new_optimizer(self._timed_example)
        self._step(self.timed, self._timed_example, 1)

    def check_again(self) -> None:
        """Where timing has left the optimizer, and then from the start."""
        example = self._timed_example
        before = self.timed.weight_arrays()
        self._step(self.timed, example, 1)
        # In half precision, weights drift to where an update is lost in rounding.
        if self._cell.dtype == "fp32":
            with self._reporter.comparing(example, "after timing"):
                _require_movement(before, self.timed.weight_arrays())
        self.timed.stepper.reset()
        other = replace(example, seed=example.seed + 1)
        self._follow(self.timed, other, _STEPS_AFTER_TIMING, "after timing")

    def check_drawn_shapes(self) -> None:
        from pytest_dlbench.checks import search

        draws = iter(search.draws(len(_REGIMES) * (len(self._dims) + 1), self._seed))
        for index, regime in enumerate(_REGIMES):
            sizes = {dim.name: dim.nearest(1 + next(draws) + 2 * index) for dim in self._dims}
            example = Example(sizes, self._seed + index, regime)
            # In half precision a moment stops moving long before the long run would end.
            is_long = index == len(_REGIMES) - 1 and self._cell.dtype == "fp32"
            steps = _LONG_RUN if is_long else _ALL_ZERO_STEP + 1 + next(draws) // 2
            elements = sum(map(math.prod, self._shapes(example)))
            affordable = max(_STEPS_AT_TIMED_SHAPE, _MOST_ELEMENTS // elements)
            is_small = elements < thresholds.HOST_EXAMPLE
            with self._adapter.compiling_quickly() if is_small else nullcontext():
                self._follow(self._new_optimizer(example), example, min(steps, affordable))

    @property
    def timed_shapes(self) -> list[Shape]:
        return self._shapes(self._timed_example)

    def _shapes(self, example: Example) -> list[Shape]:
        return [
            tuple(max(size_at(dim, example.sizes), 1) for dim in spec.dims) for spec in self._inputs
        ]

    def _new_optimizer(self, example: Example) -> RunningOptimizer:
        shapes = self._shapes(example)
        return RunningOptimizer(self._adapter, self._cell, self._recipe, shapes, example.seed)

    def _step(self, optimizer: RunningOptimizer, example: Example, number: int) -> None:
        try:
            optimizer.step(example, number)
        except Fault as fault:
            self._reporter.fail(fault, example)

    def _follow(
        self, optimizer: RunningOptimizer, example: Example, steps: int, when: str = ""
    ) -> None:
        rule = self._recipe.rule
        if rule is None:
            advice = "Give one as reference=, such as optimizers.Adam(0.001) or a NumPy function"
            self._reporter.give_up("the optimizer has no update rule", advice)
        comparison = RuleComparison(placed(rule, self._adapter.epsilon_at(rule)), self._cell.dtype)
        trajectories = [Trajectory([array]) for array in optimizer.weight_arrays()]
        for number in range(1, steps + 1):
            self._step(optimizer, example, number)
            for trajectory, gradient, weights in zip(
                trajectories, optimizer.gradient_arrays, optimizer.weight_arrays(), strict=True
            ):
                trajectory.gradients.append(gradient)
                trajectory.weights.append(weights)
        with self._reporter.comparing(example, when, "Mend the update rule"):
            comparison.require(trajectories)
        self._worst_error = max(self._worst_error, comparison.worst_error)
        self._regimes.append(example.regime)


def check_on_small_tensors(
    adapter: Adapter, cell: Cell, recipe: Recipe, seed: int, shapes: Sequence[Shape]
) -> None:
    """Checks a model's optimizer on one small tensor of each rank that `shapes` have."""
    ranks = sorted({len(shape) for shape in shapes})
    inputs = [Input(*(Dim(f"axis{axis}", 17) for axis in range(rank))) for rank in ranks]
    OptimizerChecker(adapter, cell, recipe, seed, inputs).check_drawn_shapes()


def _require_movement(before: Sequence[Array], after: Sequence[Array]) -> None:
    for index, update in enumerate(map(np.subtract, after, before)):
        stays = not update.any() and update.size >= _SURE_TO_MOVE
        if stays or not np.isfinite(update).all():
            raise Fault(f"tensor {index} is no longer updated", "it stays, or is not finite")
