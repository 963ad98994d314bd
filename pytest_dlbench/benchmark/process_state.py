"""The process-wide state that a benchmark sets, and puts back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.checks import off_the_deadline, own_random_state, reporting_lost_device
from pytest_dlbench.errors import OutOfMemory
from pytest_dlbench.host_memory import trim_heap
from pytest_dlbench.timing import spread_threads

_LONGEST_CAUSE = 200


@contextmanager
def process_state(settings: BenchmarkSettings) -> Iterator[None]:
    """Sets the device and the threads. Any framework's lack of memory becomes `OutOfMemory`."""
    adapter = settings.adapter
    spread_threads()
    try:
        with (
            reporting_lost_device(adapter, settings.cell, settings.seed),
            off_the_deadline(),
            own_random_state(),
            adapter.configured(settings.cell, settings.timing.threads),
        ):
            yield
    except Exception as error:
        if not is_out_of_memory(adapter, error):
            raise
        cause = " ".join(str(error).split())[:_LONGEST_CAUSE] or type(error).__name__
        raise OutOfMemory(
            f"Ran out of memory on {settings.cell.device} ({cause}).\n"
            "Use smaller sizes. A model's check needs several times the memory of the timed call."
        ) from None
    finally:
        trim_heap()
