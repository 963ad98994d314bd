"""A test whose number comes from another program."""

from collections.abc import Callable

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals, registration
from pytest_dlbench.plugin.reports import REPORT_DATA, ReportData
from pytest_dlbench.results.records import Result, to_json


def record(item: pytest.Item, benchmark: object, measure: Callable[[], Result]) -> None:
    __tracebackhide__ = True
    if off := options.timing_is_off(item.config):
        pytest.skip(f"dlbench: an external tool cannot be checked, and timing is off ({off})")
    pytest_benchmark_internals.claim(benchmark)
    note = item.stash[REPORT_DATA] = ReportData(benchmark, str(item.nodeid))
    controller, message = registration.controller_if_any(item.config), None
    try:
        result, message = controller.judge(item, measure) if controller else (measure(), None)
    except DlbenchError as error:
        message = f"{error}\nNot timed."
    else:
        note.result, note.judged = to_json(result), message is not None
    if message:
        pytest.fail(message, pytrace=False)
