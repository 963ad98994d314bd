"""The entry point. Every pytest run loads it, so the rest is imported only once a test needs it."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_dlbench.plugin import options, registration
from pytest_dlbench.plugin.fixtures import (
    dl_data,
    dl_device,
    dl_framework,
    dl_mode,
    dl_model,
    dl_phase,
    dl_precision,
    dl_ranks,
    dl_size,
    dl_threads,
    dlbench,
)

__all__ = [
    "dl_data",
    "dl_device",
    "dl_framework",
    "dl_mode",
    "dl_model",
    "dl_phase",
    "dl_precision",
    "dl_ranks",
    "dl_size",
    "dl_threads",
    "dlbench",
]

_GATE_OPTIONS = ("save", "against", "compare", "processes", "markdown", "stored")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[options.ENVIRONMENT] = dict(os.environ)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dlbench(frameworks=, devices=, precisions=, phases=, modes=, models=, data=, "
        "by_default=, forward_only=, contest=, may_run_out_of_memory=, min_speedup=, max_time=, "
        "max_slowdown=, max_memory_growth=, threads=, ranks=, hosts=, "
        "cache=, sustained=): "
        "what a dlbench test supports, and its limits.",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if any(config.getoption(name) for name in (*options.AXES, "dl_model", "dl_input", "dl_data")):
        registration.matrix(config).require_named_to_exist()
    if any(config.getoption(f"dl_{name}") not in (None, False) for name in _GATE_OPTIONS):
        from pytest_dlbench.plugin import validation

        validation.require(config)
        registration.listener(config)
        if options.uses_workers(config):
            registration.controller(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    """xdist's controller collects nothing itself, and has only the ids to go by."""
    if any(re.search(r"-(cpu|cuda\d+)-\w+-\w+", nodeid) for nodeid in ids):
        registration.listener(node.config)


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
    result = yield  # Last of all, so that markers on a `pytest.param` can be seen.
    if not options.AXES.keys().isdisjoint(metafunc.fixturenames):
        registration.listener(metafunc.config)
        matrix = registration.matrix(metafunc.config)
        matrix.parametrize(metafunc)
        if matrix.launcher:
            registration.launched(metafunc.config, matrix.launcher)
        elif matrix.needs_workers:
            registration.controller(metafunc.config)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    made = yield
    if isinstance(made, list) and collector.config.pluginmanager.has_plugin(registration.MATRIX):
        return [node for node in made if registration.matrix(collector.config).admit(node)]
    return made
