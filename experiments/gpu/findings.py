"""A pytest plugin that writes what each test has found as soon as that test is over."""

import json
from pathlib import Path
from typing import Any

import pytest

_LONGEST_FAILURE = 4000


def write(file: Path, finding: dict[str, Any]) -> None:
    with file.open("a") as lines:
        print(json.dumps(finding, ensure_ascii=False), file=lines)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--findings", type=Path)
    parser.addoption("--part")
    parser.addoption("--rehearsal", action="store_true")


@pytest.fixture
def is_rehearsal(pytestconfig: pytest.Config) -> bool:
    """Then there is no GPU, and no figure is held to a target."""
    return bool(pytestconfig.getoption("rehearsal"))


def pytest_sessionstart(session: pytest.Session) -> None:
    from pytest_dlbench.plugin.worker.task import WORKER_TASK

    if WORKER_TASK not in session.config.stash:  # A worker's reports come to its parent too.
        session.config.pluginmanager.register(_Writer(session.config))


class _Writer:
    def __init__(self, config: pytest.Config) -> None:
        self._options = config.option
        self._reports: list[pytest.TestReport] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)
        if report.when != "teardown":
            return
        reports, self._reports = self._reports, []
        deciding = next((one for one in reports if not one.passed), report)
        finding = {
            "part": self._options.part,
            "test": report.nodeid.partition("::")[2],
            "outcome": deciding.outcome,
            "seconds": round(sum(one.duration for one in reports), 2),
            "figures": dict(report.user_properties) | _timing_figures(report),
            "why": None if deciding.passed else deciding.longreprtext[-_LONGEST_FAILURE:],
        }
        write(self._options.findings, finding)


def _timing_figures(report: pytest.TestReport) -> dict[str, Any]:
    result = getattr(report, "dlbench", {}).get("result") or {}
    timing = result.get("timing")
    if not timing:
        return {}
    names = ("median", "conditions", "peak_memory", "host", "energy", "telemetry")
    return {name: timing[name] for name in names}
