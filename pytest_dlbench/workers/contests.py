"""Contests: one workload in several frameworks, each alive in a worker of its own, taking turns.

In one process, each framework's idle threads would spin through the others' samples.
"""

import random
import statistics
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace

from pytest_dlbench.compare import ranking
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Identity, Result
from pytest_dlbench.timing import undisturbed_samples
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.channel import Message
from pytest_dlbench.workers.process import Worker, WorkerDied

# Long enough for threads to wake and caches to fill, after several others have had the machine.
_TURN_SECONDS = 0.04
_ROUNDS = 16
# For calls so long that all the rounds would take minutes.
_FEWEST_ROUNDS, _ENOUGH_SECONDS_EACH = 6, 3.0


@dataclass(frozen=True)
class ContenderKind:
    """A kind of contender. Its worker serves one contest after another."""

    framework: str
    mode: str | None
    threads: int | None


class ContestRunner:
    def __init__(
        self, start: Callable[[ContenderKind, int], Worker], progress: Callable[[str], None]
    ) -> None:
        self._start, self._progress = start, progress
        self._workers: dict[ContenderKind, Worker] = {}
        self._rng = random.Random()

    def run(
        self, contests: Mapping[str, Mapping[str, ContenderKind]], processes: int
    ) -> Generator[BenchmarkState, None, None]:
        """`contests` give each one's seats by test id. Close this, and no worker is left."""
        try:
            for name, seats in contests.items():
                tracks = {nodeid: BenchmarkState(nodeid) for nodeid in seats}
                rounds: list[dict[str, float]] = []
                for repeat in range(processes):
                    running = {n: seat for n, seat in seats.items() if not tracks[n].ended}
                    self._dismiss(keep=set() if repeat else set(running.values()))
                    rounds += self._hold(running, tracks)
                _judge(name, [track for track in tracks.values() if not track.ended], rounds)
                yield from tracks.values()
            self._dismiss(keep=set())
        finally:
            for worker in self._workers.values():
                worker.kill()

    def _dismiss(self, keep: set[ContenderKind]) -> None:
        leaving = [seat for seat, w in self._workers.items() if seat not in keep or not w.alive]
        for seat in leaving:
            self._workers[seat].dismiss()
        for seat in leaving:
            self._workers[seat].kill(patient=True)
            del self._workers[seat]

    def _hold(
        self, seats: Mapping[str, ContenderKind], tracks: Mapping[str, BenchmarkState]
    ) -> list[dict[str, float]]:
        """Every contender is checked before any is timed. Returns their times in each round."""
        absent, hash_seed = (
            set(seats.values()) - self._workers.keys(),
            self._rng.randrange(1, 2**32),
        )
        self._progress("starting the contenders")
        for seat in absent:
            self._workers[seat] = self._start(seat, hash_seed)
        for seat in absent:
            try:
                self._workers[seat].await_hello()
            except WorkerDied as death:
                raise DlbenchError(
                    f"The worker for {seat.framework} did not start: {death}"
                ) from None

        def ask(nodeid: str, message: Message) -> Message:
            """An answer that ends the test is noted, and comes back empty."""
            track = tracks[nodeid]
            try:
                answer = self._workers[seats[nodeid]].ask(message)
            except WorkerDied as death:
                track.failure, track.ended = f"Not timed: {death}", True
                return {}
            if "reports" in answer:
                track.note(answer)
                return {}
            return answer

        ready = []
        for nodeid in seats:
            self._progress(f"checking {nodeid.partition('::')[2]}")
            first = not tracks[nodeid].new
            order = {"run": nodeid, "full_check": first, "race": first, "turns": True}
            ready += [nodeid] if ask(nodeid, {**order, "turn_seconds": _TURN_SECONDS}) else []
        rounds: list[dict[str, float]] = []
        while ready and len(rounds) < _ROUNDS:
            self._progress(f"round {len(rounds) + 1}")
            answers = {n: ask(n, {"turn": True}) for n in self._rng.sample(ready, len(ready))}
            ready = [nodeid for nodeid in ready if answers[nodeid]]
            rounds.append({nodeid: _typical(answers[nodeid]["block"]) for nodeid in ready})
            spent = sum(sum(times.values()) for times in rounds)
            if len(rounds) >= _FEWEST_ROUNDS and spent > _ENOUGH_SECONDS_EACH * len(ready):
                break
        for nodeid in ready:
            ask(nodeid, {"stop": True})
        return rounds


def _typical(block: list[list[float]]) -> float:
    kept, _ = undisturbed_samples([wait for _, wait in block], False, 1)
    return statistics.median(block[index][0] for index in kept)


def _judge(name: str, tracks: list[BenchmarkState], rounds: list[dict[str, float]]) -> None:
    if len(tracks) < 2:
        return
    if unfair := _inequality([track.new[0] for track in tracks]):
        for track in tracks:
            track.failure = f"The contest is not fair: {unfair}.\nNot timed."
        return
    timings = [result.timing for track in tracks for result in track.new if result.timing]
    if any(measurement.disturbed for timing in timings for measurement in timing.measurements):
        # Threads that wait for a core cost some frameworks far more than others.
        for timing in timings:
            timing.missing["standing"] = f"other processes disturbed {name.partition('::')[2]}"
        return
    series = {track.nodeid: [times[track.nodeid] for times in rounds] for track in tracks}
    standings = ranking.standings(name, series)
    for track in tracks:
        track.new[0] = replace(track.new[0], standing=standings[track.nodeid])


def _inequality(results: list[Result]) -> str | None:
    """Contenders agree because each has been held to the zoo's one reference, on its weights."""
    if any(result.check is None for result in results):
        return "a contender is unchecked"
    several = len({result.identity.framework for result in results}) > 1
    if several and not all(result.identity.model for result in results):
        return "only a layer or a model of the zoo can be shown to be the same in two frameworks"
    facts: dict[str, set[object]] = {
        "model": {result.identity.model for result in results},
        "parameters": {result.parameters for result in results},
        "FLOPs": {result.flops for result in results},
        # In no order, since each framework has its own.
        "input shapes": {
            str(list(map(sorted, Identity.shapes(r.identity.inputs)))) for r in results
        },
        "recipe": {str(result.identity.recipe) for result in results},
        "threads": {result.timing.conditions.threads for result in results if result.timing},
    }
    differing = [(what, found) for what, found in facts.items() if len(found) > 1]
    if differing:
        what, found = differing[0]
        return f"the contenders differ in {what} ({', '.join(sorted(map(str, found)))})"
    return None
