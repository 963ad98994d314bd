"""Runs tests in fresh workers, again and again, until each has been measured enough.

Starting a framework takes seconds, so each worker, or pair of them, walks every unsettled test.
"""

import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import BenchmarkTime, Result, Verdict
from pytest_dlbench.timing import Block
from pytest_dlbench.workers import cores, turns
from pytest_dlbench.workers.benchmark_state import BenchmarkState, Counterpart, result_of
from pytest_dlbench.workers.channel import Message
from pytest_dlbench.workers.process import Answers, WorkerDied
from pytest_dlbench.workers.revisions import counterparts
from pytest_dlbench.workers.revisions.sides import CodeVersion

# Today's side owes a result of its own, even where the baseline takes no turns.
_TURNS_ALONE = 10
_NOT_COLLECTED = (
    "the baseline has no such test, and today's cannot be made with the baseline's code"
)


@dataclass(frozen=True)
class Baseline:
    """`with_todays_tests` gives the baseline's code under today's test files, if those differ."""

    side: CodeVersion
    with_todays_tests: Callable[[], CodeVersion] | None = None


@dataclass(frozen=True)
class _Timed:
    """The baseline's half of a pair. It has no `ratio` if the two took no turns."""

    result: Result
    ratio: float | None
    call: Message | None


class _Ended(Exception):
    """A side answered a turn with the end of its test."""

    def __init__(self, worker: Answers, answer: Message) -> None:
        self.worker, self.answer = worker, answer


