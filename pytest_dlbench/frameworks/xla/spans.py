"""Divides the time of a batch among what ran, on threads that overlap and in spans that nest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from pytest_dlbench.profiling import OperatorRun


class Level(IntEnum):
    """A moment belongs to the spans of the highest level that are under way."""

    WAIT = 0
    LAUNCH = 1
    COMPILING = 2
    GRAPH_NODE = 3
    CONTROL_FLOW = 4
    IN_THREAD_POOL = 5
    KERNEL = 6


@dataclass(frozen=True)
class Span:
    """A stretch of time in nanoseconds. With no `run`, it is no operator's time."""

    start: int
    end: int
    level: Level
    run: OperatorRun | None


def timed_runs(spans: Sequence[Span]) -> list[OperatorRun]:
    """The runs with their times, which add up to no more than the clock's. Spans may share one."""
    edges = [(span.start, False, index) for index, span in enumerate(spans)]
    edges += [(span.end, True, index) for index, span in enumerate(spans)]
    shares = [0.0] * len(spans)
    under_way: list[set[int]] = [set() for _ in Level]
    last = 0
    for now, is_end, index in sorted(edges):
        owners = next(filter(None, reversed(under_way)), set())
        for owner in owners:
            shares[owner] += (now - last) / len(owners)
        last = now
        if is_end:
            under_way[spans[index].level].discard(index)
        else:
            under_way[spans[index].level].add(index)
    runs: dict[int, OperatorRun] = {}
    for span, share in sorted(zip(spans, shares, strict=True), key=lambda pair: pair[0].start):
        if span.run:
            so_far = runs.get(id(span.run), span.run)
            runs[id(span.run)] = replace(so_far, seconds=so_far.seconds + share / 1e9)
    return list(runs.values())
