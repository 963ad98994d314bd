"""Imports and registers the plugin's features. The hooks in `__init__.py` decide when.

Each `register_*` function does nothing the second time.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.plugin.controller import Controller
    from pytest_dlbench.plugin.matrix.plugin import MatrixPlugin
    from pytest_dlbench.workers.ranks.launchers import Launcher

_MATRIX = "dlbench-matrix"
_RECORDER = "dlbench-recorder"
_CONTROLLER = "dlbench-controller"
_LAUNCHED_RANK = "dlbench-launched"


def register_matrix(config: pytest.Config) -> MatrixPlugin:
    """The matrix makes a test for each combination that a marker declares."""
    from pytest_dlbench.plugin.matrix.plugin import MatrixPlugin

    matrix = find_matrix(config)
    if matrix is None:
        matrix = MatrixPlugin(config)
        config.pluginmanager.register(matrix, _MATRIX)
    return matrix


def register_recorder(config: pytest.Config) -> None:
    """The recorder writes the run's file and its summary."""
    from pytest_dlbench.plugin.recorder import Recorder

    if not config.pluginmanager.has_plugin(_RECORDER):
        config.pluginmanager.register(Recorder(config), _RECORDER)


def register_controller(config: pytest.Config) -> None:
    """The controller runs tests in worker processes. A worker starts none of its own."""
    from pytest_dlbench.plugin.worker.task import WORKER_TASK

    if WORKER_TASK not in config.stash and not config.pluginmanager.has_plugin(_CONTROLLER):
        from pytest_dlbench.plugin.controller import Controller

        config.pluginmanager.register(Controller(config), _CONTROLLER)


def register_launched_rank(config: pytest.Config, launcher: Launcher) -> None:
    """Under torchrun or mpiexec, this keeps each rank's pytest in step with the others."""
    from pytest_dlbench.plugin.launched import LaunchedRankPlugin

    if not config.pluginmanager.has_plugin(_LAUNCHED_RANK):
        stop_recording = partial(config.pluginmanager.set_blocked, _RECORDER)
        plugin = LaunchedRankPlugin(config, launcher, stop_recording)
        config.pluginmanager.register(plugin, _LAUNCHED_RANK)


def controller_after_retirement(config: pytest.Config) -> Controller | None:
    """None in a worker, which its parent replaces, and in a rank that a launcher has started."""
    if config.pluginmanager.has_plugin(_LAUNCHED_RANK):
        return None
    register_recorder(config)
    register_controller(config)
    return find_controller(config)


def find_matrix(config: pytest.Config) -> MatrixPlugin | None:
    matrix: MatrixPlugin | None = config.pluginmanager.get_plugin(_MATRIX)
    return matrix


def find_controller(config: pytest.Config) -> Controller | None:
    controller: Controller | None = config.pluginmanager.get_plugin(_CONTROLLER)
    return controller
