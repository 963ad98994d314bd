"""Follows test reports. Only a test that passed from setup to teardown has its result kept."""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench.plugin import bridge

if TYPE_CHECKING:
    from pytest_dlbench.history.run_file import RunFile
    from pytest_dlbench.records import Result

_SKIP_PREFIX = "Skipped: dlbench: "


@dataclass
class Note:
    """What a test leaves for its reports. `group` is its id without the matrix's words."""

    benchmark: Any
    group: str
    result: dict[str, Any] | None = None
    failure: dict[str, Any] | None = None


NOTE = pytest.StashKey[Note]()


@dataclass
class _Test:
    passed: bool = True
    failed: bool = False
    benchmark: Any = None


class Listener:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._running: dict[str, _Test] = {}
        self._results: list[tuple[str, Result]] = []
        self._failed = 0
        self._skipped: Counter[str] = Counter()
        self._file: RunFile | None = None
        self._write_error: OSError | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if note := item.stash.get(NOTE, None):
            self._running.setdefault(item.nodeid, _Test()).benchmark = note.benchmark
            if report.when == "teardown":
                # Plain JSON, so that it crosses to xdist's controller with the report.
                report.dlbench = {
                    "group": note.group,
                    "result": note.result,
                    "failure": note.failure,
                }
                del item.stash[NOTE]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = self._running.setdefault(report.nodeid, _Test())
        # A rerun starts afresh at its setup.
        test.passed = report.passed and (test.passed or report.when == "setup")
        test.failed |= report.failed
        if (
            report.skipped
            and isinstance(report.longrepr, tuple)
            and report.longrepr[2].startswith(_SKIP_PREFIX)
        ):
            self._skipped[report.longrepr[2].removeprefix(_SKIP_PREFIX)] += 1
        if report.when == "teardown":
            del self._running[report.nodeid]
            if payload := getattr(report, "dlbench", None):
                self._finish(report.nodeid, test, payload)

    def _finish(self, nodeid: str, test: _Test, payload: dict[str, Any]) -> None:
        from pytest_dlbench.records import Result, from_json

        timing_is_on = not bridge.timing_is_off(self._config)
        if test.passed and payload["result"]:
            result = from_json(Result, payload["result"])
            self._results.append((payload["group"], result))
            if result.timing:
                calls = result.timing.measurements[0].calls_per_sample
                entry = bridge.publish(
                    test.benchmark,
                    result.timing.samples,
                    calls,
                    payload["result"],
                    payload["group"],
                )
                self._write(entry=entry)
            return
        self._failed += test.failed
        if timing_is_on and not test.passed:
            bridge.withhold(test.benchmark)
        if timing_is_on and payload["failure"] and test.failed:
            self._write(failure={"fullname": nodeid, **payload["failure"]})

    def _write(self, **addition: dict[str, Any]) -> None:
        from pytest_dlbench.history.run_file import RunFile

        if self._file is None:
            folder = self._config.invocation_params.dir / self._config.getoption("dl_storage")
            self._file = RunFile(folder, bridge.header(self._config))
        try:
            self._file.add(**addition)
            self._write_error = None
        except OSError as error:
            self._write_error = error

    @pytest.hookimpl(wrapper=True)
    def pytest_benchmark_group_stats(self) -> Generator[None, Any, Any]:
        """Keep our results out of pytest-benchmark's table, so that there is one summary."""
        groups = yield
        if bridge.wants_own_table(self._config):
            return groups
        theirs = [
            (name, [b for b in rows if "dlbench" not in b["extra_info"]]) for name, rows in groups
        ]
        return [(name, rows) for name, rows in theirs if rows]

    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        from pytest_dlbench.history.run_file import finite, top_level

        output_json["benchmarks"] = finite(output_json["benchmarks"])
        output_json["dlbench"] = top_level()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._write_error and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        unfinished = [nodeid for nodeid, test in self._running.items() if test.benchmark]
        if not (self._results or self._failed or self._skipped or unfinished):
            return
        from pytest_dlbench.report import terminal

        lines = terminal.summary(
            self._results, self._failed, self._skipped, bridge.timing_is_off(self._config)
        )
        if exitstatus == pytest.ExitCode.INTERRUPTED and unfinished:
            lines.append(f"Interrupted, and not timed: {unfinished[0].rpartition('::')[2]}")
            lines.append("Results that had finished are kept.")
        if self._write_error:
            lines.append(f"The results could not be saved: {self._write_error}")
            lines.append("Choose another folder with --dl-storage.")
        elif self._file:
            lines.append(f"Saved in {self._file.shown_from(self._config.invocation_params.dir)}")
        terminalreporter.section("dlbench")
        for line in lines:
            terminalreporter.write_line(line)
