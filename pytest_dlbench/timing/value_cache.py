"""Tells whether code is quicker on values that it has seen before."""

import statistics

from pytest_dlbench.adapter import Timer
from pytest_dlbench.timing.engine import Workload, undisturbed_interpreter

# Where its buffers lie changes the time of plain code by up to a tenth, and this is well past that.
_SLOWER = 1.25
# Data that is in none of the processor's caches arrives at this many bytes a second, or more.
# Fetching it makes plain code up to three times slower.
_MEMORY_BANDWIDTH, _SLOWER_WHEN_COLD = 10e9, 3.0
# Integers in another order defeat the branches that the processor has learned. A sort takes ten
# for each, and a wrong guess costs about five nanoseconds. That makes `sort` and `unique` of a
# thousand or two up to 4.5 times slower, and six leaves a margin.
_SECONDS_PER_INTEGER, _SLOWER_WHEN_REORDERED = 5e-8, 6.0
# Clearing plain code is quick. Any one of the later rounds can clear it too.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 20
# The scheduler holds a call up for a few milliseconds, so one round of such calls is evidence.
_LONG_CALL = 0.015
_ENOUGH_SECONDS = 1.0


def is_quicker_when_seen(
    seen: Workload, unseen: Workload, timer: Timer, size: int, integers: int = 0
) -> bool:
    """`unseen` makes the calls of `seen` on new arguments: `size` bytes, with so many integers."""
    fetching = size / _MEMORY_BANDWIDTH
    branching = integers * _SECONDS_PER_INTEGER

    def call(workload: Workload) -> float:
        with workload.batch(1) as run:
            return timer(run)

    def is_slower(miss: float, hit: float) -> bool:
        if_cold = min(hit + fetching, _SLOWER_WHEN_COLD * hit)
        if_reordered = min(if_cold + branching, _SLOWER_WHEN_REORDERED * hit)
        return miss > max(_SLOWER * hit, if_reordered)

    hits: list[float] = []
    misses: list[float] = []
    with undisturbed_interpreter():
        while len(hits) < _MOST_ROUNDS:
            call(seen)  # A cache may hold the last call alone.
            # Making arguments cools the processor's caches, so both timed calls come after it.
            with unseen.batch(1):
                hits.append(call(seen))
            misses.append(call(unseen))
            # Noise adds time, so the fastest of each is the truest.
            enough = len(hits) >= _LEAST_ROUNDS
            if (enough or min(misses) > _LONG_CALL) and not is_slower(min(misses), min(hits)):
                return False
            if enough and sum(misses) > _ENOUGH_SECONDS:
                break
    return is_slower(statistics.median(misses), statistics.median(hits))
