"""Follows a call through Python: which line runs at each moment, and in which layer of a model.

It uses no hook on the model, since a hook would change what is compiled or fused.
"""

import linecache
import sys
import sysconfig
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from pathlib import Path
from time import time_ns
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pytest_dlbench.adapter import Adapter, supports
from pytest_dlbench.compare.causes.profiles import CodePlace
from pytest_dlbench.profiling import SupportsLayerNames

_PACKAGE = Path(__file__).parents[2]
_INSTALLED = ("site-packages", "dist-packages")
# Tracing so many lines takes about half a second, and by then a hot loop has shown itself.
_MOST_SPANS = 200_000
# A statement of several lines comes back to its first, but hardly this often.
_HITS_IN_A_LOOP = 4

Line = tuple[CodeType, int]


class _Owner(IntEnum):
    """Whose code a file is. Time goes to the innermost line of the highest owner on the stack."""

    MACHINERY = 0
    LIBRARY = 1
    USER = 2


class _Level(NamedTuple):
    frame: FrameType | None
    owner: _Owner
    line: Line | None
    layer: str | None


class LineSpan(NamedTuple):
    """A stretch of time on one line, by `time.time_ns`. It is a `hit` if the line begins there."""

    start: int
    end: int
    line: Line | None
    layer: str | None
    hit: bool


class LineTracer:
    """Records the `spans` of one stretch of code in this thread."""

    def __init__(self, adapter: Adapter | None) -> None:
        self.spans: list[LineSpan] = []
        self._naming = adapter if adapter and supports(adapter, SupportsLayerNames) else None
        self._framework = (adapter.name, *adapter.other_packages) if adapter else ()
        self._layers: dict[int, str] = {}
        self._stack = [_Level(None, _Owner.MACHINERY, None, None)]
        self._entries: Counter[CodeType] = Counter()
        self._hits: Counter[Line] = Counter()
        self._since = 0
        self._is_hit = False

    @contextmanager
    def tracing(self) -> Iterator[None]:
        before = sys.gettrace()
        self._since = time_ns()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
            del self._stack[1:]

    def index_at(self, moment: int | None) -> int | None:
        """Which of the spans holds that moment."""
        if moment is None:
            return None
        index = bisect_right(self.spans, moment, key=lambda span: span.start) - 1
        return index if index >= 0 and moment <= self.spans[-1].end else None

    def place(self, line: Line) -> CodePlace:
        code, number = line
        return CodePlace(
            file=_as_shown(code.co_filename),
            line=number,
            function=_function_name(code),
            text=linecache.getline(code.co_filename, number).strip(),
            in_loop=self._hits[line] >= _HITS_IN_A_LOOP * self._entries[code],
        )

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        now = time_ns()
        code = frame.f_code
        outer = self._stack[-1]
        owner = _owner(code.co_filename, self._framework)
        has_lines = owner >= max(outer.owner, _Owner.LIBRARY)
        layer = self._layer_of(frame)
        if not (has_lines or layer):
            return None
        self._end_span(now)
        frame.f_trace_lines = has_lines
        line = (code, frame.f_lineno) if has_lines else outer.line
        self._stack.append(_Level(frame, max(owner, outer.owner), line, layer or outer.layer))
        self._entries[code] += 1
        self._since = time_ns()
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> Any:
        now = time_ns()
        level = self._stack[-1]
        if level.frame is not frame or event == "exception":
            return self._on_event
        self._end_span(now)
        if event == "return":
            self._stack.pop()
        else:
            line = frame.f_code, frame.f_lineno
            self._stack[-1] = _Level(frame, level.owner, line, level.layer)
            self._hits[line] += 1
            self._is_hit = True
        self._since = time_ns()
        return self._on_event

    def _end_span(self, now: int) -> None:
        level = self._stack[-1]
        self.spans.append(LineSpan(self._since, now, level.line, level.layer, self._is_hit))
        self._is_hit = False
        if len(self.spans) >= _MOST_SPANS:
            sys.settrace(None)

    def _layer_of(self, frame: FrameType) -> str | None:
        """The layer whose method the frame runs. The first model to hold a layer names it."""
        code = frame.f_code
        if self._naming is None or not code.co_argcount or code.co_varnames[0] != "self":
            return None
        if code.co_name.startswith("__") and code.co_name != "__call__":
            return None
        value = frame.f_locals.get("self")
        if id(value) not in self._layers and (names := self._naming.layer_names(value)):
            self._layers = {**names, **self._layers}
        return self._layers.get(id(value))


def _function_name(code: CodeType) -> str:
    """A comprehension or a lambda goes by the function that it stands in."""
    nested = getattr(code, "co_qualname", code.co_name).split(".<locals>.")
    return next((name for name in reversed(nested) if not name.startswith("<")), code.co_name)


@cache
def _owner(file: str, framework: tuple[str, ...]) -> _Owner:
    path = Path(file)
    if file.startswith("<") or path.is_relative_to(_PACKAGE):
        return _Owner.MACHINERY
    if (shown := _as_shown(file)) != file:
        is_machinery = Path(shown).parts[0] in (*framework, "pytest_benchmark")
        return _Owner.MACHINERY if is_machinery else _Owner.LIBRARY
    return _Owner.MACHINERY if path.is_relative_to(sysconfig.get_path("stdlib")) else _Owner.USER


@cache
def _as_shown(file: str) -> str:
    """An installed file goes by its package, which is the same in two environments."""
    parts = Path(file).parts
    for index in reversed(range(len(parts))):
        if parts[index] in _INSTALLED:
            return str(Path(*parts[index + 1 :]))
    return file
