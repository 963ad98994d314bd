"""Counts and times the collectives of a hook that knows nothing of it."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from pytest_dlbench.communication import Communicator, ExchangeReading, all_but_own
from pytest_dlbench.frameworks.torch.distributed.hooks import BoundHook

# Which argument of a process group's method is sent, and how many times a rank sends it on average.
_METHODS: dict[str, tuple[int, Callable[[int], float]]] = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), (0, lambda n: 2 * (n - 1) / n)),
    **dict.fromkeys(("allgather", "all_gather_single", "_allgather_base"), (1, lambda n: n - 1)),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_single"), (1, all_but_own)),
    **dict.fromkeys(("_reduce_scatter_base", "gather"), (1, all_but_own)),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), (1, all_but_own)),
    **dict.fromkeys(("broadcast", "reduce"), (0, all_but_own)),
    "send": (0, lambda n: 1),
}


def _bytes(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return sum(map(_bytes, value))


class HookMeter:
    """Measures a DDP hook's exchange, while `readings` is set.

    Encoding is all that comes before the hook's last collective, and decoding what follows it.
    """

    def __init__(self, link: Communicator) -> None:
        self._link = link
        self.readings: list[ExchangeReading] | None = None
        self.timed = False
        self._since = 0.0

    def next_step(self) -> None:
        if self.readings is not None:
            self.readings.append(ExchangeReading())

    def around(self, hook: BoundHook) -> Callable[[Any, Any], Any]:
        def metered(state: Any, bucket: Any) -> Any:
            if not self.readings:
                future = hook(bucket)
                # gloo runs callbacks in its own threads, where two buckets' collectives can cross.
                if self._link.name == "gloo":
                    future.wait()
                return future
            reading = self.readings[-1]
            if self.timed:
                self._link.barrier()  # Or waiting for a slower backward pass would count.
            self._lap()
            with self._counting(reading):
                future = hook(bucket)
                future.wait()
            reading.decode += self._lap()
            return future

        metered.__annotations__ = {}  # DDP refuses any but its own.
        return metered

    def _lap(self) -> float:
        """The seconds since the last lap."""
        if self.timed and self._link.name == "nccl":
            torch.cuda.synchronize()
        before, self._since = self._since, time.perf_counter()
        return self._since - before

    @contextmanager
    def _counting(self, reading: ExchangeReading) -> Iterator[None]:
        def counted(method: Any, index: int, times: Callable[[int], float]) -> Any:
            def call(group: Any, *args: Any, **kwargs: Any) -> Any:
                reading.collectives += 1
                payload = _bytes(args[index])
                reading.payload += payload
                reading.sent += payload * times(group.size())
                reading.encode += self._lap()
                work = method(group, *args, **kwargs)
                # A send ends only once its peer receives, which may come later in the hook.
                if self.timed and work is not None and method.__name__ != "send":
                    work.wait()
                reading.exchange += self._lap()
                return work

            return call

        with ExitStack() as stack:
            for name, (index, times) in _METHODS.items():
                if method := vars(dist.ProcessGroup).get(name):
                    stack.callback(setattr, dist.ProcessGroup, name, method)
                    setattr(dist.ProcessGroup, name, counted(method, index, times))
            yield
