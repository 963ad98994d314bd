"""Follows a sweep's reports, and writes its summary and its logs."""

import re
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy.rows import Row
from pytest_dlbench.legacy.summary import Summary
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.report import training
from pytest_dlbench.results import disk
from pytest_dlbench.results.records import Result, from_json


@dataclass(frozen=True)
class Entry:
    """A row's test.

    Attributes:
        status, reason: Set if it is known beforehand that it cannot run.
        source: The path of its data, or of its tool.
    """

    row: Row
    data: str | None = None
    status: str | None = None
    reason: str | None = None
    source: str = ""


ENTRY = pytest.StashKey[Entry]()


class Recorder:
    NAME = "dlbench-sweep"

    def __init__(
        self, config: pytest.Config, summary: Path, logs: Path, resume: bool, dry_run: bool
    ) -> None:
        self._config, self._resume, self._dry_run = config, resume, dry_run
        try:
            self._summary = Summary(summary)
        except (DlbenchError, OSError) as error:
            raise pytest.UsageError(f"dlbench: {error}") from None
        self._folder = logs
        self._items: dict[str, pytest.Item] = {}
        self._reports: list[pytest.TestReport] = []
        self._done = self._written = self._skipped = 0

    @property
    def _logs(self) -> Path:
        return self._folder / self._summary.sweep

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        keys = {item: (item.name, item.stash[ENTRY].source) for item in items}
        measured = self._summary.resume(keys.values()) if self._resume else set()
        done = [item for item in items if keys[item] in measured]
        self._config.hook.pytest_deselected(items=done)
        items[:] = [item for item in items if item not in done]
        self._done, self._items = len(done), {str(item.nodeid): item for item in items}
        if self._config.option.collectonly or not items:
            return
        try:
            with disk.writing(self._logs, "-log_dir"):
                self._logs.mkdir(parents=True, exist_ok=True)
            with disk.writing(self._summary.path, "-test_summary_file"):
                self._summary.open()
        except DlbenchError as error:
            raise pytest.UsageError(f"dlbench: {error}") from None

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        lines = [f"Rows that were measured before, and are left out: {self._done}."] * bool(
            self._done
        )
        for item in items if self._dry_run else ():
            lines.append(f"line {item.stash[ENTRY].row.line}: {item.name}")
            if reason := _obstacle(item):
                lines.append(f"    would fail: {reason}")
        return lines

    def new_log(self, item: pytest.Item) -> Path:
        stem = re.sub(r"[^\w.+-]", "_", item.name.partition("[")[0].removeprefix("test_"))[:200]
        paths = (self._logs / f"{stem}{f'-{n}' * (n > 1)}.log" for n in count(1))
        return next(path for path in paths if not path.exists())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._items:
            return
        self._reports.append(report)
        if report.when == "teardown":
            item = self._items[report.nodeid]
            try:
                self._finish(item, self._reports)
            except DlbenchError as error:
                item.session.shouldstop = f"dlbench: {error}"
            self._reports = []

    def _finish(self, item: pytest.Item, reports: list[pytest.TestReport]) -> None:
        entry, payload = item.stash[ENTRY], getattr(reports[-1], "dlbench", None) or {}
        bad = next((report for report in reports if not report.passed), None)
        kept = payload.get("result") and (bad is None or payload.get("judged"))
        result = from_json(Result, payload["result"]) if kept else None
        text = "" if bad is None else bad.longrepr[2] if bad.skipped else bad.longreprtext  # type: ignore[index]
        if options.timing_is_off(self._config) and not (bad and bad.failed):
            status = "not timed"
        elif bad:
            status = entry.status or ("failed the gate" if result else "failed")
            self._skipped += bad.skipped
        else:
            status = "ok" if result and result.check else "unchecked"
        reason = text.strip().partition("\n")[0][:400]
        with disk.writing(self._summary.path, "-test_summary_file"):
            self._summary.add(
                entry.row,
                result,
                status=status,
                data=entry.data,
                reason=reason,
                test=item.name,
                source=entry.source,
            )
        self._written += 1
        if entry.data or entry.reason:  # An external tool has written its own.
            curve = training.table(result.training) if result and result.training else []
            lines = [item.name, status, text, *curve, reports[-1].capstdout, reports[-1].capstderr]
            with disk.writing(log := self.new_log(item), "-log_dir"):
                log.write_text("\n".join(filter(None, lines)) + "\n", encoding="utf-8")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        would_fail = self._dry_run and any(map(_obstacle, session.items))
        if (self._skipped or would_fail) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._done and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._config.option.collectonly or not self._items:
            return
        terminalreporter.section("dlbench sweep")
        terminalreporter.write_line(f"Summary: {self._summary.path}\nLogs: {self._logs}")
        if left := len(self._items) - self._written:
            terminalreporter.write_line(f"Rows that did not finish: {left}. Add --resume to go on.")


def _obstacle(item: pytest.Item) -> str | None:
    """Why a row cannot run, where that is known beforehand."""
    place = item.stash.get(VARIANT, None)
    return item.stash[ENTRY].reason or (str(place.obstacle) if place and place.obstacle else None)
