"""What the workers have found out about one test."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.results.records import BenchmarkTime, Explanation, Result, Spikes, from_json
from pytest_dlbench.timing import KnownBehaviour, spikes_are_notable
from pytest_dlbench.workers.messages import CallDescription, Finished, RunTest
from pytest_dlbench.workers.revisions.counterparts import Counterpart

# Sides whose times are within this factor can have the same calls in a sample.
_ALIKE = 1.5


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
        return any(spikes_are_notable(_spikes(side)) for side in (self.new, self.old))

    def next_order(self, nodeid: str, earlier: Sequence[Result]) -> RunTest:
        """For a side's next process, which does not repeat what its `earlier` ones have shown."""
        return RunTest(
            nodeid,
            full_check=not earlier,
            is_first_process=not earlier,
            # The spikes may be a stall that was missed.
            known=None if self.has_spikes else _known_behaviour(earlier, self.new),
            digests=sorted({digest for result in earlier for digest in result.digests}),
        )

    def next_baseline_order(self, counterpart: Counterpart) -> RunTest:
        """The baseline is told what today's test timed, and leaves out what is needed once."""
        return msgspec.structs.replace(
            self.next_order(counterpart.nodeid, self.old),
            is_first_process=False,
            todays_call=self.call,
            renamed=counterpart.nodeid != self.nodeid,
        )


def result_of(finished: Finished) -> Result | None:
    """The result of a test that passed from setup to teardown."""
    if finished.outcome != "passed":
        return None
    payload = finished.reports[-1].get("dlbench") or {}
    return from_json(Result, payload["result"]) if payload.get("result") else None


def _known_behaviour(own: Sequence[Result], todays: Sequence[Result]) -> KnownBehaviour | None:
    """From those of one side's processes that nothing disturbed, as others may miss a stall."""
    timings = [result.timing for result in own if result.timing and not result.timing.disturbed]
    cold_calls = [one.measurements[0].cold_calls for one in timings]
    if not timings or None in cold_calls:
        return None
    first = timings[0]
    seconds = first.median.value
    todays_seconds = BenchmarkTime.of(todays[0]).seconds if todays else seconds
    # Some code speeds up over its first calls of each turn, so both sides should make as many.
    if 1 / _ALIKE < todays_seconds / seconds < _ALIKE:
        seconds = todays_seconds
    usual_cold_calls = statistics.median_low(calls or 0 for calls in cold_calls)
    stall = first.measurements[0].stall
    return KnownBehaviour(seconds, usual_cold_calls, stall, first.caches_values)


def _spikes(results: Sequence[Result]) -> list[Spikes]:
    measurements = (result.timing.measurements[0] for result in results if result.timing)
    return [one.spikes for one in measurements if one.spikes and not one.disturbed]
