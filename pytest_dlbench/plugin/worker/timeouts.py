"""Stops pytest-timeout's clock while a worker takes turns.

That time goes to the other side and to the gate's own sampling, and `--dl-timeout` watches it.
"""

import time
from collections.abc import Generator
from typing import Any

import pytest

_LEAST_LEFT = 0.001  # A timeout of 0 would mean none.


class PausableTimeout:
    """A pytest plugin that follows pytest-timeout's timer, so as to stop it and start it again."""

    def __init__(self) -> None:
        self._running: tuple[pytest.Item, Any, float] | None = None
        self._paused: tuple[pytest.Item, Any] | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(
        self, item: pytest.Item, settings: Any
    ) -> Generator[None, Any, Any]:
        self._running = item, settings, time.monotonic()
        self._paused = None
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        self._running = self._paused = None
        return (yield)

    def pause(self) -> None:
        if self._running:
            item, settings, started = self._running
            left = max(settings.timeout - (time.monotonic() - started), _LEAST_LEFT)
            item.config.hook.pytest_timeout_cancel_timer(item=item)
            self._paused = item, settings._replace(timeout=left)

    def resume(self) -> None:
        if self._paused:
            item, settings = self._paused
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
