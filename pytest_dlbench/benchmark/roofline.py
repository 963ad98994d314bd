"""What a device can do at best, as measured, and a result's share of that."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from pytest_dlbench.adapter import Adapter, Array
from pytest_dlbench.results.records import Roofline, Timing
from pytest_dlbench.settings import Cell

# The bytes that a pass touches: within each level of cache, and beyond them all.
_ON_CPU, _ON_GPU = (2**14, 2**17, 2**22, 3 * 2**26), (2**24, 3 * 2**28)
_ENOUGH_SECONDS, _TRIES, _LARGEST_SIDE = 0.01, 6, 8192
# Winograd's convolution needs up to four times fewer products than are counted. Reading alone is
# faster than a pass that writes too, and a measured ceiling is below the true one.
_BEYOND_FLOPS, _BEYOND_BYTES = 4.0, 3.0


def _best(adapter: Adapter, device: str, call: Callable[[], object], calls: int = 1) -> float:
    timer = adapter.timer(device)
    with adapter.no_gradients():
        return min(timer(lambda: [call() for _ in range(calls)][-1]) for _ in range(_TRIES)) / calls


@cache
def matmul_rate(adapter: Adapter, device: str, precision: str, threads: int) -> float:
    """FLOPs a second. The adapter has to be configured for that precision and those threads."""
    dtype, side, best = {"tf32": "fp32", "autocast": "bf16"}.get(precision, precision), 128, 0.0
    while True:
        # Cards draw less power on zeros, and so run faster than on real data.
        a = adapter.tensor(
            np.random.default_rng(0).random((side, side), np.float32) - 0.5, dtype, device
        )
        seconds = _best(adapter, device, lambda: a @ a)  # noqa: B023
        best = max(best, 2 * side**3 / seconds)
        if seconds > _ENOUGH_SECONDS or side >= _LARGEST_SIDE:
            return best
        side *= 2


@cache
def _host_bandwidth(size: int, threads: int) -> float:
    """Each core has caches of its own, and all share the last one and the memory."""
    workers = 1 if size < 2**20 else threads
    calls = max(2**24 // size, 1)
    parts = [np.ones((3, size // 12 // workers), np.float32) for _ in range(workers)]

    def add(part: Array) -> None:
        a, b, out = part
        for _ in range(calls):
            np.add(a, b, out)

    best = 0.0
    with ThreadPoolExecutor(workers) as pool:
        for _ in range(_TRIES):
            start = time.perf_counter()
            list(pool.map(add, parts))
            best = max(best, calls * size / (time.perf_counter() - start))
    return best * threads / workers


@cache
def _card_bandwidth(adapter: Adapter, device: str, size: int) -> float:
    a, b = (adapter.tensor(np.ones(size // 12, np.float32), "fp32", device) for _ in range(2))
    return size / _best(adapter, device, lambda: a + b, calls=8)


def bandwidth(adapter: Adapter, device: str, threads: int, touched: float = float("inf")) -> float:
    """Bytes a second, for work that touches so many and may find them in a cache."""
    sizes = _ON_CPU if device == "cpu" else _ON_GPU
    smallest = max((size for size in sizes if size <= touched), default=sizes[0])
    return max(
        _host_bandwidth(size, threads)
        if device == "cpu"
        else _card_bandwidth(adapter, device, size)
        for size in sizes
        if size >= smallest
    )


def roofline(adapter: Adapter, cell: Cell, timing: Timing, cold: bool) -> Roofline | None:
    """None if its work is not known."""
    flops, moved, threads = (
        timing.flops_per_second,
        timing.bytes_per_second,
        timing.conditions.threads,
    )
    peak = stream = None
    if flops:
        # A narrow format that the device lacks is often computed in fp32.
        formats = {cell.precision, "fp32"} if cell.precision != "tf32" else {"tf32"}
        peak = max(matmul_rate(adapter, cell.device, name, threads) for name in formats)
    if moved:
        touched = float("inf") if cold else moved * timing.median.value
        stream = bandwidth(adapter, cell.device, threads, touched)
    return share(flops, peak, moved, stream)


def share(
    flops: float | None, peak: float | None, moved: float | None, stream: float | None
) -> Roofline | None:
    of_compute, of_memory = (a / b if a and b else 0.0 for a, b in ((flops, peak), (moved, stream)))
    if not (of_compute or of_memory):
        return None
    return Roofline(
        flops_ceiling=peak,
        bandwidth_ceiling=stream,
        share=max(of_compute, of_memory),
        bound="compute" if of_compute > of_memory else "memory",
        impossible=of_compute > _BEYOND_FLOPS or of_memory > _BEYOND_BYTES,
    )
