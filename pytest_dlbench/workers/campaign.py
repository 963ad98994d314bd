"""Runs tests in fresh workers, again and again, until each has been measured enough.

Starting a framework takes seconds, so each worker, or pair of them, walks every unsettled test.
"""

import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.records import Figure, Result, from_json
from pytest_dlbench.timing.engine import Block
from pytest_dlbench.workers import turns
from pytest_dlbench.workers.channel import Message
from pytest_dlbench.workers.process import Answers, WorkerDied
from pytest_dlbench.workers.sides import Side


@dataclass
class Track:
    """One test, over all the processes that ran it.

    Attributes:
        reports: pytest's, from the first process, or from a later one in which it did not pass.
        failure: Why it has no reports to speak for it.
        unpaired: Why there is nothing to compare it with. An empty string if it is new.
        apart: The two sides do not fit in memory together, so they run one after the other.
    """

    nodeid: str
    reports: list[Message] = field(default_factory=list)
    new: list[Result] = field(default_factory=list)
    old: list[Result] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    failure: str | None = None
    unpaired: str | None = None
    ended: bool = False
    apart: bool = False

    def note(self, answer: Message) -> Result | None:
        """Take in a worker's last word on the test."""
        result = _result(answer)
        if result is None or not self.new:
            self.reports = answer["reports"]
        self.new += [result] if result else []
        self.ended = result is None or self.failure is not None
        return result


class _OldSideEnded(Exception):
    pass


