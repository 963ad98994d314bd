"""Has both sides profile a test that is slower, and explains the slowdown from that.

The verdict stands by then, and nothing that happens here changes it.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from pytest_dlbench.compare.causes import ranking
from pytest_dlbench.compare.causes.profiles import SideProfile
from pytest_dlbench.compare.causes.slow_calls import before_profiling
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Explanation, Verdict, from_json
from pytest_dlbench.workers.baseline import BaselineRunner
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.processes import WorkerDied
from pytest_dlbench.workers.revisions.sides import CodeVersion
from pytest_dlbench.workers.scheduler import (
    AfterElapsedSeconds,
    AfterRounds,
    Participant,
    Schedule,
    Scheduler,
)
from pytest_dlbench.workers.supervisor import Supervisor

# A turn is one round of the profile, however long. Five rounds agree by chance in 3% of cases.
_PROFILES = Schedule(
    turn_seconds=1.0,
    stop_rules=(AfterRounds(11), AfterElapsedSeconds(2.0, least_rounds=5)),
    needs_everyone=True,
    shares_core=True,
)
# A profiler that hangs costs --dl-timeout each time, so it is not tried for ever.
_MOST_DEATHS = 2
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Explaining:
    """What a gate supplies: a settled test's verdict, and a folder for this run's traces."""

    verdict_of: Callable[[BenchmarkState], Verdict]
    traces: Path


class _NoProfile(Exception):
    """Says why a side gave none."""


class Explainer:
    """Explains slower tests, in workers that time nothing, as a profiler leaves overhead behind."""

    def __init__(
        self,
        explaining: Explaining,
        today: CodeVersion,
        baseline: BaselineRunner,
        supervisor: Supervisor[CodeVersion],
    ) -> None:
        self._explaining = explaining
        self._today = today
        self._baseline = baseline
        self._supervisor = supervisor
        # A copy of a version is another key, and so has another worker.
        self._keys: dict[CodeVersion, CodeVersion] = {}
        self._deaths = 0

    @property
    def keys(self) -> list[CodeVersion]:
        """Those of its workers, which serve all the slower tests."""
        return list(self._keys.values())

    def explained(self, state: BenchmarkState) -> Iterator[BenchmarkState]:
        """Yields a settled test, with an explanation if it is slower. So it does before Ctrl-C."""
        try:
            self._explain(state)
        finally:
            yield state

    def _explain(self, state: BenchmarkState) -> None:
        if not state.old:
            return
        verdict = self._explaining.verdict_of(state)
        if verdict.outcome != "slower":
            return
        times = before_profiling(verdict, state)
        state.explanation = replace(times, reason=self._obstacle(state) or "it was interrupted")
        if self._obstacle(state):
            return
        try:
            state.explanation = self._from_profiles(state, times)
        except Exception as error:
            self._deaths += isinstance(error, WorkerDied)
            self._supervisor.kill(self.keys)
            state.explanation = replace(times, reason=_in_words(error))
        if state.new[0].identity.device != "cpu":
            self._supervisor.kill(self.keys)  # They would hold memory that a timed test may need.

    def _obstacle(self, state: BenchmarkState) -> str | None:
        if state.new[0].identity.ranks:
            return "a test on ranks is not profiled. --dl-trace saves a trace of each rank"
        if state.slower_launches:
            return "a profile on a GPU has the device's times. --dl-trace shows the host's too"
        if state.runs_apart:
            return "the two sides do not fit in memory together. --dl-trace saves a side's trace"
        if self._deaths >= _MOST_DEATHS:
            return "profiling crashed or hung in earlier tests"
        return None

    def _from_profiles(self, state: BenchmarkState, times: Explanation) -> Explanation:
        assert state.counterparts
        counterpart = state.counterparts[0]
        folder = self._explaining.traces / _folder_name(state.nodeid)
        folder.mkdir(parents=True, exist_ok=True)
        versions = self._today, self._baseline.version_of(counterpart)
        keys = [self._keys.setdefault(version, replace(version)) for version in versions]
        self._supervisor.start(*keys)
        todays = msgspec.structs.replace(
            state.next_order(state.nodeid, state.new), profile=str(folder / "today")
        )
        baselines = msgspec.structs.replace(
            state.next_baseline_order(counterpart), profile=str(folder / "baseline")
        )
        sides = [
            Participant(self._supervisor.worker(key), order, _PROFILES)
            for key, order in zip(keys, (todays, baselines), strict=True)
        ]
        if all(side.is_waiting for side in sides):
            Scheduler().run(sides, _PROFILES)
        for side in sides:
            if not side.is_waiting:
                self._profile_of(side)  # This raises why it left.
        for side in sides:
            side.end_turns()
        new, old = map(self._profile_of, sides)
        return ranking.explain(times, old, new)

    def _profile_of(self, side: Participant) -> SideProfile:
        if side.is_waiting:
            raise _NoProfile("a plugin ran the test again while it was profiled")
        finished = side.finished()
        if finished.profile is not None:
            # Files are named from the root of the checkout.
            text = finished.profile
            trace = from_json(SideProfile, msgspec.json.decode(text)).trace
            if self._today.repository:
                text = text.replace(f"{self._today.repository}/", "")
            return replace(from_json(SideProfile, msgspec.json.decode(text)), trace=trace)
        if finished.summary:
            raise _NoProfile(f"the test did not pass under the profiler: {finished.summary}")
        raise _NoProfile("benchmark.pedantic allows no calls beyond its own rounds")


def _folder_name(nodeid: str) -> str:
    name = re.sub(r"[^\w.-]+", "_", nodeid.rpartition("/")[2]).strip("_")[-_LONGEST_NAME:]
    return f"{name}-{zlib.crc32(nodeid.encode(errors='replace')):08x}"


def _in_words(error: Exception) -> str:
    text = str(error).partition("\n")[0].rstrip(".")
    if isinstance(error, _NoProfile):
        return text
    if isinstance(error, WorkerDied | DlbenchError):
        return f"profiling failed: {text}"
    return f"profiling failed with {type(error).__name__}: {text}"
