"""Code that draws random numbers, such as dropout.

Every side is seeded alike before each call. If the truth then draws the same numbers as the kernel,
nothing more is needed. If it does not, the kernel is checked against itself, and against the
reference in distribution.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values

_DRAWS = 12
_MOST_DRAWS, _ELEMENTS_TO_SEE = 40, 50_000
_STANDARD_ERRORS = 8


def reseeded(request: Request, offset: int) -> Request:
    """The same forward pass with other random numbers."""
    example = replace(request.example, seed=request.example.seed + offset, timed_values=False)
    return replace(request, example=example, sources=request.sources if request.order > 1 else ())


def distance(one: Outcome, other: Outcome) -> float:
    """The largest relative difference between their outputs."""
    largest = 0.0
    for name, array in one.outputs.items():
        if name not in other.outputs or other.outputs[name].shape != array.shape:
            return math.inf
        if not np.array_equal(array, other.outputs[name]):
            a, b = (
                np.nan_to_num(1.0 * x, posinf=0, neginf=0) for x in (array, other.outputs[name])
            )
            largest = max(largest, tolerance.rms(a - b) / (tolerance.rms(a) or 1.0))
    return largest


def alike(kernel: Evaluator, other: Evaluator, values: Values, request: Request) -> bool:
    """Whether they draw the same numbers.

    Two precisions can share a stream and still round a rare draw to either side of a threshold,
    so this looks at many elements, and at each one.
    """
    seen = 0
    for offset in range(_MOST_DRAWS):
        ours, theirs = (s.run(values, reseeded(request, offset)).outputs for s in (kernel, other))
        for name, array in ours.items():
            if name not in theirs or theirs[name].shape != array.shape:
                return False
            truth = np.nan_to_num(1.0 * theirs[name], posinf=0, neginf=0)
            got = np.nan_to_num(1.0 * array, posinf=0, neginf=0)
            if tolerance.measure(got, truth, tolerance.rms(truth) or 1.0).worst > 0.1:
                return False
            seen += array.size
        if seen >= _ELEMENTS_TO_SEE:
            break
    return True


def require_same_distribution(
    kernel: Evaluator, reference: Evaluator, values: Values, request: Request, precision: str
) -> None:
    """Compares a few statistics of each output, over calls that are not seeded in between."""

    def draws(side: Evaluator, first: int, count: int) -> Iterator[dict[str, Array]]:
        for offset in range(first, first + count):
            asked = replace(reseeded(request, offset), seeded=offset == first)
            yield side.run(values, asked).outputs

    pilots = list(draws(reference, 1, 4))
    names = [name for name in pilots[0] if len({p[name].shape for p in pilots}) == 1]
    means = {name: np.mean([pilot[name] for pilot in pilots], axis=0) for name in names}

    def statistics(side: Evaluator, first: int) -> dict[str, Array]:
        found: dict[str, list[list[float]]] = {name: [] for name in means}
        for outputs in draws(side, first, _DRAWS):
            for name, mean in means.items():
                if name not in outputs or outputs[name].shape != mean.shape:
                    raise Fault(f"{name} has the wrong shape", f"expected {list(mean.shape)}")
                found[name].append(_statistics(outputs[name], mean))
        return {name: np.array(rows) for name, rows in found.items()}

    ours, theirs = statistics(kernel, 100), statistics(reference, 200)
    for name, mean in means.items():
        a, b = ours[name], theirs[name]
        if (a == a[0]).all() and len(np.unique(b[:, 0])) > _DRAWS // 2:
            raise Fault(f"{name} is not random", "every call draws the same numbers", tensor=name)
        error, size = np.abs(a.mean(axis=0) - b.mean(axis=0)), np.abs(b).mean(axis=0)
        spread = np.sqrt((a.var(axis=0, ddof=1) + b.var(axis=0, ddof=1)) / _DRAWS)
        allowed = _STANDARD_ERRORS * spread + FORMATS[precision].floor * np.maximum(size, size[1])
        labels = ["mean", "mean square", *(f"correlation along axis {k}" for k in range(mean.ndim))]
        for index in np.flatnonzero(~(error <= allowed)):
            against = size[index] or size[1] or 1.0
            raise Fault(
                f"{name} has the wrong distribution",
                f"over {_DRAWS} calls its {labels[index]} is "
                + beyond(error[index] / against, allowed[index] / against),
                tensor=name,
            )


def _statistics(output: Array, mean: Array) -> list[float]:
    """Deviations that are independent along an axis average out. One mask for all rows does not."""
    array, mean = (
        np.nan_to_num(1.0 * x, posinf=0, neginf=0).astype(np.float64) for x in (output, mean)
    )
    deviation = (array - mean) * np.sign(mean)
    along = [float((deviation.sum(axis=axis) ** 2).sum()) for axis in range(array.ndim)]
    return [float(np.vdot(array, mean)), float(np.vdot(array, array)), *along]
