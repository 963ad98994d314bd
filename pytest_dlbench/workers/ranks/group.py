"""Ranks that answer as one worker. The parent carries their meetings, and keeps the deadline."""

import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait

from pytest_dlbench.communication import name_ranks
from pytest_dlbench.workers.channel import PROTOCOL, Message
from pytest_dlbench.workers.process import WorkerDied, ending
from pytest_dlbench.workers.ranks import blame
from pytest_dlbench.workers.ranks.start import Processes

_TO_START, _TO_LEAVE = 300.0, 10.0
# After one rank has failed: for the others to fail with it, and for a dead one to be noticed.
_GRACE = 2.0


@dataclass
class _Round:
    answers: dict[int, Message] = field(default_factory=dict)
    meeting: dict[int, str] = field(default_factory=dict)
    dead: list[int] = field(default_factory=list)

    @property
    def failed(self) -> dict[int, Message]:
        """In the order in which they did."""
        return {rank: answer for rank, answer in self.answers.items() if answer.get("summary")}


class RankGroup:
    def __init__(
        self, processes: Processes, size: int, timeout: float, progress: Callable[[str], None]
    ) -> None:
        self._processes, self._size = processes, size
        self._timeout, self._progress = timeout, progress
        self.hello, self.alive = Message(), True

    def await_hello(self) -> None:
        seconds = max(self._timeout, _TO_START)
        try:
            self._processes.connect(seconds)
        except WorkerDied:
            self.kill()
            raise
        self.hello = self._answer(seconds)
        if self.hello.get("protocol") != PROTOCOL:
            self.kill()
            raise WorkerDied("it has another release of pytest-dlbench. Install the same in both")

    def ask(self, message: Message) -> Message:
        self._tell(message)
        return self._answer(self._timeout) | {"core": None}

    def dismiss(self) -> None:
        self._tell({"quit": True})

    def kill(self, patient: bool = False) -> None:
        self.alive = False
        self._processes.end(_TO_LEAVE if patient else 0.0)

    def _tell(self, message: Message, ranks: Collection[int] | None = None) -> None:
        for rank, channel in self._processes.channels.items():
            with suppress(OSError):  # If it has died, the answer says how.
                if ranks is None or rank in ranks:
                    channel.send(message)

    def _heard(self, ranks: Collection[int], seconds: float) -> dict[int, Message | None]:
        """What has come from these. None is from one that has gone."""
        channels = {self._processes.channels[rank].reader: rank for rank in ranks}
        ready = wait(list(channels), max(min(seconds, 0.25), 0))
        heard: dict[int, Message | None] = {}
        for rank in (channels[reader] for reader in ready):  # type: ignore[index]
            try:
                heard[rank] = self._processes.channels[rank].receive()
            except (EOFError, OSError, ValueError):
                heard[rank] = None
        return heard or {rank: None for rank in self._processes.exited() if rank in ranks}

    def _answer(self, seconds: float) -> Message:
        found = self._await(seconds)
        ends = {(a.get("summary"), "reports" in a) for a in found.answers.values()}
        if len(found.answers) == self._size and len(ends) == 1:
            answer = found.answers[0]
            if answer.get("failure"):
                self.kill()  # What a failure left half done must not meet the next test.
            return answer
        try:
            raise WorkerDied(self._explain(found, seconds))
        finally:
            self.kill()

    def _await(self, seconds: float) -> _Round:
        """Until all have answered, or can get no further."""
        found, deadline = _Round(), time.monotonic() + seconds
        while time.monotonic() < deadline:
            if len(found.meeting) == self._size:
                self._tell({"shared": [found.meeting.pop(rank) for rank in range(self._size)]})
                deadline = time.monotonic() + seconds
            busy = [r for r in range(self._size) if r not in found.answers and r not in found.dead]
            if len(found.meeting) >= len(busy):
                break
            for rank, message in self._heard(busy, deadline - time.monotonic()).items():
                if message is None:
                    found.dead.append(rank)
                    found.meeting.pop(rank, None)
                elif "share" in message:
                    found.meeting[rank] = message["share"]
                elif "alive" in message:
                    self._progress(message["alive"])
                    if not (found.dead or found.failed):
                        deadline = time.monotonic() + seconds
                else:
                    found.answers[rank] = message
            if found.dead or found.failed:
                deadline = min(deadline, time.monotonic() + _GRACE)
        return found

    def _explain(self, found: _Round, seconds: float) -> str:
        whole = f"of {self._size}"
        if found.dead:
            rank = self._first_to_die(found.dead)
            status = self._processes.status(rank, _GRACE)
            how = "died" if status is None else ending(status)
            return f"rank {rank} {whole} {how}.\n{self._processes.output(rank)}".strip()
        for rank, answer in found.failed.items():
            if answer["failure"]:
                return f"rank {rank} {whole} failed.\n{answer['failure']}"
            return f"rank {rank} {whole} skipped the test, and others did not: {answer['summary']}"
        arrived = {*found.answers, *found.meeting}
        if len(arrived) == self._size:
            return f"{name_ranks(found.answers)} left the test, while others were still in it."
        stacks = self._stacks([rank for rank in range(self._size) if rank not in arrived])
        text = blame.stuck(arrived, stacks, f"{seconds:g} s (--dl-timeout)")
        for rank in (rank for rank, stack in stacks.items() if stack is None):
            for number in (
                signal.SIGABRT,
                signal.SIGCONT,
            ):  # faulthandler then writes where it was.
                self._processes.send_signal(rank, number)
            self._processes.status(rank, _GRACE)
            text += f"\n{self._processes.output(rank)}"
        return text.strip()

    def _first_to_die(self, dead: list[int]) -> int:
        """gloo aborts a rank whose peer has gone, so one that was killed otherwise is the cause."""
        return min(dead, key=lambda rank: self._processes.status(rank, _GRACE) == -signal.SIGABRT)

    def _stacks(self, ranks: list[int]) -> dict[int, list[str] | None]:
        stacks: dict[int, list[str] | None] = dict.fromkeys(ranks)
        self._tell({"where": True}, ranks)
        silent, deadline = set(ranks), time.monotonic() + _GRACE
        while silent and time.monotonic() < deadline:
            for rank, message in self._heard(silent, _GRACE).items():
                if message is None or "stack" in message:
                    stacks[rank] = message and message["stack"]  # type: ignore[assignment]
                    silent.discard(rank)
        return stacks
