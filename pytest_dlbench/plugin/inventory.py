"""Tells a baseline's tests that were deleted from those that this run only left out."""

from collections.abc import Collection, Generator
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.results import baselines
from pytest_dlbench.results.records import BenchmarkTime

# These change which tests a function makes. Other options only deselect some.
_MATRIX_OPTIONS = ("framework", "model", "data", "threads", "ranks", "hosts", "sustain", "size")


def matrix_options(config: pytest.Config) -> dict[str, Any]:
    given = {name: config.getoption(f"dl_{name}") for name in _MATRIX_OPTIONS}
    return {name: value for name, value in given.items() if value}


class Inventory:
    """Watches tests being made, which is before --lf or any other option can filter them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._opened: set[str] = set()  # Files and classes whose members were all made.
        self._made: set[str] = set()
        self._retired: set[str] = set()
        self._names: set[str] = set()  # Also of functions that make no test with these options.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str
    ) -> Generator[None, Any, Any]:
        made = yield
        self._opened.add(str(collector.nodeid))
        if made is not None:
            self._names.add(f"{collector.nodeid}::{name}")
        for node in made if isinstance(made, list) else ():
            (self._retired if _is_retired(node) else self._made).add(str(node.nodeid))
        return made

    def left_out(self, name: str, timed: Collection[str]) -> list[str]:
        """The baseline's tests that still exist. Once dropped, they would pass any gate as new."""
        try:
            old = baselines.load(options.storage(self._config), name)
        except DlbenchError:
            return []
        same_matrix = old.matrix_options == matrix_options(self._config)
        return [
            nodeid
            for nodeid, figure in old.benchmarks.items()
            if nodeid not in timed and self._may_exist(nodeid, figure, same_matrix)
        ]

    def _may_exist(self, nodeid: str, figure: BenchmarkTime, same_matrix: bool) -> bool:
        if nodeid in self._made or nodeid in self._retired:
            return nodeid in self._made
        parent, _, test = nodeid.partition("::")
        if parent not in self._opened:
            return (self._config.rootpath / parent).exists()
        for name in test.partition("[")[0].split("::"):
            if parent not in self._opened:
                return True
            parent = f"{parent}::{name}"
            if parent not in self._names:
                return False
        # The function is there, and no longer has these parameters. The source need not be why.
        return not (same_matrix and _could_run_here(figure))


def _is_retired(node: pytest.Item) -> bool:
    """Its source says never to expect a time. What a conftest marks comes later, and may vary."""
    marks = [*node.iter_markers("skip"), *node.iter_markers("xfail")]
    return any(not str(mark.kwargs.get("reason")).startswith("dlbench: ") for mark in marks)


def _could_run_here(figure: BenchmarkTime) -> bool:
    """No test is made for a GPU that this machine lacks."""
    if figure.result is None or figure.result.identity.framework not in frameworks.names():
        return True
    identity = figure.result.identity
    try:
        return identity.device in frameworks.load(identity.framework).devices()
    except CannotRun:
        return False
