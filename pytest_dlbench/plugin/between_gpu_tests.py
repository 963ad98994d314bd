"""In a run with GPU benchmarks, keeps what one test does to the card from the next."""

from collections.abc import Generator, Iterable
from typing import Any

import pytest

from pytest_dlbench import frameworks, retirement
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.settings import Cell


class BetweenGpuTests:
    """A pytest plugin. It is for every test of the run, since any can crash the card."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._gpus = {(cell.framework, cell.device) for cell in cells}

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        """A crash shows only at the next wait, which must not be another test's."""
        result = yield
        if error := self._wait():
            raise error
        return result

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[Any]) -> None:
        """What has raised already needs no second error."""
        if call.excinfo and (retirement.lost_device_error(call.excinfo.value) or self._wait()):
            retirement.retire()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """This process may now stand idle, while others need the card's memory."""
        result = yield
        if VARIANT in item.stash and not retirement.is_retired():
            for framework, _ in self._gpus:
                frameworks.load(framework).empty_cache()
        return result

    def _wait(self) -> BaseException | None:
        """The error, if a GPU has just been lost. Any other may come from a test's own mock."""
        if retirement.is_retired():
            return None
        try:
            for framework, device in self._gpus:
                frameworks.load(framework).wait(device)
        except Exception as error:
            return retirement.lost_device_error(error)
        return None
