"""Shows that a long test is alive. It writes between samples: a thread would disturb them."""

import time

import pytest

from pytest_dlbench.plugin import options, pytest_internals
from pytest_dlbench.plugin.worker.task import HEARTBEAT

# Terminal codes. The first saves the cursor, stops line wrapping and clears the rest of the line.
_BEGIN_STATUS = "\x1b7\x1b[?7l\x1b[K"
# The second wraps lines again and puts the cursor back.
_END_STATUS = "\x1b[?7h\x1b8"

_SECONDS_BETWEEN_UPDATES = 0.5
_SECONDS_BETWEEN_HEARTBEATS = 5.0
_SECONDS_BETWEEN_LOG_LINES = 30.0


class Progress:
    """A callable that shows a test's latest status now and then.

    On a terminal it rewrites one line, in a log it adds lines, and in a worker it tells the parent.
    """

    def __init__(self, config: pytest.Config, name: str) -> None:
        self._config = config
        self._name = name
        self._reporter = None
        if not options.is_xdist_worker(config):
            self._reporter = config.pluginmanager.get_plugin("terminalreporter")
        reporter = self._reporter
        self._on_terminal = bool(reporter and reporter.isatty and reporter.hasmarkup)
        self._heartbeat = config.stash.get(HEARTBEAT, None)
        if self._heartbeat:
            self._interval = min(_SECONDS_BETWEEN_HEARTBEATS, options.rank_timeout(config) / 4)
        elif self._on_terminal:
            self._interval = _SECONDS_BETWEEN_UPDATES
        else:
            self._interval = _SECONDS_BETWEEN_LOG_LINES
        self._started = time.monotonic()
        self._last_shown = self._started

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        if now - self._last_shown < self._interval:
            return
        self._last_shown = now
        status = f"{text} ({now - self._started:.0f} s)"
        if self._heartbeat:
            self._heartbeat(text)
        elif self._on_terminal:
            self._write(f"{_BEGIN_STATUS} {status}{_END_STATUS}")
        else:
            self._write(f"\n{self._name}: {status} ")

    def clear(self) -> None:
        """Erase the status from the terminal, if one was shown."""
        if self._on_terminal and self._last_shown != self._started:
            self._write(_BEGIN_STATUS + _END_STATUS)

    def _write(self, text: str) -> None:
        if self._reporter:
            with pytest_internals.capture_suspended(self._config):
                self._reporter.write(text, flush=True)
