"""Shows that a long test is alive. It writes between samples: a thread would disturb them."""

import time
from contextlib import nullcontext

import pytest

from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.worker.task import HEARTBEAT

# Save the cursor, stop wrapping, clear to the end of the line; then wrap again and go back.
_BEGIN, _END = "\x1b7\x1b[?7l\x1b[K", "\x1b[?7h\x1b8"
_ON_TERMINAL, _TO_PARENT, _IN_LOG = 0.5, 5.0, 30.0


class Progress:
    def __init__(self, config: pytest.Config, name: str) -> None:
        self._config, self._name = config, name
        self._reporter = (
            None
            if hasattr(config, "workerinput")
            else config.pluginmanager.get_plugin("terminalreporter")
        )
        self._live = bool(self._reporter and self._reporter.isatty and self._reporter.hasmarkup)
        self._beat = config.stash.get(HEARTBEAT, None)
        self._period = _ON_TERMINAL if self._live else _IN_LOG
        if self._beat:
            self._period = min(_TO_PARENT, options.rank_timeout(config) / 4)
        self._start = self._last = time.monotonic()

    def __call__(self, text: str) -> None:
        now = time.monotonic()
        if now - self._last < self._period:
            return
        self._last = now
        if self._beat:
            self._beat(text)
        else:
            status = f"{text} ({now - self._start:.0f} s)"
            self._write(f"{_BEGIN} {status}{_END}" if self._live else f"\n{self._name}: {status} ")

    def clear(self) -> None:
        if self._live and self._last != self._start:
            self._write(_BEGIN + _END)

    def _write(self, text: str) -> None:
        if self._reporter:
            capture = self._config.pluginmanager.get_plugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                self._reporter.write(text, flush=True)