class Campaign:
    def __init__(
        self,
        start: Callable[[Side, int], Answers],
        new: Side,
        old: Side | None,
        progress: Callable[[str], None],
    ) -> None:
        self._start, self._new, self._old, self._progress = start, new, old, progress
        self._workers: dict[int, Answers] = {}
        self._rng = random.Random()
        self._core: int | None = None
        self.old_tests: list[str] = []
        self._old_errors: dict[str, str] = {}

    def run(
        self, nodeids: Sequence[str], is_settled: Callable[[Track], bool]
    ) -> Generator[Track, None, None]:
        """Yields each test as soon as it is settled. Close it, and no worker is left."""
        pending = [Track(nodeid) for nodeid in nodeids]
        try:
            while pending:
                for index, track in enumerate(pending):
                    self._progress(
                        f"process {len(track.new) + 1}, test {index + 1} of {len(pending)}"
                    )
                    self._visit(track)
                    track.ended = track.ended or is_settled(track)
                    if track.ended:
                        yield track
                pending = [track for track in pending if not track.ended]
                for worker in self._workers.values():
                    worker.dismiss()
                self._end_workers(patient=True)
        finally:
            self._end_workers(patient=False)

    def _end_workers(self, patient: bool) -> None:
        for key in list(self._workers):
            self._workers[key].kill(patient)
            del self._workers[key]

    def _muster(self) -> None:
        """Start whichever are not running, at the same time."""
        sides = [side for side in (self._new, self._old) if side is not None]
        absent = [s for s in sides if id(s) not in self._workers or not self._workers[id(s)].alive]
        # The hash seed changes the interpreter's speed, so the two sides of a pair share one.
        hash_seed = self._rng.randrange(1, 2**32)
        try:
            for side in absent:
                self._workers[id(side)] = self._start(side, hash_seed)
            for side in absent:
                self._workers[id(side)].await_hello()
        except WorkerDied as death:
            raise DlbenchError(f"The worker for {side.name} did not start: {death}") from None
        if self._old:
            hello = self._workers[id(self._old)].hello
            self.old_tests, self._old_errors = hello["tests"], hello["errors"]

    def _visit(self, track: Track) -> None:
        self._muster()
        new = self._workers[id(self._new)]
        old = self._workers[id(self._old)] if self._old else None
        if old and track.unpaired is None and track.nodeid not in self.old_tests:
            errors = [
                text for where, text in self._old_errors.items() if track.nodeid.startswith(where)
            ]
            track.unpaired = f"the baseline cannot be collected: {errors[0]}" if errors else ""
        # The code is the same in every process, so the first one's check stands for the rest.
        order = {"run": track.nodeid, "check": not track.new, "race": not track.new}
        paired = old is not None and track.unpaired is None
        try:
            if not track.apart:
                answer = new.ask({**order, "turns": paired})
                if "ready" in answer and old:
                    self._take_turns(track, new, old, {**order, "race": False, "turns": True})
                    answer = new.ask({"stop": True})
                track.apart = paired and _lacked_memory(f"{track.unpaired} {answer['summary']}")
            if track.apart:
                answer = self._one_after_the_other(track, order)
        except WorkerDied as death:
            track.failure, track.ended = f"Not timed: {death}", True
            # The other side may be half-way through this test.
            self._end_workers(patient=False)
            return
        if track.note(answer) and answer["origin"]:
            name = self._new.name.capitalize()
            track.failure, track.ended = (
                f"{name} did not run its own code: {answer['origin']}.",
                True,
            )

    def _one_after_the_other(self, track: Track, order: Message) -> Message:
        """Each in a process that has the device to itself. Returns the new side's answer."""
        assert self._old is not None
        self._end_workers(patient=False)
        answers, hash_seed, track.unpaired = {}, self._rng.randrange(1, 2**32), None
        for side in self._rng.sample([self._new, self._old], 2):
            worker = self._workers[id(side)] = self._start(side, hash_seed)
            worker.await_hello()
            race = order["race"] and side is self._new
            answers[id(side)] = worker.ask({**order, "race": race, "turns": False})
            self._end_workers(patient=False)
        ours, theirs = answers[id(self._new)], answers[id(self._old)]
        new, old = _result(ours), _result(theirs)
        if theirs["origin"]:
            track.failure = f"The baseline did not run its own code: {theirs['origin']}."
        if old is None:
            track.unpaired = f"the baseline gave no time: {_why(theirs)}"
        elif new:
            track.old.append(old)
            track.ratios.append(Figure.of(new).seconds / Figure.of(old).seconds)
        return ours

    def _take_turns(self, track: Track, new: Answers, old: Answers, order: Message) -> None:
        def old_says(message: Message) -> Message:
            try:
                return old.ask(message)
            except WorkerDied as death:
                raise _OldSideEnded(str(death).splitlines()[0].rstrip(".")) from None

        def turn(ask: Callable[[Message], Message]) -> Block:
            answer = ask({"turn": True, "core": self._core})
            if "block" not in answer and ask is old_says:
                raise _OldSideEnded(_why(answer))
            if "block" not in answer:
                raise WorkerDied(_why(answer))
            self._core = answer["core"]
            return [(seconds, wait) for seconds, wait in answer["block"]]

        try:
            answer, ratio = old_says(order), None
            if "ready" in answer:
                ratio = turns.ratio(partial(turn, new.ask), partial(turn, old_says), self._rng)
                answer = old_says({"stop": True})
            result = _result(answer)
            if answer["origin"] and self._old:
                track.failure = f"The baseline did not run its own code: {answer['origin']}."
            if result is None or ratio is None:
                raise _OldSideEnded(_why(answer))
        except _OldSideEnded as ended:
            hint = ". If that is generated, pass --dl-build" if "No module" in str(ended) else ""
            track.unpaired = f"the baseline gave no time: {ended}{hint}"
            for _ in range(10):  # The new side still owes a result of its own.
                turn(new.ask)
        else:
            track.old.append(result)
            track.ratios.append(ratio)


def _result(answer: Message) -> Result | None:
    """The result of a test that passed from setup to teardown."""
    reports = answer["reports"]
    payload = reports[-1].get("dlbench") or {}
    passed = all(report["outcome"] == "passed" for report in reports)
    return from_json(Result, payload["result"]) if passed and payload.get("result") else None


def _lacked_memory(text: str) -> bool:
    return "out of memory" in text.lower()


def _why(answer: Message) -> str:
    return str(answer["summary"] or "it did not call dlbench")
