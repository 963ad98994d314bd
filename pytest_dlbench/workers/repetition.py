"""Runs tests in new workers, again and again, until each has been measured enough.

Starting a worker takes time, so each one, or each pair, runs every unsettled test that has been
begun. It begins others only while it is young, so that the first tests do not wait for the last.
"""

import random
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import replace

from pytest_dlbench.workers import cores
from pytest_dlbench.workers.baseline import BaselineRunner, BaselineTime, TodayLeftTurns, add_pair
from pytest_dlbench.workers.benchmark_state import BenchmarkState, result_of
from pytest_dlbench.workers.explanation import Explainer, Explaining
from pytest_dlbench.workers.forker import Forker
from pytest_dlbench.workers.messages import Finished
from pytest_dlbench.workers.processes import WorkerCommand, WorkerDied, new_hash_seed
from pytest_dlbench.workers.revisions.sides import BaselineCode, CodeVersion
from pytest_dlbench.workers.scheduler import (
    CROWDED_PAIR,
    MEDIUM_PAIR,
    PAIR,
    REPETITION,
    SHORT_PAIR,
    SPIKY_PAIR,
    Participant,
    Schedule,
    Scheduler,
)
from pytest_dlbench.workers.supervisor import Supervisor

# Workers begin further tests until they have run for this many times what it took to set them up.
_LIFE_PER_SETUP = 5
# Seconds. If a pair costs a test more than this before any sampling, it has long turns.
_DEAR_PAIR = 0.6
# A test that is still open after so many pairs may need longer to get up to speed in each turn.
_SHORT_PAIRS = 6


