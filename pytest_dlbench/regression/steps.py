"""Where a series of times changes: at once, or little by little."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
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
_CREEP_WINDOWS = (30, 100, 300, 10**9)


@dataclass(frozen=True)
class Step:
    """`at` is the first point of the new level. `ratio` is the new time over the old."""

    at: int
    ratio: float


@dataclass(frozen=True)
class Changes:
    """Attributes:
    creep: The ratio that it has gained since `creep_from`, beyond its steps.
    last: The last point over the level before it, if it is far out and too new to be a step.
    """

    steps: list[Step]
    creep: float | None = None
    creep_from: int = 0
    last: float | None = None


def _spread(values: Array) -> float:
    return max(float(stats.median_abs_deviation(values, scale="normal")), _LEAST_NOISE)


def _without_spikes(logs: Array, noise: float) -> Array:
    """A running median follows a step, and not a lone slow run."""
    usual = ndimage.median_filter(logs, 2 * _SHORTEST - 1, mode="mirror")
    return np.where(np.abs(logs - usual) > 3 * noise, usual, logs)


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
        return Changes([], last=_far_out(logs, 0, None))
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
    steps = [
        Step(at, _height(clean, a, at, b))
        for a, at, b in zip(edges, edges[1:], edges[2:], strict=False)
    ]
    for step in steps:
        clean[step.at :] -= math.log(step.ratio)
    return Changes(steps, *_creep(clean), _far_out(logs, edges[-2], noise))


def _height(logs: Array, start: int, at: int, end: int) -> float:
    """From the runs near it, so that creep on either side is not counted in."""
    return math.exp(logs[at : min(at + 20, end)].mean() - logs[max(at - 20, start) : at].mean())


def _creep(logs: Array) -> tuple[float | None, int]:
    """The most that it has risen steadily up to now, over the last runs or over them all."""
    found: tuple[float | None, int] = None, 0
    for length in {min(window, len(logs)) for window in _CREEP_WINDOWS if len(logs) >= 10}:
        part, x = logs[-length:], np.arange(length)
        slope, offset = np.polyfit(x, part, 1)
        error = _error_of_means(part - slope * x - offset, length - 2) / math.sqrt(x.var() * length)
        ends = max(length // 6, _SHORTEST)
        risen = min(
            float(slope) * (length - 1), 1.2 * float(part[-ends:].mean() - part[:ends].mean())
        )
        if slope > 3.5 * error and math.exp(risen) > max(1 + LIMIT, found[0] or 0):
            found = math.exp(risen), len(logs) - length
    return found


def _far_out(logs: Array, start: int, noise: float | None) -> float | None:
    """With too few runs to know the noise, only a change that none would explain."""
    if not len(level := logs[start:-1]):
        return None
    change = float(logs[-1] - np.median(level[-20:]))
    least = max(4 * noise, 2 * math.log1p(LIMIT)) if noise else math.log(1.5)
    return math.exp(change) if change > least else None
