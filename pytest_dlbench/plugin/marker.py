"""Reads the `dlbench` marker."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import chain
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.plugin import id_words
from pytest_dlbench.settings import (
    CACHES,
    FORMATS,
    GENERAL_PHASES,
    PASSES,
    PRECISIONS,
    Cell,
    fraction,
)

# In place of a list: whatever exists on this machine.
ALL = "all"
# In data=: any data set that --dl-data names.
NAMED = "named"
# As models=: the causal language models, of the zoo or named by --dl-model.
DECODERS = "decoders"

# The words of one entry of by_default= or forward_only=, such as {"cpu", "fp16"}.
Words = frozenset[str]

# Thousands of tests may share a mark, which cannot be hashed. Holding it keeps its id its own.
_PARSED: dict[int, tuple[pytest.Mark, dict[str, Any]]] = {}


@dataclass(frozen=True)
class Marker:
    """What a test's `dlbench` markers declare. docs/reference.md explains each keyword."""

    frameworks: tuple[str, ...] = ("torch",)
    devices: tuple[str, ...] = (ALL,)
    precisions: tuple[str, ...] = ("fp32",)
    phases: tuple[str, ...] = PASSES
    modes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    data: tuple[str, ...] = ("digits", NAMED)
    by_default: tuple[Words, ...] = ()
    contest: bool = False
    may_run_out_of_memory: bool = False
    min_speedup: float | None = None
    max_time: float | None = None
    max_slowdown: float | None = None
    max_memory_growth: float | None = None
    threads: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()
    hosts: str | None = None
    cache: str | None = None
    sustained: bool = False
    forward_only: tuple[tuple[Words, str], ...] = ()

    @property
    def each_precision(self) -> tuple[str, ...]:
        """The precisions, with "all" spelt out. It does not include autocast."""
        precisions: list[str] = []
        for word in self.precisions:
            precisions += FORMATS if word == ALL else [word]
        return tuple(dict.fromkeys(precisions))

    def takes_device(self, device: str) -> bool:
        return self.devices == (ALL,) or id_words.is_among(device, self.devices)

    def takes_model(self, name: str, may_decode: bool = True) -> bool:
        if self.models == (DECODERS,):
            return may_decode
        return self.models in ((), (ALL,)) or name in self.models

    def why_forward_only(self, cell: Cell, model: str | None) -> str | None:
        """The reason that forward_only= gives for this cell and model, if it covers them."""
        device_kind = id_words.device_kind(cell.device)
        own_words = {cell.framework, cell.device, device_kind, cell.precision, model}
        for words, reason in self.forward_only:
            if words <= own_words:
                return reason
        return None


def marker_of(node: pytest.Item, parameter_marks: Sequence[pytest.Mark]) -> Marker:
    """Merge the markers of a test's module, class, function and parameters, keyword by keyword.

    The marker nearest to the test wins.
    """
    marks = [mark for parent in node.listchain() for mark in parent.own_markers]
    marker = Marker(**_parse_keywords([*marks, *parameter_marks]))
    if not marker.ranks and ("numpy" in marker.frameworks or marker.hosts):
        raise DlbenchError('The marker needs ranks= beside hosts= or frameworks="numpy".')
    if marker.ranks and marker.contest:
        raise DlbenchError("A test on ranks cannot be a contest. Drop ranks= or contest=.")
    return marker


