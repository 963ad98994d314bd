"""The subject of `dlbench(fn, ...)` in one process.

Whether `fn` is a function or a model shows only once it has been built. The phase then says
whether one pass of it is timed, a training step, or a language model's prefill or decode.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from pytest_dlbench.benchmark import rivals
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.calls.opened import OpenedCall
from pytest_dlbench.benchmark.models import Model
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import CheckedSubject, Subject
from pytest_dlbench.benchmark.subjects.decoding import CheckedDecoding
from pytest_dlbench.benchmark.subjects.function import CheckedFunction
from pytest_dlbench.benchmark.subjects.model import CheckedModel, release_other_models
from pytest_dlbench.benchmark.subjects.step import CheckedStep
from pytest_dlbench.checks import find_modules
from pytest_dlbench.settings import DECODING_PHASES


@dataclass(frozen=True)
class CallSubject(Subject):
    """A function or a model with its arguments."""

    call: Call

    @property
    def has_rival(self) -> bool:
        return rivals.has_any(self.call.rival)

    def adjusted(self, settings: BenchmarkSettings) -> BenchmarkSettings:
        """A `Model` runs in its framework's usual mode, and a user's callable as it was given.

        A user has no way to compile a call of a pytree module that leaves its weights open.
        """
        adapter, fn = settings.adapter, self.call.fn
        has_pytrees = any(map(adapter.is_pytree_module, find_modules(adapter, fn, {}).values()))
        return settings.in_usual_mode() if isinstance(fn, Model) or has_pytrees else settings

    def checked(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedSubject:
        if settings.cell.phase in DECODING_PHASES:
            return CheckedDecoding(self._call_to_open(settings), settings, cleanup)
        checked = self.checked_passes(settings, cleanup)
        return CheckedStep(checked) if settings.cell.phase == "train" else checked

    def checked_passes(self, settings: BenchmarkSettings, cleanup: ExitStack) -> CheckedFunction:
        """With its outputs and gradients checked, and no training step yet."""
        opened = OpenedCall.of(self._call_to_open(settings), settings, cleanup)
        kind = CheckedModel if opened.is_model else CheckedFunction
        return kind(opened, settings, cleanup)

    def _call_to_open(self, settings: BenchmarkSettings) -> Call:
        """This also makes room for its model."""
        call = self.call
        if isinstance(call.fn, Model):
            release_other_models(settings.adapter, call.fn.name)
        if settings.profile:
            call = replace(call, check=False)
        return call if settings.is_first_process else replace(call, rival=None)
