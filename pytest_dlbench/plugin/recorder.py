"""Follows test reports, and writes the run's file and its summary.

It reads only reports, so it does not matter whether a test ran here, in a worker or under xdist.
"""

from collections import Counter
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import (
    inventory,
    markdown_file,
    options,
    pytest_benchmark_internals,
    pytest_internals,
    replay,
    validation,
)
from pytest_dlbench.plugin.baseline_saver import BaselineSaver
from pytest_dlbench.plugin.items import is_benchmark
from pytest_dlbench.plugin.reports import (
    REPORT_DATA,
    SKIP_PREFIX,
    failure_headline,
    has_valid_result,
    payload_of,
    skipped_by_dlbench,
)
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.report import labels, terminal
from pytest_dlbench.report.wrapping import wrapped
from pytest_dlbench.results import disk, git
from pytest_dlbench.results.records import BenchmarkTime, Result, Source, from_json
from pytest_dlbench.results.run_file import (
    UNTIMED_LISTS,
    RunFile,
    non_finite_to_null,
    reasons_for_no_time,
    top_level,
)

_LONGEST_REASON = 300


class Recorder:
    """Keeps what came of each benchmark. In a worker, it only attaches that to the reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._in_worker = WORKER_TASK in config.stash

        self._benchmarks: dict[str, int] = {}  # The place of each in the run.
        self._unfinished: set[str] = set()
        self._running_test: str | None = None
        self._reports: dict[str, list[pytest.TestReport]] = {}

        self._results_by_test: dict[str, tuple[str, Result]] = {}
        self._timed: set[str] = set()
        self._untimed: dict[str, list[dict[str, Any]]] = {name: [] for name in UNTIMED_LISTS}
        self._failed_count = 0
        self._skip_reasons: Counter[str] = Counter()

        self._run_file: RunFile | None = None
        self._run_file_error: OSError | None = None
        self._benchmark_json_error: OSError | None = None
        self._markdown_error: DlbenchError | None = None
        self._baseline_saver: BaselineSaver | None = None
        if self._in_worker:
            return
        if name := config.getoption("dl_save"):
            self._baseline_saver = BaselineSaver(config, name)
        if options.needs_code_snapshot(config):
            _ = self._source  # Read now, so that it describes the snapshot and no later edit.

    @cached_property
    def _source(self) -> Source:
        return git.source(self._config.rootpath, options.storage(self._config))

    @property
    def _results(self) -> list[tuple[str, Result]]:
        """Each with its group, in the order of the tests, though workers may finish in another."""
        tests = sorted(self._results_by_test, key=lambda test: self._benchmarks.get(test, 0))
        return [self._results_by_test[test] for test in tests]

    def _top_level(self) -> dict[str, Any]:
        return top_level(self._source, inventory.matrix_options(self._config))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        config = self._config
        pytest_benchmark_internals.on_failed_save(config, self._note_benchmark_json_error)
        benchmarks = list(filter(is_benchmark, session.items))
        self._benchmarks = {str(item.nodeid): place for place, item in enumerate(benchmarks)}
        self._unfinished = set(self._benchmarks)
        if self._in_worker or config.option.collectonly:
            return
        if options.gates(config) or not all(item.get_closest_marker("skip") for item in benchmarks):
            validation.require_writable_outputs(config)
        if config.option.continue_on_collection_errors:
            for report in pytest_internals.collection_errors(config):
                self._record_error(report)

    def _note_benchmark_json_error(self, error: OSError) -> None:
        self._benchmark_json_error = error

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        data = item.stash.get(REPORT_DATA, None)
        if data is None:
            return report
        self._running_test = item.name
        if report.when == "call" and report.passed and data.untested:
            replay.mark_skipped(report, f"{SKIP_PREFIX}{data.untested}")
            data.judged = True
        if report.when == "teardown":
            report.dlbench = data.as_payload()
            del item.stash[REPORT_DATA]
            self._running_test = None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._in_worker:
            return
        nodeid = str(report.nodeid)
        if report.when == "setup":  # If a plugin runs the test again, only the last attempt counts.
            self._reports[nodeid] = []
        self._reports.setdefault(nodeid, []).append(report)
        if reason := skipped_by_dlbench(report):
            self._skip_reasons[reason] += 1
        if report.when == "teardown":
            self._unfinished.discard(nodeid)
            self._record_test(nodeid, self._reports.pop(nodeid))

    def _record_test(self, nodeid: str, reports: Sequence[pytest.TestReport]) -> None:
        payload = payload_of(reports)
        if verdict := payload.get("verdict"):
            self._add_untimed("verdicts", {"fullname": nodeid, "verdict": verdict})
        if has_valid_result(reports):
            self._record_result(nodeid, payload)
        elif failed := [report for report in reports if report.failed]:
            self._record_failure(failed[0], payload)
        elif reason := payload.get("out_of_memory"):
            self._add_untimed("out_of_memory", {"fullname": nodeid, "reason": reason})
        elif "entry" in payload:
            self._record_no_result(nodeid, reports)

    def _record_result(self, nodeid: str, payload: dict[str, Any]) -> None:
        result = from_json(Result, payload["result"])
        self._results_by_test[nodeid] = payload["group"], result
        if not result.conditions:  # It was only checked.
            return
        description = payload["entry"]
        description["group"] = description["group"] or payload["group"]
        description["extra_info"]["dlbench"] = payload["result"]
        if result.timing:
            samples = result.timing.samples
            calls_per_sample = result.timing.measurements[0].calls_per_sample
        else:
            samples = [BenchmarkTime.of(result).seconds]
            calls_per_sample = 1
        self._timed.add(nodeid)
        entry = pytest_benchmark_internals.publish(
            self._config, description, samples, calls_per_sample
        )
        self._write("benchmarks", entry)

    def _record_failure(self, report: pytest.TestReport, payload: dict[str, Any]) -> None:
        nodeid = str(report.nodeid)
        if payload:
            self._failed_count += 1
        if check_failure := payload.get("failure"):
            self._add_untimed("failures", {"fullname": nodeid, **check_failure})
        elif payload or nodeid in self._benchmarks:
            self._record_error(report)

    def _record_error(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        """For a failure that is not the check's."""
        reason = failure_headline(report)[:_LONGEST_REASON]
        self._record_outcome(str(report.nodeid), "failed", reason)

    def _record_no_result(self, nodeid: str, reports: Sequence[pytest.TestReport]) -> None:
        """For a test that got the `dlbench` fixture, did not fail, and has no result."""
        was_called = any(report.when == "call" for report in reports)
        skip_reasons = [reason for report in reports if (reason := skipped_by_dlbench(report))]
        if was_called and all(report.passed for report in reports):
            self._record_outcome(nodeid, "passed", "it returned before it was timed")
        elif skip_reasons:
            self._record_outcome(nodeid, "skipped", skip_reasons[0])
        elif not options.timing_is_off(self._config):
            pytest_benchmark_internals.withhold(self._config)

    def _record_outcome(self, nodeid: str, outcome: str, reason: str) -> None:
        self._add_untimed("untimed", {"fullname": nodeid, "outcome": outcome, "reason": reason})

    def _add_untimed(self, list_name: str, entry: dict[str, Any]) -> None:
        self._untimed[list_name].append(entry)
        if not options.timing_is_off(self._config):
            pytest_benchmark_internals.withhold(self._config)
            self._write(list_name, entry)

    def _write(self, list_name: str, entry: dict[str, Any]) -> None:
        if self._run_file is None:
            header = pytest_benchmark_internals.header(self._config)
            self._run_file = RunFile(options.storage(self._config), header, self._top_level())
        try:
            self._run_file.add(list_name, entry)
        except OSError as error:
            self._run_file_error = error
        else:
            self._run_file_error = None  # A write that succeeds also makes up for earlier ones.

    @pytest.hookimpl(wrapper=True)
    def pytest_benchmark_group_stats(self) -> Generator[None, Any, Any]:
        """Keep our results out of pytest-benchmark's table, so that there is one summary."""
        groups = yield
        if pytest_benchmark_internals.wants_own_table(self._config):
            return groups
        plain_groups = []
        for name, rows in groups:
            if plain_rows := [row for row in rows if "dlbench" not in row["extra_info"]]:
                plain_groups.append((name, plain_rows))
        return plain_groups

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        """Make the file of --benchmark-json a copy of the run's file."""
        status = {"finished": not self._unfinished, "copy": True}
        output_json["benchmarks"] = non_finite_to_null(output_json["benchmarks"])
        output_json["dlbench"] = non_finite_to_null(self._top_level() | self._untimed | status)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._run_file:
            try:
                self._run_file.close(finished=not self._unfinished)
            except OSError as error:
                self._run_file_error = error
        run_passed = session.exitstatus == pytest.ExitCode.OK
        baseline_is_in_order = self._save_baseline(run_passed)
        self._write_markdown()
        file_was_lost = self._run_file_error or self._benchmark_json_error or self._markdown_error
        if run_passed and (file_was_lost or not baseline_is_in_order or self._layers_are_refused):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _write_markdown(self) -> None:
        config = self._config
        if self._in_worker or config.option.collectonly or not config.getoption("dl_markdown"):
            return
        closing = self._closing()
        if self._unfinished:
            closing.append(f"The run stopped with {len(self._unfinished)} benchmarks left.")
        tests = terminal.timed_tests(self._results)
        try:
            markdown_file.append(
                config, tests, reasons_for_no_time(self._untimed), closing, self._source
            )
        except DlbenchError as error:
            self._markdown_error = error

    def _closing(self) -> list[str]:
        too_large = [labels.without_file(one["fullname"]) for one in self._untimed["out_of_memory"]]
        timing_off = options.timing_is_off(self._config)
        return terminal.closing(
            self._results, self._failed_count, self._skip_reasons, timing_off, too_large
        )

    @property
    def _layers_are_refused(self) -> bool:
        """Whether --dl-layers did nothing. That shows only once the benchmarks have been built."""
        results = [result for _, result in self._results]
        return bool(results) and all("layers" in result.missing for result in results)

    def _save_baseline(self, run_passed: bool) -> bool:
        """False if a baseline was to be saved, and was not."""
        if self._baseline_saver is None or self._config.option.collectonly:
            return True
        return self._baseline_saver.save(
            self._run_file.path if self._run_file else None,
            self._timed,
            self._source,
            run_passed=run_passed,
            write_failed=self._run_file_error is not None,
        )

    def pytest_terminal_summary(
        self, terminalreporter: "pytest.TerminalReporter", exitstatus: int
    ) -> None:
        too_large = self._untimed["out_of_memory"]
        file_lines = self._lines_about_files()
        has_outcomes = self._results or self._failed_count or self._skip_reasons or too_large
        if not (has_outcomes or self._running_test or file_lines):
            return
        verbose = self._config.option.verbose > 0
        lines = terminal.summary(
            self._results,
            self._closing(),
            verbose,
            terminalreporter.hasmarkup,
            reasons_for_no_time(self._untimed),
        )
        if self._layers_are_refused:
            lines.append("--dl-layers needs a benchmark with layers, and none was selected.")
        if exitstatus == pytest.ExitCode.INTERRUPTED and self._running_test:
            lines.append(f"Interrupted, and not timed: {self._running_test}")
            lines.append("Results that had finished are kept.")
        terminalreporter.section("dlbench")
        for line in lines + file_lines:
            terminalreporter.write_line(line)

    def _lines_about_files(self) -> list[str]:
        lines = []
        if self._run_file_error:
            lines.append(f"The results could not be saved: {disk.cause(self._run_file_error)}.")
            lines.append("Choose another folder with --dl-storage.")
        elif self._run_file:
            path = self._run_file.shown_from(self._config.invocation_params.dir)
            lines.append(f"Saved in {path}")
        if self._benchmark_json_error:
            cause = disk.cause(self._benchmark_json_error)
            lines.append(f"The file of --benchmark-json or -save could not be written: {cause}.")
        if self._markdown_error:
            lines.append(str(self._markdown_error))
        if self._baseline_saver and self._baseline_saver.message:
            lines += wrapped([self._baseline_saver.message])
        return lines
