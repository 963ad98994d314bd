"""Whether memory has passed its limit."""

from collections.abc import Sequence

from pytest_dlbench.results.records import BenchmarkTime, Timing

# Resident memory is not exact below this.
_MEMORY_SLACK = 1_000_000
# Bytes a call. A line in a log takes less than this page, and a tensor worth keeping takes more.
_LEAK_SLACK = 4096


def is_leak(retained_per_call: int) -> bool:
    return retained_per_call > _LEAK_SLACK


def growth(
    old: Sequence[BenchmarkTime], new: Sequence[BenchmarkTime], limit: float | None
) -> str | None:
    """How memory grew, in words, if every new process is past the limit over every old one."""
    before = [time.timing for time in old if time.timing]
    after = [time.timing for time in new if time.timing]
    if limit is None or not before or not after:
        return None
    return (
        _leak(before, after, limit, on_device=False)
        or _leak(before, after, limit, on_device=True)
        # Alone first, since large tables that the code merely reads would dilute the limit.
        or _peak(before, after, limit, with_workspace=False)
        or _peak(before, after, limit, with_workspace=True)
    )


def _leak(
    old: Sequence[Timing], new: Sequence[Timing], limit: float, on_device: bool
) -> str | None:
    """A leak passes any limit in the end, however large the peak of one call is."""

    def retained(timing: Timing) -> int | None:
        return timing.retained_device_memory if on_device else timing.retained_memory

    after = min(retained(timing) or 0 for timing in new)
    known = [size for size in map(retained, old) if size is not None]
    if known:
        before = max(known)
        it_was = f"{before / 1e3:,.0f} kB"
    elif peaks := [timing.peak_memory for timing in old if timing.peak_memory]:
        # A call keeps no more than it adds, though resident memory may show only a part of that.
        before = 2 * max(peaks)
        it_was = f"at most {before / 1e3:,.0f} kB"
    else:
        return None
    if after <= before * (1 + limit) + _LEAK_SLACK:
        return None
    what = "the device's memory" if on_device else "memory"
    return (
        f"it leaks: each call keeps {after / 1e3:,.0f} kB of {what} for good, up from {it_was}, "
        f"and the limit is {100 * limit:g}%"
    )


def _peak(
    old: Sequence[Timing], new: Sequence[Timing], limit: float, with_workspace: bool
) -> str | None:
    if with_workspace and any(timing.workspace_memory is None for timing in (*old, *new)):
        return None

    def size(timing: Timing) -> int:
        workspace = timing.workspace_memory if with_workspace else None
        return (timing.peak_memory or 0) + (workspace or 0)

    before, after = max(map(size, old)), min(map(size, new))
    if not before and not with_workspace:
        return None  # The baseline's peak is not known.
    if after <= before * (1 + limit) + _MEMORY_SLACK:
        return None
    what = "peak memory, with the tensors that it holds on to," if with_workspace else "peak memory"
    return (
        f"{what} grew from {before / 1e6:.1f} MB to {after / 1e6:.1f} MB, "
        f"and the limit is {100 * limit:g}%"
    )
