"""The forward or backward pass of a function, such as a kernel or a layer."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from pytest_dlbench.benchmark.calls import from_zoo
from pytest_dlbench.benchmark.calls.call import Call, callable_name
from pytest_dlbench.benchmark.calls.checking import check_call, check_rival, open_case, pass_of
from pytest_dlbench.benchmark.calls.layer_times import time_layers
from pytest_dlbench.benchmark.calls.opened import OpenedCall
from pytest_dlbench.benchmark.calls.repeated_calls import RepeatedCalls
from pytest_dlbench.benchmark.calls.workloads import Timed, TimedPass
from pytest_dlbench.benchmark.settings import BenchmarkSettings, PassedCheck, SharedChecks
from pytest_dlbench.benchmark.subject import (
    CheckedSubject,
    TimedCode,
    Work,
    Workloads,
    blaming_the_rival,
    check_again_with_rivals,
)
from pytest_dlbench.checks import AnswerDigests, CallChecker
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError, Failure
from pytest_dlbench.inputs import FP8_DTYPES
from pytest_dlbench.results.records import Check, LayerTime
from pytest_dlbench.timing import KnownBehaviour
from pytest_dlbench.zoo import Layer

_8_BITS = ("int8", "uint8", *FP8_DTYPES)


class CheckedFunction(CheckedSubject):
    """A callable whose outputs and gradients are right. The phases of a test share one check."""

    # A layer's inputs are seldom in the cache when a network gets to it.
    usual_cache = "cold"

    def __init__(self, opened: OpenedCall, settings: BenchmarkSettings, cleanup: ExitStack) -> None:
        self.opened = opened
        self.call = opened.native
        self.case = opened.case
        self.settings = settings
        self._cleanup = cleanup
        self._pass = pass_of(settings.cell.phase)
        self._rivals: list[CallChecker] = []
        shared = {} if settings.shared_checks is None else settings.shared_checks
        key = opened.check_key()
        earlier = shared.get(key)
        if isinstance(earlier, Failure):
            raise CheckFailed(earlier)
        cleanup.enter_context(_sharing_any_failure(shared, key))
        with opened.choices.naming():
            self.checker, passed = check_call(self.case, self.call, settings, earlier)
        if earlier is None and settings.full_check:
            check = opened.choices.with_others(passed.check, self._check_untimed)
            passed = PassedCheck(check, passed.first_calls)
        if passed.covers_other_phases:
            shared[key] = passed
        if self._pass not in passed.first_calls:
            raise CannotRun("it has no gradient, so there is no backward pass to time")
        self._first_call = passed.first_calls[self._pass]
        self.check = passed.check
        self.description = opened.describe(self.checker.first)

    def _check_untimed(self, call: Call) -> Check | None:
        settings = replace(self.settings, timed=False, shared_checks=None, digests=AnswerDigests())
        self.case.put_back()
        self.case.release_timed_values()
        with ExitStack() as cleanup:
            opened = OpenedCall.of(call, settings, cleanup)
            _, passed = check_call(opened.case, opened.native, settings)
        return passed.check

    def workloads(self) -> Workloads:
        work = self.work()
        self._rivals = self.check_rivals()
        own = self._timed_pass(self.checker)
        with blaming_the_rival():
            rivals = [self._timed_pass(rival) for rival in self._rivals]
        return self.workloads_of(own, rivals, self._first_call, work, self.usual_cache)

    def check_again(self) -> None:
        check_again_with_rivals(self.checker, self._rivals)

    def layer_times(self) -> list[LayerTime] | None:
        return time_layers(self.case) if len(self.case.parts) > 1 else None

    def work(self) -> Work:
        """What the test declared, and what can be worked out of the rest."""
        call = self.call
        if not isinstance(self.opened.loaded.fn, Layer):
            batch = self.case.arguments.timed_sizes.get("batch")
            call = replace(call, items=call.items or batch)
        elif not call.bytes:
            output_bytes = sum(info.nbytes for info in self.checker.first.infos.values())
            traffic = from_zoo.least_traffic(self.opened.loaded, self.case.cell, output_bytes)
            call = replace(call, bytes=traffic)
        narrow = [slot for slot in self.case.arguments.slots if slot.dtype in _8_BITS]
        return replace(call.work(self.settings.cell.phase), in_8_bits=len(narrow) > 1)

    @property
    def reference_for_rivals(self) -> Callable[..., Any]:
        return self.call.reference or self.call.fn

    def check_rivals(self) -> list[CallChecker]:
        if self.call.rival is None:
            return []
        self.case.put_back()
        case = self._cleanup.enter_context(open_case(self.settings, self.call, self.call.rival))
        call = replace(self.call, reference=self.reference_for_rivals)
        with blaming_the_rival():
            checker = check_rival(case, call, self.settings)
        if self._pass not in checker.first.seconds:
            raise DlbenchError(
                "The rival has no gradient. Declare phases=['forward'], or use another."
            )
        return [checker]

    def workloads_of(
        self,
        own: Timed,
        rivals: Sequence[Timed],
        first_call: float,
        work: Work,
        usual_cache: str,
    ) -> Workloads:
        """Of its passes or its steps. Its own code is loaded last, as a rival may share parts."""
        for timed in (*rivals, own):
            timed.load()
        return Workloads(
            own=_timed_code(own, "this code", self.settings.known),
            rivals=[_timed_code(rival, "the rival") for rival in rivals],
            first_call=first_call,
            work=work,
            percentiles=self.call.percentiles,
            usual_cache=usual_cache,
        )

    def _timed_pass(self, checker: CallChecker) -> TimedPass:
        if self.check:
            staged = checker.stage_for_timing(self._pass)
        else:
            checker.case.release_timed_values()
            staged = checker.case.stage_timed_values()
        return TimedPass(checker.case, checker.first, self._pass, staged)


def _timed_code(timed: Timed, label: str, known: KnownBehaviour | None = None) -> TimedCode:
    repeated_calls = RepeatedCalls(timed, label, known)
    workload = repeated_calls.workload()
    name = callable_name(timed.case.kernel.fn)
    return TimedCode(workload, name, partial(timed.peak_memory, workload), repeated_calls)


@contextmanager
def _sharing_any_failure(shared: SharedChecks, key: Hashable) -> Iterator[None]:
    """Whenever the code turns out to be wrong, the test's other phases fail too."""
    try:
        yield
    except CheckFailed as failed:
        shared[key] = failed.failure
        raise
