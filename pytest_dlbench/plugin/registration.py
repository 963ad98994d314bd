"""Each part of the plugin is registered when something first needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.plugin.controller import Controller
    from pytest_dlbench.plugin.matrix import Matrix
    from pytest_dlbench.workers.ranks.launchers import Launcher

MATRIX, _LISTENER, _CONTROLLER = "dlbench-matrix", "dlbench-recorder", "dlbench-controller"
_LAUNCHED = "dlbench-launched"


def matrix(config: pytest.Config) -> Matrix:
    from pytest_dlbench.plugin.matrix import Matrix

    if not config.pluginmanager.has_plugin(MATRIX):
        config.pluginmanager.register(Matrix(config), MATRIX)
    found = config.pluginmanager.get_plugin(MATRIX)
    assert isinstance(found, Matrix)
    return found


def listener(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin(_LISTENER):
        from pytest_dlbench.plugin.recorder import Recorder

        config.pluginmanager.register(Recorder(config), _LISTENER)


def launched(config: pytest.Config, launcher: Launcher) -> None:
    from pytest_dlbench.plugin.launched import LaunchedRankPlugin

    if not config.pluginmanager.has_plugin(_LAUNCHED):
        config.pluginmanager.register(
            LaunchedRankPlugin(
                config, launcher, lambda: config.pluginmanager.set_blocked(_LISTENER)
            ),
            _LAUNCHED,
        )


def controller(config: pytest.Config) -> None:
    from pytest_dlbench.plugin.worker.task import WORKER_TASK

    if WORKER_TASK not in config.stash and not config.pluginmanager.has_plugin(_CONTROLLER):
        from pytest_dlbench.plugin.controller import Controller

        config.pluginmanager.register(Controller(config), _CONTROLLER)


def controller_if_any(config: pytest.Config) -> Controller | None:
    found: Controller | None = config.pluginmanager.get_plugin(_CONTROLLER)
    return found
