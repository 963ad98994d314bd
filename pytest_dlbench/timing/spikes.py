"""Notices calls that are far slower than most, and too rare for the search for stalls."""

from collections.abc import Sequence

from pytest_dlbench.results.records import Spikes
from pytest_dlbench.timing.disturbance import HELD_UP

# Half of what it takes for a pair's ratio to be one of means, since a short look is rough.
_NOTABLE_SHARE = 0.25


def spikes_among(samples: Sequence[tuple[int, float, float]], usual: float) -> Spikes:
    """Each sample is its calls, the seconds for one, and the share spent waiting for a core."""
    added = [
        calls * (seconds - usual)
        for calls, seconds, waited in samples
        if seconds > 2 * usual and waited <= HELD_UP
    ]
    usual_seconds = usual * sum(calls for calls, _, _ in samples)
    return Spikes(usual_seconds, sum(added), max(added, default=0.0))


def spikes_are_notable(processes: Sequence[Spikes]) -> bool:
    """Whether one side's spikes so far are worth long turns, which tell how often they come.

    In a first process even one is. After that, the worst is put down to the machine.
    """
    added = sum(spikes.seconds for spikes in processes)
    if len(processes) > 1:
        added -= max(spikes.worst_seconds for spikes in processes)
    return added > _NOTABLE_SHARE * sum(spikes.usual_seconds for spikes in processes)
