"""Host memory: how much a call adds, and how much there is to be had."""

import threading
from collections.abc import Callable

import psutil

from pytest_dlbench.host_memory import trim_heap
from pytest_dlbench.timing import allocator


def memory_growth(run: Callable[[], object]) -> int:
    """The most that resident memory rose while `run` ran.

    A pinned allocator keeps its peak resident, so the last reading has it. The watcher is for
    memory that is handed back at once, as other allocators do with large blocks.
    """
    process = psutil.Process()
    done = threading.Event()
    readings = []

    def watch() -> None:
        while not done.wait(0.0005):
            readings.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    trim_heap()
    watcher.start()
    before = process.memory_info().rss
    try:
        held = run()
        readings.append(process.memory_info().rss)
        del held
    finally:
        done.set()
        watcher.join()
    return max(0, int(max(readings) - before))


def memory_in_use() -> tuple[int, int]:
    """The bytes in use by the allocator's count, and resident. A leak shows in at least one.

    The first is exact, but leaves out what Python and others map for themselves. Resident
    memory has that, but not pages that were never written.
    """
    trim_heap()
    return allocator.allocated() or 0, int(psutil.Process().memory_info().rss)


def memory_growth_since(before: tuple[int, int]) -> int:
    """`before` is what `memory_in_use` gave."""
    return max(now - then for now, then in zip(memory_in_use(), before, strict=True))


def memory_kept(run: Callable[[], object]) -> int:
    """The bytes that are still in use after `run`."""
    before = memory_in_use()
    run()
    return memory_growth_since(before)
