"""The two methods by which a gate turns what it has measured of a benchmark into a verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pytest_dlbench.compare import differences, launches, side_by_side, stored, verdicts
from pytest_dlbench.results.records import BenchmarkTime, Result, Run, Verdict
from pytest_dlbench.settings import Limits

_ON_TODAYS_INPUTS = "its inputs have changed, and the baseline was given today's"
_ON_TODAYS_TEST = "both sides ran today's test files, with any settings that those make"
_MAY_BE_TODAYS_CODE = (
    "it is not slower with the baseline's code, but the repository does not define what it times, "
    "so both sides may have run today's"
)


@dataclass
class Evidence:
    """What has been measured of one benchmark so far.

    Attributes:
        new, old: A result from each process, of today's code and of the baseline's.
        ratios: For each pair of processes, the new time over the old.
        unpaired: Its verdict, once it is known that there is nothing to compare it with.
        may_be_todays_code: What the baseline timed may come from today's test file.
        on_todays_test: The baseline's code ran under today's test files.
        on_todays_inputs: The baseline was given today's inputs in place of its own.
        seconds: What measuring it has taken, with its share of starting the workers.
    """

    nodeid: str
    new: list[Result] = field(default_factory=list)
    old: list[Result] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    unpaired: Verdict | None = None
    may_be_todays_code: bool = False
    on_todays_test: bool = False
    on_todays_inputs: bool = False
    seconds: float = 0.0

    @property
    def disturbed(self) -> bool:
        """Whether other processes held up any of its measurements."""
        timings = (result.timing for result in (*self.new, *self.old))
        return any(timing and timing.disturbed for timing in timings)

    @property
    def slower_launches(self) -> launches.SlowerLaunches | None:
        return launches.slower(self.old, self.new, self.ratios)

    @property
    def deciding_ratios(self) -> list[float]:
        """On a GPU, those of the host's time if that has slowed more."""
        found = self.slower_launches
        return found.ratios if found else self.ratios


class SideBySideMethod:
    """Compares with a baseline that is run again, in turns with today's code."""

    def is_settled(self, evidence: Evidence, limits: Limits, suite_size: int) -> bool:
        if _verdict_without_pairs(evidence):
            return True
        return side_by_side.is_settled(
            evidence.deciding_ratios, limits.time, suite_size, evidence.disturbed, evidence.seconds
        )

    def verdict(self, evidence: Evidence, limits: Limits, suite_size: int) -> Verdict:
        if verdict := _verdict_without_pairs(evidence):
            return verdict
        ratios = evidence.deciding_ratios
        verdict = side_by_side.verdict(ratios, limits.time, suite_size, evidence.disturbed)
        old, new = _times(evidence.old), _times(evidence.new)
        verdict = verdicts.annotated(verdict, old, new, limits.memory)
        # The sides differ in the repository's code alone, so a change is real. No change may only
        # mean that today's code ran on both.
        changed = verdict.outcome == "faster" or verdicts.fails_gate(verdict, strict=False)
        if evidence.may_be_todays_code and not changed:
            return Verdict("new", reason=_MAY_BE_TODAYS_CODE)
        notes = [verdict.reason] if verdict.reason else []
        if evidence.slower_launches:
            notes.append(launches.NOTE)
        if evidence.on_todays_inputs:
            notes.append(_ON_TODAYS_INPUTS)
        elif evidence.on_todays_test:
            notes.append(_ON_TODAYS_TEST)
        return replace(verdict, reason="; ".join(notes) or None)


def _verdict_without_pairs(evidence: Evidence) -> Verdict | None:
    """The verdict, if no number of pairs could change it."""
    if evidence.unpaired or not evidence.old:
        return evidence.unpaired
    old, new = BenchmarkTime.of(evidence.old[0]), BenchmarkTime.of(evidence.new[0])
    change = differences.in_hardware(old, new)
    return Verdict("not comparable", reason=change) if change else None


@dataclass(frozen=True)
class StoredMethod:
    """Compares with the numbers of a saved run. The `history` shows how far runs drift."""

    run: Run
    history: list[Run] = field(repr=False)

    def is_settled(self, evidence: Evidence, limits: Limits, suite_size: int) -> bool:
        """A bad reading is tried again in a fresh process before it counts."""
        verdict = self.verdict(evidence, limits, suite_size)
        return not stored.needs_another_process(verdict, len(evidence.new))

    def verdict(self, evidence: Evidence, limits: Limits, suite_size: int) -> Verdict:
        old = self.run.benchmarks.get(evidence.nodeid)
        if old is None:
            return Verdict("new")
        drift = stored.drift(evidence.nodeid, old, self.history)
        return stored.verdict(old, _times(evidence.new), drift, limits, suite_size)


def _times(results: Sequence[Result]) -> list[BenchmarkTime]:
    return [BenchmarkTime.of(result) for result in results]
