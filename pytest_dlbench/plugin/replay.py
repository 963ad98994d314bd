"""Reports on tests that did not run in this process, as if they had."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench.plugin.reports import SKIP_PREFIX, failure_headline

if TYPE_CHECKING:
    from pytest_dlbench.workers.messages import Outcome


def deserialised(item: pytest.Item, serialised: Sequence[dict[str, Any]]) -> list[Any]:
    """The reports that a worker sent."""
    load = partial(item.config.hook.pytest_report_from_serializable, config=item.config)
    reports = [load(data=data) for data in serialised]
    for report in reports:
        if isinstance(report.longrepr, list):  # A skip's tuple, after its trip through JSON.
            report.longrepr = tuple(report.longrepr)
        report.location = item.location
    reports[-1].dlbench = getattr(reports[-1], "dlbench", {"result": None, "failure": None})
    # After the teardown of an earlier attempt, JUnit XML would list the test a second time.
    return [r for r in reports if r is reports[-1] or not (r.when == "teardown" and r.passed)]


def passed(nodeid: Any, location: Any) -> list[Any]:
    """Made-up reports of a test that passed."""
    phases: Any = "setup", "call", "teardown"
    reports: list[Any] = [
        pytest.TestReport(nodeid, location, {}, "passed", None, when) for when in phases
    ]
    reports[-1].dlbench = {"result": None, "failure": None}
    return reports


def failed(nodeid: Any, location: Any, message: str) -> list[Any]:
    """Made-up reports of a test that failed."""
    reports = passed(nodeid, location)
    fail(reports, message)
    return reports


def fail(reports: Sequence[Any], message: str) -> None:
    """Turn the reports of a test that passed, or was skipped, into those of a failure."""
    mark_failed(_deciding(reports), message)


def mark_failed(report: Any, message: str) -> None:
    report.outcome = "failed"
    report.longrepr = message
    vars(report).pop("wasxfail", None)


def skip(reports: Sequence[Any], message: str) -> None:
    mark_skipped(_deciding(reports), message)


def mark_skipped(report: Any, message: str) -> None:
    file, line, _ = report.location
    report.outcome = "skipped"
    report.longrepr = (file, (line or 0) + 1, f"Skipped: {message}")


def _deciding(reports: Sequence[Any]) -> Any:
    """The call's report, or the setup's if there was no call."""
    return [report for report in last_attempt(reports) if report.when != "teardown"][-1]


def last_attempt(reports: Sequence[Any]) -> Sequence[Any]:
    """The reports from the last setup on, since a plugin may have run the test several times."""
    return reports[max(at for at, report in enumerate(reports) if report.when == "setup") :]


def outcome(reports: Sequence[Any]) -> "Outcome":
    if any(report.failed for report in reports):
        return "failed"
    if any(report.skipped for report in reports):
        return "skipped"
    return "passed"


def summary(reports: Sequence[Any]) -> str | None:
    """One line on why a test did not pass."""
    report = next((report for report in reports if not report.passed), None)
    if report is None:
        return None
    if isinstance(report.longrepr, tuple):
        return str(report.longrepr[2]).removeprefix("Skipped: ").removeprefix(SKIP_PREFIX)
    return failure_headline(report).removeprefix("Failed: ")


def log(config: pytest.Config, nodeid: Any, location: Any, reports: Sequence[Any]) -> None:
    """Hand the reports to every plugin, as running the test would."""
    config.hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    for report in reports:
        config.hook.pytest_runtest_logreport(report=report)
    config.hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
