"""Finds adapters by entry point, and imports each framework on first use."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from typing import TYPE_CHECKING

from pytest_dlbench.errors import DlbenchError, NotInstalled, unknown

if TYPE_CHECKING:
    from pytest_dlbench.adapter import Adapter
    from pytest_dlbench.communication import DistributedModule


@cache
def _entry_points() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="dlbench.frameworks")}


def names() -> list[str]:
    """Every framework with an adapter, installed or not. torch comes first, as the default."""
    return sorted(_entry_points(), key=lambda name: (name != "torch", name))


def known() -> list[str]:
    """NumPy is for MPI's ranks alone, so "all" does not include it."""
    return [*names(), "numpy"]


def require_known(name: str) -> None:
    if name not in known():
        raise unknown("framework", name, known())


def import_built_in_adapter(name: str) -> None:
    """Its module alone, which imports no other library than its framework and starts no runtime."""
    if _is_built_in(name):
        import_module(_entry_points()[name].module)


def _is_built_in(name: str) -> bool:
    return name in _entry_points() and _entry_points()[name].module.startswith(f"{__name__}.")


def _distributed_module(name: str) -> str:
    return f"{type(load(name)).__module__}.distributed"


def has_distributed(name: str) -> bool:
    try:
        return find_spec(_distributed_module(name)) is not None
    except ModuleNotFoundError:  # The adapter is a plain module.
        return False


def distributed(name: str) -> DistributedModule:
    """The adapter's optional module for several ranks."""
    try:
        return import_module(_distributed_module(name))
    except (ImportError, RuntimeError) as error:
        raise NotInstalled(f"{name}'s ranks cannot be used: {error}") from error


@cache
def load(name: str) -> Adapter:
    require_known(name)
    built_in = EntryPoint(name, f"{__name__}.numpy:NumPyAdapter", "")
    try:
        if _is_built_in(name):
            import_module(name)  # A forked worker has the adapter, and gets the framework so.
        adapter: Adapter = _entry_points().get(name, built_in).load()()
    except (ImportError, OSError) as error:
        if isinstance(error, ImportError) and error.name == name:
            raise NotInstalled(f"{name} is not installed: run `pip install {name}`") from error
        raise DlbenchError(
            f"{name} cannot be imported ({type(error).__name__}: {error}). "
            f"Install or repair it, or leave it out with --dl-framework."
        ) from error
    return adapter
