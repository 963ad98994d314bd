"""The subject of `dlbench(fn, ...)` in one process.

Whether `fn` is a function or a model shows only once it has been built. The phase then says
whether one pass of it is timed, or a training step.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.calls.opened import OpenedCall
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import CheckedSubject, Subject
from pytest_dlbench.benchmark.subjects.function import CheckedFunction
from pytest_dlbench.benchmark.subjects.model import CheckedModel, release_other_models
from pytest_dlbench.benchmark.subjects.step import CheckedStep


@dataclass(frozen=True)
class CallSubject(Subject):
    """A function or a model with its arguments."""

    call: Call

    @property
    def has_rival(self) -> bool:
        return self.call.rival is not None

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        """A `Model` runs in its framework's usual mode, and a user's callable as it was given."""
        return settings.in_usual_mode() if isinstance(self.call.fn, Model) else settings

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        checked = self.checked_passes(settings, cleanup)
        return CheckedStep(checked) if settings.cell.phase == "train" else checked

    def checked_passes(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedFunction:
        """With its outputs and gradients checked, and no training step yet."""
        call = self.call
        if not settings.is_first_process:
            call = replace(call, rival=None)
        if isinstance(call.fn, Model):
            release_other_models(settings.adapter, call.fn.name)
        opened = OpenedCall.of(call, settings, cleanup)
        kind = CheckedModel if opened.is_model else CheckedFunction
        return kind(opened, settings, cleanup)
