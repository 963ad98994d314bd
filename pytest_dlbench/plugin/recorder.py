"""Follows test reports. Only a test that passed from setup to teardown has its result kept."""

import textwrap
from collections import Counter
from collections.abc import Generator, Sequence
from functools import cached_property
from typing import Any

import pytest

from pytest_dlbench.plugin import inventory, options, pytest_benchmark_internals, replay, validation
from pytest_dlbench.plugin.reports import REPORT_DATA, skipped_by_dlbench
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.report import terminal
from pytest_dlbench.results import baselines, disk, git
from pytest_dlbench.results.records import BenchmarkTime, Result, Source, from_json
from pytest_dlbench.results.run_file import UNTIMED_LISTS, RunFile, non_finite_to_null, top_level

_LONGEST_REASON = 300


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._reports: dict[str, list[pytest.TestReport]] = {}
        self._benchmarks: set[str] = set()
        self._waiting: set[str] = set()
        self._unfinished: str | None = None
        self._results: list[tuple[str, Result]] = []
        self._timed: set[str] = set()
        self._untimed: dict[str, list[dict[str, Any]]] = {name: [] for name in UNTIMED_LISTS}
        self._failed = 0
        self._skipped: Counter[str] = Counter()
        self._file: RunFile | None = None
        self._write_error: OSError | None = None
        self._json_error: OSError | None = None
        self._baseline_note: str | None = None
        self._inventory = inventory.Inventory(config)
        if config.getoption("dl_save"):
            config.pluginmanager.register(self._inventory)
        if options.needs_code_snapshot(config) and WORKER_TASK not in config.stash:
            _ = self._source  # Now, when the copy that the workers run is made.

    @cached_property
    def _source(self) -> Source:
        return git.source(self._config.rootpath, options.storage(self._config))

    @property
    def _top_level(self) -> dict[str, Any]:
        return top_level(self._source, inventory.matrix_options(self._config))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        pytest_benchmark_internals.on_failed_save(self._config, self._note_json_error)
        items = [item for item in session.items if "benchmark" in getattr(item, "fixturenames", ())]
        self._benchmarks = {str(item.nodeid) for item in items}
        self._waiting = set(self._benchmarks)
        if WORKER_TASK in self._config.stash or self._config.option.collectonly:
            return
        if options.gates(self._config) or not all(i.get_closest_marker("skip") for i in items):
            validation.require_outputs(self._config)
        if self._config.option.continue_on_collection_errors:
            # This plugin may have been registered after the file that could not be imported.
            reporter: Any = self._config.pluginmanager.get_plugin("terminalreporter")
            for report in reporter.stats.get("error", ()):
                self._keep_untimed(str(report.nodeid), "failed", _reason(report))

    def _note_json_error(self, error: OSError) -> None:
        self._json_error = error

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if note := item.stash.get(REPORT_DATA, None):
            self._unfinished = item.name
            if report.when == "call" and report.passed and note.untested:
                replay.mark_skipped(report, f"dlbench: {note.untested}")
                note.judged = True
            if report.when == "teardown":
                # Plain JSON, so that it crosses from a worker with the report.
                report.dlbench = {
                    "entry": pytest_benchmark_internals.describe(note.benchmark),
                    "group": note.group,
                    "result": note.result,
                    "failure": note.failure,
                    "out_of_memory": note.out_of_memory,
                    "judged": note.judged,
                }
                del item.stash[REPORT_DATA]
                self._unfinished = None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if WORKER_TASK in self._config.stash:
            return  # The parent keeps the results.
        nodeid = str(report.nodeid)
        if report.when == "setup":  # Also when a test is run again.
            self._reports[nodeid] = []
        self._reports.setdefault(nodeid, []).append(report)
        if reason := skipped_by_dlbench(report):
            self._skipped[reason] += 1
        if report.when == "teardown":
            self._waiting.discard(nodeid)
            self._finish(nodeid, self._reports.pop(nodeid), getattr(report, "dlbench", None) or {})

    def _finish(
        self, nodeid: str, reports: Sequence[pytest.TestReport], payload: dict[str, Any]
    ) -> None:
        if verdict := payload.get("verdict"):
            self._keep("verdicts", {"fullname": nodeid, "verdict": verdict})
        passed = all(report.passed for report in reports)
        # One that only the gate failed or skipped has a number that is right, so that is kept.
        if payload.get("result") and (passed or payload.get("judged")):
            self._keep_result(nodeid, payload)
        elif failed := [report for report in reports if report.failed]:
            self._failed += bool(payload)
            if payload.get("failure"):
                self._keep("failures", {"fullname": nodeid, **payload["failure"]})
            elif payload or nodeid in self._benchmarks:
                self._keep_untimed(nodeid, "failed", _reason(failed[0]))
        elif reason := payload.get("out_of_memory"):
            self._keep("out_of_memory", {"fullname": nodeid, "reason": reason})
        elif "entry" in payload:
            if passed and any(report.when == "call" for report in reports):
                self._keep_untimed(nodeid, "passed", "it returned before it was timed")
            elif reason := next(filter(None, map(skipped_by_dlbench, reports)), None):
                self._keep_untimed(nodeid, "skipped", reason)
            elif not options.timing_is_off(self._config):
                pytest_benchmark_internals.withhold(self._config)

    def _keep_result(self, nodeid: str, payload: dict[str, Any]) -> None:
        result = from_json(Result, payload["result"])
        self._results.append((payload["group"], result))
        if result.conditions:
            described = payload["entry"]
            described["group"] = described["group"] or payload["group"]
            described["extra_info"]["dlbench"] = payload["result"]
            timing = result.timing
            samples = timing.samples if timing else [BenchmarkTime.of(result).seconds]
            calls = timing.measurements[0].calls_per_sample if timing else 1
            self._timed.add(nodeid)
            self._write(
                "benchmarks",
                pytest_benchmark_internals.publish(self._config, described, samples, calls),
            )

    def _keep_untimed(self, nodeid: str, outcome: str, reason: str) -> None:
        self._keep("untimed", {"fullname": nodeid, "outcome": outcome, "reason": reason})

    def _keep(self, name: str, item: dict[str, Any]) -> None:
        self._untimed[name].append(item)
        if not options.timing_is_off(self._config):
            pytest_benchmark_internals.withhold(self._config)
            self._write(name, item)

    def _write(self, name: str, item: dict[str, Any]) -> None:
        if self._file is None:
            folder = options.storage(self._config)
            self._file = RunFile(
                folder, pytest_benchmark_internals.header(self._config), self._top_level
            )
        try:
            self._file.add(name, item)
            self._write_error = None
        except OSError as error:
            self._write_error = error

    @pytest.hookimpl(wrapper=True)
    def pytest_benchmark_group_stats(self) -> Generator[None, Any, Any]:
        """Keep our results out of pytest-benchmark's table, so that there is one summary."""
        groups = yield
        if pytest_benchmark_internals.wants_own_table(self._config):
            return groups
        theirs = [
            (name, [b for b in rows if "dlbench" not in b["extra_info"]]) for name, rows in groups
        ]
        return [(name, rows) for name, rows in theirs if rows]

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        output_json["benchmarks"] = non_finite_to_null(output_json["benchmarks"])
        ending = {"finished": not self._waiting, "copy": True}
        output_json["dlbench"] = non_finite_to_null(self._top_level | self._untimed | ending)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            if self._file:
                self._file.close(finished=not self._waiting)
        except OSError as error:
            self._write_error = error
        name = self._config.getoption("dl_save")
        saved = not name or WORKER_TASK in self._config.stash or self._save(name, session)
        lost = self._write_error or self._json_error or not saved
        if lost and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _save(self, name: str, session: pytest.Session) -> bool:
        if self._config.option.collectonly:
            return True
        storage = options.storage(self._config)
        if self._write_error:
            self._baseline_note = f"Baseline {name} was not saved either."
        elif session.exitstatus != pytest.ExitCode.OK:
            self._baseline_note = (
                f"Baseline {name} was not saved, because this run did not pass. To accept a "
                "slowdown, use --dl-save without a comparison."
            )
        elif self._file is None or not self._timed:
            self._baseline_note = f"Baseline {name} was not saved, because nothing was timed."
        elif left_out := self._inventory.left_out(name, self._timed):
            self._baseline_note = (
                f"Baseline {name} was not replaced, because it has tests that this run did not "
                f"time, such as {left_out[0]}. Run them all, or use another name. To drop them, "
                f"delete {baselines.path(storage, name)} first."
            )
        else:
            try:
                baselines.save(self._file.path, storage, name)
            except OSError as error:
                self._baseline_note = f"Baseline {name} was not saved: {disk.cause(error)}."
                return False
            self._baseline_note = f"Saved as baseline {name}."
            if self._source.commit is None or self._source.dirty:
                self._baseline_note += (
                    " The code is not committed, so it cannot be run again, and only large "
                    "slowdowns will show against it."
                )
            return True
        return False

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        out_of_memory = self._untimed["out_of_memory"]
        notes = self._skipped, out_of_memory, self._unfinished, self._baseline_note
        errors = self._write_error, self._json_error
        if not (self._results or self._failed or self._file or any(notes) or any(errors)):
            return
        too_large = [entry["fullname"].partition("::")[2] for entry in out_of_memory]
        timing_off = options.timing_is_off(self._config)
        lines = terminal.summary(self._results, self._failed, self._skipped, timing_off, too_large)
        if exitstatus == pytest.ExitCode.INTERRUPTED and self._unfinished:
            lines.append(f"Interrupted, and not timed: {self._unfinished}")
            lines.append("Results that had finished are kept.")
        if self._write_error:
            lines.append(f"The results could not be saved: {disk.cause(self._write_error)}.")
            lines.append("Choose another folder with --dl-storage.")
        elif self._file:
            lines.append(f"Saved in {self._file.shown_from(self._config.invocation_params.dir)}")
        if self._json_error:
            cause = disk.cause(self._json_error)
            lines.append(f"The file of --benchmark-json or -save could not be written: {cause}.")
        lines += textwrap.wrap(self._baseline_note or "", terminal.WIDTH)
        terminalreporter.section("dlbench")
        for line in lines:
            terminalreporter.write_line(line)


def _reason(failed: pytest.TestReport | pytest.CollectReport) -> str:
    crash = getattr(failed.longrepr, "reprcrash", None)
    text: str = crash.message if crash else failed.longreprtext
    return text.strip().partition("\n")[0][:_LONGEST_REASON]
