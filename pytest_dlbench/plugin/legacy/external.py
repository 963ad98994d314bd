"""Records a number that another program measured as a test's result."""

from collections.abc import Callable

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals, registration
from pytest_dlbench.plugin.reports import REPORT_DATA, ReportData
from pytest_dlbench.results.records import Result, to_json


def record(item: pytest.Item, benchmark: object, measure: Callable[[], Result]) -> None:
    """The test fails if `measure` raises a DlbenchError, or if a gate finds it slower."""
    __tracebackhide__ = True
    if off := options.timing_is_off(item.config):
        pytest.skip(f"dlbench: an external tool cannot be checked, and timing is off ({off})")
    pytest_benchmark_internals.claim(benchmark)
    data = item.stash[REPORT_DATA] = ReportData(benchmark, str(item.nodeid))
    try:
        result, failure = _measure_and_judge(item, measure)
    except DlbenchError as error:
        failure = f"{error}\nNot timed."
    else:
        data.result = to_json(result)
        data.judged = failure is not None
    if failure:
        pytest.fail(failure, pytrace=False)


def _measure_and_judge(
    item: pytest.Item, measure: Callable[[], Result]
) -> tuple[Result, str | None]:
    """The result, and why it fails the gate, if it does."""
    if controller := registration.find_controller(item.config):
        return controller.judge(item, measure)
    return measure(), None
