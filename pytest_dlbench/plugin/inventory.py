"""Tells a baseline's tests that were deleted from those that this run only left out."""

from collections.abc import Collection, Generator
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.items import obstacle_of
from pytest_dlbench.results import baselines
from pytest_dlbench.results.records import BenchmarkTime

# These change which tests a function makes. Other options only deselect some.
_MATRIX_OPTIONS = ("framework", "model", "data", "threads", "ranks", "hosts", "sustain", "size")


def matrix_options(config: pytest.Config) -> dict[str, Any]:
    """Those that were given. A run file keeps them."""
    given = {name: config.getoption(f"dl_{name}") for name in _MATRIX_OPTIONS}
    return {name: value for name, value in given.items() if value}


class Inventory:
    """A pytest plugin that lists tests as they are made, before --lf or -k can filter them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._opened: set[str] = set()  # Files and classes whose members were all made.
        self._made: set[str] = set()
        self._never_timed: set[str] = set()
        self._names: set[str] = set()  # Also of functions that make no test with these options.

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_pycollect_makeitem(
        self, collector: pytest.Collector, name: str
    ) -> Generator[None, Any, Any]:
        made = yield
        self._opened.add(str(collector.nodeid))
        if made is not None:
            self._names.add(f"{collector.nodeid}::{name}")
        if isinstance(made, list):
            for node in made:
                tests = self._never_timed if _is_never_timed(node) else self._made
                tests.add(str(node.nodeid))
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
            for nodeid, saved in old.benchmarks.items()
            if nodeid not in timed and self._may_exist(nodeid, saved, same_matrix)
        ]

    def _may_exist(self, nodeid: str, saved: BenchmarkTime, same_matrix: bool) -> bool:
        if nodeid in self._made or nodeid in self._never_timed:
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
        return not (same_matrix and _could_run_here(saved))


def _is_never_timed(node: pytest.Item) -> bool:
    """Whether its own source skips or xfails it. A conftest's marks come later, and may vary."""
    marks = [*node.iter_markers("skip"), *node.iter_markers("xfail")]
    obstacle = obstacle_of(node)
    if obstacle and not obstacle.fails:
        return len(marks) > 1  # One of them is dlbench's, for that obstacle.
    return bool(marks)


def _could_run_here(saved: BenchmarkTime) -> bool:
    """No test is made for a GPU that this machine lacks."""
    if saved.result is None or saved.result.identity.framework not in frameworks.names():
        return True
    identity = saved.result.identity
    try:
        return identity.device in frameworks.load(identity.framework).devices()
    except CannotRun:
        return False
