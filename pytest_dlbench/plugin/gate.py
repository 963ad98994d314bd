"""The regression gate of one run. Every test that either side times gets one verdict here."""

import os
import time
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pytest

from pytest_dlbench.compare.causes.slow_calls import before_profiling
from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.compare.verdicts import fails_gate, gate_objection
from pytest_dlbench.plugin import markdown_file, options, pytest_internals, replay
from pytest_dlbench.plugin.gate_baseline import GatePlan
from pytest_dlbench.plugin.items import VARIANT, is_benchmark
from pytest_dlbench.plugin.marker import Marker
from pytest_dlbench.plugin.reports import skipped_by_dlbench
from pytest_dlbench.report import verdicts as text
from pytest_dlbench.results.records import BenchmarkTime, Explanation, Result, Verdict, to_json
from pytest_dlbench.settings import Limits
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.explanation import Explaining

# The made-up test that fails when the gate as a whole does.
_NODEID = "dlbench::gate"
_LOCATION = ("dlbench", None, "gate")
# These do not fail, and must not look like a pass either.
_SKIPPED = ("missing", "not comparable")
_INTERRUPTED = "the run was interrupted before it was decided"
_FROM_STORED = "stored numbers have no code to profile. Run it side by side, with --dl-against"


class Gate:
    """A pytest plugin that gives each benchmark a verdict, and turns that into its outcome."""

    def __init__(self, config: pytest.Config, plan: GatePlan, suite_size: int) -> None:
        self.plan = plan
        self._config = config
        self._suite_size = suite_size
        self._verdicts: dict[str, Verdict] = {}
        self._timed_by_neither: set[str] = set()
        self._asked_for_fixture_late: list[str] = []
        self._objection: str | None = None
        run_name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._traces = options.storage(config) / "traces" / run_name
        # The benchmarks that each side has, as far as is known. The baseline's are in order.
        self._new_tests: set[str] = set()
        self._old_tests: dict[str, None] = {}
        if plan.old is None and plan.stored:
            self._old_tests = dict.fromkeys(plan.stored.run.benchmarks)

    def note_collected(self, new: Collection[str], old: Collection[str]) -> None:
        """Take in the ids of the benchmarks that workers found on each side."""
        self._new_tests.update(new)
        self._old_tests |= dict.fromkeys(old)

    def is_settled(self, item: pytest.Item, state: BenchmarkState) -> bool:
        return self.plan.method.is_settled(state, self._limits(item), self._suite_size)

    def explaining(self, items: Mapping[str, pytest.Item]) -> Explaining:
        return Explaining(lambda state: self._verdict(items[state.nodeid], state), self._traces)

    def judge(self, item: pytest.Item, state: BenchmarkState, reports: Sequence[Any]) -> None:
        """Give a test that ran in workers its verdict, and put that in its reports."""
        payload = reports[-1].dlbench
        if payload["result"] is None:
            self._judge_without_time(state, reports)
            return
        if state.ended:
            verdict = _explained(self._verdict(item, state), state, state.explanation)
        else:
            verdict = Verdict("inconclusive", ratios=state.ratios, reason=_INTERRUPTED)
            replay.skip(reports, _INTERRUPTED)
        payload["result"]["verdict"] = to_json(verdict)
        payload["judged"] = True
        self._record(verdict, reports)

    def judge_alone(
        self, item: pytest.Item, measure: Callable[[], Result]
    ) -> tuple[Result, str | None]:
        """Judge a test that cannot take turns, and so has only stored numbers to go by.

        Returns its result, and the message that fails it if it does.
        """
        evidence = Evidence(str(item.nodeid), new=[measure()])
        if stored := self.plan.stored:
            limits, suite_size = self._limits(item), len(item.session.items)
            while not stored.is_settled(evidence, limits, suite_size):
                evidence.new.append(measure())
            verdict = _explained(stored.verdict(evidence, limits, suite_size), evidence, None)
        else:
            reason = "it can only be compared with a saved baseline"
            verdict = Verdict("not comparable", reason=reason)
        self._verdicts[evidence.nodeid] = verdict
        fastest = min(evidence.new, key=lambda result: BenchmarkTime.of(result).seconds)
        return replace(fastest, verdict=verdict), self._failure(verdict)

    def close(self, session: pytest.Session, deselected: Collection[str]) -> None:
        """Account for the baseline's other tests, and prove that none of today's was dropped."""
        selected = [str(item.nodeid) for item in session.items if is_benchmark(item)]
        still_there = self._new_tests | set(selected)
        # A baseline that runs was collected with the same arguments, so it has none of these.
        if self.plan.old is None:
            still_there.update(deselected)
        for nodeid in self._old_tests:
            if nodeid not in still_there and self._is_in_given_paths(nodeid):
                self._report_missing(session, nodeid)
        self._objection = gate_objection(self._verdicts)
        judged = self._verdicts.keys() | self._timed_by_neither
        expected = (*selected, *self._asked_for_fixture_late)
        if dropped := [nodeid for nodeid in expected if nodeid not in judged]:
            verdict = Verdict("not compared", reason="it ran without the gate")
            self._verdicts |= dict.fromkeys(dropped, verdict)
            self._objection = (
                f"{dropped[0]} got no verdict. Make `benchmark` an argument of the test, and turn "
                "off any plugin that takes over how it is run, with -p no:NAME."
            )
        if self._objection:
            # As a failed test, so that JUnit XML and whatever reads it are red too.
            self._log_extra_test(session, replay.failed(_NODEID, _LOCATION, self._objection))

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> None:
        if fixturedef.argname == "benchmark" and not is_benchmark(request.node):
            self._asked_for_fixture_late.append(str(request.node.nodeid))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """A benchmark that runs in this process cannot run at all, or is an external tool's."""
        report = yield
        nodeid = str(item.nodeid)
        if not is_benchmark(item):
            return report
        if not report.passed and nodeid not in self._verdicts:
            self._judge_local_report(report)
        if report.when == "teardown" and (verdict := self._verdicts.get(nodeid)):
            report.dlbench = getattr(report, "dlbench", {})
            _attach(verdict, report)
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """Show each verdict as it is reached."""
        if verdict := self._verdicts.get(str(nodeid)):
            pytest_internals.finish_line(self._config, text.one_line(str(nodeid), verdict))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not (self._verdicts or self._objection):
            return
        terminalreporter.section("dlbench gate")
        for line in text.terminal(self._verdicts, self.plan.heading, self._objection):
            terminalreporter.write_line(line)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._verdicts or self._objection:
            markdown = text.markdown(self._verdicts, self.plan.heading, self._objection)
            self._config.stash[markdown_file.VERDICTS] = markdown

    def _verdict(self, item: pytest.Item, state: BenchmarkState) -> Verdict:
        return self.plan.method.verdict(state, self._limits(item), self._suite_size)

    def _limits(self, item: pytest.Item) -> Limits:
        marker = item.stash[VARIANT].marker if VARIANT in item.stash else Marker()
        return Limits(
            marker.max_slowdown or self._config.getoption("dl_max_slowdown"),
            marker.max_memory_growth or self._config.getoption("dl_max_memory_growth"),
        )

    def _judge_without_time(self, state: BenchmarkState, reports: Sequence[Any]) -> None:
        baseline_timed = state.baseline_timed if self.plan.old else state.nodeid in self._old_tests
        if not baseline_timed:
            self._timed_by_neither.add(str(reports[-1].nodeid))
            return
        last = replay.last_attempt(reports)
        payload = reports[-1].dlbench
        # What dlbench skips before a test starts is absent from the machine, not from the code.
        could_not_run = "entry" in payload and any(map(skipped_by_dlbench, last))
        gave_up = could_not_run or bool(payload.get("out_of_memory"))
        self._record(_verdict_without_time(last, gave_up), reports)

    def _judge_local_report(self, report: pytest.TestReport) -> None:
        nodeid = str(report.nodeid)
        if nodeid not in self._old_tests:
            self._timed_by_neither.add(nodeid)
            return
        verdict = self._verdicts[nodeid] = _verdict_without_time([report], gave_up=False)
        if report.skipped and (message := self._failure(verdict)):
            replay.mark_failed(report, message)

    def _record(self, verdict: Verdict, reports: Sequence[Any]) -> None:
        """Keep a verdict, and fail or skip the test if it calls for that."""
        self._verdicts[str(reports[-1].nodeid)] = verdict
        _attach(verdict, reports[-1])
        outcome = replay.outcome(replay.last_attempt(reports))
        if outcome != "failed" and (message := self._failure(verdict)):
            replay.fail(reports, message)
        elif outcome == "passed" and verdict.outcome in _SKIPPED:
            replay.skip(reports, text.sentence(verdict, self.plan.baseline_name))

    def _failure(self, verdict: Verdict) -> str | None:
        """The message with which a verdict fails its test, if it does."""
        sentence = text.sentence(verdict, self.plan.baseline_name)
        if fails_gate(verdict, strict=False):
            return sentence
        if fails_gate(verdict, self._config.getoption("dl_strict")):
            return f"The gate is strict. {sentence}"
        return None

    def _report_missing(self, session: pytest.Session, nodeid: str) -> None:
        file, _, name = nodeid.partition("::")
        reports = replay.passed(nodeid, (file, None, name))
        verdict = Verdict("missing", reason="the baseline has it, and this run does not")
        self._record(verdict, reports)
        self._log_extra_test(session, reports)

    def _log_extra_test(self, session: pytest.Session, reports: Sequence[Any]) -> None:
        session.testscollected += 1
        replay.log(self._config, reports[0].nodeid, reports[0].location, reports)

    def _is_in_given_paths(self, nodeid: str) -> bool:
        """Whether the command line's paths take in a test that did not run."""
        config = self._config
        file, _, name = nodeid.partition("::")
        path = (config.rootpath / file).resolve()
        return any(
            path.is_relative_to((config.invocation_params.dir / given_path).resolve())
            and name.startswith(given_name)
            for given_path, _, given_name in (argument.partition("::") for argument in config.args)
        )


