"""Where a series of times changes: at once, or little by little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats

Array = NDArray[np.float64]

# The smallest change that is reported, as a fraction.
LIMIT = 0.05
# A level has to last this many runs. One that is shorter cannot be told from a bad moment.
_SHORTEST = 3
_LEAST_NOISE = 0.002
# In standard errors. A series' best split by chance is about three.
_SURELY = 4.0
# Creep may begin or end this many runs before the newest, or at even places over them all.
_RECENT = (4, 7, 10, 15, 22, 30, 45, 70, 100, 150)


@dataclass(frozen=True)
class LevelStep:
    """A sudden change of level. `at` is its first point, and `ratio` its time over the old one."""

    at: int
    ratio: float


@dataclass(frozen=True)
class Creep:
    """A gradual slowdown, by `ratio` from the point `start` to the point `end`."""

    start: int
    end: int
    ratio: float


@dataclass(frozen=True)
class Trend:
    """How a series of times has changed.

    Attributes:
        steps: Its sudden changes, oldest first.
        creep: What it has gained little by little, beyond its steps, and has kept.
        recent: The last point or two, if they are far above their level and too new to be a step.
    """

    steps: list[LevelStep]
    creep: Creep | None = None
    recent: LevelStep | None = None


class _Fit(NamedTuple):
    """The steps at some edges, any creep beyond them, and the sum of the squares that are left."""

    edges: Sequence[int]
    steps: list[LevelStep]
    creep: Creep | None
    misfit: float


def find(seconds: Sequence[float]) -> Trend:
    """Below, `edges` are where each level starts, followed by the length of the series."""
    logs = np.log(np.asarray(seconds, float))
    if len(logs) < 2 * _SHORTEST:
        return Trend([], recent=_recent_rise(logs, 0, None))
    noise = max(_spread(np.diff(logs)) / math.sqrt(2), _LEAST_NOISE)
    clean = _without_spikes(logs, noise)
    edges = _sure_edges(logs, clean, _candidate_edges(clean, noise))
    for index in range(1, len(edges) - 1):
        edges[index] = _likeliest_place(logs, edges[index - 1 : index + 2], noise)
    fit = _best_fit(clean, edges, noise)
    steps = fit.steps
    if not fit.creep or fit.creep.start > 0:
        steps = _early_step(logs[: fit.edges[1]], noise) + steps
    return Trend(steps, fit.creep, _recent_rise(logs, fit.edges[-2], noise))


def _candidate_edges(logs: Array, noise: float) -> list[int]:
    import ruptures

    search: Any = ruptures.KernelCPD("linear", min_size=_SHORTEST).fit(logs - logs.mean())
    return [0, *map(int, search.predict(pen=2.5 * noise**2 * math.log(len(logs))))]


def _sure_edges(raw: Array, clean: Array, candidates: Sequence[int]) -> list[int]:
    """Drops the least sure step, until all that are left are sure."""
    edges = list(candidates)
    freedom = len(raw) - len(edges) + 1
    needed = float(stats.t.isf(stats.norm.sf(_SURELY), max(freedom, 1)))
    while len(edges) > 2:
        error = _error_of_means(_residuals(clean, edges), len(raw) - len(edges) + 1)
        sure = [_sureness(raw, clean, edges[at : at + 3], error) for at in range(len(edges) - 2)]
        if min(sure) >= needed:
            break
        del edges[1 + int(np.argmin(sure))]
    return edges


def _best_fit(logs: Array, edges: Sequence[int], noise: float) -> _Fit:
    """A short, steep slope is first cut into steps, which miss a part of it. This undoes that."""
    best = _fit(logs, edges, noise)
    for at in edges[1:-1]:
        other = _fit(logs, [edge for edge in best.edges if edge != at], noise)
        is_in_creep = other.creep is not None and other.creep.start < at <= other.creep.end
        if is_in_creep and other.misfit < best.misfit - (_SURELY * noise) ** 2:
            best = other
    return best


def _spread(values: Array) -> float:
    return max(float(stats.median_abs_deviation(values, scale="normal")), _LEAST_NOISE)


def _without_spikes(logs: Array, noise: float) -> Array:
    """Replaces outliers with a running median, which follows a step and not a lone slow run."""
    usual = ndimage.median_filter(logs, 2 * _SHORTEST - 1, mode="nearest")
    limit = np.full(len(logs), 3 * noise)
    edge = _SHORTEST - 1
    usual[:edge] = usual[edge]
    usual[-edge:] = usual[-edge - 1]
    # At the ends it lags behind a slope.
    limit[:edge] = limit[-edge:] = _clear_change(noise)
    return np.where(np.abs(logs - usual) > limit, usual, logs)


def _residuals(logs: Array, edges: Sequence[int]) -> Array:
    return np.concatenate([logs[a:b] - logs[a:b].mean() for a, b in pairwise(edges)])


def _error_of_means(residuals: Array, freedom: int) -> float:
    """The deviation for the error of a mean, enlarged because neighbouring runs are correlated."""
    total = float(residuals @ residuals)
    correlation = float(residuals[1:] @ residuals[:-1]) / total if total else 0.0
    # The estimate is low by about this much, in a short series cut into pieces.
    correlation += 2 * (len(residuals) - freedom + 1) / len(residuals)
    correlation = min(max(correlation, 0.0), 0.8)
    variance = total / max(freedom, 1) * (1 + correlation) / (1 - correlation)
    return max(math.sqrt(variance), _LEAST_NOISE)


def _sureness(raw: Array, logs: Array, edges: Sequence[int], error: float) -> float:
    """How many standard errors high a step is. It is 0 if a straight line fits better."""
    start, at, end = edges
    before, after = logs[start:at], logs[at:end]
    sign = np.sign(after.mean() - before.mean())
    rises = [after.mean() - before.mean()]
    # Two slow runs close together pass for a level, so a short one counts by its weakest run.
    if end - at < 2 * _SHORTEST:
        rises.extend(raw[at:end] - before.mean())
    if at - start < 2 * _SHORTEST:
        rises.extend(after.mean() - raw[start:at])
    height = float(min(sign * rise for rise in rises))
    x = np.arange(end - start)
    line = logs[start:end] - np.polyval(np.polyfit(x, logs[start:end], 1), x)
    level = _residuals(logs, (start, at, end))
    if height < math.log1p(LIMIT) or line @ line < level @ level:
        return 0.0
    return height / (error * math.sqrt(1 / len(before) + 1 / len(after)))


def _likeliest_place(logs: Array, edges: Sequence[int], noise: float) -> int:
    """Where the middle edge's step most likely is. Points far from both levels are ignored."""
    start, at, end = edges
    first, last = max(at - 8, start + 1), min(at + 8, end - 1)
    old, new = np.median(logs[start:at]), np.median(logs[at:end])
    # Beside a step that dwarfs the noise, a point a few deviations out still belongs to its level.
    noise = max(noise, float(abs(new - old)) / 8)
    near = logs[first - 1 : last + 1]
    far = (max(old, new) + 3 * noise < near) | (near < min(old, new) - 4 * noise)
    gain = np.where(
        far,
        0.0,
        np.minimum((near - old) ** 2, 16 * noise**2) - np.minimum((near - new) ** 2, 16 * noise**2),
    )
    totals = np.cumsum(gain)[:-1]
    best = np.flatnonzero(totals <= totals.min() + 1e-15)
    return first + int(best[len(best) // 2])


def _fit(logs: Array, edges: Sequence[int], noise: float) -> _Fit:
    steps = [
        LevelStep(edges[at + 1], _height(logs, *edges[at : at + 3])) for at in range(len(edges) - 2)
    ]
    level = logs.copy()
    for step in steps:
        level[step.at :] -= math.log(step.ratio)
    return _Fit(edges, steps, *_creep(level, noise))


def _clear_change(noise: float) -> float:
    """A log ratio that is large enough to be believed of one or two runs."""
    return max(4 * noise, 2 * math.log1p(LIMIT))


def _early_step(logs: Array, noise: float) -> list[LevelStep]:
    """Nothing makes two runs fast by chance, so the first two can be a level."""
    short = _SHORTEST - 1
    first, later = logs[:short], logs[short : short + 5]
    if len(later) < _SHORTEST or later.min() - first.max() < _clear_change(noise):
        return []
    return [LevelStep(short, math.exp(np.median(later) - first.mean()))]


def _height(logs: Array, start: int, at: int, end: int) -> float:
    """A step's ratio, from the runs near it, so that creep on either side is not counted in."""
    return math.exp(logs[at : min(at + 20, end)].mean() - logs[max(at - 20, start) : at].mean())


def _creep(logs: Array, noise: float) -> tuple[Creep | None, float]:
    """The best fit of a level, a steady slope and another level, and the squares that are left."""
    count = len(logs)
    if count < 10:
        return None, 0.0
    places = {*np.linspace(0, count - 1, 14).round().astype(int), *(count - 1 - n for n in _RECENT)}
    spans = [(a, b) for a, b in combinations(sorted(places), 2) if a >= 0 and b - a > _SHORTEST]
    starts, ends = np.array(spans).T[:, :, None]
    shapes = np.clip((np.arange(count) - starts) / (ends - starts), 0, 1)
    shapes -= shapes.mean(1, keepdims=True)
    lengths = np.linalg.norm(shapes, axis=1)
    scores = shapes @ logs / lengths
    # Of those that fit about as well, the longest.
    fitting = scores**2 >= (scores**2).max() - 4 * noise**2
    best = int(((ends - starts)[:, 0] * fitting).argmax())
    height = float(scores[best] / lengths[best])
    left = logs - logs.mean() - height * shapes[best]
    sure = height > math.log1p(LIMIT) and scores[best] > _SURELY * _error_of_means(left, count - 4)
    creep = Creep(int(spans[best][0]), int(spans[best][1]), math.exp(height)) if sure else None
    return creep, float(left @ left)


def _recent_rise(logs: Array, start: int, noise: float | None) -> LevelStep | None:
    """The last point or two, if they are far above the level that begins at `start`."""
    # With too few runs to know the noise, it takes a change that no noise would explain.
    least = _clear_change(noise) if noise else math.log(1.5)
    for at in range(max(len(logs) - _SHORTEST + 1, start + 1), len(logs)):
        changes = logs[at:] - np.median(logs[start:at][-5:])
        if changes.min() > least:
            return LevelStep(at, math.exp(changes.mean()))
    return None
