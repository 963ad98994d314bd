"""`torch.cuda` for the simulated card."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.simulated_gpu import card
from tests.simulated_gpu.card import CARD

_NAME = "Simulated GPU"


class CUDAGraph:
    """A replay takes the time of the captured kernels, and does not compute again."""

    def capture_begin(self):
        CARD.captured, CARD.capture_is_broken = [], False

    def capture_end(self):
        self._seconds, CARD.captured = sum(CARD.captured), None
        if CARD.capture_is_broken:
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )

    def replay(self):
        CARD.occupy(self._seconds)


class graph:
    """Like torch's own, it stays on its stream if the capture fails."""

    def __init__(self, cuda_graph):
        self._graph = cuda_graph
        self._on_own_stream = stream(card.Stream())

    def __enter__(self):
        synchronize()
        self._on_own_stream.__enter__()
        self._graph.capture_begin()

    def __exit__(self, *error):
        self._graph.capture_end()
        self._on_own_stream.__exit__(None, None, None)


class stream:
    def __init__(self, chosen):
        self._chosen = chosen

    def __enter__(self):
        self._before = CARD.current
        torch.cuda.set_stream(self._chosen)

    def __exit__(self, *error):
        torch.cuda.set_stream(self._before)


def set_stream(chosen):
    CARD.current = chosen


def synchronize(device=None):
    CARD.wait_for([CARD.default, CARD.current, *CARD.used_streams])


def empty_cache():
    CARD.require_context()
    CARD.reserved = CARD.allocated


def reset_peak_memory_stats(device=None):
    CARD.peak = CARD.allocated


def _rng_state(device=None):
    """Operators draw from the CPU's generator."""
    return torch.get_rng_state()


def _set_rng_state(state, device=None):
    CARD.require_context()


FUNCTIONS = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "_is_in_bad_fork": lambda: False,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "device": lambda device: nullcontext(),
    "get_device_name": lambda device=None: _NAME,
    "get_device_capability": lambda device=None: (8, 0),
    # torch's compiler would try Triton on any newer card.
    "get_device_properties": lambda device=None: SimpleNamespace(
        name=_NAME, major=6, L2_cache_size=card.L2_BYTES, total_memory=CARD.capacity
    ),
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    "manual_seed": lambda seed: None,
    "manual_seed_all": lambda seed: None,
    "get_rng_state": _rng_state,
    "set_rng_state": _set_rng_state,
    "Event": card.Event,
    "Stream": card.Stream,
    "stream": stream,
    "set_stream": set_stream,
    "current_stream": lambda device=None: CARD.current,
    "synchronize": synchronize,
    "_sleep": lambda cycles: CARD.occupy(cycles / card.CYCLES_PER_SECOND),
    "CUDAGraph": CUDAGraph,
    "graph": graph,
    "is_current_stream_capturing": lambda: CARD.captured is not None,
    "empty_cache": empty_cache,
    "memory_allocated": lambda device=None: CARD.allocated,
    "memory_reserved": lambda device=None: CARD.reserved,
    "max_memory_allocated": lambda device=None: CARD.peak,
    "reset_peak_memory_stats": reset_peak_memory_stats,
}
