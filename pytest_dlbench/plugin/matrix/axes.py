"""The values that each `dl_*` fixture takes, given a test's marker and the command line."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from pytest_dlbench.plugin import options
from pytest_dlbench.plugin.marker import NAMED, Marker
from pytest_dlbench.plugin.matrix.cells import Cells, declared_cells
from pytest_dlbench.settings import Cell

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.models import Model
    from pytest_dlbench.datasets import Data
    from pytest_dlbench.plugin.matrix.ranks import RankPlanner


class Axes:
    """The matrix's axes in one run. Models, data sets and ranks are imported only when used.

    Attributes:
        named: For each axis of a cell, the words that the command line names.
    """

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.named = options.named(config)
        self._cells: dict[Marker, Cells] = {}
        self._data_sets: dict[str, Data] = {}

    def cells(self, marker: Marker) -> Cells:
        if marker not in self._cells:
            self._cells[marker] = declared_cells(marker, self.named["framework"])
        return self._cells[marker]

    def thread_counts(self, marker: Marker) -> Sequence[int | None]:
        """The counts that get a test each, or [None].

        `--dl-threads 4` alone is only a setting. It makes a test `threads4` where the marker has
        threads=, which it overrides.
        """
        named: list[int] = self.config.getoption("dl_threads") or []
        if len(named) > 1 or (named and marker.threads):
            return named
        return marker.threads or [None]

    @cached_property
    def rank_planner(self) -> RankPlanner:
        from pytest_dlbench.plugin.matrix.ranks import RankPlanner

        return RankPlanner(self.config)

    def rank_counts(self, marker: Marker) -> Sequence[int | None]:
        """The counts that get a test each, or [None]."""
        return self.rank_planner.counts(marker) if marker.ranks else [None]

    @cached_property
    def named_models(self) -> list[Model]:
        names = dict.fromkeys(self.config.getoption("dl_model"))
        return [self._find_model(name) for name in names]

    def models(self, markers: Sequence[Marker]) -> list[Model]:
        """The zoo's models that any of the markers takes, then the named ones from outside it."""
        from pytest_dlbench.zoo import MODELS

        taken = [name for name in MODELS if any(marker.takes_model(name) for marker in markers)]
        return [*map(self._find_model, taken), *self.outside_models]

    @property
    def outside_models(self) -> list[Model]:
        """The named models that are not of the zoo. Each exists in one framework only."""
        return [model for model in self.named_models if model.framework]

    def _find_model(self, name: str) -> Model:
        from pytest_dlbench.benchmark import models

        input_shape = self.config.getoption("dl_input")
        return models.find(name, self.config.invocation_params.dir, input_shape)

    @cached_property
    def named_data(self) -> list[Data]:
        texts = dict.fromkeys(self.config.getoption("dl_data"))
        return [self._open_data(text) for text in texts]

    def data_sets(self, marker: Marker) -> list[Data]:
        """With --dl-data, those of them that the marker takes. Otherwise the marker's own."""
        from pytest_dlbench.datasets import needs_path

        # Opened in either case, so that a mistake in the marker always shows.
        usable = [text for text in marker.data if text != NAMED and not needs_path(text)]
        own = [self._open_data(text) for text in usable]
        if not self.named_data:
            return own
        taken = {text.partition("=")[0] for text in marker.data}
        return [data for data in self.named_data if NAMED in taken or data.name in taken]

    def _open_data(self, text: str) -> Data:
        """`text` is NAME or NAME=PATH."""
        from pytest_dlbench import datasets

        if text not in self._data_sets:
            self._data_sets[text] = datasets.named(text, self.config.invocation_params.dir)
        return self._data_sets[text]


def fixture_values(cell: Cell, fixtures: Sequence[str]) -> tuple[str | None, ...]:
    """What the cell gives to each of `fixtures`, which are keys of `options.AXES`."""
    return tuple(getattr(cell, options.AXES[fixture]) for fixture in fixtures)
