"""An optimizer's step, on weights of its own."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pytest_dlbench.benchmark import batches, memory_limits, rivals
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    Description,
    Subject,
    TimedCode,
    Work,
    Workloads,
)
from pytest_dlbench.checks import OptimizerChecker, RunningOptimizer
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.inputs import Dim, Input
from pytest_dlbench.optimizers import Recipe, name_of
from pytest_dlbench.results.records import Check
from pytest_dlbench.timing import Workload


@dataclass(frozen=True)
class OptimizerSubject(Subject):
    """The subject of `dlbench.optimizer`. A rival has to follow the same rule."""

    recipe: Recipe
    weights: Sequence[Input] = ()
    rival: Any = None
    check: bool = True

    @property
    def has_rival(self) -> bool:
        return rivals.has_any(self.rival)

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        settings.require_train_phase("optimizer")
        rivals.require_names(self.rival)
        if not all(isinstance(spec, Input) and spec.floating for spec in self.weights):
            raise DlbenchError("Give the weights' shapes as Input(...), one for each tensor.")
        return settings.in_usual_mode()

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        return CheckedOptimizer(self, settings)


class CheckedOptimizer(CheckedSubject):
    """An optimizer whose updates follow its rule."""

    def __init__(self, subject: OptimizerSubject, settings: BenchmarkSettings) -> None:
        self._subject = subject
        self._settings = settings
        self._adapter = settings.adapter
        self._weights = subject.weights or _transformer_block()
        self._checker = self._new_checker(subject.recipe, is_rival=False)
        shapes = self._checker.timed_shapes
        self._count = sum(map(math.prod, shapes))
        memory_limits.require_for_optimizer(self._count, subject.check)
        settings.progress("checking the updates")
        self.check = self._start(self._checker)
        rival = subject.rival if settings.is_first_process else None
        self._race = rivals.Rivals(self._adapter, rival, name_of)
        self._rivals = self._race.each(self._race.given, self._check_rival)
        dtype = settings.cell.dtype
        self.description = Description(
            inputs={f"tensor {index}": f"{dtype}{list(one)}" for index, one in enumerate(shapes)},
            outputs={},
            recipe=subject.recipe.described,
            parameters=self._count,
        )

    def workloads(self) -> Workloads:
        optimizer = self._checker.timed
        # A step has to read the gradients, and to read and write the weights and its state.
        updated = batches.bytes_of(self._adapter, [*optimizer.weights, *optimizer.stepper.state()])
        traffic = 2 * updated + batches.bytes_of(self._adapter, optimizer.gradients)
        own = self._timed_code(self._checker, self.check)
        return Workloads(
            own=replace(own, name=name_of(self._subject.recipe.optimizer).partition("(")[0]),
            rivals=self._race.each(self._rivals, lambda rival: self._timed_code(*rival)),
            race=self._race,
            first_call=optimizer.first_call,
            work=Work(items=self._count, bytes=traffic),
        )

    def check_again(self) -> None:
        self._checker.check_again()
        self._race.each(self._rivals, lambda rival: rival[0].check_again())

    def _check_rival(self, rival: Any) -> tuple[OptimizerChecker, Check | None]:
        recipe = Recipe(rival, reference=self._subject.recipe.rule)
        checker = self._new_checker(recipe, is_rival=True)
        return checker, self._start(checker)

    def _new_checker(self, recipe: Recipe, is_rival: bool) -> OptimizerChecker:
        cell = self._settings.cell
        seed = self._settings.seed
        only_timed = is_rival or not self._settings.full_check
        return OptimizerChecker(self._adapter, cell, recipe, seed, self._weights, only_timed)

    def _start(self, checker: OptimizerChecker) -> Check | None:
        if self._subject.check:
            return checker.check()
        checker.start_unchecked()
        return None

    def _timed_code(self, checker: OptimizerChecker, check: Check | None) -> TimedCode:
        optimizer = checker.timed
        steps = partial(self._steps, optimizer)
        workload = Workload(steps, 1) if optimizer.changes_gradients else Workload(steps)
        tensors = [*optimizer.weights, *optimizer.gradients, *optimizer.stepper.state()]
        held = batches.bytes_of(self._adapter, tensors)
        device = self._settings.cell.device
        peak_memory = partial(batches.peak_memory, self._adapter, device, held, workload)
        return TimedCode(workload, peak_memory=peak_memory, check=check)

    @contextmanager
    def _steps(self, optimizer: RunningOptimizer, calls: int) -> Iterator[Callable[[], object]]:
        gradients = optimizer.gradients
        if optimizer.changes_gradients:
            gradients = list(map(self._adapter.refill, gradients, optimizer.gradient_arrays))
        yield batches.repeated(optimizer.stepper.step, calls, [gradients])


def _transformer_block() -> list[Input]:
    """The weights and biases of four projections for attention, and two for a feed-forward part."""
    width = Dim("width", 256)
    inner = Dim("inner", 1024)
    weights = []
    for outputs, inputs in [*[(width, width)] * 4, (inner, width), (width, inner)]:
        weights += [Input(outputs, inputs), Input(outputs)]
    return weights
