"""What dlbench adds to pytest's test reports, and how it reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pytest

from pytest_dlbench.plugin import pytest_benchmark_internals, pytest_internals

# The reason of every skip that is dlbench's own doing begins with this.
SKIP_PREFIX = "dlbench: "


@dataclass
class ReportData:
    """What a test leaves in its stash, to be attached to its teardown report as `report.dlbench`.

    Attributes:
        benchmark: The test's pytest-benchmark fixture.
        group: The test's id without the words of its cell.
        judged: The test itself passed, so its result stands even if it is now failed or skipped.
        untested: Why the test is to count as skipped, though it passed.
    """

    benchmark: Any
    group: str
    result: dict[str, Any] | None = None
    failure: dict[str, Any] | None = None
    out_of_memory: str | None = None
    judged: bool = False
    untested: str | None = None

    def as_payload(self) -> dict[str, Any]:
        """As plain JSON, so that it can cross from a worker with the report."""
        return {
            "entry": pytest_benchmark_internals.describe(self.benchmark),
            "group": self.group,
            "result": self.result,
            "failure": self.failure,
            "out_of_memory": self.out_of_memory,
            "judged": self.judged,
        }


REPORT_DATA = pytest.StashKey[ReportData]()


def payload_of(reports: Sequence[pytest.TestReport]) -> dict[str, Any]:
    """What a test's reports carry of its `ReportData` and its verdict. It may be empty."""
    return getattr(reports[-1], "dlbench", None) or {}


def has_valid_result(reports: Sequence[pytest.TestReport]) -> bool:
    """Whether a test has a result to keep: it passed from setup to teardown, but for the gate."""
    payload = payload_of(reports)
    passed = all(report.passed for report in reports)
    return bool(payload.get("result") and (passed or payload.get("judged")))


def skip_text(report: pytest.TestReport) -> str:
    """What pytest shows for a skip, as in "Skipped: why". It is empty for any other report."""
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    return ""


def skipped_by_dlbench(report: pytest.TestReport) -> str | None:
    """The reason, if dlbench skipped the test. pytest keeps nothing of a skip but its text."""
    prefix = f"Skipped: {SKIP_PREFIX}"
    text = skip_text(report)
    return text.removeprefix(prefix) if text.startswith(prefix) else None


def failure_headline(report: pytest.TestReport | pytest.CollectReport) -> str:
    """The first line of what failed a test."""
    return pytest_internals.crash_message(report).strip().partition("\n")[0]
