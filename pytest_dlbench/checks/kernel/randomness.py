"""Code that draws random numbers, such as dropout.

Every implementation is seeded alike before each call. If the truth then draws the same numbers as
the kernel, nothing more is needed. If it does not, the kernel is checked against itself, and
against the reference in distribution.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Fault, beyond
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values

# A few elements can be dropped alike by chance, so outputs smaller than this are compared under
# several other seeds instead of one. Empirical.
_SMALL_OUTPUT = 1000
_SEEDS_IF_SMALL = 4

# Two precisions can share a stream and still round a rare draw to either side of a threshold. So
# this many elements are compared, in no more than this many calls. Empirical.
_ELEMENTS_TO_COMPARE = 50_000
_MOST_CALLS_TO_COMPARE = 40
# An element that is off by more than this came from another draw: it is 13 epsilons even in bf16.
_ANOTHER_DRAW = 0.1

# A distribution is compared over this many calls of each side, after a few that estimate the mean.
_CALLS = 12
_CALLS_FOR_THE_MEAN = 4
# Offsets to the seed, which keep the three series of calls independent.
_MEAN_SEED = 1
_KERNEL_SEED = 100
_REFERENCE_SEED = 200
# For normal statistics, Student's t with 22 degrees of freedom exceeds this once in 17 million.
_STANDARD_ERRORS = 8

# The columns of `_statistics`. One for each axis follows these.
_MEAN = 0
_MEAN_SQUARE = 1


def follows_seed(case: Case, values: Values, request: Request, precision: str) -> bool:
    """Whether the kernel's outputs change with the seed, and are the same for the same seed."""
    noise = FORMATS[precision].floor

    def run(offset: int) -> Outcome:
        return case.kernel.run(values, _reseeded(request, offset))

    start = run(0)
    largest = max((array.size for array in start.outputs.values()), default=0)
    seeds = _SEEDS_IF_SMALL if largest < _SMALL_OUTPUT else 1
    spread = max(_distance(start, run(offset)) for offset in range(1, seeds + 1))
    if spread <= noise and not case.adapter.seeds_cheaply:
        # A traced graph keeps the seed that it was traced with. Seeding only rewinds it.
        unseeded = case.kernel.run(values, replace(_reseeded(request, 0), seeded=False))
        spread = _distance(start, unseeded)
    if spread <= noise:
        return False
    return not _distance(start, run(0)) > noise


def draw_the_same(kernel: Evaluator, other: Evaluator, values: Values, request: Request) -> bool:
    """Whether the two draw the same numbers from the same seed, element for element."""
    compared = 0
    for offset in range(_MOST_CALLS_TO_COMPARE):
        ours = kernel.run(values, _reseeded(request, offset)).outputs
        theirs = other.run(values, _reseeded(request, offset)).outputs
        for name, array in ours.items():
            if name not in theirs or theirs[name].shape != array.shape:
                return False
            truth = _finite_floats(theirs[name])
            errors = tolerance.measure(_finite_floats(array), truth, tolerance.rms(truth) or 1.0)
            if errors.worst > _ANOTHER_DRAW:
                return False
            compared += array.size
        if compared >= _ELEMENTS_TO_COMPARE:
            break
    return True


def require_same_distribution(
    kernel: Evaluator, reference: Evaluator, values: Values, request: Request, precision: str
) -> None:
    """Compare a few statistics of each output, over calls that are not seeded in between."""

    def calls(evaluator: Evaluator, seed_offset: int, count: int) -> Iterator[Values]:
        for index in range(count):
            asked = replace(_reseeded(request, seed_offset + index), seeded=index == 0)
            yield evaluator.run(values, asked).outputs

    means = _means(list(calls(reference, _MEAN_SEED, _CALLS_FOR_THE_MEAN)))
    ours = _statistics_by_call(calls(kernel, _KERNEL_SEED, _CALLS), means)
    theirs = _statistics_by_call(calls(reference, _REFERENCE_SEED, _CALLS), means)
    for name in means:
        _require_same_statistics(name, ours[name], theirs[name], precision)


