"""Decides whether a parametrised test is one that its own marker declares, and if it can run."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

from pytest_dlbench.plugin import options, pytest_internals
from pytest_dlbench.plugin.items import Obstacle, Variant
from pytest_dlbench.plugin.marker import Marker, marker_of
from pytest_dlbench.plugin.matrix.axes import Axes, fixture_values
from pytest_dlbench.settings import INFERENCE_PHASES, Cell

if TYPE_CHECKING:
    from pytest_dlbench.datasets import Data


def variant_of(item: pytest.Function, axes: Axes) -> Variant | None:
    """None if the test should not exist."""
    params = pytest_internals.parameters(item)
    marker = marker_of(item, pytest_internals.parameter_marks(item))
    if marker.sustained and not item.config.getoption("dl_sustain"):
        return None
    if not (_takes_counts(marker, params, axes) and _takes_model_and_data(marker, params, axes)):
        return None
    variant = _single_process_variant(marker, params, axes)
    if variant is None or variant.obstacle:
        return variant
    if rank_count := params.get("dl_ranks"):
        return _on_ranks(variant, rank_count, str(item.nodeid), axes)
    if "dlbench" in item.fixturenames:
        has_thread_count = params.get("dl_threads") is not None
        return replace(variant, obstacle=_worker_obstacle(item.config, marker, has_thread_count))
    return variant


def _takes_counts(marker: Marker, params: Mapping[str, Any], axes: Axes) -> bool:
    if "dl_threads" in params and params["dl_threads"] not in axes.thread_counts(marker):
        return False
    return "dl_ranks" not in params or params["dl_ranks"] in axes.rank_counts(marker)


def _takes_model_and_data(marker: Marker, params: Mapping[str, Any], axes: Axes) -> bool:
    if "dl_data" in params and params["dl_data"] not in axes.data_sets(marker):
        return False
    model = params.get("dl_model")
    if not model:
        return True
    if not marker.takes_model(model.name, model.may_decode):
        return False
    if model.framework not in (None, params["dl_framework"]):
        return False
    return "dl_data" not in params or _can_train_on(model.name, params["dl_data"])


def _can_train_on(model_name: str, data: "Data") -> bool:
    """Of a model from outside the zoo, that is not known before it runs."""
    from pytest_dlbench.zoo import MODELS

    entry = MODELS.get(model_name)
    return not entry or data.suits(entry.full[1:], entry.describe().vocabulary is not None)


def _single_process_variant(
    marker: Marker, params: Mapping[str, Any], axes: Axes
) -> Variant | None:
    cells = axes.cells(marker)
    cell = _matching_cell(cells, params)
    if cell is None:
        return None
    model = params["dl_model"].name if params.get("dl_model") else None
    data = params["dl_data"].name if params.get("dl_data") else None
    obstacle = cells[cell] or _forward_only_obstacle(marker, cell, model)
    return Variant(cell, marker, obstacle, model, data)


def _matching_cell(cells: Iterable[Cell], params: Mapping[str, Any]) -> Cell | None:
    """A test that uses only some of the fixtures matches several cells, and gets the first."""
    fixtures = [name for name in options.AXES if name in params]
    values = tuple(params[name] for name in fixtures)
    return next((cell for cell in cells if fixture_values(cell, fixtures) == values), None)


def _forward_only_obstacle(marker: Marker, cell: Cell, model: str | None) -> Obstacle | None:
    if cell.phase not in INFERENCE_PHASES and (reason := marker.why_forward_only(cell, model)):
        return Obstacle(reason)
    return None


def _on_ranks(variant: Variant, count: int, nodeid: str, axes: Axes) -> Variant | None:
    layout = axes.rank_planner.layout(variant.marker, variant.cell, count, nodeid)
    if layout is None:
        return None
    return replace(variant, rank_layout=layout, obstacle=axes.rank_planner.obstacle(layout))


def _worker_obstacle(
    config: pytest.Config, marker: Marker, has_thread_count: bool
) -> Obstacle | None:
    """A contender, or a test for one count of threads, is timed in a worker process."""
    if os.name == "posix" or options.timing_is_off(config):
        return None
    if marker.contest:
        what = "A contest"
        remedy = "leave out contest=True"
    elif has_thread_count:
        what = "A thread sweep"
        remedy = "give --dl-threads one count, and the marker no threads="
    else:
        return None
    return Obstacle(
        f"{what} runs in worker processes, which need a POSIX system. "
        f"On Windows, use WSL, or {remedy}.",
        fails=True,
    )
