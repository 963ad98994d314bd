"""Which of the matrix's tests the command line asks for."""

import re
from collections.abc import Iterator

import pytest

from pytest_dlbench.plugin import id_words, pytest_internals
from pytest_dlbench.plugin.items import VARIANT, Variant
from pytest_dlbench.plugin.matrix.axes import Axes


class Selection:
    """Applies the options that narrow the matrix, and the marker's by_default=."""

    def __init__(self, axes: Axes) -> None:
        config = axes.config
        self._axes = axes
        self._runs_all: bool = config.getoption("dl_all")
        self._named = axes.named | {"model": config.getoption("dl_model")}
        self._keywords = _wanted_words(config.getoption("keyword"))
        self._named_tests = [
            test for path in config.invocation_params.args if (test := str(path).partition("::")[2])
        ]

    def matches_options(self, item: pytest.Item) -> bool:
        """Whether the test has what --dl-model, --dl-data, --dl-device and the like name."""
        variant = item.stash[VARIANT]
        if self._axes.named_data and not variant.data:
            return False
        models = [model.name for model in self._axes.named_models]
        if models and variant.model not in models:
            return False
        params = pytest_internals.parameters(item)
        for axis, words in self._axes.named.items():
            # An option leaves alone a test that does not use its fixture. But --dl-mode also
            # deselects the tests that have no mode.
            applies = f"dl_{axis}" in params or axis == "mode"
            if words and applies and not id_words.is_among(getattr(variant.cell, axis), words):
                return False
        return True

    def is_default_or_requested(self, item: pytest.Item) -> bool:
        """Whether by_default= has the test, or the command line asks for it all the same.

        Naming a word frees its axis in the first entry. With `by_default=["alexnet_cifar-fp32"]`,
        `--dl-model vit` runs ViT in fp32.
        """
        variant = item.stash[VARIANT]
        entries = variant.marker.by_default
        if not entries or self._runs_all:
            return True
        if any(test.endswith(item.name) for test in self._named_tests):
            return True
        words = {*_words_by_axis(variant).values(), id_words.device_kind(variant.cell.device)}
        if any(entry <= words for entry in entries):
            return True
        free_axes = self._requested_axes(variant)
        return all(id_words.axis_of(word) in free_axes for word in entries[0] - words)

    def _requested_axes(self, variant: Variant) -> set[str]:
        """The axes on which an option or -k has chosen this test's word."""
        axes = {
            axis
            for axis, word in _words_by_axis(variant).items()
            if self._named[axis] or any(keyword in word.lower() for keyword in self._keywords)
        }
        # To name a model from outside the zoo is to name the one framework that it has.
        if any(model.name == variant.model for model in self._axes.outside_models):
            axes.add("framework")
        return axes


def _words_by_axis(variant: Variant) -> dict[str, str]:
    words = {**vars(variant.cell), "model": variant.model}
    return {axis: word for axis, word in words.items() if word}


def _wanted_words(expression: str) -> list[str]:
    """The words that a `-k` expression asks for: "vit" and "bf16" in "vit-bf16 and not jax"."""
    return [
        word
        for name in _names_not_negated(expression)
        for word in re.split(r"[-\[\]]", name.lower())
        if word
    ]


def _names_not_negated(expression: str) -> Iterator[str]:
    """The names in a `-k` expression to which no `not` applies, or an even number of them."""
    group_is_negated = [False]  # One for each open bracket, after one for the whole expression.
    follows_not = False
    for token in re.findall(r"[()]|[^\s()]+", expression):
        is_negated = group_is_negated[-1] != follows_not
        if token == "not":
            follows_not = not follows_not
        elif token == "(":
            group_is_negated.append(is_negated)
            follows_not = False
        elif token == ")":
            group_is_negated = group_is_negated[:-1] or [False]
        elif token not in ("and", "or"):
            if not is_negated:
                yield token
            follows_not = False
