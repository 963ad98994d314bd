"""Which models and data are offered, and which tests outside `by_default` have been asked for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import pytest

from pytest_dlbench.plugin import marker, options
from pytest_dlbench.plugin.marker import ALL, NAMED, Marker
from pytest_dlbench.settings import Cell

if TYPE_CHECKING:
    from pytest_dlbench.benchmark.models import Model
    from pytest_dlbench.datasets import Data


class Selection:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._exact = options.named(config) | {"model": config.getoption("dl_model")}
        self._words = [
            word for name in _positive(config.getoption("keyword")) for word in _split(name)
        ]
        given = [str(argument).partition("::")[2] for argument in config.invocation_params.args]
        self._data: dict[str, Data] = {}
        self._functions = [name for name in given if name]

    def _find(self, name: str) -> Model:
        from pytest_dlbench.benchmark import models

        return models.find(
            name, self._config.invocation_params.dir, self._config.getoption("dl_input")
        )

    @cached_property
    def named_models(self) -> list[Model]:
        return [self._find(name) for name in dict.fromkeys(self._exact["model"])]

    def models(self, supports: Sequence[Marker]) -> list[Model]:
        """The zoo's, and any others that were named."""
        from pytest_dlbench.zoo import MODELS

        own = [self._find(name) for name in MODELS if any(_takes(s, name) for s in supports)]
        return own + [model for model in self.named_models if model.framework]

    def _open(self, text: str) -> Data:
        from pytest_dlbench import datasets

        if text not in self._data:
            self._data[text] = datasets.named(text, self._config.invocation_params.dir)
        return self._data[text]

    @cached_property
    def named_data(self) -> list[Data]:
        return list(map(self._open, dict.fromkeys(self._config.getoption("dl_data"))))

    def data(self, support: Marker) -> list[Data]:
        """Those on the command line that the marker takes, or else those of its own at hand."""
        from pytest_dlbench.datasets import needs_path

        own = [self._open(text) for text in support.data if text != NAMED and not needs_path(text)]
        taken = {text.partition("=")[0] for text in support.data}
        named = [data for data in self.named_data if taken & {NAMED, data.name}]
        return named if self.named_data else own

    def can_feed(self, data: Data | None, support: Marker, model: Model | None) -> bool:
        from pytest_dlbench.zoo import MODELS

        if data not in self.data(support):
            return False
        entry = MODELS.get(model.name) if model else None
        return not entry or data.suits(entry.full[1:], entry.describe().vocabulary is not None)

    def suits(self, model: Model, support: Marker, framework: str) -> bool:
        return _takes(support, model.name) and model.framework in (None, framework)

    def covers(self, support: Marker, cell: Cell, model: str | None, name: str) -> bool:
        """A word that is named takes the place of its like in the first entry of `by_default`."""
        if not support.by_default or self._config.getoption("dl_all"):
            return True
        if any(given.endswith(name) for given in self._functions):
            return True
        words = {axis: word for axis, word in {**vars(cell), "model": model}.items() if word}
        lifted = {
            axis
            for axis, word in words.items()
            if self._exact[axis] or any(part in word.lower() for part in self._words)
        }
        # A model from outside the zoo has one framework, whichever the defaults are.
        if any(named.name == model and named.framework for named in self.named_models):
            lifted.add("framework")
        own = {*words.values(), cell.device.rstrip("0123456789")}
        if any(entry <= own for entry in support.by_default):
            return True
        return all(word in own or marker.axis_of(word) in lifted for word in support.by_default[0])


def _takes(support: Marker, name: str) -> bool:
    return support.models in ((), (ALL,)) or name in support.models


def _split(name: str) -> list[str]:
    return [word for word in re.split(r"[-\[\]]", name.lower()) if word]


def _positive(expression: str) -> Iterator[str]:
    """The names in a `-k` expression that no `not` applies to, or an even number of them."""
    groups, negated = [False], False
    for token in re.findall(r"[()]|[^\s()]+", expression):
        if token == "not":
            negated = not negated
        elif token == "(":
            groups, negated = [*groups, groups[-1] != negated], False
        elif token == ")":
            groups = groups[:-1] or [False]
        elif token not in ("and", "or"):
            if groups[-1] == negated:
                yield token
            negated = False
