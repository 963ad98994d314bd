"""Whether launching a kernel has become slower than running it, which its time would not show."""

from collections.abc import Sequence

from pytest_dlbench.results.records import Result

# The host's time is not taken in turns, and differs far more between processes than a device's.
_LEAST_GROWTH = 1.5

NOTE = "the host now takes longer over a call than the device does, so its time is compared"


def ratios_if_slower(old: Sequence[Result], new: Sequence[Result]) -> list[float] | None:
    """Each pair's ratio for a call in a loop, which takes the host's or the device's time.

    None unless the host holds up every new process, to well past every old one's time.
    """
    before = [result.timing for result in old if result.timing]
    after = [result.timing for result in new if result.timing]
    if not before or len(before) != len(after):
        return None
    hosts = [timing.host for timing in after if timing.host and timing.host > timing.median.value]
    earlier = [max(timing.host or 0.0, timing.median.value) for timing in before]
    if len(hosts) < len(after) or min(hosts) <= _LEAST_GROWTH * max(earlier):
        return None
    return [host / seconds for host, seconds in zip(hosts, earlier, strict=True)]
