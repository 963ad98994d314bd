"""A training run. Its step is checked and timed as any other, and then it trains on data."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import CheckedSubject, ExtraFigures, Subject
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.benchmark.subjects.function import CheckedFunction
from pytest_dlbench.benchmark.subjects.step import CheckedStep
from pytest_dlbench.benchmark.training.loop import with_telemetry
from pytest_dlbench.benchmark.training.setup import TrainingSetup
from pytest_dlbench.results.records import Timing


@dataclass(frozen=True)
class FitSubject(Subject):
    """The subject of `dlbench.fit`. `call` is the setup's, with the test's keywords."""

    setup: TrainingSetup
    call: Call

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        settings.require_train_phase("fit")
        # The accuracy comes from the forward pass in evaluation mode.
        return replace(settings.in_usual_mode(), phases=["forward", "train"], shared_checks=None)

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        return CheckedFit(CallSubject(self.call).checked_passes(settings, cleanup), self.setup)


class CheckedFit(CheckedStep):
    """A checked step that trains once it has been timed."""

    def __init__(self, model: CheckedFunction, setup: TrainingSetup) -> None:
        super().__init__(model)
        self._setup = setup

    def extra_figures(self, timing: Timing) -> ExtraFigures:
        settings = self.model.settings
        if not settings.is_first_process:
            return ExtraFigures()
        training = with_telemetry(
            settings, lambda progress: self._setup.loop(self.step, progress).run()
        )
        return ExtraFigures(training=training)
