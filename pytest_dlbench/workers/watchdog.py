"""Waits for every process of a worker to answer, and gives up on those that die or hang."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait as wait_until_readable

from pytest_dlbench.workers.messages import (
    Answer,
    Finished,
    Gather,
    Gathered,
    Heartbeat,
    Message,
    SendStack,
    Stack,
    ToWorker,
)
from pytest_dlbench.workers.processes import WorkerProcesses

# After one rank has failed: for the others to fail with it, and for a dead one to be noticed.
GRACE_SECONDS = 2.0
# How often to look for processes that have exited. A child of one can hold its channel open.
_POLL_SECONDS = 0.25


@dataclass
class Replies:
    """What has come from a worker's processes since it was given an order, by rank.

    Attributes:
        meeting: The values of the ranks that wait for the others at a Gather.
    """

    size: int
    answers: dict[int, Answer] = field(default_factory=dict)
    meeting: dict[int, str] = field(default_factory=dict)
    dead: list[int] = field(default_factory=list)

    @property
    def not_passed(self) -> dict[int, Finished]:
        """The ranks on which the test failed or was skipped, in the order in which it did."""
        return {
            rank: answer
            for rank, answer in self.answers.items()
            if isinstance(answer, Finished) and answer.summary
        }

    @property
    def went_wrong(self) -> bool:
        return bool(self.dead or self.not_passed)

    @property
    def unanswered(self) -> list[int]:
        """The live ranks that owe an answer."""
        return [r for r in range(self.size) if r not in self.answers and r not in self.dead]

    @property
    def common_answer(self) -> Answer | None:
        """Rank 0's answer, if every rank has answered and the test stands alike on them all."""
        states = {
            (type(answer), answer.summary if isinstance(answer, Finished) else None)
            for answer in self.answers.values()
        }
        if len(self.answers) == self.size and len(states) == 1:
            return self.answers[0]
        return None


class Watchdog:
    """Talks to a worker's processes with a deadline, and carries the meetings of its ranks."""

    def __init__(self, processes: WorkerProcesses, progress: Callable[[str], None]) -> None:
        self._processes = processes
        self._progress = progress

    def send(self, message: ToWorker, ranks: Collection[int] | None = None) -> None:
        """Send to the given ranks, or to all."""
        for rank, channel in self._processes.channels.items():
            if ranks is None or rank in ranks:
                with suppress(OSError):  # If it has died, waiting for its answer will say how.
                    channel.send(message)

    def wait(self, seconds: float) -> Replies:
        """Listen until all have answered, or can get no further, or are silent for `seconds`."""
        replies = Replies(len(self._processes.channels))
        deadline = time.monotonic() + seconds
        # Ranks that all wait for one which has answered or died will get no further.
        while len(replies.unanswered) > len(replies.meeting):
            heard = self._listen(replies.unanswered, deadline)
            got_further = [self._note(replies, rank, message) for rank, message in heard.items()]
            if replies.went_wrong:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif any(got_further):
                deadline = time.monotonic() + seconds
            if time.monotonic() >= deadline:
                break
        return replies

    def _note(self, replies: Replies, rank: int, message: Message | None) -> bool:
        """Take in one message. Returns whether it shows that the worker is getting further."""
        if message is None:
            replies.dead.append(rank)
            replies.meeting.pop(rank, None)
        elif isinstance(message, Heartbeat):
            self._progress(message.text)
            return True
        elif isinstance(message, Gather):
            replies.meeting[rank] = message.value
            if len(replies.meeting) == replies.size:
                self.send(Gathered([replies.meeting.pop(r) for r in range(replies.size)]))
                return True
        elif isinstance(message, Answer):
            replies.answers[rank] = message
        return False

    def stacks(self, ranks: Collection[int]) -> dict[int, list[str] | None]:
        """Where each of these ranks is, or None for one that does not say."""
        stacks: dict[int, list[str] | None] = dict.fromkeys(ranks)
        self.send(SendStack(), ranks)
        silent = set(ranks)
        deadline = time.monotonic() + GRACE_SECONDS
        while silent and time.monotonic() < deadline:
            for rank, message in self._listen(silent, deadline).items():
                if isinstance(message, Stack):
                    stacks[rank] = message.frames
                if message is None or isinstance(message, Stack):
                    silent.discard(rank)
        return stacks

    def _listen(self, ranks: Collection[int], deadline: float) -> dict[int, Message | None]:
        """What comes from these ranks in a short while. None stands for one that has gone."""
        descriptors = {rank: self._processes.channels[rank].fileno() for rank in ranks}
        seconds = min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
        if ready := wait_until_readable(list(descriptors.values()), seconds):
            return {rank: self._receive(rank) for rank in ranks if descriptors[rank] in ready}
        return {rank: None for rank in ranks if self._processes.exit_status(rank, 0) is not None}

    def _receive(self, rank: int) -> Message | None:
        try:
            return self._processes.channels[rank].receive()
        except (EOFError, OSError):
            return None
