"""What is found out in a process of its own, which a broken framework may crash or hang."""

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.settings import FORMATS, Cell
from pytest_dlbench.workers.processes import describe_exit

_TIME_LIMIT = 300


def apart(name: str, *arguments: str) -> dict[str, Any]:
    """What that function of this module returns, or under "broken" why it did not."""
    command = [sys.executable, "-m", __name__, name, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        return {"broken": f"it did not answer in {_TIME_LIMIT} s"}
    if done.returncode:
        last = "".join(done.stderr.strip().splitlines()[-1:])
        return {"broken": f"its process {describe_exit(done.returncode)}. {last}".strip()}
    found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return found


def framework(name: str, measured: str) -> dict[str, Any]:
    """`measured` lists the devices whose ceilings are known already."""
    from pytest_dlbench.benchmark import roofline
    from pytest_dlbench.devices.cpu import cpu_name
    from pytest_dlbench.timing import pin_allocator

    try:
        adapter = frameworks.load(name)
    except DlbenchError as error:
        return {"absent" if isinstance(error, NotInstalled) else "broken": str(error)}
    devices: dict[str, Any] = {}
    pin_allocator()
    for device in adapter.devices():
        own = devices[device] = {"name": adapter.device_name(device) or cpu_name()}
        for precision in () if device in measured.split() else FORMATS:
            if not adapter.lacks(device, precision):
                with adapter.configured(Cell(name, device, precision, "forward"), None):
                    threads = adapter.threads()
                    own[precision] = roofline.matmul_rate(adapter, device, precision, threads)
                    own["bandwidth"] = roofline.bandwidth(adapter, device, threads)
    return {"versions": adapter.versions(), "devices": devices}


def noise() -> dict[str, Any]:
    """One workload against itself in turns, its time, and how often it waited for a core."""
    import numpy as np
    from threadpoolctl import threadpool_limits

    from pytest_dlbench.timing import TOLERATED_WAIT, new_wait_meter
    from pytest_dlbench.workers.scheduler import ratio_in_process

    matrix, large = np.ones((192, 192), np.float32), np.ones(2**20, np.float32)
    watch, taken = new_wait_meter(), list[tuple[float, float]]()

    def sample() -> tuple[float, float]:
        if watch:
            watch.waited()
        start = time.perf_counter()
        for _ in range(4):
            matrix @ matrix, np.multiply(large, 1, large)
        seconds = time.perf_counter() - start
        taken.append((seconds, watch.waited() / seconds if watch else 0.0))
        return taken[-1]

    def turn() -> list[tuple[float, float]]:
        return [sample() for _ in range(6)][1:]

    with threadpool_limits(1):
        ratio = ratio_in_process(turn, turn)
    waited = statistics.fmean(wait > TOLERATED_WAIT for _, wait in taken)
    return {
        "ratio": ratio,
        "seconds": statistics.median(s for s, _ in taken),
        "waited": waited if watch else None,
    }


if __name__ == "__main__":
    answer = noise() if sys.argv[1] == "noise" else framework(*sys.argv[2:])
    print(f"\n{json.dumps(answer)}", flush=True)
    os._exit(0)  # Unloading a framework takes seconds.
