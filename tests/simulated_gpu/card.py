"""The simulated card. Work is computed at once, but keeps a stream busy for some time after."""

import os
import time
from contextlib import contextmanager

import torch

CYCLES_PER_SECOND = 1e9
L2_BYTES = 2**16
_SECONDS_PER_KERNEL = 2e-6
_SECONDS_PER_EVENT = 1e-6
_BYTES_PER_SECOND = 20e9
ILLEGAL_ADDRESS = "an illegal memory access was encountered"
DEVICE_ASSERT = "device-side assert triggered"


class Stream:
    """A queue of work. `unwritten` has the writes that no other stream can see yet."""

    def __init__(self, device=None, priority=0):
        self.busy_until = 0.0
        self.unwritten = []

    def wait_event(self, event):
        self.busy_until = max(self.busy_until, event.at)
        event.stream.finish_writes()

    def wait_stream(self, other):
        self.busy_until = max(self.busy_until, other.busy_until)
        other.finish_writes()

    def synchronize(self):
        CARD.wait_for([self])

    def finish_writes(self):
        for target, values in self.unwritten:
            target.copy_(values)
        self.unwritten.clear()


class Event:
    def __init__(self, enable_timing=False):
        self.at = self.stream = None

    def record(self, stream=None):
        CARD.require_context()
        self.stream = stream or CARD.current
        self.at = max(self.stream.busy_until, time.perf_counter())
        self.stream.busy_until = self.at + _SECONDS_PER_EVENT

    def query(self):
        CARD.require_context()
        return self.at <= time.perf_counter()

    def synchronize(self):
        CARD.wait_until(self.at)
        self.stream.finish_writes()

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.at - self.at)


class Allocation:
    """Memory on the card, for as long as this object lives."""

    def __init__(self, storage):
        self._storage = storage
        self._size = 0
        CARD.allocate(storage.nbytes())
        self._size = storage.nbytes()

    def __del__(self):
        CARD.allocated -= self._size


class Card:
    """SIMULATED_GPU_BYTES sets its memory.

    Attributes:
        reserved: What the allocator holds: `allocated`, and its cache.
        captured: While a graph is being captured, the seconds of each of its kernels.
        capture_is_broken: Something has been done that a capture does not allow.
    """

    def __init__(self):
        self.capacity = int(os.environ.get("SIMULATED_GPU_BYTES", 2**33))
        self.allocated = self.peak = self.reserved = 0
        self.bytes_to_host = self.bytes_to_card = self.waits = 0
        self.used_streams = set()
        self.default = self.current = None
        self.captured = None
        self.capture_is_broken = False
        self._fault = None
        self._fault_is_known = False

    def allocate(self, size):
        if self.allocated + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.reserved = max(self.reserved, self.allocated)

    def launch(self, bytes_touched):
        self.occupy(_SECONDS_PER_KERNEL + bytes_touched / _BYTES_PER_SECOND)

    def occupy(self, seconds):
        self.require_context()
        if self.captured is not None:
            self.captured.append(seconds)
        else:
            self.used_streams.add(self.current)
            self.current.busy_until = max(self.current.busy_until, time.perf_counter()) + seconds

    def wait_for(self, streams):
        self.wait_until(max(stream.busy_until for stream in streams))
        for stream in streams:
            stream.finish_writes()
        self.used_streams -= set(streams)

    def wait_until(self, moment):
        if self.captured is not None:
            self.capture_is_broken = True
            raise _error("operation not permitted when stream is capturing")
        self.waits += 1
        self._fault_is_known = self._fault is not None
        self.require_context()
        if (left := moment - time.perf_counter()) > 1e-3:
            time.sleep(left - 5e-4)
        while time.perf_counter() < moment:
            pass

    def fault(self, cause=ILLEGAL_ADDRESS):
        """For a kernel to call. As with CUDA, its launch returns, and the next wait fails."""
        self._fault = self._fault or cause

    def require_context(self):
        if self._fault_is_known:
            raise _error(self._fault)

    @contextmanager
    def unseen_stream(self):
        """Work in here goes to a stream that torch is not told of, as a C++ extension's may."""
        before, self.current = self.current, _UNSEEN
        try:
            yield
        finally:
            self.current = before


def _error(cause):
    return torch.AcceleratorError(
        f"CUDA error: {cause}\nCUDA kernel errors might be asynchronously reported at some other "
        "API call, so the stacktrace below might be incorrect."
    )


CARD = Card()
CARD.default = CARD.current = Stream()
_UNSEEN = Stream()
