"""Finds a container of tensors that grows with every call, and whose old entries calls read.

That is what makes each call slower than the last, unlike a leak, a log or a window of fixed size.
No time is compared. An old entry is taken away for one call, and code that needs it raises.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

# A window grows too until it is full. This is twice the 4,096 steps of a long attention window.
_MOST_ENTRIES = 8192
# As much as the search for leaks lets a leak keep.
_MOST_BYTES = 256_000_000
# Enough to fill a window of a few thousand small entries that each call joins, at 1 ms a call.
_MOST_SECONDS = 5.0
# Finding the containers again costs about as much as this many small calls.
_CALLS_PER_ROUND = 64
# Where the entries that are taken away lie among those that were added. They are past any first
# few that a window pins, and before its recent ones. A call that samples may meet one, not three.
_PLACES = (1 / 8, 2 / 8, 3 / 8)


@dataclass(frozen=True)
class GrowingContainer:
    """A container that began with `start` entries. Its newest has `entry_bytes` of tensors."""

    entries: list[Any] | deque[Any] | dict[Any, Any]
    start: int
    entry_bytes: int

    @property
    def added(self) -> int:
        return len(self.entries) - self.start


def read_and_growing(
    find: Callable[[], Mapping[str, GrowingContainer]],
    call: Callable[[], object],
    clock: Callable[[], float] = time.perf_counter,
) -> list[str]:
    """The names of the containers that keep growing, if a call reads their old entries.

    `find` gives the containers as they are now, since a call may replace one with a copy.
    """
    names = list(_still_growing(find, call, clock))
    if names and all(_raises_without_entry(find, names, place, call) for place in _PLACES):
        return names
    return []


def _still_growing(
    find: Callable[[], Mapping[str, GrowingContainer]],
    call: Callable[[], object],
    clock: Callable[[], float],
) -> dict[str, GrowingContainer]:
    """The containers that go on growing for longer than a window would.

    This is asked first, because a call that raises halfway may leave a window in disorder.
    """
    growing = {name: one for name, one in find().items() if one.added > 0}
    if not growing:
        return {}
    affordable = _MOST_BYTES // sum(one.entry_bytes for one in growing.values())
    added = min(one.added for one in growing.values())
    calls_left = max(min(_MOST_ENTRIES, affordable) - added, 1)
    deadline = clock() + _MOST_SECONDS
    while growing and calls_left:
        before = {name: one.added for name, one in growing.items()}
        for _ in range(min(calls_left, _CALLS_PER_ROUND)):
            call()
            calls_left -= 1
            if clock() > deadline:
                calls_left = 0
                break
        growing = {
            name: one for name, one in find().items() if name in before and one.added > before[name]
        }
    return growing


def _raises_without_entry(
    find: Callable[[], Mapping[str, GrowingContainer]],
    names: list[str],
    place: float,
    call: Callable[[], object],
) -> bool:
    """Whether a call raises when the entry at `place` is an object that is of no use."""
    gaps: dict[str, tuple[object, Any]] = {}
    found = find()
    for name, one in found.items():
        if name in names and one.added > 0:
            key = one.start + int(place * one.added)
            if isinstance(one.entries, dict):
                key = list(one.entries)[key]
            gap = object()
            gaps[name] = gap, one.entries[key]
            one.entries[key] = gap
    try:
        call()
    except Exception:
        return True
    finally:
        for name, one in (*found.items(), *find().items()):
            if name in gaps:
                _put_back(one, *gaps[name])
    return False


def _put_back(container: GrowingContainer, gap: object, entry: Any) -> None:
    """The call may have moved the gap, by adding an entry in front of it."""
    entries = container.entries
    pairs = entries.items() if isinstance(entries, dict) else enumerate(entries)
    for key in [key for key, value in pairs if value is gap]:
        entries[key] = entry
