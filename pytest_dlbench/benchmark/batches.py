"""What every subject's workload is made of: calls in a loop, and their memory."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from pytest_dlbench.adapter import Adapter, SupportsMemory, Tensor, supports
from pytest_dlbench.timing import Workload, memory_growth

# Calls that each need their own tensors or graph are batched only this far, so that what they
# work on stays about as warm as in a plain loop.
_BATCH_BYTES = 2**22
_BATCH_CALLS = 256

# A call's positional and keyword arguments.
CallArguments = tuple[Sequence[Any], Mapping[str, Any]]


def repeated(
    fn: Callable[..., Any], calls: int, args: Sequence[Any] = (), kwargs: Any = None
) -> Callable[[], object]:
    """Makes the same call so many times. It returns the last result, for a timer to wait on."""
    positional = tuple(args)

    def run() -> object:
        for _ in repeat(None, calls - 1):
            fn(*positional, **kwargs)
        return fn(*positional, **kwargs)

    def run_without_keywords() -> object:
        # Passing even an empty dict of keywords adds a few percent to a call of 5 µs.
        for _ in repeat(None, calls - 1):
            fn(*positional)
        return fn(*positional)

    return run if kwargs else run_without_keywords


def one_after_another(
    fn: Callable[..., Any], calls: Sequence[CallArguments]
) -> Callable[[], object]:
    """Makes each call on arguments of its own, and returns the last result."""

    def run() -> object:
        for args, kwargs in calls:
            result = fn(*args, **kwargs)
        return result

    return run


def backward_passes(passes: Sequence[tuple[Callable[[Any], Any], Any]]) -> Callable[[], object]:
    """Each pass is a tape's `gradients` and its upstream gradients."""
    *earlier, (last_gradients, last_upstream) = passes

    def run() -> object:
        for gradients, upstream in earlier:
            gradients(upstream)
        return last_gradients(last_upstream)

    return run


def most_calls_with_own_tensors(bytes_per_call: int) -> int:
    return max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(bytes_per_call, 1)))


def bytes_of(adapter: Adapter, tensors: Iterable[Tensor]) -> int:
    return sum(adapter.describe(tensor).nbytes for tensor in tensors)


def peak_memory(adapter: Adapter, device: str, held: int, workload: Workload) -> int | None:
    """The bytes that are `held`, plus the most that one call adds."""
    if not supports(adapter, SupportsMemory):
        return None
    timer = adapter.timer(device)
    results = []

    def call() -> None:
        with workload.batch(1) as run:
            timer(lambda: results.append(run()))

    added = memory_growth(call) if device == "cpu" else adapter.device_memory(device, call)
    return None if added is None else held + added
