"""Finds a card that is slower than the others of its model in the same machine."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_dlbench.results.records import Estimate, Result

_TOLERATED_RATIO = 1.05


@dataclass(frozen=True)
class SlowCard:
    """A card that is slower than the others of its model.

    Attributes:
        ratio: Its time over theirs, as the median over the benchmarks.
        slower: In how many benchmarks it is surely slower.
        compared: How many benchmarks it shares with them.
    """

    device: str
    model: str
    ratio: float
    slower: int
    compared: int


class _Comparison(NamedTuple):
    """One card against the median of the others, in one benchmark."""

    ratio: float
    surely_slower: bool


def slow_cards(results: Sequence[tuple[str, Result]]) -> list[SlowCard]:
    """`results` are paired with their group: the test's id without the words of the matrix."""
    by_card: dict[tuple[str, str], list[_Comparison]] = defaultdict(list)
    for model, medians in _medians_by_device(results):
        for device in medians:
            by_card[device, model].append(_against_the_others(device, medians))
    found = []
    for (device, model), comparisons in sorted(by_card.items()):
        ratio = statistics.median(one.ratio for one in comparisons)
        slower = sum(one.surely_slower for one in comparisons)
        if ratio > _TOLERATED_RATIO and slower > len(comparisons) / 2:
            found.append(SlowCard(device, model, ratio, slower, len(comparisons)))
    return found


def _medians_by_device(
    results: Sequence[tuple[str, Result]],
) -> Iterator[tuple[str, dict[str, Estimate]]]:
    """For each benchmark that ran on several cards of one model: that model, and their times."""
    groups: dict[tuple[str, Hashable], dict[str, Estimate]] = defaultdict(dict)
    for group, result in results:
        identity, timing = result.identity, result.timing
        if timing and identity.device != "cpu":
            benchmark = group, identity.framework, identity.precision, identity.phase, identity.mode
            groups[timing.conditions.device_name, benchmark][identity.device] = timing.median
    for (model, _), medians in groups.items():
        if len(medians) > 1:
            yield model, medians


def _against_the_others(device: str, medians: Mapping[str, Estimate]) -> _Comparison:
    own = medians[device]
    others = [median for name, median in medians.items() if name != device]
    return _Comparison(
        ratio=own.value / statistics.median(other.value for other in others),
        surely_slower=own.low > statistics.median(other.high for other in others),
    )
