"""What is found out in a process of its own, which a broken framework may crash or hang."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from pytest_dlbench import frameworks
from pytest_dlbench.adapter import Adapter
from pytest_dlbench.devices.cpu import cpu_name
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.results.records import from_json, to_json
from pytest_dlbench.settings import FORMATS, Cell
from pytest_dlbench.workers.processes import describe_exit

T = TypeVar("T")

_TIME_LIMIT = 300


class ProbeFailed(Exception):
    """A probe's process crashed or hung, or its framework is installed and does not work."""


@dataclass(frozen=True)
class DeviceProbe:
    """A device, as one framework sees it.

    Attributes:
        matmul_rates: FLOPs a second, by precision.
        bandwidth: Bytes a second. None if its ceilings were not measured.
    """

    name: str
    matmul_rates: dict[str, float] = field(default_factory=dict)
    bandwidth: float | None = None


@dataclass(frozen=True)
class FrameworkProbe:
    """What came of loading a framework. `error` is why it is installed and does not load."""

    versions: dict[str, str] = field(default_factory=dict)
    devices: dict[str, DeviceProbe] = field(default_factory=dict)
    installed: bool = True
    error: str | None = None


@dataclass(frozen=True)
class NoiseProbe:
    """One workload, timed against itself in turns.

    Attributes:
        ratio: One side's time over the other's, which would be 1 with no noise.
        seconds: Its median time.
        waited: The share of samples that waited for a core. It is 0 where that is not known.
    """

    ratio: float
    seconds: float
    waited: float


def probe_framework(name: str, measured: Sequence[str]) -> FrameworkProbe:
    """`measured` are the devices whose ceilings are known already. Raises `ProbeFailed`."""
    found = _in_new_process(FrameworkProbe, "framework", name, *measured)
    if found.error:
        raise ProbeFailed(found.error)
    return found


def probe_noise() -> NoiseProbe:
    """Raises `ProbeFailed`."""
    return _in_new_process(NoiseProbe, "noise")


def _in_new_process(kind: type[T], *arguments: str) -> T:
    command = [sys.executable, "-m", __name__, *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIME_LIMIT
        )
    except subprocess.TimeoutExpired:
        raise ProbeFailed(f"it did not answer in {_TIME_LIMIT} s") from None
    if done.returncode:
        last_line = "".join(done.stderr.strip().splitlines()[-1:])
        raise ProbeFailed(f"its process {describe_exit(done.returncode)}. {last_line}".strip())
    return from_json(kind, json.loads(done.stdout.splitlines()[-1]))


def _framework(name: str, measured: Sequence[str]) -> FrameworkProbe:
    from pytest_dlbench.timing import pin_allocator

    try:
        adapter = frameworks.load(name)
    except NotInstalled:
        return FrameworkProbe(installed=False)
    except DlbenchError as error:
        return FrameworkProbe(error=str(error))
    pin_allocator()
    devices = {
        device: _device(name, adapter, device, () if device in measured else FORMATS)
        for device in adapter.devices()
    }
    return FrameworkProbe(adapter.versions(), devices)


def _device(
    framework: str, adapter: Adapter, device: str, precisions: Sequence[str]
) -> DeviceProbe:
    from pytest_dlbench.benchmark import roofline

    rates = {}
    bandwidth = None
    for precision in precisions:
        if not adapter.lacks(device, precision):
            with adapter.configured(Cell(framework, device, precision, "forward"), None):
                threads = adapter.threads()
                rates[precision] = roofline.matmul_rate(adapter, device, precision, threads)
                bandwidth = roofline.bandwidth(adapter, device, threads)
    return DeviceProbe(adapter.device_name(device) or cpu_name(), rates, bandwidth)


def _noise() -> NoiseProbe:
    import numpy as np
    from threadpoolctl import threadpool_limits

    from pytest_dlbench.timing import TOLERATED_WAIT, new_wait_meter
    from pytest_dlbench.workers.scheduler import ratio_in_process

    matrix = np.ones((192, 192), np.float32)
    large = np.ones(2**20, np.float32)
    meter = new_wait_meter()
    samples: list[tuple[float, float]] = []

    def sample() -> tuple[float, float]:
        if meter:
            meter.waited()
        start = time.perf_counter()
        for _ in range(4):
            np.matmul(matrix, matrix)
            np.multiply(large, 1, out=large)
        seconds = time.perf_counter() - start
        samples.append((seconds, meter.waited() / seconds if meter else 0.0))
        return samples[-1]

    def turn() -> list[tuple[float, float]]:
        sample()  # A gate drops the first sample of a turn too.
        return [sample() for _ in range(5)]

    with threadpool_limits(1):
        ratio = ratio_in_process(turn, turn)
    return NoiseProbe(
        ratio=ratio,
        seconds=statistics.median(seconds for seconds, _ in samples),
        waited=statistics.fmean(wait > TOLERATED_WAIT for _, wait in samples),
    )


if __name__ == "__main__":
    answer = _noise() if sys.argv[1] == "noise" else _framework(sys.argv[2], sys.argv[3:])
    # A framework may have printed something that does not end its line.
    print(f"\n{json.dumps(to_json(answer))}", flush=True)
    os._exit(0)  # Unloading a framework takes seconds.
