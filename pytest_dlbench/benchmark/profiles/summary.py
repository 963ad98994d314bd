"""Adds up the profiles of a workload's rounds into what one call does."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from pytest_dlbench.benchmark.profiles.line_tracer import Line, LineTracer
from pytest_dlbench.compare.causes.profiles import CodePlace, LineTime, OperatorUse, SideProfile
from pytest_dlbench.profiling import OperatorRun, Profile

# Recording an event costs a profiler 1 to 2 µs. A batch that lost more was disturbed.
_MOST_SECONDS_AN_EVENT = 3e-6
# Taking the profiler's cost off leaves at least this share of a time, as that cost is an average.
_LEAST_LEFT = 0.2

_Site = tuple[str | None, CodePlace | None]


@dataclass(frozen=True)
class ProfiledBatch:
    """The seconds that one batch of calls took under the profiler, and what that saw."""

    seconds: float
    profile: Profile | None


@dataclass(frozen=True)
class TracedBatch:
    """A batch of one call that Python's tracer followed too, which spoils its times.

    `started` is when its setting up ended and its calls began, by `time.time_ns`.
    """

    tracer: LineTracer
    operators: Sequence[OperatorRun]
    started: int


def summarise(
    plain: Sequence[float],
    batches: Sequence[ProfiledBatch],
    calls: int,
    traced: Sequence[TracedBatch],
) -> SideProfile:
    """`plain` has the time of each round's batch with no profiler. All are of so many `calls`."""
    seconds = [batch / calls for batch in plain]
    lines = _steadiest(list(map(_line_times, traced)))
    profiles = [batch.profile for batch in batches if batch.profile]
    if not profiles:
        return SideProfile(seconds, seconds, lines=lines)
    cost = _cost_of_an_event(plain, batches, profiles)
    outside = [_outside_operators(batch, cost) / calls for batch in batches]

    def usual(amounts: Iterable[int | None]) -> float | None:
        known = [amount for amount in amounts if amount is not None]
        return statistics.median_low(known) / calls if known else None

    last = profiles[-1]
    return SideProfile(
        seconds=seconds,
        outside=outside,
        shows_waits=profiles[0].shows_waits,
        operators=_uses(profiles, calls, cost, _sites(traced[0]) if traced else {}),
        lines=lines,
        copied=usual(map(_copied, profiles)),
        allocated=usual(map(_allocated, profiles)),
        graphs=usual(one.graphs for one in profiles),
        compilations=usual(one.compilations for one in profiles),
        graph_breaks=None if last.graph_breaks is None else list(last.graph_breaks),
        recompilations=None if last.recompilations is None else list(last.recompilations),
        trace=next((str(one.trace) for one in profiles if one.trace), None),
    )


def _outside_operators(batch: ProfiledBatch, cost: float) -> float:
    runs = batch.profile.operators if batch.profile else ()
    return _less(batch.seconds - sum(run.seconds for run in runs), cost * len(runs))


def _copied(profile: Profile) -> int | None:
    return _known_sum(run.copied for run in profile.operators)


def _allocated(profile: Profile) -> int | None:
    return _known_sum(run.allocated for run in profile.operators)


def _known_sum(amounts: Iterable[int | None]) -> int | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _cost_of_an_event(
    plain: Sequence[float], batches: Sequence[ProfiledBatch], profiles: Sequence[Profile]
) -> float:
    """Left in, it would make many small operators look dearer than a large one."""
    events = sum(1 + len(run.inner) for run in profiles[-1].operators)
    lost = statistics.median(one.seconds - alone for one, alone in zip(batches, plain, strict=True))
    return min(max(lost / max(events, 1), 0.0), _MOST_SECONDS_AN_EVENT)


def _less(seconds: float, cost: float) -> float:
    return max(seconds - cost, seconds * _LEAST_LEFT, 0.0)


def _signature(run: OperatorRun) -> Hashable:
    return run.name, run.role, run.operands, run.inner


def _uses(
    profiles: Sequence[Profile], calls: int, cost: float, sites: dict[Hashable, list[_Site]]
) -> list[OperatorUse]:
    """Like runs come in the same order in every call, so each takes the site of its traced twin."""
    examples: dict[tuple[Hashable, _Site], OperatorRun] = {}
    counts: dict[Hashable, list[int]] = defaultdict(lambda: [0] * len(profiles))
    seconds: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * len(profiles))
    for number, profile in enumerate(profiles):
        seen: Counter[Hashable] = Counter()
        for run in profile.operators:
            like = _signature(run)
            twins = sites.get(like) or [(None, None)]
            layer, place = twins[seen[like] % len(twins)]
            seen[like] += 1
            key = like, (run.layer or layer, _given_place(run.source) or place)
            examples[key] = run
            counts[key][number] += 1
            seconds[key][number] += _less(run.seconds, cost * len(run.inner)) / calls
    return [
        OperatorUse(
            run.name,
            run.role,
            statistics.median_low(counts[key]) / calls,
            seconds[key],
            run.operands or (),
            tuple(dict.fromkeys(run.inner)),
            *key[1],
        )
        for key, run in examples.items()
        if statistics.median_low(counts[key])
    ]


def _given_place(source: str | None) -> CodePlace | None:
    file, _, line = (source or "").rpartition(":")
    return CodePlace(file, int(line)) if line.isdigit() else None


def _sites(traced: TracedBatch) -> dict[Hashable, list[_Site]]:
    """The layer and the line of each run. One in a backward pass has those of its forward run."""
    tracer = traced.tracer
    place_of = cache(tracer.place)
    origins = defaultdict(set)
    for run in traced.operators:
        origins[tracer.index_at(run.started)].add(run.forward_started)
    sites: dict[Hashable, list[_Site]] = defaultdict(list)
    for run in traced.operators:
        own, forward = tracer.index_at(run.started), tracer.index_at(run.forward_started)
        spans = [tracer.spans[index] for index in (forward, own) if index is not None]
        layer = next((span.layer for span in spans if span.layer), None)
        # A line that differentiates only this one run is in a backward function of the user's.
        if len(origins[own]) == 1:
            spans.reverse()
        place = next((place_of(span.line) for span in spans if span.line), None)
        sites[_signature(run)].append((layer, place))
    return sites


def _line_times(traced: TracedBatch) -> list[LineTime]:
    tracer = traced.tracer
    in_operators: dict[int | None, float] = defaultdict(float)
    for run in traced.operators:
        in_operators[tracer.index_at(run.started)] += run.seconds
    seconds: dict[tuple[Line, str | None], float] = defaultdict(float)
    hits: Counter[tuple[Line, str | None]] = Counter()
    for index, span in enumerate(tracer.spans):
        if span.line and span.start >= traced.started:
            own = (span.end - span.start) / 1e9 - in_operators.get(index, 0.0)
            seconds[span.line, span.layer] += max(own, 0.0)
            hits[span.line, span.layer] += span.hit
    return [
        LineTime(tracer.place(line), total, hits[line, layer], layer)
        for (line, layer), total in seconds.items()
    ]


def _steadiest(repeats: Sequence[list[LineTime]]) -> list[LineTime]:
    """Each line's least time, since a disturbance only adds."""
    least: dict[Hashable, LineTime] = {}
    for lines in repeats:
        for one in lines:
            key = one.place, one.layer
            if key not in least or one.seconds < least[key].seconds:
                least[key] = one
    return list(least.values())
