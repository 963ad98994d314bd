"""The entry point. Every pytest run loads it, so the rest is imported only once a test needs it."""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.fixtures import (
    dl_device,
    dl_framework,
    dl_mode,
    dl_model,
    dl_phase,
    dl_precision,
    dl_size,
    dl_threads,
    dlbench,
)

if TYPE_CHECKING:
    from pytest_dlbench.plugin.matrix import Matrix

__all__ = [
    "dl_device",
    "dl_framework",
    "dl_mode",
    "dl_model",
    "dl_phase",
    "dl_precision",
    "dl_size",
    "dl_threads",
    "dlbench",
]

_MATRIX, _LISTENER, _DIRECTOR = "dlbench-matrix", "dlbench-listener", "dlbench-director"
_GATE_OPTIONS = ("save", "against", "compare", "processes", "markdown", "stored")


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    early_config.stash[options.ENVIRONMENT] = dict(os.environ)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "dlbench(frameworks=, devices=, precisions=, phases=, modes=, models=, by_default=, "
        "forward_only=, contest=, may_run_out_of_memory=, min_speedup=, max_time=, "
        "max_slowdown=, max_memory_growth=, threads=): "
        "what a dlbench test supports, and its limits.",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if (
        any(options.named(config).values())
        or config.getoption("dl_model")
        or config.getoption("dl_input")
    ):
        _matrix(config).require_named_to_exist()
    if any(config.getoption(f"dl_{name}") not in (None, False) for name in _GATE_OPTIONS):
        from pytest_dlbench.plugin import consistency

        consistency.require(config)
        _listen(config)
        if options.uses_workers(config):
            _direct(config)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any, ids: Sequence[str]) -> None:
    """xdist's controller collects nothing itself, and has only the ids to go by."""
    if any(re.search(r"-(cpu|cuda\d+)-\w+-\w+", nodeid) for nodeid in ids):
        _listen(node.config)


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, Any]:
    result = yield  # Last of all, so that markers on a `pytest.param` can be seen.
    if not options.AXES.keys().isdisjoint(metafunc.fixturenames):
        _listen(metafunc.config)
        _matrix(metafunc.config).parametrize(metafunc)
        if _matrix(metafunc.config).needs_workers:
            _direct(metafunc.config)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, Any]:
    made = yield
    if isinstance(made, list) and collector.config.pluginmanager.has_plugin(_MATRIX):
        return [node for node in made if _matrix(collector.config).admit(node)]
    return made


def _matrix(config: pytest.Config) -> Matrix:
    from pytest_dlbench.plugin.matrix import Matrix

    if not config.pluginmanager.has_plugin(_MATRIX):
        config.pluginmanager.register(Matrix(config), _MATRIX)
    matrix = config.pluginmanager.get_plugin(_MATRIX)
    assert isinstance(matrix, Matrix)
    return matrix


def _listen(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_LISTENER):
        from pytest_dlbench.plugin.listener import Listener

        config.pluginmanager.register(Listener(config), _LISTENER)


def _direct(config: pytest.Config) -> None:
    from pytest_dlbench.plugin import bridge
    from pytest_dlbench.plugin.errand import ERRAND

    wanted = ERRAND not in config.stash and not bridge.timing_is_off(config)
    if wanted and not config.pluginmanager.has_plugin(_DIRECTOR):
        from pytest_dlbench.plugin.director import Director

        config.pluginmanager.register(Director(config), _DIRECTOR)
