"""Finds a stall that comes back every so many calls, which a median of short samples leaves out."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import bdtrc

from pytest_dlbench.results.records import Stall
from pytest_dlbench.timing import disturbance

# Any stretch of this many calls holds a stall that comes at least this often.
LONGEST_PERIOD = 50
# A look at the times slows the call after it. This prime keeps that from having a period.
_CALLS_PER_LOOK = 53
# Four hiccups of the machine are not evenly spaced by chance, but three can be.
_LEAST_CALLS = 4 * LONGEST_PERIOD
# Among many hiccups it takes more, until chance explains them this seldom, or the search gives up.
_CHANCE, _MOST_CALLS = 1e-4, 20 * LONGEST_PERIOD
# A call that is timed alone varies by this many seconds, however short it is.
_JITTER = 5e-6
# Under the usual limit of 5%, so that a stall which only one side of a gate finds cannot pass it.
_LEAST_SHARE = 0.04
# Stalls with no fixed period look like hiccups, so they have to be many, long and costly.
_IRREGULAR_COUNT, _IRREGULAR_SECONDS, _IRREGULAR_SHARE = 6, 0.001, 0.2
_IRREGULAR_CALLS = _IRREGULAR_COUNT * LONGEST_PERIOD
# A sample with this many such stalls on average has a median within a tenth of their mean.
_IRREGULAR_PER_SAMPLE = 4

# Makes one call. Returns its seconds, and the share of them that was spent waiting for a core.
Call = Callable[[], tuple[float, float]]


def search(call: Call, idle: Call, batched: float) -> tuple[Stall | None, int]:
    """Times calls one by one. Returns their stall if they have one, and how many it made.

    `idle` keeps a core busy for about as long as a call, and so shows the machine's own hiccups.
    `batched` is the time of a call in a batch, which is shorter if the call takes microseconds.
    """
    stall, usual, calls = _time_until_decided(call, batched)
    if stall and _is_the_machines(stall, usual, idle):
        return None, calls
    return stall, calls


def _time_until_decided(call: Call, batched: float) -> tuple[Stall | None, float, int]:
    """Returns the stall if there is one, the usual time of a call, and how many were made."""
    taken: list[tuple[float, float]] = []
    while True:
        taken += [call() for _ in range(_CALLS_PER_LOOK if taken else LONGEST_PERIOD)]
        usual, delays = _delays(taken)
        usual = min(usual, batched)
        long = _long_and_undisturbed(delays, taken)
        if regular := _regular(delays, usual):
            if _is_beyond_chance(regular, delays):
                return regular, usual, len(taken)
        elif irregular := _irregular(long, usual):
            if len(taken) >= _IRREGULAR_CALLS:
                are_many = np.count_nonzero(long) >= _IRREGULAR_COUNT
                return (irregular if are_many else None), usual, len(taken)
        else:
            return None, usual, len(taken)
        if len(taken) >= _MOST_CALLS:
            return None, usual, len(taken)


def _is_the_machines(stall: Stall, usual: float, idle: Call) -> bool:
    """Whether the delays with no call come to a quarter as much, leaving out the longest one."""
    _, hiccups = _delays([idle() for _ in range(2 * LONGEST_PERIOD)])
    return bool(np.sort(hiccups)[:-1].mean() > stall.share * usual / 4)


def calls_per_sample(stall: Stall, calls: int) -> int:
    """About `calls` or more, so that every sample holds as many stalls as the next."""
    least = 1 if stall.regular else _IRREGULAR_PER_SAMPLE
    return stall.every * max(round(calls / stall.every), least)


def _delays(taken: Sequence[tuple[float, float]]) -> tuple[float, np.ndarray]:
    """The usual time, and what each call added to it. That is 0 unless it took twice as long."""
    fastest = min(seconds for seconds, _ in taken)
    # The waits of several threads can add up to more than the call took.
    own = [max(seconds * (1 - waited), fastest) for seconds, waited in taken]
    usual = statistics.median_low(own)
    added = np.asarray(own) - usual
    return usual, np.where(added > max(usual, _JITTER), added, 0.0)


def _regular(delays: np.ndarray, usual: float) -> Stall | None:
    """The period that explains the most delay."""
    found = []
    for period in range(2, LONGEST_PERIOD + 1):
        cycles = len(delays) // period
        by_place = np.sort(delays[: cycles * period].reshape(cycles, period), axis=0)
        recurring = by_place[_may_be_lost(cycles)] > 0
        seconds = float(by_place[(cycles - 1) // 2][recurring].sum())
        found.append(Stall(period, seconds, seconds / period / usual, regular=True))
    most = max(stall.share for stall in found)
    if most < _LEAST_SHARE:
        return None
    # A multiple of the period explains as much, and by chance a little more.
    return next(stall for stall in found if stall.share >= 0.75 * most)


def _may_be_lost(cycles: int) -> int:
    """One stall in five may vanish when the waits of several threads are taken off its call."""
    return cycles // 5


def _is_beyond_chance(stall: Stall, delays: np.ndarray) -> bool:
    """Whether the other delays are too few to line up so, at any period and in any place."""
    if len(delays) < _LEAST_CALLS:
        return False
    cycles = len(delays) // stall.every
    others = max(int(np.count_nonzero(delays)) - cycles, 0) / len(delays)
    places = LONGEST_PERIOD * (LONGEST_PERIOD + 1) / 2
    return bool(places * bdtrc(cycles - _may_be_lost(cycles) - 1, cycles, others) < _CHANCE)


def _long_and_undisturbed(delays: np.ndarray, taken: Sequence[tuple[float, float]]) -> np.ndarray:
    """The long delays, with 0 for the rest and for any call that waited for a core.

    A thread that waits holds the others up for longer than its own wait.
    """
    undisturbed = np.array([waited <= disturbance.TOLERATED_WAIT for _, waited in taken])
    return np.where(undisturbed & (delays >= _IRREGULAR_SECONDS), delays, 0.0)


def _irregular(long: np.ndarray, usual: float) -> Stall | None:
    if not long.any():
        return None
    seconds = float(np.median(long[long > 0]))
    every = round(len(long) / np.count_nonzero(long))
    share = seconds / every / usual
    return Stall(every, seconds, share, regular=False) if share >= _IRREGULAR_SHARE else None
