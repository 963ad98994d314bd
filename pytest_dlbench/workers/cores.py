"""Starts a turn on the core where the other side's ended.

A process tends to stay on one core, and cores differ: in their clock, and in who shares them. That
difference would otherwise be a bias between the two sides, for as long as the pair lives.
"""

import os
import sys

import psutil

from pytest_dlbench.settings import usable_cores


def current() -> int | None:
    return psutil.Process().cpu_num() if sys.platform == "linux" else None


def move_to(core: int | None) -> None:
    """The calling thread is free to move on from there."""
    if core is not None and core in (allowed := os.sched_getaffinity(0)):
        os.sched_setaffinity(0, {core})
        os.sched_setaffinity(0, allowed)


def physical() -> int:
    """Those that this process may use."""
    return min(usable_cores(), psutil.cpu_count(logical=False) or usable_cores())
