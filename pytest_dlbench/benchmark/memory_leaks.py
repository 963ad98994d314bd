"""What the calls of a workload keep for good, on the host and on their device."""

import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from pytest_dlbench.adapter import Adapter, SupportsMemory, supports
from pytest_dlbench.results.records import Timing
from pytest_dlbench.timing import (
    LONGEST_PERIOD,
    Workload,
    memory_kept,
    retained_per_call,
    undisturbed_interpreter,
)

# More than sampling keeps for itself. After such growth, a leak in only some calls is looked for
# too, in windows of as many calls as a stall may skip, if those take no longer than this.
_NOTABLE_GROWTH = 2**21
_WINDOW_SECONDS = 1.0


@dataclass(frozen=True)
class LeakSearch:
    """Runs a workload in windows of calls, and sees what memory each window keeps."""

    adapter: Adapter
    device: str
    workload: Workload
    progress: Callable[[str], None]

    def added_to(self, timing: Timing, grown: int) -> Timing:
        """`grown` is what the host's memory gained while `timing` was taken."""
        calls = min(timing.measurements[0].calls_per_sample, self.workload.max_calls)
        batches = 1
        if grown > _NOTABLE_GROWTH or self.device != "cpu":
            wanted = min(LONGEST_PERIOD, _WINDOW_SECONDS / timing.median.value)
            batches = math.ceil(wanted / calls)

        def window() -> None:
            for _ in range(batches):
                self._batch(calls)

        with undisturbed_interpreter():
            gc.collect(0)
            on_host = retained_per_call(window, batches * calls, memory_kept)
            on_device = None
            if self.device != "cpu" and supports(self.adapter, SupportsMemory):
                gauge = partial(self._kept_on_device, self.adapter, calls)
                on_device = retained_per_call(window, batches * calls, gauge)
        return replace(timing, retained_memory=on_host, retained_device_memory=on_device)

    def _batch(self, calls: int) -> None:
        self.progress("looking for a leak")
        with self.workload.batch(calls) as run:
            self.adapter.timer(self.device)(run)
        gc.collect(0)

    def _kept_on_device(
        self, adapter: SupportsMemory, calls: int, run: Callable[[], None]
    ) -> int | None:
        """An adapter tells peaks alone. A batch peaks higher by what `run` kept before it."""

        def run_and_batch() -> None:
            run()
            self._batch(calls)

        alone = adapter.device_memory(self.device, partial(self._batch, calls))
        after = adapter.device_memory(self.device, run_and_batch)
        return None if alone is None or after is None else after - alone
