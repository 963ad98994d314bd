"""Reports on tests that did not run in this process, as if they had."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pytest

from pytest_dlbench.workers.channel import Message


def revived(item: pytest.Item, messages: Sequence[Message]) -> list[Any]:
    revive = partial(item.config.hook.pytest_report_from_serializable, config=item.config)
    reports = [revive(data=data) for data in messages]
    for report in reports:
        if isinstance(report.longrepr, list):  # A skip's tuple, after its trip through JSON.
            report.longrepr = tuple(report.longrepr)
        report.location = item.location
    return reports


def failed(nodeid: Any, location: Any, message: str) -> list[Any]:
    report = partial(pytest.TestReport, nodeid, location, {})
    return [
        report("passed", None, "setup"),
        report("failed", message, "call"),
        report("passed", None, "teardown"),
    ]


def log(config: pytest.Config, nodeid: Any, location: Any, reports: Sequence[Any]) -> None:
    config.hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    for report in reports:
        config.hook.pytest_runtest_logreport(report=report)
    config.hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
