"""The forward or backward pass of a function, such as a kernel or a layer."""

from collections.abc import Callable, Hashable, Iterator, Mapping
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
from pytest_dlbench.benchmark.rivals import Rivals
from pytest_dlbench.benchmark.settings import BenchmarkSettings, PassedCheck, SharedChecks
from pytest_dlbench.benchmark.subject import CheckedSubject, TimedCode, Work, Workloads
from pytest_dlbench.checks import AnswerDigests, CallChecker, is_gradient_or_update
from pytest_dlbench.errors import CannotRun, CheckFailed, Failure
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
        has_reference = opened.loaded.reference is not None or self.call.reference is not None
        self.race = Rivals(settings.adapter, self.call.rival, callable_name, has_reference)
        self._rivals: dict[str, CallChecker] = {}
        self._rival_checks: dict[str, Check | None] = {}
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
        checkers = self.check_rivals()
        own = self._timed_pass(self.checker)
        rivals = self.race.each(checkers, self._timed_pass)
        return self.workloads_of(own, rivals, self._first_call, work, self.usual_cache)

    def check_again(self) -> None:
        self.checker.check_again()
        self.race.each(self._rivals, lambda rival: rival.check_again())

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

    def check_rivals(self) -> dict[str, CallChecker]:
        """By name, the checkers of those that pass."""
        for name, fn in self.race.given.items():
            with self.race.blaming(name):
                self._rivals[name], self._rival_checks[name] = self._check_rival(fn)
        return self._rivals

    def _check_rival(self, fn: Callable[..., Any]) -> tuple[CallChecker, Check | None]:
        """A module may store its weights in another way, such as transposed.

        Its outputs then differ when the reference borrows them, so it is compared with this code as
        both are. That does not excuse a wrong gradient beside right outputs.
        """
        try:
            return self._compare_rival(fn, lends_weights=True)
        except CheckFailed as failed:
            tensor = failed.failure.tensor
            if not self.case.initial or tensor is None or is_gradient_or_update(tensor):
                raise
        return self._compare_rival(fn, lends_weights=False)

    def _compare_rival(
        self, fn: Callable[..., Any], lends_weights: bool
    ) -> tuple[CallChecker, Check | None]:
        # Rivals may share modules, and each has to borrow them as the test made them.
        for checker in reversed([self.checker, *self._rivals.values()]):
            checker.case.put_back()
        call = self.call if lends_weights else replace(self.call, reference=None)
        reference = self.reference_for_rivals if lends_weights else self.call.fn
        with ExitStack() as unless_it_passes:
            case = unless_it_passes.enter_context(open_case(self.settings, call, fn))
            case.lends_weights = lends_weights
            passed = check_rival(case, replace(call, reference=reference), self.settings)
            self._cleanup.enter_context(unless_it_passes.pop_all())
        return passed

    def workloads_of(
        self,
        own: Timed,
        rivals: Mapping[str, Timed],
        first_call: float,
        work: Work,
        usual_cache: str,
    ) -> Workloads:
        """Of its passes or its steps. Its own code is loaded last, as a rival may share parts."""
        self.race.each(rivals, lambda timed: timed.load())
        own.load()
        own_code = _timed_code(own, "this code", self.check, self.settings.known)
        rival_code = {}
        for name, timed in self.race.remaining(rivals).items():
            with self.race.blaming(name):
                rival_code[name] = _timed_code(timed, "the rival", self._rival_checks[name])
        return Workloads(
            own=replace(own_code, name=self.description.model or callable_name(self.call.fn)),
            rivals=rival_code,
            race=self.race,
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


def _timed_code(
    timed: Timed, label: str, check: Check | None, known: KnownBehaviour | None = None
) -> TimedCode:
    repeated_calls = RepeatedCalls(timed, label, known)
    workload = repeated_calls.workload()
    peak_memory = partial(timed.peak_memory, workload)
    return TimedCode(workload, None, peak_memory, repeated_calls, check, timed.case.parameters)


@contextmanager
def _sharing_any_failure(shared: SharedChecks, key: Hashable) -> Iterator[None]:
    """Whenever the code turns out to be wrong, the test's other phases fail too."""
    try:
        yield
    except CheckFailed as failed:
        shared[key] = failed.failure
        raise
