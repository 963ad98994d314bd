"""Participants take turns until a stop rule is met.

Repetition has one participant, a gate two and a contest many. They differ only in their `Schedule`.
"""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import msgspec

from pytest_dlbench.settings import TimingSettings
from pytest_dlbench.timing import (
    Block,
    clean_rounds,
    paired_ratio,
    paired_ratio_error,
    turn_orders,
    typical_seconds,
)
from pytest_dlbench.workers.messages import (
    Answer,
    CallDescription,
    EndTurns,
    Finished,
    Ready,
    RunTest,
    Samples,
    TakeTurn,
    ToWorker,
)
from pytest_dlbench.workers.processes import WorkerDied


class TakesTurns(Protocol):
    """What the scheduler needs of a participant."""

    @property
    def is_waiting(self) -> bool:
        """Whether it can be given a turn."""

    def take_turn(self, core: int | None) -> Samples | None:
        """Sample for one turn. None if it leaves the turns instead."""


@dataclass
class Turns:
    """What participants have sampled in their turns.

    Attributes:
        rounds: In each round, the block of each participant that had not left.
        left: Those that answered a turn with no samples, because their test failed or died.
        elapsed: The seconds on the clock from the first turn to the end of the last round.
    """

    participants: Sequence[TakesTurns]
    rounds: list[dict[TakesTurns, Block]] = field(default_factory=list)
    left: list[TakesTurns] = field(default_factory=list)
    elapsed: float = 0.0

    def blocks(self, participant: TakesTurns) -> list[Block]:
        return [blocks[participant] for blocks in self.rounds if participant in blocks]

    def all_blocks(self) -> list[Block]:
        return [block for blocks in self.rounds for block in blocks.values()]


class StopRule(Protocol):
    """A reason to take no more turns. It is asked after each round."""

    def is_met(self, turns: Turns) -> bool: ...


@dataclass(frozen=True)
class AfterRounds:
    """Stops after a fixed number of rounds."""

    rounds: int

    def is_met(self, turns: Turns) -> bool:
        return len(turns.rounds) >= self.rounds


@dataclass(frozen=True)
class AfterSampledSeconds:
    """Stops once everyone's samples, taken as one call each, add up to so many seconds."""

    seconds: float
    least_rounds: int

    def is_met(self, turns: Turns) -> bool:
        sampled = sum(seconds for block in turns.all_blocks() for seconds, _ in block)
        return len(turns.rounds) >= self.least_rounds and sampled >= self.seconds


@dataclass(frozen=True)
class AfterElapsedSeconds:
    """Stops once so many seconds have passed on the clock."""

    seconds: float
    least_rounds: int

    def is_met(self, turns: Turns) -> bool:
        return len(turns.rounds) >= self.least_rounds and turns.elapsed >= self.seconds


@dataclass(frozen=True)
class AfterSecondsEach:
    """Stops once a typical call from each turn adds up to so many seconds for each participant."""

    seconds: float
    least_rounds: int

    def is_met(self, turns: Turns) -> bool:
        if len(turns.rounds) < self.least_rounds:
            return False
        still_there = len(turns.rounds[-1])
        return sum(map(typical_seconds, turns.all_blocks())) > self.seconds * still_there


@dataclass(frozen=True)
class WhenRatioIsPrecise:
    """Stops once the ratio of two participants' times has a small enough standard error."""

    standard_error: float
    least_rounds: int
    least_undisturbed_rounds: int

    def is_met(self, turns: Turns) -> bool:
        if len(turns.rounds) < self.least_rounds:
            return False
        new, old = map(turns.blocks, turns.participants)
        return paired_ratio_error(new, old, self.least_undisturbed_rounds) <= self.standard_error


@dataclass(frozen=True)
class AfterCleanRounds:
    """Stops once two participants have had so many rounds in which neither waited for a core.

    If they have begun to wait, `least_rounds` will do, since a new pair costs less than the wait.
    """

    rounds: int
    least_rounds: int

    def is_met(self, turns: Turns) -> bool:
        clean = clean_rounds(*map(turns.blocks, turns.participants))
        is_waiting = len(turns.rounds) - 1 not in clean
        return len(clean) >= (self.least_rounds if is_waiting else self.rounds)


@dataclass(frozen=True)
class Schedule:
    """How long turns are, and when they stop.

    Attributes:
        turn_seconds: With None, a participant is never interrupted, and stops by the engine's rule.
        stop_rules: The first that is met ends the turns.
        least_clean_rounds: If a pair has this many in which neither side waited, only those count.
        needs_everyone: The turns end as soon as one participant leaves.
        shares_core: Each turn starts on the core where the last one ended. Cores differ, in their
            clock and in who shares them, and a process would otherwise keep its luck.
    """

    turn_seconds: float | None
    stop_rules: Sequence[StopRule] = ()
    least_clean_rounds: int | None = None
    needs_everyone: bool = False
    shares_core: bool = False


