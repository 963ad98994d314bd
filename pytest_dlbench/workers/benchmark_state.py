"""What the workers have found out about one test."""

from dataclasses import dataclass, field

from pytest_dlbench.results.records import Result, Verdict, from_json
from pytest_dlbench.workers.channel import Message


@dataclass(frozen=True)
class Counterpart:
    """A test that may stand for one of today's on the baseline's side.

    Attributes:
        from_todays_file: Whether it is today's test on the baseline's code, or the baseline's own.
    """

    nodeid: str
    from_todays_file: bool = False


@dataclass
class BenchmarkState:
    """One test, over all the processes that ran it.

    Attributes:
        reports: pytest's, from the first process, or from a later one in which it did not pass.
        failure: Why it has no reports to speak for it.
        call: What today's test gave to dlbench, as `plugin.todays_inputs` describes it.
        counterparts: Those that may still work. The first is in use.
        unpaired: Its verdict, once it is known that there is nothing to compare it with.
        why_new: Why the last counterpart that was tried did not work.
        may_be_todays_code: The counterpart's callable may come from today's test file.
        on_todays_inputs: The counterpart was given them in place of its own.
        baseline_timed: Whether the baseline gave a time for a test that today gave none.
        apart: The two sides do not fit in memory together, so they run one after the other.
    """

    nodeid: str
    reports: list[Message] = field(default_factory=list)
    new: list[Result] = field(default_factory=list)
    old: list[Result] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)
    failure: str | None = None
    call: Message | None = None
    counterparts: list[Counterpart] | None = None
    unpaired: Verdict | None = None
    why_new: str | None = None
    may_be_todays_code: bool = False
    on_todays_inputs: bool = False
    baseline_timed: bool = False
    ended: bool = False
    apart: bool = False

    @property
    def disturbed(self) -> bool:
        """Whether other processes held up any of its measurements."""
        timings = (result.timing for result in (*self.new, *self.old))
        return any(timing and timing.disturbed for timing in timings)

    def note(self, answer: Message) -> Result | None:
        """Take in a worker's last word on the test."""
        result = result_of(answer)
        if result is None or not self.new:
            self.reports = answer["reports"]
        self.new += [result] if result else []
        self.ended = result is None or self.failure is not None
        return result


def result_of(answer: Message) -> Result | None:
    """The result of a test that passed from setup to teardown."""
    if answer["outcome"] != "passed":
        return None
    payload = answer["reports"][-1].get("dlbench") or {}
    return from_json(Result, payload["result"]) if payload.get("result") else None
