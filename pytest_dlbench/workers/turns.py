"""Two live workers sample in turn, so that whatever the machine does, it does to both."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence

from pytest_dlbench.timing import TOLERATED_WAIT, Block, most_samples_waited, undisturbed_samples

_LEAST_ROUNDS, _MOST_ROUNDS = 10, 24
# For calls so long that ten rounds would take minutes.
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 2.0
# Well below the bias between two processes, which more rounds cannot remove.
_STANDARD_ERROR = 0.008
_SPIKES = math.log(1.5)


def ratio(
    new: Callable[[], Block],
    old: Callable[[], Block],
    rng: random.Random,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    """The new side's time over the old's: the median over rounds that nothing disturbed."""
    rounds: list[tuple[Block, Block]] = []
    start = clock()
    while True:
        if rng.random() < 0.5:
            ours, theirs = new(), old()
        else:
            theirs, ours = old(), new()
        rounds.append((ours, theirs))
        spent = sum(seconds for pair in rounds for block in pair for seconds, _ in block)
        # A sample that spans the period of a stall is many calls, which its time does not tell.
        enough = spent >= _ENOUGH_SECONDS or clock() - start >= 2 * _ENOUGH_SECONDS
        slow = len(rounds) >= _FEWEST_ROUNDS and enough
        if slow or len(rounds) >= _LEAST_ROUNDS:
            logs = _log_ratios(rounds)
            if slow or len(rounds) >= _MOST_ROUNDS or _is_precise(logs):
                return math.exp(_with_rare_spikes(statistics.median(logs), rounds))


def _clean(blocks: Sequence[Block]) -> dict[int, list[float]]:
    """By round, one side's samples that nothing disturbed."""
    samples = [(index, *sample) for index, block in enumerate(blocks) for sample in block]
    kept, _ = undisturbed_samples([wait for _, _, wait in samples], False, 2)
    clean: dict[int, list[float]] = {}
    for index, seconds, _ in map(samples.__getitem__, kept):
        clean.setdefault(index, []).append(seconds)
    return clean


def _with_rare_spikes(typical: float, rounds: Sequence[tuple[Block, Block]]) -> float:
    """The log ratio of means, if one side has very slow calls that are too rare for its samples.

    One spike may be the machine's, and so may any that come while threads wait for a core.
    """
    sides = [[sample for block in side for sample in block] for side in zip(*rounds, strict=True)]
    if any(most_samples_waited([wait for _, wait in side]) for side in sides):
        return typical
    new, old = (
        sorted(seconds for seconds, wait in side if wait <= TOLERATED_WAIT) for side in sides
    )
    without_the_worst = math.log(statistics.fmean(new[:-1]) / statistics.fmean(old[:-1]))
    if abs(without_the_worst - typical) <= _SPIKES:
        return typical
    return math.log(statistics.fmean(new) / statistics.fmean(old))


def _log_ratios(rounds: Sequence[tuple[Block, Block]]) -> list[float]:
    sides = [
        {index: statistics.median(times) for index, times in _clean(blocks).items()}
        for blocks in zip(*rounds, strict=True)
    ]
    new, old = sides
    logs = [math.log(new[index] / old[index]) for index in new.keys() & old.keys()]
    return logs or [math.log(statistics.median(new.values()) / statistics.median(old.values()))]


def _is_precise(logs: Sequence[float]) -> bool:
    if len(logs) < _LEAST_ROUNDS - 2:
        return False
    low, _, high = statistics.quantiles(logs, n=4)
    # The standard error of a median, from the interquartile range.
    return 0.93 * (high - low) / math.sqrt(len(logs)) <= _STANDARD_ERROR
