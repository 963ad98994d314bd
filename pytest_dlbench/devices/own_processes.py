"""Tells the processes of this run from others that NVML lists on a card."""

import os
from collections.abc import Collection

import psutil

from pytest_dlbench.devices.driver import Unavailable

# In a worker, the id of the pytest process that the user started.
PARENT_VARIABLE = "DLBENCH_PARENT"


def count_others(pids: Collection[int]) -> int:
    """`pids` are NVML's. This process has to be among them, under whatever id."""
    if len(pids) <= 1:
        return 0
    if os.getpid() in pids:
        return sum(not _is_of_this_run(pid) for pid in pids)
    if PARENT_VARIABLE in os.environ:
        raise Unavailable("NVML has the host's process ids, which a container cannot match")
    return len(pids) - 1


def _is_of_this_run(pid: int) -> bool:
    first = int(os.environ.get(PARENT_VARIABLE, os.getpid()))
    try:
        return first in (pid, *(parent.pid for parent in psutil.Process(pid).parents()))
    except psutil.Error:
        return False
