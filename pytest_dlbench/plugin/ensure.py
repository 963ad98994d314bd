"""Each part of the plugin is registered when something first needs it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_dlbench.plugin.director import Director
    from pytest_dlbench.plugin.launched import Launcher
    from pytest_dlbench.plugin.matrix import Matrix

MATRIX, _LISTENER, _DIRECTOR = "dlbench-matrix", "dlbench-listener", "dlbench-director"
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
        from pytest_dlbench.plugin.listener import Listener

        config.pluginmanager.register(Listener(config), _LISTENER)


def no_listener(config: pytest.Config) -> None:
    config.pluginmanager.set_blocked(_LISTENER)


def launched(config: pytest.Config, launcher: Launcher) -> None:
    from pytest_dlbench.plugin.launched import Launched

    if not config.pluginmanager.has_plugin(_LAUNCHED):
        config.pluginmanager.register(Launched(config, launcher), _LAUNCHED)


def director(config: pytest.Config) -> None:
    from pytest_dlbench.plugin.errand import ERRAND

    if ERRAND not in config.stash and not config.pluginmanager.has_plugin(_DIRECTOR):
        from pytest_dlbench.plugin.director import Director

        config.pluginmanager.register(Director(config), _DIRECTOR)


def director_if_any(config: pytest.Config) -> Director | None:
    found: Director | None = config.pluginmanager.get_plugin(_DIRECTOR)
    return found
