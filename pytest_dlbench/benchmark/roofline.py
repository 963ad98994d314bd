"""What a device can do at best, as measured, and a result's share of that."""

import operator
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from pytest_dlbench.adapter import Adapter, Array
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subject import Work
from pytest_dlbench.results.records import Roofline, Timing

# The bytes that a pass touches: within each level of cache, and beyond them all.
_SIZES_ON_CPU = (2**14, 2**17, 2**22, 3 * 2**26)
_SIZES_ON_GPU = (2**24, 3 * 2**28)
# A pass adds two arrays of fp32 into a third.
_BYTES_PER_SUM = 12
_TRIES = 6
# Matrices double in size until a product takes this long, or they have the largest side.
_FIRST_SIDE = 128
_LARGEST_SIDE = 8192
_ENOUGH_SECONDS = 0.01
# A share above these cannot be true. Winograd's convolution needs up to four times fewer products
# than are counted. Reading alone is faster than a pass that writes too, and a measured ceiling is
# below the true one.
_MOST_OF_COMPUTE = 4.0
_MOST_OF_MEMORY = 3.0


def _fastest(adapter: Adapter, device: str, call: Callable[[], object], calls: int = 1) -> float:
    timer = adapter.timer(device)
    with adapter.no_gradients():
        return min(timer(lambda: [call() for _ in range(calls)][-1]) for _ in range(_TRIES)) / calls


@cache
def matmul_rate(adapter: Adapter, device: str, precision: str, threads: int) -> float:
    """FLOPs a second. The adapter has to be configured for that precision and those threads."""
    dtype = {"tf32": "fp32", "autocast": "bf16"}.get(precision, precision)
    side = _FIRST_SIDE
    best = 0.0
    while True:
        # Cards draw less power on zeros, and so run faster than on real data.
        a = adapter.tensor(
            np.random.default_rng(0).random((side, side), np.float32) - 0.5, dtype, device
        )
        seconds = _fastest(adapter, device, partial(operator.matmul, a, a))
        best = max(best, 2 * side**3 / seconds)
        if seconds > _ENOUGH_SECONDS or side >= _LARGEST_SIDE:
            return best
        side *= 2


@cache
def _host_bandwidth(size: int, threads: int) -> float:
    """Each core has caches of its own, and all share the last one and the memory."""
    workers = 1 if size < 2**20 else threads
    calls = max(2**24 // size, 1)
    parts = [np.ones((3, size // _BYTES_PER_SUM // workers), np.float32) for _ in range(workers)]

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
    a, b = (
        adapter.tensor(np.ones(size // _BYTES_PER_SUM, np.float32), "fp32", device)
        for _ in range(2)
    )
    return size / _fastest(adapter, device, lambda: a + b, calls=8)


def bandwidth(adapter: Adapter, device: str, threads: int, touched: float = float("inf")) -> float:
    """Bytes a second, for work that touches so many and may find them in a cache."""
    sizes = _SIZES_ON_CPU if device == "cpu" else _SIZES_ON_GPU
    smallest = max((size for size in sizes if size <= touched), default=sizes[0])
    larger = [size for size in sizes if size >= smallest]
    if device == "cpu":
        return max(_host_bandwidth(size, threads) for size in larger)
    return max(_card_bandwidth(adapter, device, size) for size in larger)


def roofline_of(
    settings: BenchmarkSettings, timing: Timing, work: Work, cache: str | None
) -> Roofline | str:
    """A result's share of its device's ceilings, or why it has none."""
    if work.on_one_device is None:
        return "it is bound by a link, which has no measured ceiling"
    if work.in_8_bits and work.flops:
        return "products in 8 bits have no measured ceiling"
    adapter = settings.adapter
    cell = settings.cell
    threads = timing.conditions.threads
    flop_rate = (timing.flops_per_second or 0.0) * work.on_one_device
    byte_rate = (timing.bytes_per_second or 0.0) * work.on_one_device
    flops_ceiling = None
    bandwidth_ceiling = None
    if flop_rate:
        # A narrow format that the device lacks is often computed in fp32.
        formats = {"tf32"} if cell.precision == "tf32" else {cell.precision, "fp32"}
        flops_ceiling = max(matmul_rate(adapter, cell.device, name, threads) for name in formats)
    if byte_rate:
        touched = float("inf") if cache == "cold" else byte_rate * timing.median.value
        bandwidth_ceiling = bandwidth(adapter, cell.device, threads, touched)
    found = share(flop_rate, flops_ceiling, byte_rate, bandwidth_ceiling)
    return found or "neither its FLOPs nor its bytes are known"


def share(
    flop_rate: float | None,
    flops_ceiling: float | None,
    byte_rate: float | None,
    bandwidth_ceiling: float | None,
) -> Roofline | None:
    of_compute = flop_rate / flops_ceiling if flop_rate and flops_ceiling else 0.0
    of_memory = byte_rate / bandwidth_ceiling if byte_rate and bandwidth_ceiling else 0.0
    if not (of_compute or of_memory):
        return None
    return Roofline(
        flops_ceiling=flops_ceiling,
        bandwidth_ceiling=bandwidth_ceiling,
        share=max(of_compute, of_memory),
        bound="compute" if of_compute > of_memory else "memory",
        impossible=of_compute > _MOST_OF_COMPUTE or of_memory > _MOST_OF_MEMORY,
    )
