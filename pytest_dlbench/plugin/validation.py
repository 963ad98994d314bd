"""Refuses options that contradict one another, would silently do nothing, or cannot be met."""

import os

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_benchmark_internals
from pytest_dlbench.results import baselines, disk


def require(config: pytest.Config) -> None:
    try:
        if problem := _problem(config):
            raise DlbenchError(problem)
        if (name := config.getoption("dl_save")) is not None:
            baselines.path(options.storage(config), name)
    except DlbenchError as error:
        raise pytest.UsageError(f"dlbench: {error}") from None


def require_outputs(config: pytest.Config) -> None:
    """Before the first benchmark, so that a path which cannot be written costs nothing."""
    try:
        if file := config.getoption("dl_markdown"):
            disk.require_file(config.invocation_params.dir / file, "--dl-markdown")
        if options.timing_is_off(config):
            return
        disk.require_folder(options.storage(config), "--dl-storage")
        if name := config.getoption("dl_save"):
            folder = baselines.path(options.storage(config), name).parent
            disk.require_folder(folder, "--dl-storage")
        if config.getoption("dl_trace"):
            disk.require_folder(options.folder(config, "dl_trace"), "--dl-trace")
        if file := pytest_benchmark_internals.json_path(config):
            disk.require_file(file, "--benchmark-json")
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
        off := options.timing_is_off(config)
    ):
        return f"{timed[0]} needs timing, which is off ({off}). Run it on its own."
    if given("markdown") and not options.gates(config):
        return "--dl-markdown does nothing without --dl-against or --dl-compare."
    if given("stored") and not given("compare"):
        return "--dl-stored needs --dl-compare NAME."
    if options.uses_workers(config) and os.name != "posix":
        return "Worker processes need a POSIX system. On Windows, use WSL, or `dlbench compare`."
    return None


def worker_obstacle(config: pytest.Config, contest: bool, threads: bool) -> DlbenchError | None:
    """Why a contender, or a test for one count of threads, cannot be timed on this system."""
    if os.name == "posix" or options.timing_is_off(config) or not (contest or threads):
        return None
    if contest:
        what, instead = "A contest", "leave out contest=True"
    else:
        what, instead = "A thread sweep", "give --dl-threads one count, and the marker no threads="
    return DlbenchError(
        f"{what} runs in worker processes, which need a POSIX system. "
        f"On Windows, use WSL, or {instead}."
    )