def _reseeded(request: Request, offset: int) -> Request:
    """The same forward pass with other random numbers."""
    example = replace(request.example, seed=request.example.seed + offset, timed_values=False)
    if request.order > 1:
        return replace(request, example=example)
    # The inputs still ask for gradients, as code may need them to, but none flows back.
    return replace(request, example=example, constant=frozenset(request.outputs))


def _finite_floats(array: Array) -> Array:
    return tolerance.finite_part(1.0 * array)


def _distance(one: Outcome, other: Outcome) -> float:
    """The largest relative difference between their outputs."""
    largest = 0.0
    for name, array in one.outputs.items():
        if name not in other.outputs or other.outputs[name].shape != array.shape:
            return math.inf
        if not np.array_equal(array, other.outputs[name]):
            ours = _finite_floats(array)
            difference = ours - _finite_floats(other.outputs[name])
            largest = max(largest, tolerance.rms(difference) / (tolerance.rms(ours) or 1.0))
    return largest


def _means(calls: list[Values]) -> dict[str, Array]:
    """The mean of each output that has the same shape in every call."""
    return {
        name: np.mean([outputs[name] for outputs in calls], axis=0)
        for name in calls[0]
        if len({outputs[name].shape for outputs in calls}) == 1
    }


def _statistics_by_call(calls: Iterator[Values], means: Values) -> dict[str, Array]:
    """For each output, a table with a row for each call and a column for each statistic."""
    rows: dict[str, list[list[float]]] = {name: [] for name in means}
    for outputs in calls:
        for name, mean in means.items():
            if name not in outputs or outputs[name].shape != mean.shape:
                raise Fault(f"{name} has the wrong shape", f"expected {list(mean.shape)}")
            rows[name].append(_statistics(outputs[name], mean))
    return {name: np.array(table) for name, table in rows.items()}


def _statistics(output: Array, mean: Array) -> list[float]:
    """The output's part along the mean, its sum of squares, and its correlation along each axis.

    Independent deviations average out along an axis. Those of `one_mask_for_all_rows` do not.
    """
    output = _finite_floats(output).astype(np.float64)
    mean = _finite_floats(mean).astype(np.float64)
    deviation = (output - mean) * np.sign(mean)
    correlations = [float((deviation.sum(axis=axis) ** 2).sum()) for axis in range(output.ndim)]
    return [tolerance.dot(output, mean), tolerance.dot(output, output), *correlations]


def _statistic_label(column: int) -> str:
    if column == _MEAN:
        return "mean"
    if column == _MEAN_SQUARE:
        return "mean square"
    return f"correlation along axis {column - _MEAN_SQUARE - 1}"


def _require_same_statistics(name: str, ours: Array, theirs: Array, precision: str) -> None:
    reference_varies = len(np.unique(theirs[:, _MEAN])) > _CALLS // 2
    if reference_varies and (ours == ours[0]).all():
        raise Fault(f"{name} is not random", "every call draws the same numbers", tensor=name)
    errors = np.abs(ours.mean(axis=0) - theirs.mean(axis=0))
    sizes = np.abs(theirs).mean(axis=0)
    standard_errors = np.sqrt((ours.var(axis=0, ddof=1) + theirs.var(axis=0, ddof=1)) / _CALLS)
    rounding = FORMATS[precision].floor * np.maximum(sizes, sizes[_MEAN_SQUARE])
    allowed = _STANDARD_ERRORS * standard_errors + rounding
    wrong = np.flatnonzero(~(errors <= allowed))
    if wrong.size:
        column = int(wrong[0])
        size = sizes[column] or sizes[_MEAN_SQUARE] or 1.0
        raise Fault(
            f"{name} has the wrong distribution",
            f"over {_CALLS} calls its {_statistic_label(column)} is "
            + beyond(errors[column] / size, allowed[column] / size),
            tensor=name,
        )
