"""The regression gate of one run. Every test that either side times gets one verdict here."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_dlbench.compare.verdicts import fails_gate, gate_objection
from pytest_dlbench.plugin import replay
from pytest_dlbench.plugin.gate_methods import SideBySide, Stored
from pytest_dlbench.plugin.items import VARIANT, is_benchmark
from pytest_dlbench.plugin.marker import Marker
from pytest_dlbench.plugin.reports import skipped_by_dlbench
from pytest_dlbench.report import verdicts as text
from pytest_dlbench.results.records import BenchmarkTime, Result, Verdict, to_json
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers.benchmark_state import BenchmarkState

_NODEID, _LOCATION = "dlbench::gate", ("dlbench", None, "gate")
# These do not fail, and must not look like a pass either.
_SKIPPED = ("missing", "not comparable")
_INTERRUPTED = "the run was interrupted before it was decided"


class Gate:
    """Attributes:
    new_tests, old_tests: The benchmarks that each side has, as far as is known.
    """

    def __init__(self, config: pytest.Config, comparison: SideBySide | Stored, size: int) -> None:
        self._config, self._comparison, self._size = config, comparison, size
        self._strict: bool = config.getoption("dl_strict")
        self._verdicts: dict[str, Verdict] = {}
        self._untimed: set[str] = set()  # By either side.
        self._hidden: list[str] = []  # They asked for the fixture only once they ran.
        self._objection: str | None = None
        self.sides = comparison.new, comparison.old
        self.new_tests: set[str] = set()
        self.old_tests = dict.fromkeys(comparison.run.benchmarks if comparison.old is None else ())

    def _limits(self, item: pytest.Item) -> Limits:
        support = item.stash[VARIANT].marker if VARIANT in item.stash else Marker()
        option = self._config.getoption
        return Limits(
            support.max_slowdown or option("dl_max_slowdown"),
            support.max_memory_growth or option("dl_max_memory_growth"),
        )

    def is_settled(self, item: pytest.Item, track: BenchmarkState) -> bool:
        return self._comparison.is_settled(track, self._limits(item), self._size)

    def judge(self, item: pytest.Item, track: BenchmarkState, reports: Sequence[Any]) -> None:
        """Give a test that ran in workers its verdict, and put that in its reports."""
        payload = reports[-1].dlbench
        if payload["result"] is None:
            timed = track.nodeid in self.old_tests
            self._judge_untimed(track.baseline_timed if self._comparison.old else timed, reports)
            return
        if track.ended:
            verdict = self._comparison.verdict(track, self._limits(item), self._size)
        else:
            verdict = Verdict("inconclusive", ratios=track.ratios, reason=_INTERRUPTED)
            replay.skip(reports, _INTERRUPTED)
        payload["result"]["verdict"], payload["judged"] = to_json(verdict), True
        self._record(verdict, reports)

    def _judge_untimed(self, baseline_timed: bool, reports: Sequence[Any]) -> None:
        if not baseline_timed:
            self._untimed.add(str(reports[-1].nodeid))
            return
        last = replay.last_attempt(reports)
        outcome, why = replay.outcome(last), replay.summary(last)
        payload = reports[-1].dlbench
        # What dlbench skips before a test starts is absent from the machine, not from the code.
        gave_up = "entry" in payload and any(map(skipped_by_dlbench, last))
        if outcome == "skipped" and not (gave_up or payload.get("out_of_memory")):
            verdict = Verdict("missing", reason=f"it is now skipped: {why}")
        elif outcome == "failed":
            verdict = Verdict("not compared", reason=f"it fails: {why}")
        else:
            why = why or "it returns before it is timed"
            verdict = Verdict("not compared", reason=f"the baseline timed it, and now: {why}")
        payload["verdict"] = to_json(verdict)
        self._record(verdict, reports)

    def _record(self, verdict: Verdict, reports: Sequence[Any]) -> None:
        self._verdicts[str(reports[-1].nodeid)] = verdict
        reports[-1].user_properties.append(("dlbench_verdict", verdict.outcome))
        outcome = replay.outcome(replay.last_attempt(reports))
        if outcome != "failed" and (message := self._failure(verdict)):
            replay.fail(reports, message)
        elif outcome == "passed" and verdict.outcome in _SKIPPED:
            replay.skip(reports, text.sentence(verdict, self._comparison.baseline))

    def _failure(self, verdict: Verdict) -> str | None:
        sentence = text.sentence(verdict, self._comparison.baseline)
        if fails_gate(verdict, strict=False):
            return sentence
        return f"The gate is strict. {sentence}" if fails_gate(verdict, self._strict) else None

    def judge_alone(
        self, item: pytest.Item, measure: Callable[[], Result]
    ) -> tuple[Result, str | None]:
        """For a test that cannot take turns, and so has only stored numbers to go by.

        Returns its result, and the message that fails it if it does.
        """
        comparison, track = self._comparison, BenchmarkState(str(item.nodeid), new=[measure()])
        numbers = comparison if isinstance(comparison, Stored) else comparison.stored
        verdict = Verdict("not comparable", reason="it can only be compared with a saved baseline")
        if numbers:
            limits, size = self._limits(item), len(item.session.items)
            while not numbers.is_settled(track, limits, size):
                track.new.append(measure())
            verdict = numbers.verdict(track, limits, size)
        self._verdicts[track.nodeid] = verdict
        result = min(track.new, key=lambda result: BenchmarkTime.of(result).seconds)
        return replace(result, verdict=verdict), self._failure(verdict)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> None:
        if fixturedef.argname == "benchmark" and not is_benchmark(request.node):
            self._hidden.append(str(request.node.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A benchmark that runs in this process cannot run at all, or is an external tool's."""
        report = yield
        nodeid = str(item.nodeid)
        if not is_benchmark(item):
            return report
        verdict = self._verdicts.get(nodeid)
        if verdict is None and not report.passed and nodeid not in self.old_tests:
            self._untimed.add(nodeid)
        elif verdict is None and not report.passed:
            why = f"the baseline timed it, and now: {replay.summary([report])}"
            verdict = Verdict("missing" if report.skipped else "not compared", reason=why)
            self._verdicts[nodeid] = verdict
            if report.skipped and (message := self._failure(verdict)):
                report.outcome, report.longrepr = "failed", message
        if verdict and report.when == "teardown":
            report.user_properties.append(("dlbench_verdict", verdict.outcome))
            report.dlbench = getattr(report, "dlbench", {})
            if not report.dlbench.get("result"):
                report.dlbench["verdict"] = to_json(verdict)
        return report

    def close(self, session: pytest.Session, deselected: Collection[str]) -> None:
        """Account for the baseline's other tests, and prove that none of today's was dropped."""
        selected = {str(item.nodeid): item for item in session.items if is_benchmark(item)}
        # A baseline that runs was collected with the same arguments, so it has none of those.
        left_out = self.new_tests | set(deselected if self._comparison.old is None else ())
        for nodeid in self.old_tests:
            if nodeid not in selected and nodeid not in left_out and self._covers(nodeid):
                file, _, name = nodeid.partition("::")
                reports = replay.passed(nodeid, (file, None, name))
                verdict = Verdict("missing", reason="the baseline has it, and this run does not")
                reports[-1].dlbench["verdict"] = to_json(verdict)
                self._record(verdict, reports)
                self._log_extra(session, reports)
        self._objection = gate_objection(self._verdicts)
        expected = (*selected, *self._hidden)
        if dropped := [n for n in expected if n not in self._verdicts and n not in self._untimed]:
            lost = Verdict("not compared", reason="it ran without the gate")
            self._verdicts |= dict.fromkeys(dropped, lost)
            self._objection = (
                f"{dropped[0]} got no verdict. Make `benchmark` an argument of the test, and turn "
                "off any plugin that takes over how it is run, with -p no:NAME."
            )
        if self._objection:
            # As a failed test, so that JUnit XML and whatever reads it are red too.
            self._log_extra(session, replay.failed(_NODEID, _LOCATION, self._objection))

    def _log_extra(self, session: pytest.Session, reports: Sequence[Any]) -> None:
        session.testscollected += 1
        replay.log(self._config, reports[0].nodeid, reports[0].location, reports)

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
