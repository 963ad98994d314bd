"""Finds adapters by entry point, and imports each framework on first use."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from pytest_dlbench.errors import DlbenchError, NotInstalled, unknown

if TYPE_CHECKING:
    from pytest_dlbench.adapter import Adapter


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="dlbench.frameworks")}


def names() -> list[str]:
    """Every framework with an adapter, installed or not. torch comes first, as the default."""
    return sorted(_entry_points(), key=lambda name: (name != "torch", name))


def require_known(name: str) -> None:
    if name not in names():
        raise unknown("framework", name, names())


@cache
def load(name: str) -> Adapter:
    require_known(name)
    try:
        adapter: Adapter = _entry_points()[name].load()()
    except (ImportError, OSError) as error:
        if isinstance(error, ImportError) and error.name == name:
            raise NotInstalled(f"{name} is not installed: run `pip install {name}`") from error
        raise DlbenchError(
            f"{name} cannot be imported ({type(error).__name__}: {error}). "
            f"Install or repair it, or leave it out with --dl-framework."
        ) from error
    return adapter
