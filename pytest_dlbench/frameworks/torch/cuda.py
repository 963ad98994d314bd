"""Time, memory and copies on a CUDA device."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from time import perf_counter
from typing import Any

import torch

from pytest_dlbench import retirement
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.frameworks.torch.tensors import native_device

# Recording two events and waking from a synchronisation take the host tens of microseconds.
_HOST_OVERHEAD = 100e-6
# Waiting for a device that is idle already takes a few, and far more in some virtual machines. A
# wait shows work if it takes this long, and so many times as long as an idle one.
_LEAST_BUSY_WAIT = 30e-6
_TIMES_IDLE_WAIT = 3
# This many samples look for work on unseen streams, and this many misses in a row end holding.
_PROBES = 5
# The device is held for a multiple of the host's last time to queue a sample, which varies.
_HOLD_MARGIN = 3
# A shorter hold would be lost in the host's overhead. A longer one would cost more than it hides.
_SHORTEST_HOLD = 200e-6
_LONGEST_HOLD = 0.05
# A few milliseconds of spinning, which events time to a fraction of a percent.
_TRIAL_CYCLES = 5_000_000


def wait(device: str) -> None:
    if device != "cpu" and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize(native_device(device))


def empty_cache() -> None:
    torch.cuda.empty_cache()


def _events() -> Any:
    event: Any = torch.cuda.Event
    return event(enable_timing=True), event(enable_timing=True)


def _seconds_between(start: Any, end: Any) -> float:
    return float(start.elapsed_time(end)) / 1000


class EventTimer:
    """Times a call between two CUDA events. Launch cost counts, as it does for a model."""

    name = "CUDA events"

    def __init__(self, device: str) -> None:
        self._device = native_device(device)
        self._start, self._end = _events()

    def __call__(self, run: Callable[[], object]) -> float:
        torch.cuda.synchronize(self._device)
        began = perf_counter()
        self._start.record()
        run()
        self._end.record()
        torch.cuda.synchronize(self._device)
        wall = perf_counter() - began
        events = _seconds_between(self._start, self._end)
        # Events see one stream. If the device stayed busy past them, work ran on another.
        return wall if wall - events > _HOST_OVERHEAD else events


@cache
def _cycles_per_second(device: torch.device) -> float:
    start, end = _events()
    for _ in range(2):  # The first loads the kernel.
        start.record()
        _sleep(_TRIAL_CYCLES)
        end.record()
        torch.cuda.synchronize(device)
    return _TRIAL_CYCLES / _seconds_between(start, end)


def _idle_wait(device: torch.device) -> float:
    times = []
    for _ in range(_PROBES):
        began = perf_counter()
        torch.cuda.synchronize(device)
        times.append(perf_counter() - began)
    return statistics.median(times)


def _sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)  # type: ignore[no-untyped-call]


def _eraser(device: torch.device) -> Callable[[], object]:
    """Overwrites the L2 cache, whose replacement is not strictly oldest first."""
    size = 2 * torch.cuda.get_device_properties(device).L2_cache_size
    return torch.empty(size, dtype=torch.uint8, device=device).zero_


class KernelTimer:
    """Times the device alone, by holding it in a spin until the host has queued the whole sample.

    Streams that torch is seen to switch to are held and waited for too. The first samples are not
    held, to find work on any other stream, which then leaves the wall clock as the only measure.
    """

    def __init__(self, device: str, cache: str) -> None:
        self._device = native_device(device)
        self._replays_graph = cache == "graph"
        self._erase = _eraser(self._device) if cache == "cold" else lambda: None
        self._start, self._end = _events()
        # For each probe, the seconds that the device stayed busy after the last event.
        self._tails: list[float] = []
        self._hold = _SHORTEST_HOLD
        self._misses = 0
        self._busy_wait = max(_LEAST_BUSY_WAIT, _TIMES_IDLE_WAIT * _idle_wait(self._device))
        self.hid_the_host = False

    @property
    def is_ready(self) -> bool:
        """Whether it has done probing, so that a sample may count."""
        return len(self._tails) >= _PROBES

    @property
    def _has_hidden_work(self) -> bool:
        # The second shortest, so that no single reading decides.
        return self.is_ready and sorted(self._tails)[1] > self._busy_wait

    @property
    def _holds(self) -> bool:
        """Code that waits for the device itself can never be queued ahead."""
        return self.is_ready and not self._has_hidden_work and self._misses < _PROBES

    @property
    def name(self) -> str:
        if self._has_hidden_work:
            return "wall clock, for work on an unseen stream"
        return "CUDA events, launches hidden" if self._holds else "CUDA events"

    def __call__(self, run: Callable[[], object]) -> float:
        if self._replays_graph:
            run = _captured(run)
        main = torch.cuda.current_stream(self._device)
        holds = self._holds
        cycles = int(self._hold * _cycles_per_second(self._device))
        torch.cuda.synchronize(self._device)
        self._erase()
        if holds:
            _sleep(cycles)
        else:
            torch.cuda.synchronize(self._device)
        began = perf_counter()
        self._start.record()
        with _joining_streams(main, self._start):
            run()
        self._end.record()
        queued = perf_counter() - began
        was_held = not self._start.query()
        self._end.synchronize()
        ended = perf_counter()
        torch.cuda.synchronize(self._device)
        now = perf_counter()
        if not self.is_ready:
            self._tails.append(now - ended)
        self.hid_the_host = holds and was_held
        if holds:
            self._misses = 0 if was_held else self._misses + 1
        # It halves at most, so that one quick sample does not make the next a miss.
        self._hold = min(max(_HOLD_MARGIN * queued, self._hold / 2, _SHORTEST_HOLD), _LONGEST_HOLD)
        if self._has_hidden_work:
            return now - began
        return _seconds_between(self._start, self._end)


@contextmanager
def _joining_streams(main: Any, start: Any) -> Iterator[None]:
    """Each other stream that is switched to waits for `start`, and `main` then waits for it.

    `with torch.cuda.stream(s)` calls `set_stream`.
    """
    switch = torch.cuda.set_stream
    others = set()

    def joined(stream: Any) -> None:
        if stream != main and stream not in others:
            others.add(stream)
            stream.wait_event(start)
        switch(stream)

    torch.cuda.set_stream = joined
    try:
        yield
    finally:
        torch.cuda.set_stream = switch
    for stream in others:
        main.wait_stream(stream)


def _captured(run: Callable[[], object]) -> Callable[[], object]:
    """`run` as a CUDA graph. The first replay uploads it, so that is made here."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph):
            run()
    except RuntimeError as error:
        # torch is left on the capture's stream, with its generators and its allocator set for it.
        retirement.retire()
        if retirement.lost_device_error(error) or isinstance(error, torch.OutOfMemoryError):
            raise
        cause = str(error.__context__ or error).strip().partition("\n")[0]
        raise CannotRun(f"it cannot be captured as a CUDA graph ({cause})") from None
    graph.replay()
    return graph.replay


def copier(size: int, source: str, target: str) -> tuple[Any, Any, Callable[[], object]]:
    """Two buffers of bytes, and what copies the first into the second. The host's is pinned."""
    pinned = "cpu" in (source, target) and source != target
    here, there = (
        torch.zeros(
            size, dtype=torch.uint8, device=native_device(end), pin_memory=pinned and end == "cpu"
        )
        for end in (source, target)
    )
    return here, there, lambda: there.copy_(here, non_blocking=True)


def peak_memory(device: str, run: Callable[[], object]) -> int:
    """The most bytes that `run` adds to what is allocated."""
    native = native_device(device)
    torch.cuda.synchronize(native)
    torch.cuda.reset_peak_memory_stats(native)
    before = torch.cuda.memory_allocated(native)
    run()
    torch.cuda.synchronize(native)
    return torch.cuda.max_memory_allocated(native) - before
