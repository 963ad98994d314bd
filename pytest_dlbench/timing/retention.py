"""How much memory a call keeps for good."""

import gc
import time
from collections.abc import Callable

# Given a function that makes calls, the bytes that are still held after it. None if unknown.
Gauge = Callable[[Callable[[], None]], int | None]

# Reading the memory takes some too, and resident memory moves by a few pages.
_RESOLUTION = 16_384
# A cache or a pool stops growing, and a leak does not. Growth counts once it has gone on for
# more calls than the usual cache has entries, or for as long as time and memory allow.
_MOST_CALLS, _MOST_SECONDS, _MOST_BYTES = 1024, 2.0, 2**28
_LEAST_WINDOWS = 3


def retained_per_call(
    window: Callable[[], None],
    calls: int,
    gauge: Gauge,
    clock: Callable[[], float] = time.perf_counter,
) -> int | None:
    """The bytes that each call keeps, or 0 if they stop adding up. `window` makes `calls` calls."""

    def window_without_garbage() -> None:
        window()
        gc.collect()

    kept = _growth_per_window(window, calls, gauge, clock)
    if not kept:
        return kept
    # Garbage is not kept for good. A full collection is slow, so it comes last.
    gc.collect()
    for _ in range(_LEAST_WINDOWS):  # In one alone, another thread may have taken some.
        grown = _growth(window_without_garbage, gauge)
        if not grown:
            return grown
        kept = min(kept, grown)
    return kept // calls


def _growth_per_window(
    window: Callable[[], None], calls: int, gauge: Gauge, clock: Callable[[], float]
) -> int | None:
    """The mean growth in a window, or 0 as soon as one has none."""
    start = clock()
    windows = total = 0
    while True:
        grown = _growth(window, gauge)
        if not grown:
            return grown
        windows += 1
        total += grown
        if windows >= _LEAST_WINDOWS and (
            windows * calls >= _MOST_CALLS or clock() - start > _MOST_SECONDS or total > _MOST_BYTES
        ):
            return total // windows


def _growth(window: Callable[[], None], gauge: Gauge) -> int | None:
    """What `gauge` says, or 0 if that is too little to be believed."""
    grown = gauge(window)
    if grown is not None and grown < _RESOLUTION:
        return 0
    return grown
