"""Collects a sweep file as tests, one for each row. `dlbench sweep` loads this plugin with `-p`."""

import argparse
import json
from collections import Counter
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import sweep_file
from pytest_dlbench.plugin import pytest_internals, registration
from pytest_dlbench.plugin.legacy.row_tests import RowTestMaker, name_for
from pytest_dlbench.plugin.legacy.stash import ROW_INFO, SWEEP_SETTINGS, RowInfo, SweepSettings
from pytest_dlbench.plugin.legacy.summary import SummaryWriter
from pytest_dlbench.plugin.worker.task import WORKER_TASK


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--dl-sweep", type=json.loads, help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    settings = SweepSettings(**config.getoption("dl_sweep"))
    config.stash[SWEEP_SETTINGS] = settings
    registration.register_recorder(config)
    if WORKER_TASK not in config.stash:
        config.pluginmanager.register(SummaryWriter(config, settings), SummaryWriter.NAME)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    if parent.session.isinitpath(file_path):
        return SweepFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> Generator[None, Any, Any]:
    nodes = yield
    if isinstance(collector, SweepFile) and isinstance(nodes, list):
        for node in nodes:
            node.stash[ROW_INFO] = collector.rows[name]
    return nodes


class SweepFile(pytest_internals.InMemoryModule):
    """A sweep file, seen as a module with a test function for each row."""

    rows: dict[str, RowInfo]  # By the name of the test function.

    def build_module(self) -> ModuleType:
        try:
            sweep = sweep_file.read(self.path)
            maker = RowTestMaker(self.config.stash[SWEEP_SETTINGS], sweep.labels)
        except DlbenchError as error:
            raise self.CollectError(str(error)) from None
        module = ModuleType("sweep")
        self.rows = {}
        seen: Counter[str] = Counter()
        for row in sweep.rows:
            test, info = maker.make(row)
            name = name_for(info)
            seen[name] += 1
            if seen[name] > 1:
                name = f"{name}_again{seen[name]}"
            setattr(module, name, test)
            self.rows[name] = info
        return module
