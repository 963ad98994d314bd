"""A copy between the host and a device, or between two devices."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import SupportsTransfers, require
from pytest_dlbench.benchmark import process_state, stopwatch
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.checks import values
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.explanation import failed
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.errors import CannotRun, DlbenchError, unknown
from pytest_dlbench.results.records import Check, Identity, Result
from pytest_dlbench.timing import Workload

DIRECTIONS = ("host_to_device", "device_to_host", "peer_to_peer")


def run(benchmark: Benchmark, direction: str, size: int) -> Result:
    """A peer is the next GPU. On the CPU, the host copies to itself."""
    adapter, cell = benchmark.adapter, benchmark.cell
    if direction not in DIRECTIONS:
        raise unknown("direction", direction, DIRECTIONS)
    if type(size) is not int or size < 1 or cell.phase != "forward":
        raise DlbenchError('dlbench.transfer takes a number of bytes, and phases="forward".')
    adapter = require(adapter, SupportsTransfers)
    ends = ("cpu", cell.device) if direction == "host_to_device" else (cell.device, "cpu")
    if direction == "peer_to_peer":
        if cell.device == "cpu" or len(gpus := adapter.devices()[1:]) < 2:
            raise CannotRun("a copy between peers needs two GPUs")
        ends = cell.device, gpus[(gpus.index(cell.device) + 1) % len(gpus)]
    benchmark.prepare(None)
    with process_state.process(adapter, cell, benchmark.settings.threads):
        source, target, copy = adapter.copier(size, *ends)
        timer = adapter.timer(cell.device)

        def verify(seed: int, when: str) -> float:
            sent = values.generator(seed, "bytes").integers(256, size=size, dtype=np.uint8)
            adapter.refill(source, sent)
            seconds = timer(copy)
            if wrong := np.count_nonzero(adapter.to_numpy(target) != sent):
                fault = Fault("the copy is wrong", f"{wrong:,} of {size:,} bytes differ")
                raise failed(fault, Example({}, seed), cell.precision, benchmark.seed, when)
            return seconds

        @contextmanager
        def copies(calls: int) -> Iterator[Callable[[], object]]:
            yield lambda: [copy() for _ in range(calls)]

        start, first_call = time.perf_counter(), verify(benchmark.seed, direction)
        check = Check.of_values(
            "the bytes that were sent", benchmark.seed, 1, time.perf_counter() - start
        )
        words = cell.framework, cell.device, cell.precision, cell.phase
        identity = Identity(
            *words, {ends[0]: f"uint8[{size}]"}, {ends[1]: f"uint8[{size}]"}, benchmark.size
        )
        result = Result(identity, benchmark.versions, check, None)
        if not benchmark.timed:
            return result
        timed = [stopwatch.Plain(Workload(copies))]
        timing = benchmark.stopwatch.take(timed, first_call, {"bytes": size})
        verify(benchmark.seed + 1, "after timing")
        return replace(result, timing=timing)
