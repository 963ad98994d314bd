"""Refuses options that contradict each other, and outputs that could not be written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals
from pytest_dlbench.results import baselines, disk


@contextmanager
def as_usage_error() -> Iterator[None]:
    """Have pytest show a DlbenchError as one line, and end the run."""
    try:
        yield
    except DlbenchError as error:
        raise pytest.UsageError(f"dlbench: {error}") from None


def require_consistent_options(config: pytest.Config) -> None:
    """For the options of the gate, of baselines and of worker processes."""
    with as_usage_error():
        _refuse_contradictions(config)
        if (name := config.getoption("dl_save")) is not None:
            baselines.path(options.storage(config), name)  # It raises if the name is no good.


def _refuse_contradictions(config: pytest.Config) -> None:
    if len(options.given(config, "against", "compare")) > 1:
        raise DlbenchError("--dl-against and --dl-compare each name a baseline. Choose one.")
    need_timing = options.given(config, "against", "compare", "save", "processes", "markdown")
    if need_timing and (why := options.timing_is_off(config)):
        raise DlbenchError(
            f"{need_timing[0]} needs timing, which is off ({why}). Run it on its own."
        )
    if options.given(config, "stored") and not options.given(config, "compare"):
        raise DlbenchError("--dl-stored needs --dl-compare NAME.")
    if options.uses_workers(config) and os.name != "posix":
        raise DlbenchError(
            "Worker processes need a POSIX system. On Windows, use WSL, or `dlbench compare`."
        )


def require_writable_outputs(config: pytest.Config) -> None:
    """Call it before the first benchmark, so that a bad path wastes no time."""
    with as_usage_error():
        if file := config.getoption("dl_markdown"):
            disk.require_file(config.invocation_params.dir / file, "--dl-markdown")
        if options.timing_is_off(config):
            return
        storage = options.storage(config)
        disk.require_folder(storage, "--dl-storage")
        if name := config.getoption("dl_save"):
            disk.require_folder(baselines.path(storage, name).parent, "--dl-storage")
        if config.getoption("dl_trace"):
            disk.require_folder(options.folder(config, "dl_trace"), "--dl-trace")
        if file := pytest_benchmark_internals.json_path(config):
            disk.require_file(file, "--benchmark-json")
