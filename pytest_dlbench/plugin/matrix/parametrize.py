"""Parametrises a test function over the `dl_*` fixtures that it uses.

Each `pytest.param` can have a marker of its own, and pytest can only multiply parameters. So the
function gets the values of all its markers together, and `variants.py` drops the surplus.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import options, pytest_internals
from pytest_dlbench.plugin.marker import Marker, marker_of
from pytest_dlbench.plugin.matrix.axes import Axes, fixture_values
from pytest_dlbench.settings import Cell

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessNeeds:
    """What in a function's tests may call for processes other than pytest's own."""

    gpu_frameworks: set[str]
    has_contest: bool
    has_thread_counts: bool
    has_ranks: bool


def parametrize(metafunc: pytest.Metafunc, axes: Axes) -> ProcessNeeds:
    """The order of the steps is the order of the words in a test's id."""
    try:
        markers = _markers(metafunc)
        _parametrize_models(metafunc, axes, markers)
        _parametrize_data(metafunc, axes, markers)
        rank_counts = _union(map(axes.rank_counts, markers))
    except DlbenchError as error:
        raise pytest.Collector.CollectError(f"{metafunc.definition.nodeid}: {error}") from None
    cells = _union(map(axes.cells, markers))
    _parametrize_cells(metafunc, cells, has_modes=any(marker.modes for marker in markers))
    thread_counts = _union(map(axes.thread_counts, markers))
    has_thread_counts = _parametrize_counts(metafunc, "threads", thread_counts)
    has_ranks = _parametrize_counts(metafunc, "ranks", rank_counts)
    return ProcessNeeds(
        gpu_frameworks={cell.framework for cell in cells if cell.device != "cpu"},
        has_contest=any(marker.contest for marker in markers),
        has_thread_counts=has_thread_counts,
        has_ranks=has_ranks,
    )


def _markers(metafunc: pytest.Metafunc) -> list[Marker]:
    """The different markers that the function's parameter sets have."""
    parameter_sets = pytest_internals.marks_of_parameter_sets(metafunc) or [[]]
    return list(dict.fromkeys(marker_of(metafunc.definition, marks) for marks in parameter_sets))


def _parametrize_models(metafunc: pytest.Metafunc, axes: Axes, markers: Sequence[Marker]) -> None:
    if "dl_model" in metafunc.fixturenames:
        models = axes.models(markers)
        metafunc.parametrize("dl_model", models, indirect=True, ids=list(map(str, models)))


def _parametrize_data(metafunc: pytest.Metafunc, axes: Axes, markers: Sequence[Marker]) -> None:
    if "dl_data" in metafunc.fixturenames:
        # pytest would report an empty list as a skip. The None is dropped later, in silence.
        values: Sequence[object] = _union(map(axes.data_sets, markers)) or [None]
        metafunc.parametrize("dl_data", values, indirect=True, ids=list(map(str, values)))


def _parametrize_cells(metafunc: pytest.Metafunc, cells: Sequence[Cell], has_modes: bool) -> None:
    fixtures = [name for name in options.AXES if name in metafunc.fixturenames]
    if not has_modes and "dl_mode" in fixtures:
        fixtures.remove("dl_mode")
    rows = list(dict.fromkeys(fixture_values(cell, fixtures) for cell in cells))
    ids = ["-".join(filter(None, row)) for row in rows]
    metafunc.parametrize(fixtures, rows, indirect=True, ids=ids)


def _parametrize_counts(metafunc: pytest.Metafunc, axis: str, counts: Sequence[int | None]) -> bool:
    """Make tests such as `threads4` or `ranks2`. Returns whether there were any to make."""
    fixture = f"dl_{axis}"
    if not any(counts) or fixture not in metafunc.fixturenames:
        return False
    ids = [f"{axis}{count or ''}" for count in counts]
    metafunc.parametrize(fixture, counts, indirect=True, ids=ids)
    return True


def _union(groups: Iterable[Iterable[T]]) -> list[T]:
    """Each value once, in the order in which it first appears."""
    return list(dict.fromkeys(chain.from_iterable(groups)))