class Repeater:
    """Measures today's code in one new worker after another, beside the baseline's if given.

    `make_command` takes the code that a worker is to run, and its hash seed.
    """

    def __init__(
        self,
        make_command: Callable[[CodeVersion, int], WorkerCommand],
        today: CodeVersion,
        baseline: BaselineCode | None,
        progress: Callable[[str], None],
        other_jobs: cores.OtherJobs,
        forker: Forker | None,
        explaining: Explaining | None,
    ) -> None:
        self._other_jobs = other_jobs
        self._forker = forker
        self._make_command = make_command
        self._today = today
        self._progress = progress
        self._rng = random.Random()
        self._scheduler = Scheduler()
        self._supervisor = Supervisor(self._command_for, progress, forker=forker)
        self._baseline: BaselineRunner | None = None
        if baseline:
            self._baseline = BaselineRunner(baseline, today, self._supervisor, self._scheduler)
        self._explainer: Explainer | None = None
        if explaining and self._baseline:
            self._explainer = Explainer(explaining, today, self._baseline, self._supervisor)
        self._hash_seed = 0
        self._extra_environment: dict[str, str] = {}
        self._states: list[BenchmarkState] = []
        self._share_of_start = 0.0
        self._is_crowded = False

    @property
    def new_tests(self) -> Collection[str]:
        """The benchmarks that today's code has, whether or not they are run."""
        return self._supervisor.tests(self._today)

    @property
    def old_tests(self) -> Collection[str]:
        """The benchmarks that the baseline has, whether or not they are run."""
        return self._supervisor.tests(self._baseline.version) if self._baseline else ()

    @property
    def unsettled(self) -> list[BenchmarkState]:
        """The tests that have been measured, but not enough."""
        return [state for state in self._states if state.new and not state.ended]

    def run(
        self, nodeids: Sequence[str], is_settled: Callable[[BenchmarkState], bool]
    ) -> Generator[BenchmarkState, None, None]:
        """Yield each test as soon as it is settled. Close this, and no worker is left."""
        self._states = [BenchmarkState(nodeid) for nodeid in nodeids]
        waiting = deque(self._states)
        with self._supervisor:
            while waiting or self.unsettled:
                for state in self._in_new_workers(waiting):
                    if state.ended:  # It failed, or gave no time.
                        yield state
                    elif is_settled(state):
                        state.ended = True
                        yield from self._explainer.explained(state) if self._explainer else [state]
                goes_on = waiting or self.unsettled
                self._supervisor.dismiss(
                    self._explainer.keys if self._explainer and goes_on else ()
                )

    def _in_new_workers(self, waiting: deque[BenchmarkState]) -> Iterator[BenchmarkState]:
        """Measure each unsettled test once more, and then some that are `waiting`. Yields each."""
        begun = self.unsettled
        self._prepare_environment()
        seconds_to_start = self._start_workers(begun)
        self._share_of_start = seconds_to_start / (len(begun) or len(waiting))
        started = time.monotonic()
        # A fixture that many tests share is set up by the first of them, again in every worker.
        longest_setup = 0.0
        for state in begun:
            self._measure_once(state)
            longest_setup = max(longest_setup, state.seconds_off_turns)
            yield state
        while waiting:
            life = _LIFE_PER_SETUP * (seconds_to_start + longest_setup)
            if time.monotonic() - started > life and self.unsettled:
                return
            state = waiting.popleft()
            self._measure_once(state)
            longest_setup = max(longest_setup, state.seconds_off_turns)
            yield state

    def _start_workers(self, begun: Sequence[BenchmarkState]) -> float:
        """Returns the seconds that they took."""
        if begun and begun[0].runs_apart:
            return 0.0
        versions = [self._today, self._baseline.version] if self._baseline else [self._today]
        self._supervisor.start(*versions)
        return max(self._supervisor.worker(version).seconds_to_start for version in versions)

    def _prepare_environment(self) -> None:
        self._hash_seed = new_hash_seed()
        self._is_crowded = bool(self._baseline) and self._other_jobs.have_been_busy()
        if self._is_crowded:
            self._extra_environment = cores.environment_when_shared()
            if self._forker:
                self._forker.add_variables(self._extra_environment)

    def _command_for(self, version: CodeVersion) -> WorkerCommand:
        command = self._make_command(version, self._hash_seed)
        return replace(command, environment={**command.environment, **self._extra_environment})

    def _measure_once(self, state: BenchmarkState) -> None:
        decided = sum(one.ended for one in self._states)
        self._progress(f"{decided} of {len(self._states)} tests done, process {len(state.new) + 1}")
        started = time.monotonic()
        state.seconds_in_turns = 0.0
        self._add_process(state)
        seconds = time.monotonic() - started
        state.seconds_off_turns = seconds - state.seconds_in_turns
        state.seconds += seconds + self._share_of_start

    def _add_process(self, state: BenchmarkState) -> None:
        """Add one process's result to `state`, with the baseline's beside it if there is one."""
        try:
            finished, old = self._run_both_sides(state)
        except WorkerDied as death:
            state.fail(f"Not timed: {death}")
            state.baseline_timed = state.nodeid in self.old_tests
            self._supervisor.kill_all()  # The baseline may be half-way through this test.
            return
        result = state.add(finished)
        if result and finished.foreign_code:
            name = self._today.name.capitalize()
            state.fail(f"{name} did not run its own code: {finished.foreign_code}.")
        if state.failure or finished.outcome == "failed":
            state.baseline_timed = state.nodeid in self.old_tests
        elif result is None and self._baseline:
            state.baseline_timed = bool(state.old) or self._baseline.gives_time(state.nodeid)
        elif result and old:
            add_pair(state, result, old)

    def _run_both_sides(self, state: BenchmarkState) -> tuple[Finished, BaselineTime | None]:
        """How today's test ended, and the baseline's half of the pair if it has one."""
        if self._baseline is None:
            return self._start_today(state, REPETITION).finished(), None
        if not state.runs_apart:
            self._supervisor.start(self._today, self._baseline.version)
            if state.unpaired:
                return self._start_today(state, REPETITION).finished(), None
            finished, old = self._side_by_side(state, self._baseline)
            state.runs_apart = state.runs_apart or finished.out_of_memory
            if not state.runs_apart:
                return finished, old
        return self._one_after_the_other(state, self._baseline)

    def _start_today(self, state: BenchmarkState, schedule: Schedule) -> Participant:
        order = state.next_order(state.nodeid, state.new)
        return Participant(self._supervisor.worker(self._today), order, schedule)

    def _pair_schedule(self, state: BenchmarkState) -> Schedule:
        # The first pair's time off turns is mostly the whole check, which later ones do not make.
        off_turns = state.seconds_off_turns if len(state.ratios) > 1 else 0.0
        if state.has_spikes:
            return SPIKY_PAIR
        if self._share_of_start + off_turns > _DEAR_PAIR:
            return PAIR
        if self._is_crowded:
            return CROWDED_PAIR
        return SHORT_PAIR if 0 < len(state.ratios) < _SHORT_PAIRS else MEDIUM_PAIR

    def _side_by_side(
        self, state: BenchmarkState, baseline: BaselineRunner
    ) -> tuple[Finished, BaselineTime | None]:
        today = self._start_today(state, self._pair_schedule(state))
        if not today.is_waiting:  # It has failed, or cannot take turns, as with `pedantic`.
            finished = today.finished()
            return finished, _measure_afterwards(state, finished, baseline)
        old = None
        while today.is_waiting:  # More than once if a plugin runs a failed test again.
            old = self._take_turns(state, today, baseline)
        return today.finished(), old

    def _take_turns(
        self, state: BenchmarkState, today: Participant, baseline: BaselineRunner
    ) -> BaselineTime | None:
        state.call = today.call
        try:
            old = baseline.measure(state, today)
        except TodayLeftTurns:
            return None
        if old and old.ratio:
            today.end_turns()
        else:
            self._scheduler.finish_alone(today)
        return old

    def _one_after_the_other(
        self, state: BenchmarkState, baseline: BaselineRunner
    ) -> tuple[Finished, BaselineTime | None]:
        """Run each side in a process that has the device to itself, in random order."""
        state.unpaired = None
        old = None
        baseline_first = state.call is not None and self._rng.random() < 0.5
        self._supervisor.kill_all()
        if baseline_first:
            old = baseline.measure(state, None)
            self._supervisor.kill_all()
        finished = self._start_today(state, REPETITION).finished()
        self._supervisor.kill_all()
        if not baseline_first:
            old = _measure_afterwards(state, finished, baseline)
            self._supervisor.kill_all()
        return finished, old


def _measure_afterwards(
    state: BenchmarkState, today: Finished, baseline: BaselineRunner
) -> BaselineTime | None:
    """Time the baseline without turns, if today's test gave a time."""
    if result_of(today) is None:
        return None
    state.call = today.call
    return baseline.measure(state, None)
