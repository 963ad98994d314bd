"""Contests: one workload in several frameworks, each alive in a worker of its own, taking turns.

In one process, each framework's idle threads would spin through the others' samples.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass

from pytest_dlbench.compare import contests
from pytest_dlbench.timing import typical_seconds
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.forker import Forker
from pytest_dlbench.workers.processes import WorkerCommand, WorkerDied, new_hash_seed
from pytest_dlbench.workers.scheduler import CONTEST, Participant, Scheduler
from pytest_dlbench.workers.supervisor import Supervisor

# Each contender's seconds per call in one round, by the id of its test.
_Round = dict[str, float]


@dataclass(frozen=True)
class ContenderKind:
    """What sets a contender apart from the others. One worker runs all contenders of a kind."""

    framework: str
    mode: str | None
    threads: int | None


class ContestRunner:
    """Holds contests, one after another. `make_command` takes a kind and a hash seed."""

    def __init__(
        self,
        make_command: Callable[[ContenderKind, int], WorkerCommand],
        progress: Callable[[str], None],
        forker: Forker | None = None,
    ) -> None:
        self._make_command = make_command
        self._progress = progress
        self._scheduler = Scheduler()
        self._supervisor = Supervisor(self._command_for, progress, forker=forker)
        self._hash_seed = 0

    def run(
        self, kinds_by_contest: Mapping[str, Mapping[str, ContenderKind]], processes: int
    ) -> Generator[BenchmarkState, None, None]:
        """Yield every contender once its contest is over. Close this, and no worker is left.

        Each contest gives the kind of each of its tests, by id, and is held in so many `processes`.
        """
        with self._supervisor:
            for contest, kinds in kinds_by_contest.items():
                states = [BenchmarkState(nodeid) for nodeid in kinds]
                rounds: list[_Round] = []
                # The first time, the last contest's workers will do.
                self._supervisor.dismiss(keep=set(kinds.values()))
                for repeat in range(processes):
                    if repeat:
                        self._supervisor.dismiss()
                    rounds += self._hold([state for state in states if not state.ended], kinds)
                _judge(contest, [state for state in states if not state.ended], rounds)
                yield from states
            self._supervisor.dismiss()

    def _command_for(self, kind: ContenderKind) -> WorkerCommand:
        return self._make_command(kind, self._hash_seed)

    def _hold(
        self, states: Sequence[BenchmarkState], kinds: Mapping[str, ContenderKind]
    ) -> list[_Round]:
        """Check every contender, and only then let them take turns."""
        self._progress("starting the contenders")
        self._hash_seed = new_hash_seed()
        self._supervisor.start(*(kinds[state.nodeid] for state in states))
        contenders = {state.nodeid: self._check(state, kinds[state.nodeid]) for state in states}
        turns = self._scheduler.run(list(contenders.values()), CONTEST, self._progress)
        for state in states:
            contender = contenders[state.nodeid]
            if contender.is_waiting and contender not in turns.left:
                contender.end_turns()
            self._finish(state, contender)
        return [
            {
                nodeid: typical_seconds(blocks[contender])
                for nodeid, contender in contenders.items()
                if contender in blocks
            }
            for blocks in turns.rounds
        ]

    def _check(self, state: BenchmarkState, kind: ContenderKind) -> Participant:
        self._progress(f"checking {state.nodeid.partition('::')[2]}")
        order = state.next_order(state.nodeid, state.new)
        return Participant(self._supervisor.worker(kind), order, CONTEST)

    def _finish(self, state: BenchmarkState, contender: Participant) -> None:
        while contender.is_waiting:  # It has failed, and a plugin is running it again.
            self._scheduler.finish_alone(contender)
        try:
            state.add(contender.finished())
        except WorkerDied as death:
            state.fail(f"Not timed: {death}")


def _judge(contest: str, states: Sequence[BenchmarkState], rounds: Sequence[_Round]) -> None:
    """Fail every contender if the contest is unfair, and otherwise have them ranked."""
    if len(states) < 2:
        return
    if why := contests.unfairness([state.new[0] for state in states]):
        for state in states:
            state.fail(f"The contest is not fair: {why}.\nNot timed.")
        return
    in_every_round = [state for state in states if all(state.nodeid in one for one in rounds)]
    if len(in_every_round) > 1:
        contests.rank(contest, in_every_round, rounds)
