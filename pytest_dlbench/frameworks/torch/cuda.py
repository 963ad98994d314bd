"""Time and memory on a CUDA device."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from pytest_dlbench.frameworks.torch.tensors import native_device

# Recording two events and waking from a synchronisation take the host tens of microseconds.
_HOST_OVERHEAD = 100e-6


class EventTimer:
    name = "CUDA events"

    def __init__(self, device: str) -> None:
        self._device = native_device(device)
        event: Any = torch.cuda.Event
        self._start, self._end = event(enable_timing=True), event(enable_timing=True)

    def __call__(self, run: Callable[[], object]) -> float:
        torch.cuda.synchronize(self._device)
        began = perf_counter()
        self._start.record()
        run()
        self._end.record()
        torch.cuda.synchronize(self._device)
        wall = perf_counter() - began
        events: float = self._start.elapsed_time(self._end) / 1000
        # Events see one stream. If the device stayed busy past them, work ran on another.
        return wall if wall - events > _HOST_OVERHEAD else events


def peak_memory(device: str, run: Callable[[], object]) -> int:
    native = native_device(device)
    torch.cuda.synchronize(native)
    torch.cuda.reset_peak_memory_stats(native)
    before = torch.cuda.memory_allocated(native)
    run()
    torch.cuda.synchronize(native)
    return torch.cuda.max_memory_allocated(native) - before