class Repeater:
    """Attributes:
    new_tests, old_tests: The benchmarks that each side has, whether or not they are run.
    """

    def __init__(
        self,
        start: Callable[[CodeVersion, int], Answers],
        new: CodeVersion,
        baseline: Baseline | None,
        progress: Callable[[str], None],
    ) -> None:
        self._start, self._new, self._baseline, self._progress = start, new, baseline, progress
        self._workers: dict[int, Answers] = {}
        self._rng = random.Random()
        self._hash_seed = 0
        self._environment: dict[str, str] = {}
        self._core: int | None = None
        self._pending: list[BenchmarkState] = []
        self.new_tests: dict[str, None] = {}
        self.old_tests: dict[str, None] = {}
        self._old_errors: dict[str, Message] = {}

    @property
    def unsettled(self) -> list[BenchmarkState]:
        """The tests that have been measured, but not enough."""
        return [track for track in self._pending if track.new and not track.ended]

    def run(
        self, nodeids: Sequence[str], is_settled: Callable[[BenchmarkState], bool]
    ) -> Generator[BenchmarkState, None, None]:
        """Yields each test as soon as it is settled. Close it, and no worker is left."""
        self._pending = [BenchmarkState(nodeid) for nodeid in nodeids]
        try:
            while pending := [track for track in self._pending if not track.ended]:
                # It changes the interpreter's speed, so the two sides of a pair share one.
                self._hash_seed = self._rng.randrange(1, 2**32)
                if self._baseline and (any(t.disturbed for t in pending) or cores.are_busy()):
                    self._environment = cores.when_shared()
                for index, track in enumerate(pending):
                    self._progress(
                        f"process {len(track.new) + 1}, test {index + 1} of {len(pending)}"
                    )
                    self._visit(track)
                    track.ended = track.ended or is_settled(track)
                    if track.ended:
                        yield track
                for worker in self._workers.values():
                    worker.dismiss()
                self._end_workers(patient=True)
        finally:
            self._end_workers(patient=False)

    def _end_workers(self, patient: bool) -> None:
        for key in list(self._workers):
            self._workers[key].kill(patient)
            del self._workers[key]

    def _running(self, *sides: CodeVersion) -> Answers:
        """Start whichever are not running, at the same time. Returns the first one's worker."""
        absent = [s for s in sides if id(s) not in self._workers or not self._workers[id(s)].alive]
        try:
            for side in absent:
                adjusted = replace(side, environment=side.environment | self._environment)
                self._workers[id(side)] = self._start(adjusted, self._hash_seed)
            for side in absent:
                self._workers[id(side)].await_hello()
        except WorkerDied as death:
            raise DlbenchError(f"The worker for {side.name} did not start: {death}") from None
        for side in absent:
            hello = self._workers[id(side)].hello
            if side is self._new:
                self.new_tests = dict.fromkeys(hello["tests"])
            elif self._baseline and side is self._baseline.side:
                self.old_tests, self._old_errors = dict.fromkeys(hello["tests"]), hello["errors"]
        return self._workers[id(sides[0])]

    def _visit(self, track: BenchmarkState) -> None:
        new = self._running(self._new, *([self._baseline.side] if self._baseline else []))
        order = {"run": track.nodeid, "full_check": not track.new, "race": not track.new}
        paired = self._baseline is not None and track.unpaired is None
        try:
            if not track.apart:
                answer, timed = self._side_by_side(track, new, {**order, "turns": paired})
                track.apart = track.apart or (paired and answer["out_of_memory"])
            if track.apart:
                answer, timed = self._one_after_the_other(track, {**order, "turns": False})
        except WorkerDied as death:
            track.failure, track.ended = f"Not timed: {death}", True
            track.baseline_timed = track.nodeid in self.old_tests
            # The other side may be half-way through this test.
            self._end_workers(patient=False)
            return
        result = track.note(answer)
        if result and answer["origin"]:
            name = self._new.name.capitalize()
            track.failure = f"{name} did not run its own code: {answer['origin']}."
        if track.failure or answer["outcome"] == "failed":
            track.ended, track.baseline_timed = True, track.nodeid in self.old_tests
        elif result is None:
            track.baseline_timed = bool(track.old) or self._baseline_times(track.nodeid)
        elif timed:
            self._add_pair(track, result, timed)

    def _side_by_side(
        self, track: BenchmarkState, new: Answers, order: Message
    ) -> tuple[Message, _Timed | None]:
        """Returns today's answer, and the baseline's half of the pair."""
        answer, timed, took_turns = new.ask(order), None, False
        while "ready" in answer:  # More than once if a plugin runs a failed test again.
            track.call, took_turns = answer["call"], True
            try:
                timed = self._time_baseline(track, new)
                for _ in range(0 if timed and timed.ratio else _TURNS_ALONE):
                    self._turn(new)
                answer = new.ask({"stop": True})
            except _Ended as ended:
                answer, timed = ended.answer, None
        if order["turns"] and not took_turns and result_of(answer):
            track.call = answer["call"]
            timed = self._time_baseline(track, None)
        return answer, timed

    def _one_after_the_other(
        self, track: BenchmarkState, order: Message
    ) -> tuple[Message, _Timed | None]:
        """Each in a process that has the device to itself."""
        track.unpaired, timed = None, None
        baseline_first = track.call is not None and self._rng.random() < 0.5
        self._end_workers(patient=False)
        if baseline_first:
            timed = self._time_baseline(track, None)
            self._end_workers(patient=False)
        answer = self._running(self._new).ask(order)
        self._end_workers(patient=False)
        if not baseline_first and result_of(answer):
            track.call = answer["call"]
            timed = self._time_baseline(track, None)
            self._end_workers(patient=False)
        return answer, timed

    def _time_baseline(self, track: BenchmarkState, new: Answers | None) -> _Timed | None:
        """With the first counterpart that gives a time. It takes turns with `new`, if given."""
        if track.counterparts is None:
            gone = [nodeid for nodeid in self.old_tests if nodeid not in self.new_tests]
            track.counterparts = counterparts.of(track.nodeid, track.call, self.old_tests, gone)
            for where, error in self._old_errors.items():
                if track.nodeid.startswith(where) and track.nodeid not in self.old_tests:
                    track.unpaired = counterparts.cannot_run(error["text"], error["lacks"])
        while track.counterparts and track.unpaired is None:
            counterpart = track.counterparts[0]
            if (old := self._worker_of(counterpart)) is None:
                self._drop_counterpart(track, track.why_new or _NOT_COLLECTED)
                continue
            answer, ratio = self._run_counterpart(track, counterpart, old, new)
            is_own = counterpart == Counterpart(track.nodeid) and not answer["other_inputs"]
            if answer["origin"]:
                track.failure = f"The baseline did not run its own code: {answer['origin']}."
                return None
            if result := result_of(answer):
                call = answer["call"] or {"outside_tests": False, "file_changed": True}
                doubtful = call["file_changed"] and not call["outside_tests"]
                track.may_be_todays_code = counterpart.from_todays_file and doubtful
                track.on_todays_inputs = answer["other_inputs"]
                return _Timed(result, ratio, answer["call"])
            if answer["out_of_memory"] and not track.apart:
                track.apart = True
                return None
            if answer["outcome"] == "failed" and (is_own or track.old):
                track.unpaired = counterparts.cannot_run(answer["summary"], answer["lacks"])
            else:
                why = answer["summary"] or "it did not call dlbench"
                self._drop_counterpart(track, f"the baseline's code gave no time for it: {why}")
        return None

    def _worker_of(self, counterpart: Counterpart) -> Answers | None:
        """None if there is no such test."""
        assert self._baseline is not None
        if not counterpart.from_todays_file:
            return self._running(self._baseline.side)
        if self._baseline.with_todays_tests is None:
            return None
        try:
            worker = self._running(self._baseline.with_todays_tests())
        except DlbenchError:  # Today's conftest.py needs something that the baseline lacks.
            self._baseline = Baseline(self._baseline.side)
            return None
        return worker if counterpart.nodeid in worker.hello["tests"] else None

    def _run_counterpart(
        self, track: BenchmarkState, counterpart: Counterpart, old: Answers, new: Answers | None
    ) -> tuple[Message, float | None]:
        """Its last answer, and the ratio if the two took turns."""
        order = {
            "run": counterpart.nodeid,
            "full_check": not track.old,
            "race": False,
            "turns": new is not None,
            "todays_call": track.call,
            "renamed": counterpart.nodeid != track.nodeid,
        }
        ratio = None
        try:
            answer = old.ask(order)
            while "ready" in answer:
                assert new is not None
                try:
                    ratio = turns.ratio(
                        partial(self._turn, new), partial(self._turn, old), self._rng
                    )
                    answer = old.ask({"stop": True})
                except _Ended as ended:
                    if ended.worker is new:
                        old.kill()
                        raise
                    answer = ended.answer
        except WorkerDied as death:
            if old.alive:
                raise
            summary = str(death).splitlines()[0].rstrip(".")
            answer = dict.fromkeys(("origin", "lacks", "other_inputs"), False)
            answer |= {"outcome": "failed", "summary": summary}
            answer["out_of_memory"] = death.out_of_memory
        return answer, ratio

    def _turn(self, worker: Answers) -> Block:
        answer = worker.ask({"turn": True, "core": self._core})
        if "block" not in answer:
            raise _Ended(worker, answer)
        self._core = answer["core"]
        return [(seconds, wait) for seconds, wait in answer["block"]]

    def _add_pair(self, track: BenchmarkState, result: Result, timed: _Timed) -> None:
        old, new = BenchmarkTime.of(timed.result), BenchmarkTime.of(result)
        if change := counterparts.mismatch(track, old, new, timed.call):
            self._drop_counterpart(
                track, f"the baseline's code cannot be given its inputs: {change}"
            )
        else:
            track.old.append(timed.result)
            track.ratios.append(timed.ratio or new.seconds / old.seconds)

    def _drop_counterpart(self, track: BenchmarkState, why: str) -> None:
        assert track.counterparts
        del track.counterparts[0]
        track.old, track.ratios, track.why_new = [], [], why
        if not track.counterparts:
            track.unpaired = Verdict("new", reason=track.why_new)

    def _baseline_times(self, nodeid: str) -> bool:
        """For a test that gave no time today, and did not fail."""
        if self._baseline is None or nodeid not in self.old_tests:
            return False
        order = {"run": nodeid, "full_check": False, "race": False, "turns": False}
        try:
            return result_of(self._running(self._baseline.side).ask(order)) is not None
        except WorkerDied:
            return False
