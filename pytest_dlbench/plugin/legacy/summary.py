"""Follows a sweep's reports, and writes its summary file and its logs."""

import re
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy.summary import Summary
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import obstacle_of
from pytest_dlbench.plugin.legacy.stash import ROW_INFO, RowInfo, SweepSettings
from pytest_dlbench.plugin.reports import has_valid_result, payload_of, skip_text
from pytest_dlbench.plugin.validation import as_usage_error
from pytest_dlbench.report import training
from pytest_dlbench.results import disk
from pytest_dlbench.results.records import Result, from_json

_LONGEST_REASON = 400
_LONGEST_LOG_NAME = 200


class SummaryWriter:
    """Gives each of a sweep's tests a row in the summary file and a log, whatever came of it."""

    NAME = "dlbench-sweep"

    def __init__(self, config: pytest.Config, settings: SweepSettings) -> None:
        self._config = config
        self._settings = settings
        try:
            self._summary = Summary(Path(settings.summary))
        except (DlbenchError, OSError) as error:
            raise pytest.UsageError(f"dlbench: {error}") from None
        self._items: dict[str, pytest.Item] = {}
        self._reports: list[pytest.TestReport] = []
        self._rows_measured_before = 0
        self._rows_written = 0
        self._any_skipped = False

    @property
    def _log_folder(self) -> Path:
        return Path(self._settings.logs) / self._summary.sweep

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        if self._settings.resume:
            self._deselect_measured(items)
        self._items = {str(item.nodeid): item for item in items}
        if self._config.option.collectonly or not items:
            return
        with as_usage_error():
            with disk.writing(self._log_folder, "-log_dir"):
                self._log_folder.mkdir(parents=True, exist_ok=True)
            with disk.writing(self._summary.path, "-test_summary_file"):
                self._summary.open()

    def _deselect_measured(self, items: list[pytest.Item]) -> None:
        keys = {item: (item.name, item.stash[ROW_INFO].source) for item in items}
        measured_keys = self._summary.resume(keys.values())
        measured = [item for item in items if keys[item] in measured_keys]
        self._config.hook.pytest_deselected(items=measured)
        items[:] = [item for item in items if item not in measured]
        self._rows_measured_before = len(measured)

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        lines = []
        if count := self._rows_measured_before:
            lines.append(f"Rows that were measured before, and are left out: {count}.")
        if self._settings.dry_run:
            for item in items:
                lines.append(f"line {item.stash[ROW_INFO].row.line}: {item.name}")
                if reason := _why_it_would_fail(item):
                    lines.append(f"    would fail: {reason}")
        return lines

    def new_log(self, item: pytest.Item) -> Path:
        """A path for the test's log that is not taken yet."""
        name = item.name.partition("[")[0].removeprefix("test_")
        stem = re.sub(r"[^\w.+-]", "_", name)[:_LONGEST_LOG_NAME]
        path = self._log_folder / f"{stem}.log"
        number = 1
        while path.exists():
            number += 1
            path = self._log_folder / f"{stem}-{number}.log"
        return path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._items:
            return
        self._reports.append(report)
        if report.when == "teardown":
            item = self._items[report.nodeid]
            try:
                self._write_row(item, self._reports)
            except DlbenchError as error:
                item.session.shouldstop = f"dlbench: {error}"
            self._reports = []

    def _write_row(self, item: pytest.Item, reports: Sequence[pytest.TestReport]) -> None:
        info = item.stash[ROW_INFO]
        result = None
        if has_valid_result(reports):
            result = from_json(Result, payload_of(reports)["result"])
        not_passed = next((report for report in reports if not report.passed), None)
        why = ""
        if not_passed:
            why = skip_text(not_passed) or not_passed.longreprtext
        if options.timing_is_off(self._config) and not (not_passed and not_passed.failed):
            status = "not timed"
        elif not_passed:
            status = _failure_status(info, result)
            self._any_skipped |= not_passed.skipped
        else:
            status = "ok" if result and result.check else "unchecked"
        with disk.writing(self._summary.path, "-test_summary_file"):
            self._summary.add(
                info.row,
                result,
                status=status,
                data=info.data,
                reason=why.strip().partition("\n")[0][:_LONGEST_REASON],
                test=item.name,
                source=info.source,
            )
        self._rows_written += 1
        if not info.runs_tool:  # A tool's own output is its log.
            self._write_log(item, [status, why], result, reports[-1])

    def _write_log(
        self,
        item: pytest.Item,
        outcome: Sequence[str],
        result: Result | None,
        teardown: pytest.TestReport,
    ) -> None:
        lines = [item.name, *outcome]
        if result and result.training:
            lines += training.table(result.training)
        lines += [teardown.capstdout, teardown.capstderr]
        log = self.new_log(item)
        with disk.writing(log, "-log_dir"):
            log.write_text("\n".join(filter(None, lines)) + "\n", encoding="utf-8")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A row that could not run fails the sweep. A resumed sweep with nothing left passes."""
        would_fail = self._settings.dry_run and any(map(_why_it_would_fail, session.items))
        if (self._any_skipped or would_fail) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._rows_measured_before and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._config.option.collectonly or not self._items:
            return
        terminalreporter.section("dlbench sweep")
        terminalreporter.write_line(f"Summary: {self._summary.path}\nLogs: {self._log_folder}")
        if left := len(self._items) - self._rows_written:
            terminalreporter.write_line(f"Rows that did not finish: {left}. Add --resume to go on.")


def _failure_status(info: RowInfo, result: Result | None) -> str:
    if info.refusal:
        return info.refusal.status
    return "failed the gate" if result else "failed"


def _why_it_would_fail(item: pytest.Item) -> str | None:
    """As far as is known before the row runs."""
    known = item.stash[ROW_INFO].refusal or obstacle_of(item)
    return known.reason if known else None
