"""What dlbench adds to pytest's test reports, and how it reads them."""

from dataclasses import dataclass
from typing import Any

import pytest

from pytest_dlbench.plugin import pytest_internals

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


REPORT_DATA = pytest.StashKey[ReportData]()


def skipped_by_dlbench(report: pytest.TestReport) -> str | None:
    """The reason, if dlbench skipped the test. pytest keeps nothing of a skip but its text."""
    if not (report.skipped and isinstance(report.longrepr, tuple)):
        return None
    prefix = f"Skipped: {SKIP_PREFIX}"
    text = report.longrepr[2]
    return text.removeprefix(prefix) if text.startswith(prefix) else None


def failure_headline(report: pytest.TestReport | pytest.CollectReport) -> str:
    """The first line of what failed a test."""
    return pytest_internals.crash_message(report).strip().partition("\n")[0]
