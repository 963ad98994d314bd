"""An optimizer against its NumPy rule, step by step, on drawn shapes and gradients.

The rule starts each step from the weights that the optimizer really had, and keeps its own state in
float64. So what is compared is one update, and rounding does not pile up in the weights.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_dlbench.adapter import (
    Adapter,
    Array,
    Shape,
    Stepper,
    SupportsTraining,
    Tensor,
    is_out_of_memory,
    require,
)
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Fault, beyond, summary
from pytest_dlbench.checks.precision import FORMATS, rounded
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import EPSILON_AT, Adaptive, Recipe, State, Update, placed
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import Cell

# In fp32, 1 - 0.999**step alone can be off by 6e-5.
_FLOOR = 2**-12
_DRAWN, _TIMED_STEPS = 5, 3
# Long enough for a second moment that decays at 0.99 to part from one at 0.999.
_LONG_RUN, _MOST_WORK = 100, 2**22
# Large weights show weight decay, and small ones leave the update all its digits.
_WEIGHTS = (1.0, 2**-10, 8.0)
# Gradients so faint that epsilon matters, in formats that can square them.
_FAINT = 1e-6
_NUDGES, _SURE_TO_MOVE = 6, 256
_SWINGING, _SPARSE, _FAINTLY = "gradients of changing size", "zeros in gradients", "faint gradients"
_REGIMES = (_SWINGING, _SPARSE, _FAINTLY, _SWINGING, _SWINGING)


def new_state(step: int = 0) -> State:
    return defaultdict(float, step=step)


@dataclass
class Live:
    """An optimizer on its own weights, with the gradients of its last step.

    Attributes:
        spoils: Whether a step changes the gradients that it is given.
    """

    stepper: Stepper
    weights: list[Tensor]
    gradients: list[Tensor]
    arrays: list[Array]
    first_call: float = 0.0
    spoils: bool = False


class Gate:
    """Every method raises `CheckFailed` if the optimizer is wrong."""

    def __init__(self, adapter: Adapter, cell: Cell, recipe: Recipe, seed: int) -> None:
        self._adapter = require(adapter, SupportsTraining)
        self._cell, self._recipe, self._seed = cell, recipe, seed
        self._format, self._is_fp32 = FORMATS[cell.dtype], cell.dtype == "fp32"
        self._floor = max(_FLOOR, 4 * self._format.floor)
        self._started, self._error, self._regimes = time.perf_counter(), 0.0, list[str]()

    @property
    def _rule(self) -> Update:
        if (rule := self._recipe.rule) is None:
            advice = "Give one as reference=, such as optimizers.Adam(0.001) or a NumPy function"
            raise cannot_vouch("the optimizer has no update rule", advice, self._seed)
        return placed(rule, self._adapter.epsilon_at(rule))

    def verify_like(self, shapes: Sequence[Shape]) -> None:
        """On small tensors of the ranks that these have."""
        ranks = sorted({len(shape) for shape in shapes})
        self.verify([Input(*(Dim(f"axis{at}", 17) for at in range(rank))) for rank in ranks])

    def verify(self, inputs: Sequence[Input]) -> None:
        """On drawn sizes and steps."""
        from pytest_dlbench.checks import search

        dims = list(dict.fromkeys(d for spec in inputs for d in spec.dims if isinstance(d, Dim)))
        draws = iter(search.draws(_DRAWN * (len(dims) + 1), self._seed))
        for index, regime in enumerate(_REGIMES[:_DRAWN]):
            sizes = {dim.name: dim.nearest(1 + next(draws) + 2 * index) for dim in dims}
            example = Example(sizes, self._seed + index, regime)
            shapes = shapes_of(inputs, sizes)
            # In half precision a moment stops moving long before that.
            long = index == _DRAWN - 1 and self._is_fp32
            steps = _LONG_RUN if long else 4 + next(draws) // 2
            affordable = max(_TIMED_STEPS, _MOST_WORK // sum(map(math.prod, shapes)))
            self.follow(shapes, example, min(steps, affordable))

    def start(self, shapes: Sequence[Shape], example: Example) -> Live:
        """A new optimizer on new weights, after one step that is not checked."""
        live = self._new(shapes, example)
        self._step(live, example, 1)
        return live

    def follow(self, shapes: Sequence[Shape], example: Example, steps: int = _TIMED_STEPS) -> Live:
        """A new optimizer on new weights, after so many checked steps."""
        live = self._new(shapes, example)
        self._follow(live, example, steps)
        return live

    def recheck(self, live: Live, example: Example) -> None:
        """The timed optimizer again: where timing has left it, and then from the start."""
        before = list(map(self._adapter.to_numpy, live.weights))
        self._step(live, example, 1)
        after = map(self._adapter.to_numpy, live.weights)
        # In half precision, weights drift to where an update is lost in rounding.
        for index, moved in enumerate(map(np.subtract, after, before) if self._is_fp32 else ()):
            if not (np.isfinite(moved).all() and (moved.any() or moved.size < _SURE_TO_MOVE)):
                fault = Fault(f"tensor {index} is no longer updated", "it stays, or is not finite")
                raise failed(fault, example, self._cell.precision, self._seed, "after timing")
        live.stepper.reset()
        self._follow(live, replace(example, seed=example.seed + 1), 2, "after timing")

    def record(self) -> Check:
        seconds, regimes = time.perf_counter() - self._started, self._regimes
        plain = Check.of_values("NumPy update rule", self._seed, len(regimes), seconds)
        return replace(plain, regimes=list(dict.fromkeys(regimes)), worst_error=self._error)

    def _new(self, shapes: Sequence[Shape], example: Example) -> Live:
        adapter, cell = self._adapter, self._cell
        rng, weights = values.generator(example.seed, "weights"), []
        for index, shape in enumerate(shapes):
            scale = _WEIGHTS[(index + example.seed) % len(_WEIGHTS)]
            array = np.asarray(scale * rng.standard_normal(shape, np.float32))
            weights.append(adapter.parameter(array, cell.dtype, cell.device))
        try:
            stepper = adapter.optimizer(self._recipe.optimizer, weights, cell.mode or "eager")
        except (TypeError, ValueError) as error:
            raise DlbenchError(f"The optimizer cannot be made: {summary(error)}.") from error
        return Live(stepper, weights, [], [])

    def _draw(self, shapes: Sequence[Shape], example: Example, step: int) -> Iterator[Array]:
        rng = values.generator(example.seed, f"gradients of step {step}")
        faint = example.regime == _FAINTLY and self._cell.dtype != "fp16"
        for shape in shapes:
            array = np.array(rng.standard_normal(shape, np.float32))
            array *= 4 ** rng.uniform(-1, 1) * (_FAINT if faint else 1)
            if example.regime == _SPARSE:
                array[rng.random(shape) < (1 if step == 3 else 0.4)] = 0
            yield rounded(array, self._cell.dtype)

    def _step(self, live: Live, example: Example, step: int) -> None:
        adapter, cell = self._adapter, self._cell
        shapes = [adapter.describe(weight).shape for weight in live.weights]
        live.arrays = list(self._draw(shapes, example, step))
        live.gradients = [adapter.tensor(array, cell.dtype, cell.device) for array in live.arrays]
        start = time.perf_counter()
        try:
            adapter.timer(cell.device)(lambda: live.stepper.step(live.gradients))
        except Exception as error:
            if is_out_of_memory(adapter, error):
                raise
            fault = Fault(f"step {step} raised", summary(error).rstrip("."))
            raise failed(fault, example, cell.precision, self._seed) from error
        live.first_call = live.first_call or time.perf_counter() - start
        after = map(adapter.to_numpy, live.gradients)
        live.spoils |= not all(map(np.array_equal, after, live.arrays))

    def _follow(self, live: Live, example: Example, steps: int, when: str = "") -> None:
        rule, adapter = self._rule, self._adapter
        trails = [_Trail(adapter.to_numpy(weight)) for weight in live.weights]
        for step in range(1, steps + 1):
            self._step(live, example, step)
            for trail, gradient, weight in zip(trails, live.arrays, live.weights, strict=True):
                trail.gradients.append(gradient)
                trail.weights.append(adapter.to_numpy(weight))
        with own_numpy():
            faults = [
                found
                for index, trail in enumerate(trails)
                if (found := self._first_fault(rule, trail, index))
            ]
            if faults:
                _, fault = min(faults, key=lambda found: found[0])
                fault.advice = self._hint(rule, trails)
                raise failed(fault, example, self._cell.precision, self._seed, when)
        self._regimes.append(example.regime)

    def _first_fault(self, rule: Update, trail: "_Trail", index: int) -> tuple[int, Fault] | None:
        noise: list[Array] | None = None
        for step, truth in enumerate(self._updates(rule, trail)):
            before, after = trail.weights[step : step + 2]
            got, size = after.astype(np.float64) - before, tolerance.rms(truth)
            grain = 2 * self._format.epsilon * np.maximum(np.abs(before), np.abs(after))
            allowed = self._floor * (np.abs(truth) + size) + grain + self._format.smallest
            error = np.abs(got - truth)
            if not (error <= allowed).all():
                noise = noise or self._noise(rule, trail)
                allowed = allowed + 2 * noise[step]
            if (error <= allowed).all():
                beyond_rounding = tolerance.rms(np.maximum(error - grain, 0))
                self._error = max(self._error, beyond_rounding / (size or 1.0))
                continue
            worst = np.argmax(np.nan_to_num(error / allowed, nan=np.inf))
            scale = abs(truth.flat[worst]) or size or 1.0
            detail = beyond(error.flat[worst] / scale, allowed.flat[worst] / scale)
            return step, Fault(
                f"the update of tensor {index} in step {step + 1} is wrong",
                detail if np.isfinite(got).all() else "not finite",
                tensor=f"update of tensor {index}",
                evidence=lambda: (got, truth),  # noqa: B023
            )
        return None

    def _updates(self, rule: Update, trail: "_Trail", rng: Any = None) -> Iterator[Array]:
        state = new_state()
        for before, gradient in zip(trail.weights, trail.gradients, strict=False):
            state["step"] += 1
            wide = gradient.astype(np.float64)
            if rng:
                wide *= 1 + 8 * self._format.epsilon * rng.choice([-1, 1], wide.shape)
            try:
                after = np.asarray(rule(before.astype(np.float64), wide, state), np.float64)
                if after.shape != before.shape or not np.isfinite(after).all():
                    raise ValueError("it did not return finite weights of the same shape")
            except Exception as error:
                why, advice = f"the reference gave {summary(error)}", "Mend the update rule"
                raise cannot_vouch(why, advice, self._seed) from error
            yield np.asarray(after - before)

    def _noise(self, rule: Update, trail: "_Trail") -> list[Array]:
        """How far rounding the gradients could move each update, as it can flip a sign."""
        truths = list(self._updates(rule, trail))
        noise = [np.zeros_like(truth) for truth in truths]
        for attempt in range(_NUDGES):
            nudged = self._updates(rule, trail, np.random.default_rng(attempt))
            for most, truth, other in zip(noise, truths, nudged, strict=True):
                np.maximum(most, np.abs(other - truth), out=most)
        return noise

    def _hint(self, rule: Update, trails: Sequence["_Trail"]) -> str:
        for place in EPSILON_AT if isinstance(rule, Adaptive) else ():
            other = replace(rule, epsilon_at=place)  # type: ignore[type-var]
            if other != rule and not any(self._first_fault(other, trail, 0) for trail in trails):
                return f"It adds epsilon elsewhere. If that is meant, give epsilon_at={place!r}."
        return ""


class _Trail:
    """One tensor's weights before and after each step, and the gradients between."""

    def __init__(self, first: Array) -> None:
        self.weights, self.gradients = [first], list[Array]()


def shapes_of(inputs: Sequence[Input], sizes: dict[str, int]) -> list[Shape]:
    return [tuple(sizes[d.name] if isinstance(d, Dim) else d for d in spec.dims) for spec in inputs]
