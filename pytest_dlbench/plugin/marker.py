"""Reads the `dlbench` marker."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, fields
from difflib import get_close_matches
from itertools import chain
from typing import Any

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.settings import (
    CACHES,
    FORMATS,
    MODES,
    PASSES,
    PHASES,
    PRECISIONS,
    Cell,
    fraction,
)

ALL, NAMED = "all", "named"


@dataclass(frozen=True)
class Marker:
    """What a test declares. ("all",) stands for whatever exists on the machine."""

    frameworks: tuple[str, ...] = ("torch",)
    devices: tuple[str, ...] = (ALL,)
    precisions: tuple[str, ...] = ("fp32",)
    phases: tuple[str, ...] = PASSES
    modes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    data: tuple[str, ...] = ("digits", NAMED)
    by_default: tuple[frozenset[str], ...] = ()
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
    forward_only: tuple[tuple[frozenset[str], str], ...] = ()

    @property
    def each_precision(self) -> tuple[str, ...]:
        """ "all" is every number format. Mixed precision has to be named."""
        named = (FORMATS if word == ALL else [word] for word in self.precisions)
        return tuple(dict.fromkeys(chain(*named)))

    def why_forward_only(self, cell: Cell, model: str | None) -> str | None:
        here = {
            cell.framework,
            cell.device,
            cell.device.rstrip("0123456789"),
            cell.precision,
            model,
        }
        return next((reason for words, reason in self.forward_only if words <= here), None)


def read(marks: Iterable[pytest.Mark]) -> Marker:
    """Later marks override earlier ones, keyword by keyword."""
    known = [field.name for field in fields(Marker)]
    settings: dict[str, Any] = {}
    for mark in marks:
        if mark.name != "dlbench":
            _refuse_misspelling(mark, known)
            continue
        if mark.args:
            raise DlbenchError("The dlbench marker takes keywords only, as in precisions=['bf16'].")
        for key, value in mark.kwargs.items():
            if key not in known:
                raise unknown("dlbench marker keyword", key, known)
            settings[key] = _READERS[key](key, value)
    if not settings.get("ranks") and (
        "numpy" in settings.get("frameworks", ()) or settings.get("hosts")
    ):
        raise DlbenchError('The marker needs ranks= beside hosts= or frameworks="numpy".')
    if settings.get("ranks") and settings.get("contest"):
        raise DlbenchError("A test on ranks cannot be a contest. Drop ranks= or contest=.")
    return Marker(**settings)


def _refuse_misspelling(mark: pytest.Mark, keywords: list[str]) -> None:
    """pytest only warns of an unknown marker, and the test would run with the defaults."""
    name = mark.name.lower()
    if get_close_matches(
        name, ["dlbench"], cutoff=0.85 if not set(mark.kwargs) & set(keywords) else 0.6
    ):
        raise DlbenchError(f"Unknown marker {mark.name!r}. Did you mean pytest.mark.dlbench?")


def _known(axis: str) -> Collection[str]:
    if axis == "model":
        from pytest_dlbench.zoo import MODELS

        return MODELS
    return {"precision": PRECISIONS, "phase": PHASES, "mode": MODES}.get(axis) or frameworks.known()


def axis_of(word: str) -> str:
    if re.fullmatch(r"cpu|cuda\d*", word):
        return "device"
    fixed = ("framework", "precision", "phase", "mode")
    return next((axis for axis in fixed if word in _known(axis)), "model")


def require_known(axis: str, word: object) -> None:
    if axis == "device":
        if not (isinstance(word, str) and re.fullmatch(r"cpu|cuda\d*", word)):
            raise unknown(axis, word, ["cpu", "cuda", "cuda0", "cuda1"])
        return
    known = _known(axis)
    if word not in known:
        raise unknown(axis, word, known)


def _words(key: str, value: Any) -> tuple[str, ...]:
    words = tuple(dict.fromkeys(value)) if isinstance(value, list | tuple) else (value,)
    if not words:
        raise DlbenchError(f"The dlbench marker's {key}= is empty, so nothing would run. Name one.")
    if words == (ALL,):
        return PHASES if key == "phases" else words
    for word in words:
        if (key, word) != ("precisions", ALL):
            require_known(key.removesuffix("s"), word)
    return words


def _combinations(key: str, value: Any) -> tuple[frozenset[str], ...]:
    if not (isinstance(value, list | tuple) and {*map(type, value)} == {str}):
        raise DlbenchError(
            f"{key}= lists words of test ids, as in ['resnet18-torch', 'lstm-fp32']."
        )
    for word in "-".join(value).split("-"):
        require_known(axis_of(word), word)
    return tuple(frozenset(words.split("-")) for words in value)


def _data(key: str, value: Any) -> tuple[str, ...]:
    names = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not names or not all(isinstance(name, str) for name in names):
        raise DlbenchError(f"{key}= names data sets as --dl-data does: ['digits', 'mnist=PATH'].")
    return names


def _path(key: str, value: Any) -> str | None:
    if not isinstance(value, str | os.PathLike | None):
        raise DlbenchError(f"The dlbench marker's {key}= takes a file's path, not {value!r}.")
    return None if value is None else os.fspath(value)


def _cache(key: str, value: Any) -> str:
    if value not in CACHES:
        raise unknown(key, value, CACHES)
    return str(value)


def _switch(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise DlbenchError(f"The dlbench marker's {key}= takes True or False, not {value!r}.")
    return value


def _positive(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DlbenchError(f"The dlbench marker's {key}= takes a positive number, not {value!r}.")
    return float(value)


def _fraction(key: str, value: Any) -> float:
    try:
        return fraction(value)
    except ValueError as error:
        raise DlbenchError(f"The dlbench marker's {key}=: {error}.") from None


def _counts(key: str, value: Any) -> tuple[int, ...]:
    counts = tuple(value) if isinstance(value, list | tuple | range) else (value,)
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise DlbenchError(f"The dlbench marker's {key}= takes counts, as in {key}=[1, 2, 4].")
    return tuple(dict.fromkeys(counts))


def _exceptions(key: str, value: Any) -> tuple[tuple[frozenset[str], str], ...]:
    if not isinstance(value, dict) or not all(
        isinstance(words, str) and isinstance(reason, str) and reason
        for words, reason in value.items()
    ):
        raise DlbenchError(f"{key}= maps words of a test id to a reason: {{'cpu-fp16': 'why'}}.")
    for word in "-".join(value).split("-") if value else ():
        if axis_of(word) not in ("framework", "device", "precision") and word not in _known(
            "model"
        ):
            raise unknown(
                f"word in {key}=", word, [*frameworks.names(), *PRECISIONS, "cpu", "cuda"]
            )
    return tuple((frozenset(words.split("-")), reason) for words, reason in value.items())


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(("frameworks", "devices", "precisions", "phases", "modes", "models"), _words),
    "data": _data,
    "by_default": _combinations,
    "contest": _switch,
    "may_run_out_of_memory": _switch,
    "min_speedup": _positive,
    "max_time": _positive,
    "max_slowdown": _fraction,
    "max_memory_growth": _fraction,
    "threads": _counts,
    "ranks": _counts,
    "hosts": _path,
    "cache": _cache,
    "sustained": _switch,
    "forward_only": _exceptions,
}
