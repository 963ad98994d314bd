"""Code that draws random numbers, such as dropout.

Every side is seeded alike before each call. If the truth then draws the same numbers as the kernel,
nothing more is needed. If it does not, the kernel is checked against itself, and against the
reference in distribution.
"""

import math
from dataclasses import replace

import numpy as np

from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Fault, percent
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.side import Evaluator, Outcome, Request, Values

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
    """Compares each output's mean, as a multiple of the reference's, and its mean square."""
    pilots = [reference.run(values, reseeded(request, -k)).outputs for k in range(-4, 0)]
    means = {name: np.mean([pilot[name] for pilot in pilots], axis=0) for name in pilots[0]}

    def moments(side: Evaluator, first: int) -> dict[str, list[list[float]]]:
        found: dict[str, list[list[float]]] = {name: [] for name in means}
        for offset in range(first, first + _DRAWS):
            outputs = side.run(values, reseeded(request, offset)).outputs
            for name, mean in means.items():
                if name not in outputs or outputs[name].shape != mean.shape:
                    raise Fault(f"{name} has the wrong shape", f"expected {list(mean.shape)}")
                array = outputs[name].astype(np.float64)
                found[name].append([float(np.vdot(array, mean)), float(np.vdot(array, array))])
        return found

    ours, theirs = moments(kernel, 100), moments(reference, 200)
    for name in means:
        a, b = np.array(ours[name]), np.array(theirs[name])
        error, size = np.abs(a.mean(axis=0) - b.mean(axis=0)), np.abs(b).mean(axis=0)
        spread = np.sqrt((a.var(axis=0, ddof=1) + b.var(axis=0, ddof=1)) / _DRAWS)
        allowed = _STANDARD_ERRORS * spread + 2 * FORMATS[precision].floor * size
        for index, moment in enumerate(("mean", "mean square")):
            if not error[index] <= allowed[index]:
                raise Fault(
                    f"{name} has the wrong distribution",
                    f"over {_DRAWS} seeds its {moment} is off by "
                    f"{percent(error[index] / size[index])}"
                    f", allowed {percent(allowed[index] / size[index])}",
                    tensor=name,
                )
