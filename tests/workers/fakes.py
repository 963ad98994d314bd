"""A clock and workers that need no process and no real time."""

from pytest_dlbench.workers.messages import (
    EndTurns,
    Finished,
    Ready,
    RunTest,
    Samples,
    TakeTurn,
)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now


def finished(outcome="passed", **fields):
    return Finished(reports=[], outcome=outcome, **fields)


class FakeWorker:
    """Answers as a worker does whose test makes calls of `seconds` each.

    Args:
        seconds: A number, or a function of the number of the turn.
        turn_takes: How far each turn moves the clock.
        at_turn: By the number of a turn, what to answer or raise in place of samples.
        log: A list, shared between workers, to which each adds its name at each turn.
    """

    def __init__(
        self, name, clock, log, seconds=0.001, turn_takes=0.01, at_turn=None, core=None, end=None
    ):
        self.name, self.clock, self.log, self.core = name, clock, log, core
        self.seconds = seconds if callable(seconds) else lambda _: seconds
        self.turn_takes, self.at_turn = turn_takes, at_turn or {}
        self.end = end or finished()
        self.received = []

    @property
    def turns(self):
        return [message for message in self.received if isinstance(message, TakeTurn)]

    def ask(self, message):
        self.received.append(message)
        if isinstance(message, RunTest):
            return self.end if message.turn_seconds is None else Ready()
        if isinstance(message, EndTurns):
            return self.end
        number = len(self.turns)
        self.log.append(self.name)
        self.clock.now += self.turn_takes
        answer = self.at_turn.get(number, Samples([(self.seconds(number), 0.0)] * 3, self.core))
        if isinstance(answer, Exception):
            raise answer
        return answer
