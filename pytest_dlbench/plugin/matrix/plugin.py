"""The matrix's pytest hooks."""

from __future__ import annotations

import gc
from typing import TYPE_CHECKING

import pytest

from pytest_dlbench.plugin import options, pytest_internals
from pytest_dlbench.plugin.between_gpu_tests import BetweenGpuTests
from pytest_dlbench.plugin.items import VARIANT, obstacle_of
from pytest_dlbench.plugin.matrix import unmet_options
from pytest_dlbench.plugin.matrix.axes import Axes
from pytest_dlbench.plugin.matrix.parametrize import parametrize
from pytest_dlbench.plugin.matrix.selection import Selection
from pytest_dlbench.plugin.matrix.variants import variant_of
from pytest_dlbench.plugin.reports import SKIP_PREFIX
from pytest_dlbench.plugin.validation import as_usage_error
from pytest_dlbench.plugin.worker.task import WORKER_TASK

if TYPE_CHECKING:
    from pytest_dlbench.workers.ranks.launchers import Launcher


class MatrixPlugin:
    """Makes and selects the tests of every function that uses a `dl_*` fixture.

    Attributes:
        needs_workers: Some test collected so far cannot run in pytest's own process.
        launcher: The torchrun or mpiexec that started this run, once a test has asked for ranks.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._axes = Axes(config)
        self._gpu_frameworks: set[str] = set()
        self._outside_default = 0
        self.needs_workers = False
        self.launcher: Launcher | None = None

    def require_named_to_exist(self) -> None:
        with as_usage_error():
            unmet_options.refuse_before_collection(self._axes)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        needs = parametrize(metafunc, self._axes)
        self._gpu_frameworks |= needs.gpu_frameworks
        # Two frameworks cannot share a GPU in one process, since some never give memory back.
        shares_a_gpu = len(self._gpu_frameworks) > 1
        if shares_a_gpu or needs.has_contest or needs.has_thread_counts or needs.has_ranks:
            self.needs_workers = True
        if needs.has_ranks:
            self.launcher = self._axes.rank_planner.launcher

    def admit(self, node: pytest.Item | pytest.Collector) -> bool:
        """Whether to keep a node that was just made. A test of the matrix gets its `Variant`."""
        if options.AXES.keys().isdisjoint(pytest_internals.parameters(node)):
            return True
        assert isinstance(node, pytest.Function)
        variant = variant_of(node, self._axes)
        if variant is None:
            return False
        node.stash[VARIANT] = variant
        if variant.obstacle and not variant.obstacle.fails:
            node.add_marker(pytest.mark.skip(reason=f"{SKIP_PREFIX}{variant.obstacle}"))
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> None:
        self._deselect(items)
        variants = [item.stash[VARIANT] for item in items if VARIANT in item.stash]
        cells = [one.cell for one in variants if one.cell.device != "cpu" and not one.obstacle]
        if cells:
            self._config.pluginmanager.register(BetweenGpuTests(cells))
        # A collection error says more, and a worker leaves usage errors to its parent.
        is_worker = options.is_xdist_worker(self._config) or WORKER_TASK in self._config.stash
        if session.testsfailed or is_worker:
            return
        with as_usage_error():
            unmet_options.refuse_after_collection(self._axes, variants)

    def _deselect(self, items: list[pytest.Item]) -> None:
        selection = Selection(self._axes)
        kept, deselected = [], []
        for item in items:
            if VARIANT not in item.stash:
                kept.append(item)
            elif not selection.matches_options(item):
                deselected.append(item)
            elif not selection.is_default_or_requested(item):
                deselected.append(item)
                self._outside_default += 1
            else:
                kept.append(item)
        if deselected:
            self._config.hook.pytest_deselected(items=deselected)
            items[:] = kept

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Garbage is collected around each model, and most of that time went on the frameworks."""
        has_models = any(
            item.stash[VARIANT].model for item in session.items if VARIANT in item.stash
        )
        is_worker = WORKER_TASK in self._config.stash  # It freezes them itself.
        if has_models and not (is_worker or self._config.option.collectonly):
            gc.collect()
            gc.freeze()
            self._config.add_cleanup(gc.unfreeze)

    def pytest_report_collectionfinish(self) -> list[str]:
        count = self._outside_default
        if not count or self._config.getoption("keyword"):
            return []
        return [f"dlbench: {count} more benchmarks run with --dl-all, or when they are named."]

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        obstacle = obstacle_of(item)
        if obstacle and obstacle.fails:
            pytest.fail(obstacle.reason, pytrace=False)