def _parse_keywords(marks: Iterable[pytest.Mark]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for mark in marks:
        if mark.name != "dlbench":
            _refuse_misspelling(mark)
            continue
        if id(mark) not in _PARSED:
            _PARSED[id(mark)] = mark, _parse_mark(mark)
        keywords |= _PARSED[id(mark)][1]
    return keywords


def _parse_mark(mark: pytest.Mark) -> dict[str, Any]:
    if mark.args:
        raise DlbenchError("The dlbench marker takes keywords only, as in precisions=['bf16'].")
    keywords = {}
    for key, value in mark.kwargs.items():
        if key not in _PARSERS:
            raise unknown("dlbench marker keyword", key, _PARSERS)
        keywords[key] = _PARSERS[key](key, value)
    return keywords


def _refuse_misspelling(mark: pytest.Mark) -> None:
    """pytest only warns of an unknown marker, and the test would run with the defaults."""
    has_our_keywords = any(key in _PARSERS for key in mark.kwargs)
    least_similarity = 0.6 if has_our_keywords else 0.85
    if get_close_matches(mark.name.lower(), ["dlbench"], cutoff=least_similarity):
        raise DlbenchError(f"Unknown marker {mark.name!r}. Did you mean pytest.mark.dlbench?")


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """A single value stands for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _parse_axis(key: str, value: Any) -> tuple[str, ...]:
    words = _as_tuple(value)
    if not words:
        raise DlbenchError(f"The dlbench marker's {key}= is empty, so nothing would run. Name one.")
    if key == "phases":
        # "all" leaves out prefill and decode, so phases=["all", "decode"] has a meaning.
        words = tuple(chain(*(GENERAL_PHASES if word == ALL else [word] for word in words)))
    if all(word == ALL for word in words):
        return (ALL,)
    for word in words:
        # "all" leaves out autocast, so precisions=["all", "autocast"] has a meaning.
        if not (key == "precisions" and word == ALL):
            id_words.require_known(key.removesuffix("s"), word)
    return tuple(dict.fromkeys(words))


def _parse_models(key: str, value: Any) -> tuple[str, ...]:
    return (DECODERS,) if _as_tuple(value) == (DECODERS,) else _parse_axis(key, value)


def _parse_data(key: str, value: Any) -> tuple[str, ...]:
    names = _as_tuple(value)
    if not names or not all(isinstance(name, str) for name in names):
        raise DlbenchError(f"{key}= names data sets as --dl-data does: ['digits', 'mnist=PATH'].")
    return names


def _parse_by_default(key: str, value: Any) -> tuple[Words, ...]:
    is_list = isinstance(value, list | tuple)
    if not (is_list and value and all(isinstance(entry, str) for entry in value)):
        raise DlbenchError(
            f"{key}= lists words of test ids, as in ['resnet18-torch', 'lstm-fp32']."
        )
    for entry in value:
        for word in entry.split("-"):
            id_words.require_known(id_words.axis_of(word), word)
    return tuple(frozenset(entry.split("-")) for entry in value)


def _parse_forward_only(key: str, value: Any) -> tuple[tuple[Words, str], ...]:
    if not isinstance(value, dict) or not all(
        isinstance(entry, str) and isinstance(reason, str) and reason
        for entry, reason in value.items()
    ):
        raise DlbenchError(f"{key}= maps words of a test id to a reason: {{'cpu-fp16': 'why'}}.")
    for entry in value:
        for word in entry.split("-"):
            is_cell_word = id_words.axis_of(word) in ("framework", "device", "precision")
            if not is_cell_word and word not in id_words.known("model"):
                choices = [*frameworks.names(), *PRECISIONS, "cpu", "cuda"]
                raise unknown(f"word in {key}=", word, choices)
    return tuple((frozenset(entry.split("-")), reason) for entry, reason in value.items())


def _parse_path(key: str, value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise DlbenchError(f"The dlbench marker's {key}= takes a file's path, not {value!r}.")
    return None if value is None else os.fspath(value)


def _parse_cache(key: str, value: Any) -> str:
    if value not in CACHES:
        raise unknown(key, value, CACHES)
    return str(value)


def _parse_bool(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise DlbenchError(f"The dlbench marker's {key}= takes True or False, not {value!r}.")
    return value


def _parse_positive(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DlbenchError(f"The dlbench marker's {key}= takes a positive number, not {value!r}.")
    return float(value)


def _parse_fraction(key: str, value: Any) -> float:
    try:
        return fraction(value)
    except ValueError as error:
        raise DlbenchError(f"The dlbench marker's {key}=: {error}.") from None


def _parse_counts(key: str, value: Any) -> tuple[int, ...]:
    counts = tuple(value) if isinstance(value, range) else _as_tuple(value)
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise DlbenchError(f"The dlbench marker's {key}= takes counts, as in {key}=[1, 2, 4].")
    return tuple(dict.fromkeys(counts))


# One for each field of Marker. Each takes the keyword and its value, and returns the field.
_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "frameworks": _parse_axis,
    "devices": _parse_axis,
    "precisions": _parse_axis,
    "phases": _parse_axis,
    "modes": _parse_axis,
    "models": _parse_models,
    "data": _parse_data,
    "by_default": _parse_by_default,
    "contest": _parse_bool,
    "may_run_out_of_memory": _parse_bool,
    "min_speedup": _parse_positive,
    "max_time": _parse_positive,
    "max_slowdown": _parse_fraction,
    "max_memory_growth": _parse_fraction,
    "threads": _parse_counts,
    "ranks": _parse_counts,
    "hosts": _parse_path,
    "cache": _parse_cache,
    "sustained": _parse_bool,
    "forward_only": _parse_forward_only,
}
