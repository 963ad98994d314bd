"""Wall-clock timing, for adapters that have no device clock."""

from collections.abc import Callable
from time import perf_counter


class HostTimer:
    """Times a call by the wall clock. `wait` returns once the framework is idle."""

    name = "wall clock"

    def __init__(self, wait: Callable[[], object] = lambda: None) -> None:
        self._wait = wait

    def __call__(self, run: Callable[[], object]) -> float:
        wait = self._wait
        wait()
        start = perf_counter()
        run()
        wait()
        return perf_counter() - start
