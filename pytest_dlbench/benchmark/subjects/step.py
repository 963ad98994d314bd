"""A training step: the `train` phase of a function or a model."""

from dataclasses import replace

from pytest_dlbench.benchmark.calls.workloads import TimedStep
from pytest_dlbench.benchmark.subject import CheckedSubject, Workloads
from pytest_dlbench.benchmark.subjects.function import CheckedFunction
from pytest_dlbench.checks import AnswerDigests, CallChecker, StepChecker
from pytest_dlbench.optimizers import Recipe
from pytest_dlbench.results.records import Check, LayerTime


class CheckedStep(CheckedSubject):
    """A step whose loss and updates are right, on a model whose gradients are."""

    def __init__(self, model: CheckedFunction) -> None:
        self.model = model
        self.check = model.check
        self._recipe = model.call.recipe or Recipe()
        self._checker, self.check = self._check_step(model.checker, model.settings.digests)
        self._rivals: dict[str, StepChecker] = {}
        self.step = self._checker.step
        self.description = replace(model.description, recipe=self._recipe.described)

    def workloads(self) -> Workloads:
        work = self.model.work()
        rival_models = self.model.check_rivals()
        own = TimedStep(self.step)
        self._rivals = self.model.race.each(
            rival_models, lambda rival: self._check_step(rival, AnswerDigests())[0]
        )
        rivals = self.model.race.each(self._rivals, lambda rival: TimedStep(rival.step))
        return self.model.workloads_of(own, rivals, self.step.first_call, work, "warm")

    def check_again(self) -> None:
        self._checker.check_again()
        self.model.race.each(self._rivals, StepChecker.check_again)

    def layer_times(self) -> list[LayerTime] | None:
        return self.model.layer_times()

    def _check_step(
        self, model: CallChecker, digests: AnswerDigests
    ) -> tuple[StepChecker, Check | None]:
        settings = self.model.settings
        settings.progress("making the first step")
        checker = StepChecker(model, self.check, self._recipe, settings.seed, digests)
        return checker, checker.check() if self.check else None
