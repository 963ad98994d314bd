"""The pytest plugin's entry point, which decides which features a run needs.

Every pytest run loads this module, the fixtures and the options. Everything else is imported
only once an option or a test calls for it, so that other suites pay nothing.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Generator, Sequence
from typing import Any

import pytest

from pytest_dlbench import retirement
from pytest_dlbench.plugin import option_definitions, options, registration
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

# The device, precision and phase in the id of one of our tests.
_CELL_IN_ID = r"-(cpu|cuda\d+)-\w+-\w+"


def pytest_addoption(parser: pytest.Parser) -> None:
    option_definitions.add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[options.ENVIRONMENT] = dict(os.environ)
    early_config.stash[options.EARLIER_MODULES] = frozenset(sys.modules)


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
    """Start the features that options ask for, which may be needed even if no test is ours."""
    config = session.config
    if threads := options.single_thread_count(config):
        # Merely listing its GPUs, as collection does, makes JAX start its threads.
        variables = pytest.MonkeyPatch()
        config.add_cleanup(variables.undo)
        for name in options.THREAD_VARIABLES:
            variables.setenv(name, str(threads))
    if options.names_part_of_matrix(config):
        registration.register_matrix(config).require_named_to_exist()
    if options.given(config, "save", "against", "compare", "processes", "markdown", "stored"):
        from pytest_dlbench.plugin import validation

        validation.require_consistent_options(config)
        registration.register_recorder(config)
        if options.uses_workers(config):
            registration.register_controller(config)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> bool | None:
    """Once this process has lost its GPU, the rest of the run goes on in workers."""
    if not retirement.is_retired():
        return None
    controller = registration.controller_after_retirement(item.config)
    return controller.run_after_retirement(item) if controller else None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    """xdist's controller collects nothing itself, so only the ids tell it that tests are ours."""
    if any(re.search(_CELL_IN_ID, nodeid) for nodeid in ids):
        registration.register_recorder(node.config)


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
    """Parametrise a function that uses our fixtures, and start the features that it needs."""
    result = yield  # After every other parametrisation, so that `pytest.param`'s marks are there.
    if options.AXES.keys().isdisjoint(metafunc.fixturenames):
        return result
    config = metafunc.config
    registration.register_recorder(config)
    matrix = registration.register_matrix(config)
    matrix.parametrize(metafunc)
    if matrix.launcher:
        registration.register_launched_rank(config, matrix.launcher)
    elif matrix.needs_workers:
        registration.register_controller(config)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    """Drop the combinations that no marker declares.

    The matrix cannot have this hook itself, because it is registered during the first such call.
    """
    nodes = yield
    if isinstance(nodes, list) and (matrix := registration.find_matrix(collector.config)):
        return [node for node in nodes if matrix.admit(node)]
    return nodes
