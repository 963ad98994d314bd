"""The baseline's half of a gate: runs the counterpart of each of today's tests, and pairs them."""

from dataclasses import dataclass

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import BenchmarkTime, Result, Verdict
from pytest_dlbench.workers.benchmark_state import BenchmarkState, result_of
from pytest_dlbench.workers.messages import CallDescription, Finished, RunTest
from pytest_dlbench.workers.processes import WorkerDied
from pytest_dlbench.workers.revisions import counterparts
from pytest_dlbench.workers.revisions.counterparts import Counterpart
from pytest_dlbench.workers.revisions.sides import BaselineCode, CodeVersion
from pytest_dlbench.workers.scheduler import REPETITION, Participant, Scheduler, ratio_of_pair
from pytest_dlbench.workers.supervisor import Supervisor, Worker

_NOT_COLLECTED = (
    "the baseline has no such test, and today's cannot be made with the baseline's code"
)


@dataclass(frozen=True)
class BaselineTime:
    """The baseline's half of a pair. It has no `ratio` if the two sides took no turns."""

    result: Result
    ratio: float | None
    call: CallDescription | None


class TodayLeftTurns(Exception):
    """Today's test failed or died in one of its turns, so the pair is void."""


class BaselineRunner:
    """Runs the baseline's code for today's tests, in the workers of the given supervisor."""

    def __init__(
        self,
        code: BaselineCode,
        today: CodeVersion,
        supervisor: Supervisor[CodeVersion],
        scheduler: Scheduler,
    ) -> None:
        self.version = code.version
        self._with_todays_tests = code.with_todays_tests
        self._today = today
        self._supervisor = supervisor
        self._scheduler = scheduler

    def measure(self, state: BenchmarkState, today: Participant | None) -> BaselineTime | None:
        """Time the first counterpart that gives a time. It takes turns with `today`, if given.

        With None, `state` says why: it is unpaired, has failed, or has to run apart.
        """
        if state.counterparts is None:
            self._find_counterparts(state)
        while state.counterparts and state.unpaired is None:
            counterpart = state.counterparts[0]
            worker = self._worker_for(counterpart)
            if worker is None:
                _drop_counterpart(state, state.why_no_counterpart or _NOT_COLLECTED)
                continue
            finished, ratio = self._run(state, counterpart, worker, today)
            if finished.foreign_code:
                state.failure = f"The baseline did not run its own code: {finished.foreign_code}."
                return None
            if result := result_of(finished):
                state.may_be_todays_code = _may_be_todays_code(counterpart, finished.call)
                state.on_todays_test = counterpart.from_todays_file
                state.on_todays_inputs = finished.on_todays_inputs
                return BaselineTime(result, ratio, finished.call)
            if finished.out_of_memory and not state.runs_apart:
                state.runs_apart = True
                return None
            _note_no_time(state, counterpart, finished)
        return None

    def gives_time(self, nodeid: str) -> bool:
        """Whether the baseline's own test of that id passes, and is timed."""
        if nodeid not in self._supervisor.tests(self.version):
            return False
        test = Participant(self._supervisor.worker(self.version), RunTest(nodeid), REPETITION)
        try:
            return result_of(test.finished()) is not None
        except WorkerDied:
            return False

    def version_of(self, counterpart: Counterpart) -> CodeVersion:
        """The code in which a counterpart has given a time."""
        if counterpart.from_todays_file and self._with_todays_tests:
            return self._with_todays_tests()
        return self.version

    def _find_counterparts(self, state: BenchmarkState) -> None:
        old, new = self._supervisor.tests(self.version), self._supervisor.tests(self._today)
        state.counterparts = counterparts.candidates(state.nodeid, state.call, old, new)
        for file, error in self._supervisor.hellos[self.version].errors.items():
            if state.nodeid.startswith(file) and state.nodeid not in old:
                state.unpaired = counterparts.cannot_run(error.text, error.lacks_dependency)

    def _worker_for(self, counterpart: Counterpart) -> Worker | None:
        """None if no worker can collect that test."""
        if not counterpart.from_todays_file:
            return self._supervisor.worker(self.version)
        if self._with_todays_tests is None:
            return None
        try:
            version = self._with_todays_tests()
            worker = self._supervisor.worker(version)
        except DlbenchError:  # Today's conftest.py needs something that the baseline lacks.
            self._with_todays_tests = None
            return None
        return worker if counterpart.nodeid in self._supervisor.tests(version) else None

    def _run(
        self,
        state: BenchmarkState,
        counterpart: Counterpart,
        worker: Worker,
        today: Participant | None,
    ) -> tuple[Finished, float | None]:
        """How the counterpart ended, and the ratio if the two sides took turns."""
        order = state.next_baseline_order(counterpart)
        old = Participant(worker, order, today.schedule if today else REPETITION)
        ratio = None
        while today and old.is_waiting:  # More than once if a plugin runs a failed test again.
            turns = self._scheduler.run([today, old], today.schedule)
            state.seconds_in_turns += turns.elapsed
            if today in turns.left:
                worker.kill()  # It is half-way through the test.
                raise TodayLeftTurns
            if not turns.left:
                ratio = ratio_of_pair(turns, today.schedule)
                old.end_turns()
        try:
            return old.finished(), ratio
        except WorkerDied as death:
            summary = str(death).splitlines()[0].rstrip(".")
            return Finished([], "failed", summary, out_of_memory=death.out_of_memory), None


def add_pair(state: BenchmarkState, new: Result, old: BaselineTime) -> None:
    """Keep the baseline's half, unless it turns out to have done other work than today's."""
    assert state.counterparts
    change = counterparts.mismatch(state.counterparts[0], old.result, old.call, new, state.call)
    if change:
        _drop_counterpart(state, f"the baseline's code cannot be given its inputs: {change}")
        return
    state.old.append(old.result)
    if old.ratio:
        state.ratios.append(old.ratio)
    else:
        state.ratios.append(BenchmarkTime.of(new).seconds / BenchmarkTime.of(old.result).seconds)


def _may_be_todays_code(counterpart: Counterpart, call: CallDescription | None) -> bool:
    """Whether what the baseline timed may be defined in a test file that was taken from today."""
    if not counterpart.from_todays_file:
        return False
    return call is None or (call.file_changed and not call.outside_tests)


def _note_no_time(state: BenchmarkState, counterpart: Counterpart, finished: Finished) -> None:
    """Give up on the test if the baseline itself is broken, and otherwise on this counterpart."""
    is_own_test = counterpart == Counterpart(state.nodeid) and not finished.on_todays_inputs
    if finished.outcome == "failed" and (is_own_test or state.old):
        state.unpaired = counterparts.cannot_run(finished.summary or "", finished.lacks_dependency)
    else:
        why = finished.summary or "it did not call dlbench"
        _drop_counterpart(state, f"the baseline's code gave no time for it: {why}")


def _drop_counterpart(state: BenchmarkState, why: str) -> None:
    assert state.counterparts
    del state.counterparts[0]
    state.old.clear()
    state.ratios.clear()
    state.why_no_counterpart = why
    if not state.counterparts:
        state.unpaired = Verdict("new", reason=why)
