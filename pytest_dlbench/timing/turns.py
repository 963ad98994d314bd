"""Sampling in turns, so that whatever the machine does, it does to everything that is compared.

A *round* gives each participant one *turn*, and a *block* is the samples of one turn.
"""

import math
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_dlbench.results.records import Stall
from pytest_dlbench.timing.disturbance import (
    TOLERATED_WAIT,
    most_samples_waited,
    undisturbed_samples,
)

# For each sample: the seconds per call, and the share of it that was spent waiting for a core.
Block = list[tuple[float, float]]
# Hands over the last turn's block, waits, and returns whether to take another turn.
NextTurn = Callable[[Block], bool]

# Means that differ from the medians by more than this log ratio show rare, very slow calls.
_SPIKES = math.log(1.5)
# The standard error of the median of n normal values is this many interquartile ranges over √n.
_MEDIAN_ERROR = 0.93


@dataclass(frozen=True)
class KnownBehaviour:
    """What a long process has found out about a workload, so that later ones can be short.

    Attributes:
        seconds: About how long a call takes, which sets the calls in a sample.
        cold_calls: Those that it made before it first ran at its usual speed.
        caches_values: Whether it is quicker on values that it has seen, if that could be tested.
    """

    seconds: float
    cold_calls: int
    stall: Stall | None
    caches_values: bool | None


def turn_orders(count: int, rng: random.Random) -> Iterator[list[int]]:
    """The order of the participants in each round, without end.

    It is random, since in any fixed order one would always find the caches as another left them.
    """
    order = list(range(count))
    while True:
        rng.shuffle(order)
        yield list(order)


def typical_seconds(block: Block) -> float:
    """The median of the block's samples that nothing disturbed."""
    kept, _ = undisturbed_samples([wait for _, wait in block], False, 1)
    return statistics.median(block[index][0] for index in kept)


def paired_ratio(new: Sequence[Block], old: Sequence[Block]) -> float:
    """The new side's time over the old's, from their blocks in the same rounds.

    It is the median over the rounds that nothing disturbed. If one side has very slow calls that
    are too rare for a median to show, it is the ratio of the means.
    """
    typical = statistics.median(_log_ratios(new, old))
    new_samples = [sample for block in new for sample in block]
    old_samples = [sample for block in old for sample in block]
    return math.exp(_with_rare_spikes(typical, new_samples, old_samples))


def paired_ratio_error(new: Sequence[Block], old: Sequence[Block], least_rounds: int) -> float:
    """The ratio's relative standard error, or infinity with fewer undisturbed rounds than that."""
    logs = _log_ratios(new, old)
    if len(logs) < least_rounds:
        return math.inf
    low, _, high = statistics.quantiles(logs, n=4)
    return _MEDIAN_ERROR * (high - low) / math.sqrt(len(logs))


def clean_rounds(new: Sequence[Block], old: Sequence[Block]) -> list[int]:
    """Those in which both sides have a sample that did not wait for a core."""
    return [
        index
        for index, blocks in enumerate(zip(new, old, strict=True))
        if all(any(wait <= TOLERATED_WAIT for _, wait in block) for block in blocks)
    ]


def _log_ratios(new: Sequence[Block], old: Sequence[Block]) -> list[float]:
    """One for each round in which both sides have undisturbed samples, or else one for them all."""
    new_times, old_times = _undisturbed_medians(new), _undisturbed_medians(old)
    if rounds := new_times.keys() & old_times.keys():
        return [math.log(new_times[index] / old_times[index]) for index in rounds]
    return [math.log(statistics.median(new_times.values()) / statistics.median(old_times.values()))]


def _undisturbed_medians(blocks: Sequence[Block]) -> dict[int, float]:
    """By round, the median of one side's samples that nothing disturbed."""
    samples = [(index, *sample) for index, block in enumerate(blocks) for sample in block]
    kept, _ = undisturbed_samples([wait for _, _, wait in samples], False, 2)
    by_round: dict[int, list[float]] = {}
    for position in kept:
        index, seconds, _ = samples[position]
        by_round.setdefault(index, []).append(seconds)
    return {index: statistics.median(times) for index, times in by_round.items()}


def _with_rare_spikes(typical: float, new: Block, old: Block) -> float:
    """The log ratio of the means if spikes set it far from the `typical` one, or else that.

    One spike may be the machine's, and so may any that come while threads wait for a core.
    """
    if any(most_samples_waited([wait for _, wait in side]) for side in (new, old)):
        return typical
    new_times = sorted(seconds for seconds, wait in new if wait <= TOLERATED_WAIT)
    old_times = sorted(seconds for seconds, wait in old if wait <= TOLERATED_WAIT)
    without_worst = math.log(statistics.fmean(new_times[:-1]) / statistics.fmean(old_times[:-1]))
    if abs(without_worst - typical) <= _SPIKES:
        return typical
    return math.log(statistics.fmean(new_times) / statistics.fmean(old_times))
