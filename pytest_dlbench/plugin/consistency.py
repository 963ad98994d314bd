"""Refuses gate options that contradict one another, or that would silently do nothing."""

import os

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.history import baselines
from pytest_dlbench.plugin import bridge, options


def require(config: pytest.Config) -> None:
    try:
        if problem := _problem(config):
            raise DlbenchError(problem)
        if (name := config.getoption("dl_save")) is not None:
            baselines.path(options.storage(config), name)
    except DlbenchError as error:
        raise pytest.UsageError(f"dlbench: {error}") from None


def _problem(config: pytest.Config) -> str | None:
    def given(*names: str) -> list[str]:
        return [
            f"--dl-{name}" for name in names if config.getoption(f"dl_{name}") not in (None, False)
        ]

    if len(given("against", "compare")) > 1:
        return "--dl-against and --dl-compare each name a baseline. Choose one."
    if (timed := given("against", "compare", "save", "processes")) and (
        off := bridge.timing_is_off(config)
    ):
        return f"{timed[0]} needs timing, which is off ({off}). Run it on its own."
    if given("markdown") and not options.gates(config):
        return "--dl-markdown does nothing without --dl-against or --dl-compare."
    if given("stored") and not given("compare"):
        return "--dl-stored needs --dl-compare NAME."
    if options.uses_workers(config) and os.name != "posix":
        return "Worker processes need a POSIX system. On Windows, use WSL, or `dlbench compare`."
    return None
