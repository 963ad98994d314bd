"""A test whose number comes from another program."""

from collections.abc import Callable

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import bridge, ensure
from pytest_dlbench.plugin.listener import NOTE, Note
from pytest_dlbench.results.records import Result, to_json


def record(item: pytest.Item, benchmark: object, measure: Callable[[], Result]) -> None:
    __tracebackhide__ = True
    if off := bridge.timing_is_off(item.config):
        pytest.skip(f"dlbench: an external tool cannot be checked, and timing is off ({off})")
    bridge.claim(benchmark)
    note = item.stash[NOTE] = Note(benchmark, str(item.nodeid))
    controller, message = ensure.controller_if_any(item.config), None
    try:
        result, message = controller.judge(item, measure) if controller else (measure(), None)
    except DlbenchError as error:
        message = f"{error}\nNot timed."
    else:
        note.result, note.judged = to_json(result), message is not None
    if message:
        pytest.fail(message, pytrace=False)
