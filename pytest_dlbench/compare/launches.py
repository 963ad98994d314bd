"""Whether launching a kernel has become slower than running it, which its time would not show."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pytest_dlbench.results.records import Result

# The host's time is not taken in turns, and differs far more between processes than a device's.
_LEAST_GROWTH = 1.5

NOTE = "the host now takes longer over a call than the device does, so its time is compared"


@dataclass(frozen=True)
class SlowerLaunches:
    """For each pair, the seconds of a call in a loop: the longer of the host's and the device's."""

    old: list[float]
    new: list[float]

    @property
    def ratios(self) -> list[float]:
        return [new / old for new, old in zip(self.new, self.old, strict=True)]


def slower(
    old: Sequence[Result], new: Sequence[Result], device_ratios: Sequence[float]
) -> SlowerLaunches | None:
    """None unless the host holds up every new process, and has slowed more than the device has.

    A graph's replay runs none of the host's code.
    """
    before = [result.timing for result in old if result.timing]
    after = [result.timing for result in new if result.timing]
    are_paired = 0 < len(device_ratios) == len(before) == len(after)
    if not are_paired or new[0].identity.cache == "graph":
        return None
    found = SlowerLaunches(
        old=[max(timing.host or 0.0, timing.median.value) for timing in before],
        new=[timing.host for timing in after if timing.host and timing.host > timing.median.value],
    )
    if len(found.new) < len(after) or min(found.new) <= _LEAST_GROWTH * max(found.old):
        return None
    return found if statistics.median(found.ratios) > statistics.median(device_ratios) else None
