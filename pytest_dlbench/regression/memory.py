"""Whether memory has passed its limit."""

from collections.abc import Sequence

from pytest_dlbench.records import Figure

# Resident memory is not exact below this.
_MEMORY_SLACK = 1_000_000


def growth(old: Sequence[Figure], new: Sequence[Figure], limit: float | None) -> str | None:
    """Describes it if every new process passed the limit over every old one."""
    before = [figure.timing.peak_memory or 0 for figure in old if figure.timing]
    after = [figure.timing.peak_memory or 0 for figure in new if figure.timing]
    if limit is None or not after or not any(before):
        return None
    if min(after) <= max(before) * (1 + limit) + _MEMORY_SLACK:
        return None
    return (
        f"peak memory grew from {max(before) / 1e6:.1f} MB to {min(after) / 1e6:.1f} MB, "
        f"and the limit is {100 * limit:g}%"
    )
