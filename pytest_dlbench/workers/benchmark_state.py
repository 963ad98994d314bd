"""What the workers have found out about one test."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.results.records import Explanation, Result, Spikes, from_json
from pytest_dlbench.timing import KnownBehaviour, are_notable
from pytest_dlbench.workers.messages import CallDescription, Finished, RunTest
from pytest_dlbench.workers.revisions.counterparts import Counterpart


@dataclass
class BenchmarkState(Evidence):
    """One test over all the processes that ran it: its results, and what it takes to run it again.

    Attributes:
        reports: pytest's, from the first process, or from a later one in which it did not pass.
        failure: Why it fails, if that is not in its reports.
        ended: No more processes are to run it.
        call: What today's test gave to dlbench.
        counterparts: The baseline's tests that may still stand for it. The first is in use.
        why_no_counterpart: Why the last counterpart that was tried did not work.
        baseline_timed: Whether the baseline gave a time for a test that today gave none.
        runs_apart: The two sides do not fit in memory together, so they run one after the other.
        explanation: Why it is slower, once it is settled as that.
        seconds_in_turns: How much of its last process's time went on sampling in turns.
        seconds_off_turns: The rest of that time, which went on fixtures, checks and warm-up.
    """

    reports: list[dict[str, Any]] = field(default_factory=list)
    failure: str | None = None
    ended: bool = False
    call: CallDescription | None = None
    counterparts: list[Counterpart] | None = None
    why_no_counterpart: str | None = None
    baseline_timed: bool = False
    runs_apart: bool = False
    explanation: Explanation | None = None
    seconds_in_turns: float = 0.0
    seconds_off_turns: float = 0.0

    def add(self, finished: Finished) -> Result | None:
        """Take in one process's run of today's test, and return its result if it has one."""
        result = result_of(finished)
        if result is None or not self.new:
            self.reports = finished.reports
        if result is not None:
            self.new.append(result)
        self.ended = result is None or self.failure is not None
        return result

    def fail(self, why: str) -> None:
        self.failure = why
        self.ended = True

    @property
    def has_spikes(self) -> bool:
        """Whether some calls of either side are far slower than most."""
        return any(are_notable(_spikes(side)) for side in (self.new, self.old))

    def next_order(self, nodeid: str, earlier: Sequence[Result]) -> RunTest:
        """For a side's next process, which does not repeat what its `earlier` ones have shown."""
        return RunTest(
            nodeid,
            full_check=not earlier,
            is_first_process=not earlier,
            # The spikes may be a stall that was missed.
            known=None if self.has_spikes else _known_behaviour(earlier),
            digests=sorted({digest for result in earlier for digest in result.digests}),
        )


def result_of(finished: Finished) -> Result | None:
    """The result of a test that passed from setup to teardown."""
    if finished.outcome != "passed":
        return None
    payload = finished.reports[-1].get("dlbench") or {}
    return from_json(Result, payload["result"]) if payload.get("result") else None


def _known_behaviour(results: Sequence[Result]) -> KnownBehaviour | None:
    """From the first of one side's processes that nothing disturbed. Others may miss a stall."""
    for timing in (result.timing for result in results if result.timing):
        measurement = timing.measurements[0]
        if measurement.cold_calls is not None and not measurement.disturbed:
            return KnownBehaviour(measurement.cold_calls, measurement.stall, timing.caches_values)
    return None


def _spikes(results: Sequence[Result]) -> list[Spikes]:
    measurements = (result.timing.measurements[0] for result in results if result.timing)
    return [one.spikes for one in measurements if one.spikes and not one.disturbed]
