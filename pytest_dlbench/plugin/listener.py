"""Follows test reports. Only a test that passed from setup to teardown has its result kept."""

import textwrap
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.history import baselines, git
from pytest_dlbench.history.run_file import RunFile, finite, top_level
from pytest_dlbench.plugin import bridge, options
from pytest_dlbench.plugin.errand import ERRAND
from pytest_dlbench.records import Figure, Result, Source, from_json
from pytest_dlbench.report import terminal

_SKIP_PREFIX = "Skipped: dlbench: "


@dataclass
class Note:
    """What a test leaves for its reports. `group` is its id without the matrix's words."""

    benchmark: Any
    group: str
    result: dict[str, Any] | None = None
    failure: dict[str, Any] | None = None
    out_of_memory: str | None = None
    regressed: bool = False


NOTE = pytest.StashKey[Note]()


class Listener:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._outcomes: dict[str, set[str]] = {}
        self._unfinished: str | None = None
        self._results: list[tuple[str, Result]] = []
        self._failed = 0
        self._out_of_memory: list[dict[str, str]] = []
        self._deselected: set[str] = set()
        self._skipped: Counter[str] = Counter()
        self._file: RunFile | None = None
        self._write_error: OSError | None = None
        self._baseline_note: str | None = None

    @cached_property
    def _source(self) -> Source:
        return git.source(self._config.rootpath, options.storage(self._config))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if note := item.stash.get(NOTE, None):
            self._unfinished = item.name
            if report.when == "teardown":
                # Plain JSON, so that it crosses from a worker with the report.
                report.dlbench = {
                    "entry": bridge.describe(note.benchmark),
                    "group": note.group,
                    "result": note.result,
                    "failure": note.failure,
                    "out_of_memory": note.out_of_memory,
                    "regressed": note.regressed,
                }
                del item.stash[NOTE]
                self._unfinished = None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if ERRAND in self._config.stash:
            return  # The parent keeps the results.
        if report.when == "setup":  # Also when a test is run again.
            self._outcomes[report.nodeid] = set()
        self._outcomes.setdefault(report.nodeid, set()).add(report.outcome)
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else ""
        if report.skipped and reason.startswith(_SKIP_PREFIX):
            self._skipped[reason.removeprefix(_SKIP_PREFIX)] += 1
        if report.when == "teardown":
            outcomes = self._outcomes.pop(report.nodeid)
            if payload := getattr(report, "dlbench", None):
                self._finish(report.nodeid, outcomes, payload)

    def _finish(self, nodeid: str, outcomes: set[str], payload: dict[str, Any]) -> None:
        # A test that failed only the gate has a number that is right, and belongs in the history.
        if (outcomes == {"passed"} or payload.get("regressed")) and payload["result"]:
            result = from_json(Result, payload["result"])
            self._results.append((payload["group"], result))
            if result.conditions:
                described = payload["entry"]
                described["group"] = described["group"] or payload["group"]
                described["extra_info"]["dlbench"] = payload["result"]
                timing = result.timing
                samples = timing.samples if timing else [Figure.of(result).seconds]
                calls = timing.measurements[0].calls_per_sample if timing else 1
                self._write(entry=bridge.publish(self._config, described, samples, calls))
            return
        self._failed += "failed" in outcomes
        if not bridge.timing_is_off(self._config):
            bridge.withhold(self._config)
            if payload["failure"] and "failed" in outcomes:
                self._write(failure={"fullname": nodeid, **payload["failure"]})
        if reason := payload.get("out_of_memory"):
            self._out_of_memory.append({"fullname": nodeid, "reason": reason})
            if not bridge.timing_is_off(self._config):
                self._write(out_of_memory=self._out_of_memory[-1])

    def _write(self, **addition: dict[str, Any]) -> None:
        if self._file is None:
            folder = options.storage(self._config)
            self._file = RunFile(folder, bridge.header(self._config), self._source)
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
        output_json["benchmarks"] = finite(output_json["benchmarks"])
        output_json["dlbench"] = top_level(self._source) | {"out_of_memory": self._out_of_memory}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        name = self._config.getoption("dl_save")
        saved = not name or ERRAND in self._config.stash or self._save(name, session)
        if (self._write_error or not saved) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _save(self, name: str, session: pytest.Session) -> bool:
        if self._config.option.collectonly:
            return True
        if session.exitstatus != pytest.ExitCode.OK or self._write_error:
            self._baseline_note = (
                f"Baseline {name} was not saved, because this run did not pass. To accept a "
                "slowdown, use --dl-save without a comparison."
            )
        elif self._file is None:
            self._baseline_note = f"Baseline {name} was not saved, because nothing was timed."
        elif left_out := self._left_out(name, session):
            self._baseline_note = (
                f"Baseline {name} was not replaced, because it has tests that this run did not "
                f"select, such as {left_out[0]}. Run them all, or use another name."
            )
        else:
            try:
                baselines.save(self._file.path, options.storage(self._config), name)
            except OSError as error:
                self._baseline_note = f"Baseline {name} was not saved: {error}"
                return False
            self._baseline_note = f"Saved as baseline {name}."
            if self._source.commit is None or self._source.dirty:
                self._baseline_note += (
                    " The code is not committed, so it cannot be run again, and only large "
                    "slowdowns will show against it."
                )
            return True
        return False

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected |= {str(item.nodeid) for item in items}

    def _left_out(self, name: str, session: pytest.Session) -> list[str]:
        """The baseline's tests that still exist. Once dropped, they would pass any gate as new."""
        try:
            old = baselines.load(options.storage(self._config), name).figures
        except DlbenchError:
            return []
        ran = {str(item.nodeid) for item in session.items}
        named = any("::" in argument for argument in self._config.args)
        whole = set() if named else {nodeid.partition("::")[0] for nodeid in ran | self._deselected}
        return [
            nodeid
            for nodeid in old.keys() - ran
            if nodeid in self._deselected
            or (
                (file := nodeid.partition("::")[0]) not in whole
                and (self._config.rootpath / file).exists()
            )
        ]

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        notes = self._skipped, self._out_of_memory, self._unfinished, self._baseline_note
        if not (self._results or self._failed or any(notes)):
            return
        too_large = [entry["fullname"].partition("::")[2] for entry in self._out_of_memory]
        timing_off = bridge.timing_is_off(self._config)
        lines = terminal.summary(self._results, self._failed, self._skipped, timing_off, too_large)
        if exitstatus == pytest.ExitCode.INTERRUPTED and self._unfinished:
            lines.append(f"Interrupted, and not timed: {self._unfinished}")
            lines.append("Results that had finished are kept.")
        if self._write_error:
            lines.append(f"The results could not be saved: {self._write_error}")
            lines.append("Choose another folder with --dl-storage.")
        elif self._file:
            lines.append(f"Saved in {self._file.shown_from(self._config.invocation_params.dir)}")
        lines += textwrap.wrap(self._baseline_note or "", terminal.WIDTH)
        terminalreporter.section("dlbench")
        for line in lines:
            terminalreporter.write_line(line)
