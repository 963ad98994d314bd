"""Whether memory has passed its limit."""

from collections.abc import Callable, Sequence

from pytest_dlbench.results.records import BenchmarkTime, Timing

# Resident memory is not exact below this.
_MEMORY_SLACK = 1_000_000
# Bytes a call. A line in a log takes less than this page, and a tensor worth keeping takes more.
LEAK_SLACK = 4096


def growth(
    old: Sequence[BenchmarkTime], new: Sequence[BenchmarkTime], limit: float | None
) -> str | None:
    """Describes it if every new process passed the limit over every old one."""
    before = [figure.timing for figure in old if figure.timing]
    after = [figure.timing for figure in new if figure.timing]
    if limit is None or not before or not after:
        return None
    return (
        _leak(before, after, limit, lambda timing: timing.retained_memory, "memory")
        or _leak(before, after, limit, lambda t: t.retained_device_memory, "the device's memory")
        # Alone first, since large tables that the code merely reads would dilute the limit.
        or _peak(before, after, limit, with_workspace=False)
        or _peak(before, after, limit, with_workspace=True)
    )


def _leak(
    old: Sequence[Timing],
    new: Sequence[Timing],
    limit: float,
    retained: Callable[[Timing], int | None],
    what: str,
) -> str | None:
    """A leak passes any limit in the end, however large the peak of one call is."""
    after = min(retained(timing) or 0 for timing in new)
    known = [size for size in map(retained, old) if size is not None]
    if known:
        before, it_was = max(known), f"{max(known) / 1e3:,.0f} kB"
    elif peaks := [timing.peak_memory for timing in old if timing.peak_memory]:
        # A call keeps no more than it adds, though resident memory may show only a part of that.
        before = 2 * max(peaks)
        it_was = f"at most {before / 1e3:,.0f} kB"
    else:
        return None
    if after <= before * (1 + limit) + LEAK_SLACK:
        return None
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
    if not (before or with_workspace) or after <= before * (1 + limit) + _MEMORY_SLACK:
        return None
    what = "peak memory, with the tensors that it holds on to," if with_workspace else "peak memory"
    return (
        f"{what} grew from {before / 1e6:.1f} MB to {after / 1e6:.1f} MB, "
        f"and the limit is {100 * limit:g}%"
    )
