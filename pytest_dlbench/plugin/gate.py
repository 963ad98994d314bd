"""The regression gate of one run: each test's verdict, and at the end the suite's."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import pytest

from pytest_dlbench.plugin import replay
from pytest_dlbench.plugin.comparisons import SideBySide, Stored
from pytest_dlbench.plugin.marker import Support
from pytest_dlbench.plugin.matrix import PLACE
from pytest_dlbench.records import Figure, Result, Verdict
from pytest_dlbench.regression import suite
from pytest_dlbench.report import verdicts as text
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers.campaign import Track

_NODEID, _LOCATION = "dlbench::gate", ("dlbench", None, "gate")


class Gate:
    """Attributes:
    ran: The tests that this run has, whether or not they passed.
    old_tests: The baseline's, in its order.
    """

    def __init__(self, config: pytest.Config, comparison: SideBySide | Stored, size: int) -> None:
        self._config, self._comparison, self._size = config, comparison, size
        self._strict: bool = config.getoption("dl_strict")
        self._verdicts: dict[str, Verdict] = {}
        self._objection: str | None = None
        self.sides = comparison.new, comparison.old
        self.ran: set[str] = set()
        self.old_tests: dict[str, None] = {}

    def _limits(self, item: pytest.Item) -> Limits:
        support = item.stash[PLACE].support if PLACE in item.stash else Support()
        option = self._config.getoption
        return Limits(
            support.max_slowdown or option("dl_max_slowdown"),
            support.max_memory_growth or option("dl_max_memory_growth"),
        )

    def is_settled(self, item: pytest.Item, track: Track) -> bool:
        return self._comparison.is_settled(track, self._limits(item), self._size)

    def judge(self, item: pytest.Item, track: Track) -> tuple[Verdict, str | None]:
        """Returns the verdict, and the message that fails the test if it does."""
        verdict = self._comparison.verdict(track, self._limits(item), self._size)
        return verdict, self._note(track, verdict)

    def judge_alone(
        self, item: pytest.Item, measure: Callable[[], Result]
    ) -> tuple[Result, str | None]:
        """For a test that cannot take turns, and so has only stored numbers to go by."""
        self.ran.add(str(item.nodeid))
        comparison, track = self._comparison, Track(str(item.nodeid), new=[measure()])
        numbers = comparison if isinstance(comparison, Stored) else comparison.stored
        verdict = Verdict("not comparable", reason="it can only be compared with a saved baseline")
        if numbers:
            limits, size = self._limits(item), len(item.session.items)
            while not numbers.is_settled(track, limits, size):
                track.new.append(measure())
            verdict = numbers.verdict(track, limits, size)
        result = min(track.new, key=lambda result: Figure.of(result).seconds)
        return replace(result, verdict=verdict), self._note(track, verdict)

    def _note(self, track: Track, verdict: Verdict) -> str | None:
        self._verdicts[track.nodeid] = verdict
        fails = suite.fails(verdict, self._strict)
        return text.failure(verdict, self._comparison.baseline) if fails else None

    def close(self, session: pytest.Session, deselected: Collection[str]) -> None:
        comparison, aside = self._comparison, self.ran | set(deselected)
        if isinstance(comparison, SideBySide):
            # The baseline was collected with the same arguments, and would skip these too.
            placed = (item for item in session.items if PLACE in item.stash)
            aside |= {str(item.nodeid) for item in placed if item.stash[PLACE].obstacle}
        old_tests = comparison.run.figures if isinstance(comparison, Stored) else self.old_tests
        missing = [nodeid for nodeid in old_tests if nodeid not in aside and self._covers(nodeid)]
        verdict = Verdict("missing", reason="the baseline has it, and this run does not")
        self._verdicts |= dict.fromkeys(missing, verdict)
        for item in session.items:
            used = getattr(item, "fixturenames", ())
            if "benchmark" in used and "dlbench" not in used and str(item.nodeid) not in self.ran:
                reason = "it uses the benchmark fixture, and only dlbench's tests are gated"
                self._verdicts[str(item.nodeid)] = Verdict("not comparable", reason=reason)
        self._objection = suite.objection(self._verdicts)
        missing = [nodeid for nodeid in missing if self._verdicts[nodeid] is verdict]
        if missing and self._strict and not self._objection:
            self._objection = f"The gate is strict, and {missing[0]} is missing."
        if self._objection:
            # As a failed test, so that JUnit XML and whatever reads it are red too.
            session.testscollected += 1
            reports = replay.failed(_NODEID, _LOCATION, self._objection)
            replay.log(self._config, _NODEID, _LOCATION, reports)

    def _covers(self, nodeid: str) -> bool:
        """Whether the command line's paths take in a test that did not run."""
        config, (file, _, name) = self._config, nodeid.partition("::")
        place = (config.rootpath / file).resolve()
        return any(
            place.is_relative_to((config.invocation_params.dir / path).resolve())
            and name.startswith(part)
            for path, _, part in (argument.partition("::") for argument in config.args)
        )

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._verdicts or self._objection):
            return
        heading = self._comparison.heading
        terminalreporter.section("dlbench gate")
        for line in text.terminal(self._verdicts, heading, self._objection):
            terminalreporter.write_line(line)
        if file := self._config.getoption("dl_markdown"):
            with (self._config.invocation_params.dir / file).open("a", encoding="utf-8") as out:
                out.write(text.markdown(self._verdicts, heading, self._objection))
