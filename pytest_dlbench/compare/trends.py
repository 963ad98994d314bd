"""Where a series of times changes: at once, or little by little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats

Array = NDArray[np.float64]

LIMIT = 0.05
# A level has to last this many runs. One that is shorter cannot be told from a bad moment.
_SHORTEST = 3
_LEAST_NOISE = 0.002
# In standard errors. A series' best split by chance is about three.
_SURELY = 4.0
# Creep may begin or end this many runs before the newest, or at even places over them all.
_RECENT = (4, 7, 10, 15, 22, 30, 45, 70, 100, 150)


@dataclass(frozen=True)
class Step:
    """`at` is the first point of the new level. `ratio` is the new time over the old."""

    at: int
    ratio: float


@dataclass(frozen=True)
class Rise:
    """From the point `start` to the point `end`, the time grew by `ratio`."""

    start: int
    end: int
    ratio: float


@dataclass(frozen=True)
class Changes:
    """Attributes:
    creep: What it has gained little by little, beyond its steps, and has kept.
    recent: The last point or two, if they are far above their level and too new to be a step.
    """

    steps: list[Step]
    creep: Rise | None = None
    recent: Step | None = None


def _spread(values: Array) -> float:
    return max(float(stats.median_abs_deviation(values, scale="normal")), _LEAST_NOISE)


def _without_spikes(logs: Array, noise: float) -> Array:
    """A running median follows a step, and not a lone slow run."""
    usual = ndimage.median_filter(logs, 2 * _SHORTEST - 1, mode="nearest")
    limit, edge = np.full(len(logs), 3 * noise), _SHORTEST - 1
    usual[:edge], usual[-edge:] = usual[edge], usual[-edge - 1]
    # At the ends it lags behind a slope.
    limit[:edge] = limit[-edge:] = _far(noise)
    return np.where(np.abs(logs - usual) > limit, usual, logs)


def _residuals(logs: Array, edges: Sequence[int]) -> Array:
    return np.concatenate([logs[a:b] - logs[a:b].mean() for a, b in pairwise(edges)])


def _error_of_means(residuals: Array, freedom: int) -> float:
    """The deviation that a mean goes by. Neighbouring runs are alike, which makes it larger."""
    total = float(residuals @ residuals)
    alike = float(residuals[1:] @ residuals[:-1]) / total if total else 0.0
    # The estimate is low by about this much, in a short series cut into pieces.
    alike = min(max(alike + 2 * (len(residuals) - freedom + 1) / len(residuals), 0.0), 0.8)
    return max(math.sqrt(total / max(freedom, 1) * (1 + alike) / (1 - alike)), _LEAST_NOISE)


def _sureness(raw: Array, logs: Array, edges: Sequence[int], error: float) -> float:
    """How many standard errors high a step is. One that a straight line explains is not."""
    start, at, end = edges
    before, after = logs[start:at], logs[at:end]
    sign = np.sign(after.mean() - before.mean())
    rises = [after.mean() - before.mean()]
    # Two slow runs close together pass for a level, so a short one counts by its weakest run.
    rises += list(raw[at:end] - before.mean()) if end - at < 2 * _SHORTEST else []
    rises += list(after.mean() - raw[start:at]) if at - start < 2 * _SHORTEST else []
    height = float(min(sign * rise for rise in rises))
    x = np.arange(end - start)
    line = logs[start:end] - np.polyval(np.polyfit(x, logs[start:end], 1), x)
    level = _residuals(logs, (start, at, end))
    if height < math.log1p(LIMIT) or line @ line < level @ level:
        return 0.0
    return height / (error * math.sqrt(1 / len(before) + 1 / len(after)))


def _placed(logs: Array, edges: Sequence[int], noise: float) -> int:
    """The likeliest place nearby. A point far from both levels has no say."""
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


def find(seconds: Sequence[float]) -> Changes:
    logs = np.log(np.asarray(seconds, float))
    if len(logs) < 2 * _SHORTEST:
        return Changes([], recent=_far_out(logs, 0, None))
    import ruptures

    noise = max(_spread(np.diff(logs)) / math.sqrt(2), _LEAST_NOISE)
    clean = _without_spikes(logs, noise)
    search: Any = ruptures.KernelCPD("linear", min_size=_SHORTEST).fit(clean - clean.mean())
    edges = [0, *map(int, search.predict(pen=2.5 * noise**2 * math.log(len(logs))))]
    freedom = len(logs) - len(edges) + 1
    needed = float(stats.t.isf(stats.norm.sf(_SURELY), max(freedom, 1)))
    while edges[2:]:
        error = _error_of_means(_residuals(clean, edges), len(logs) - len(edges) + 1)
        sure = [_sureness(logs, clean, edges[at : at + 3], error) for at in range(len(edges) - 2)]
        if min(sure) >= needed:
            break
        del edges[1 + int(np.argmin(sure))]
    for index in range(1, len(edges) - 1):
        edges[index] = _placed(logs, edges[index - 1 : index + 2], noise)
    steps, creep, misfit = _explained(clean, edges, noise)
    for step in steps:
        # A short, steep slope is cut into steps that miss a part of it.
        fewer = [edge for edge in edges if edge != step.at]
        others, slope, left = _explained(clean, fewer, noise)
        if slope and slope.start < step.at <= slope.end and left < misfit - (_SURELY * noise) ** 2:
            edges, steps, creep, misfit = fewer, others, slope, left
    early = _early_step(logs[: edges[1]], noise) if not creep or creep.start else []
    return Changes(early + steps, creep, _far_out(logs, edges[-2], noise))


def _explained(
    logs: Array, edges: Sequence[int], noise: float
) -> tuple[list[Step], Rise | None, float]:
    """The steps at these edges, any creep beyond them, and the squares that are left."""
    steps = [
        Step(edges[at + 1], _height(logs, *edges[at : at + 3])) for at in range(len(edges) - 2)
    ]
    level = logs.copy()
    for step in steps:
        level[step.at :] -= math.log(step.ratio)
    return steps, *_creep(level, noise)


def _far(noise: float) -> float:
    return max(4 * noise, 2 * math.log1p(LIMIT))


def _early_step(logs: Array, noise: float) -> list[Step]:
    """Nothing makes two runs fast by chance, so the first two can be a level."""
    short = _SHORTEST - 1
    first, later = logs[:short], logs[short : short + 5]
    if len(later) < _SHORTEST or later.min() - first.max() < _far(noise):
        return []
    return [Step(short, math.exp(np.median(later) - first.mean()))]


def _height(logs: Array, start: int, at: int, end: int) -> float:
    """From the runs near it, so that creep on either side is not counted in."""
    return math.exp(logs[at : min(at + 20, end)].mean() - logs[max(at - 20, start) : at].mean())


def _creep(logs: Array, noise: float) -> tuple[Rise | None, float]:
    """The best fit of a level, a steady slope and another level, and the squares that are left."""
    if (count := len(logs)) < 10:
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
    rise = Rise(int(spans[best][0]), int(spans[best][1]), math.exp(height))
    return rise if sure else None, float(left @ left)


def _far_out(logs: Array, start: int, noise: float | None) -> Step | None:
    """With too few runs to know the noise, only a change that none would explain."""
    for at in range(max(len(logs) - _SHORTEST + 1, start + 1), len(logs)):
        changes = logs[at:] - np.median(logs[start:at][-5:])
        if changes.min() > (_far(noise) if noise else math.log(1.5)):
            return Step(at, math.exp(changes.mean()))
    return None