def _explained(verdict: Verdict, evidence: Evidence, found: Explanation | None) -> Verdict:
    """Workers explain whatever is slower side by side, so the rest was held to stored numbers."""
    if verdict.outcome != "slower":
        return verdict
    found = found or replace(before_profiling(verdict, evidence), reason=_FROM_STORED)
    return replace(verdict, explanation=found)


def _verdict_without_time(reports: Sequence[Any], gave_up: bool) -> Verdict:
    """For a test that the baseline timed, and that gives no time today.

    A skip makes it merely missing, unless dlbench `gave_up` on code that it had begun to run.
    """
    outcome, why = replay.outcome(reports), replay.summary(reports)
    if outcome == "skipped" and not gave_up:
        return Verdict("missing", reason=f"it is now skipped: {why}")
    if outcome == "failed":
        return Verdict("not compared", reason=f"it fails: {why}")
    why = why or "it returns before it is timed"
    return Verdict("not compared", reason=f"the baseline timed it, and now: {why}")


def _attach(verdict: Verdict, teardown_report: Any) -> None:
    """For JUnit XML, and for the run file if the test has no result to hold its verdict."""
    teardown_report.user_properties.append(("dlbench_verdict", verdict.outcome))
    if not teardown_report.dlbench.get("result"):
        teardown_report.dlbench["verdict"] = to_json(verdict)
