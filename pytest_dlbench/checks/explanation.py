"""Turns a fault into the message and the record that the user gets."""

import math

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.errors import CheckFailed, Failure

_MAP_SIDE = 16


def failed(
    fault: Fault, example: Example, precision: str, seed: int, when: str = ""
) -> CheckFailed:
    with np.errstate(all="ignore"):
        return CheckFailed(_explain(fault, example, precision, seed, when))


def cannot_vouch(why: str, advice: str, seed: int) -> CheckFailed:
    message = f"The check cannot vouch for this code: {why}.\n{advice}."
    return CheckFailed(Failure(f"{message} To time it unchecked, pass check=False.", seed))


def _explain(fault: Fault, example: Example, precision: str, seed: int, when: str) -> Failure:
    sizes = ", ".join(f"{name}={size}" for name, size in example.sizes.items())
    circumstances = [
        precision,
        *(f"{name} {layout}" for name, layout in example.layouts.items()),
        *([example.regime] if example.regime != examples.PLAIN else []),
        *(["evaluation mode"] if example.evaluation else []),
        *([when] if when else []),
    ]
    place = f"at {sizes or 'the timed shape'} ({', '.join(circumstances)})"
    lines = [f"{fault.claim} {place}: {fault.detail}."]
    found = Failure("", seed, fault.tensor, dict(example.sizes), example.regime, example.layouts)
    fields = vars(found).copy()
    evidence = fault.evidence()
    if evidence is not None and evidence[0].size:
        got, expected = (np.asarray(array, np.float64) for array in evidence)
        error = _errors(got, expected)
        worst = np.unravel_index(np.argmax(error), error.shape)
        l1, l2, largest = float(error.sum()), float(np.sqrt((error**2).sum())), float(error.max())
        index = [int(i) for i in worst]
        lines += [
            f"Worst element {index} of shape {list(got.shape)}: "
            f"got {got[worst]:.6g}, expected {expected[worst]:.6g}.",
            f"Errors: L1 {l1:.3g}, L2 {l2:.3g}, max {largest:.3g}.",
        ]
        fields.update(shape=list(got.shape), worst_index=index, error_map=_coarse(error))
        fields.update(l1=_finite(l1), l2=_finite(l2), max=_finite(largest))
    lines += [fault.advice] if fault.advice else []
    if example.regime in (*examples.SCALES, examples.ZEROS):
        lines.append("If such values never occur, exclude them with Input(..., low=, high=).")
    fields["message"] = "\n".join(lines)
    return Failure(**fields)


def _errors(got: Array, expected: Array) -> Array:
    agree = (got == expected) | np.isnan(expected)
    return np.where(agree, 0.0, np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _coarse(error: Array) -> list[list[float | None]]:
    """The largest error in each cell of a grid: the last axis across, all the others down."""
    grid = error.reshape(-1, error.shape[-1] if error.ndim else 1)
    for axis, length in enumerate(grid.shape):
        starts = np.arange(min(length, _MAP_SIDE)) * length // min(length, _MAP_SIDE)
        grid = np.maximum.reduceat(grid, starts, axis=axis)
    return [[_finite(float(f"{cell:.3g}")) for cell in row] for row in grid]