# One process with the machine to itself.
REPETITION = Schedule(turn_seconds=None)
_LONG_CALLS = (
    # For calls so long that ten rounds would take minutes.
    AfterSampledSeconds(2.0, least_rounds=3),
    # A sample that spans the period of a stall is many calls, which its time does not tell.
    AfterElapsedSeconds(4.0, least_rounds=3),
)
# Today's code and the baseline's, where another pair of processes would be dear.
PAIR = Schedule(
    TimingSettings.turn,
    stop_rules=(
        AfterRounds(24),
        *_LONG_CALLS,
        # Well below the bias between two processes, which more rounds cannot remove.
        WhenRatioIsPrecise(0.008, least_rounds=10, least_undisturbed_rounds=8),
    ),
    needs_everyone=True,
    shares_core=True,
)
# Calls that are rare and very slow do not show in a ratio's precision, so this takes every round.
SPIKY_PAIR = replace(PAIR, stop_rules=(AfterRounds(24), *_LONG_CALLS))
# Where pairs are cheap, many short ones decide sooner. The first is long enough to show rare calls.
MEDIUM_PAIR = replace(PAIR, turn_seconds=0.006, stop_rules=(AfterRounds(6), *_LONG_CALLS))
SHORT_PAIR = replace(
    PAIR,
    turn_seconds=0.0015,
    stop_rules=(
        AfterRounds(10),
        AfterElapsedSeconds(0.5, least_rounds=3),
        WhenRatioIsPrecise(0.015, least_rounds=5, least_undisturbed_rounds=4),
    ),
)
# A short pair may lie wholly within another job's burst of work, so this one waits for its end.
CROWDED_PAIR = replace(
    SHORT_PAIR,
    stop_rules=(AfterCleanRounds(7, least_rounds=4), AfterElapsedSeconds(0.7, least_rounds=3)),
    least_clean_rounds=3,
)
# A test that waits for turns owes a result of its own, even with nobody to take them with.
UNPAIRED = Schedule(PAIR.turn_seconds, stop_rules=(AfterRounds(10),), shares_core=True)
CONTEST = Schedule(
    # Long enough for threads to wake and caches to fill, after several others have had the machine.
    0.04,
    stop_rules=(
        AfterRounds(16),
        # For calls so long that all the rounds would take minutes.
        AfterSecondsEach(3.0, least_rounds=6),
    ),
)


class AnswersOrders(Protocol):
    """What a participant needs of its worker."""

    def ask(self, order: ToWorker) -> Answer: ...


class Participant:
    """One test in one worker. Making it runs the test up to its first turn, or to its end.

    Attributes:
        call: What the test gave to dlbench, if it has waited for turns in a gate.
    """

    def __init__(self, worker: AnswersOrders, order: RunTest, schedule: Schedule) -> None:
        self._worker = worker
        self.schedule = schedule
        self.call: CallDescription | None = None
        self._ask(msgspec.structs.replace(order, turn_seconds=schedule.turn_seconds))

    @property
    def is_waiting(self) -> bool:
        """Even after its turns have ended, it is if a plugin runs the failed test again."""
        return isinstance(self._last, Ready | Samples)

    def take_turn(self, core: int | None) -> Samples | None:
        self._ask(TakeTurn(core))
        return self._last if isinstance(self._last, Samples) else None

    def end_turns(self) -> None:
        self._ask(EndTurns())

    def finished(self) -> Finished:
        """How the test ended, once it is not waiting. Raises WorkerDied if its worker did."""
        if isinstance(self._last, WorkerDied):
            raise self._last
        assert isinstance(self._last, Finished)
        return self._last

    def _ask(self, order: ToWorker) -> None:
        try:
            self._last: Answer | WorkerDied = self._worker.ask(order)
        except WorkerDied as death:
            self._last = death
        if isinstance(self._last, Ready):
            self.call = self._last.call


class Scheduler:
    """Gives participants their turns. A worker is paused while it is not its turn."""

    def __init__(
        self, rng: random.Random | None = None, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._rng = rng or random.Random()
        self._clock = clock
        self._last_core: int | None = None

    def run(
        self,
        participants: Sequence[TakesTurns],
        schedule: Schedule,
        progress: Callable[[str], None] = lambda text: None,
    ) -> Turns:
        """Give turns to those that wait for them. Unless they leave, they still wait afterwards."""
        waiting = [participant for participant in participants if participant.is_waiting]
        turns = Turns(waiting)
        orders = turn_orders(len(waiting), self._rng)
        start = self._clock()
        while len(turns.left) < len(waiting):
            progress(f"round {len(turns.rounds) + 1}")
            order = [waiting[index] for index in next(orders) if waiting[index] not in turns.left]
            blocks = {}
            for participant in order:
                if block := self._turn(participant, schedule):
                    blocks[participant] = block
                    continue
                turns.left.append(participant)
                if schedule.needs_everyone:
                    return turns
            turns.rounds.append(blocks)
            turns.elapsed = self._clock() - start
            if any(rule.is_met(turns) for rule in schedule.stop_rules):
                break
        return turns

    def finish_alone(self, participant: Participant) -> None:
        """Let a waiting test take turns by itself, and then run to its end."""
        if not self.run([participant], UNPAIRED).left:
            participant.end_turns()

    def _turn(self, participant: TakesTurns, schedule: Schedule) -> Block | None:
        samples = participant.take_turn(self._last_core if schedule.shares_core else None)
        if samples is None:
            return None
        self._last_core = samples.core
        return samples.block


def ratio_of_pair(turns: Turns, schedule: Schedule) -> float:
    """The first participant's time over the second's."""
    new, old = map(turns.blocks, turns.participants)
    clean = clean_rounds(new, old)
    if schedule.least_clean_rounds and len(clean) >= schedule.least_clean_rounds:
        return paired_ratio([new[index] for index in clean], [old[index] for index in clean])
    return paired_ratio(new, old)


class _Function:
    """A participant in this process, which samples a block each time that it is called."""

    is_waiting = True

    def __init__(self, sample_block: Callable[[], Block]) -> None:
        self._sample_block = sample_block

    def take_turn(self, core: int | None) -> Samples:
        return Samples(self._sample_block())


def ratio_in_process(
    new: Callable[[], Block], old: Callable[[], Block], rng: random.Random | None = None
) -> float:
    """The ratio that a pair of workers would give, from two functions that each sample a block."""
    pair = _Function(new), _Function(old)
    return ratio_of_pair(Scheduler(rng).run(pair, PAIR), PAIR)
