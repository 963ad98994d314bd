"""Turns a fault into the message and the record that the user gets. Every checker fails here."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, segments
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, Place
from pytest_dlbench.checks.numpy_state import own_numpy
from pytest_dlbench.errors import CheckFailed, Failure

# The error map is saved with the failure, so it has at most this many cells along each side.
_MAP_SIDE = 16


@dataclass(frozen=True)
class FailureReporter:
    """Raises `CheckFailed` for one check, which ran at this precision and with this seed."""

    precision: str
    seed: int

    def fail(self, fault: Fault, example: Example, when: str = "") -> NoReturn:
        """The code is wrong. `when` adds to the description of the example."""
        with np.errstate(all="ignore"):
            failure = self.describe(fault, example, when)
        raise CheckFailed(failure) from fault.__cause__

    def give_up(self, why: str, advice: str, cause: BaseException | None = None) -> NoReturn:
        """The code may be right, but that cannot be shown."""
        message = (
            f"The check cannot vouch for this code: {why}.\n"
            f"{advice}. To time it unchecked, pass check=False."
        )
        raise CheckFailed(Failure(message, self.seed, gave_up=True)) from cause

    @contextmanager
    def comparing(
        self, example: Example, when: str = "", advice: str = "Change the code or its inputs"
    ) -> Iterator[None]:
        """Around a comparison: fails on a `Fault`, and gives up with `advice` on a `Discard`."""
        try:
            with own_numpy():
                yield
        except Fault as fault:
            self.fail(fault, example, when)
        except Discard as discard:
            self.give_up(str(discard), advice, discard.__cause__)

    def describe(self, fault: Fault, example: Example, when: str = "") -> Failure:
        failure = Failure(
            message=f"{fault.claim} {self._place(example, when)}: {fault.detail}.",
            seed=self.seed,
            tensor=fault.tensor,
            sizes=dict(example.sizes),
            regime=example.regime,
            layouts=example.layouts,
        )
        evidence = fault.evidence()
        if evidence is not None and evidence[0].size:
            failure = _with_errors(failure, *evidence, fault.place)
        lines = [failure.message]
        if fault.advice:
            lines.append(fault.advice)
        if example.regime in (*examples.SCALES, examples.ZEROS):
            lines.append("If such values never occur, exclude them with Input(..., low=, high=).")
        return replace(failure, message="\n".join(lines))

    def _place(self, example: Example, when: str) -> str:
        circumstances = [self.precision]
        circumstances += [f"{name} {layout}" for name, layout in example.layouts.items()]
        if example.regime != examples.PLAIN:
            circumstances.append(example.regime)
        for spec, weights in example.segments.items():
            circumstances.append(segments.describe(spec, example.sizes, weights))
        if example.frozen:
            circumstances.append(f"with {' and '.join(example.frozen)} frozen")
        if example.evaluation:
            circumstances.append("evaluation mode")
        if when:
            circumstances.append(when)
        return f"at {examples.describe_sizes(example.sizes)} ({', '.join(circumstances)})"


def _with_errors(failure: Failure, got: Array, expected: Array, place: Place | None) -> Failure:
    digits = 6 if got.dtype.kind == "f" else 17
    got = np.asarray(got, np.float64)
    expected = np.asarray(expected, np.float64)
    error = _absolute_errors(got, expected)
    worst = np.unravel_index(np.argmax(error), error.shape)
    place = place or Place(got.shape, [range(size) for size in got.shape])
    worst_index = [along[int(at)] for along, at in zip(place.positions, worst, strict=True)]
    among = "" if place.shape == got.shape else f" in the {got.size:,} elements that were read back"
    l1 = float(error.sum())
    l2 = float(np.sqrt((error**2).sum()))
    largest = float(error.max())
    message = (
        f"{failure.message}\n"
        f"Worst element {worst_index} of shape {list(place.shape)}: "
        f"got {got[worst]:.{digits}g}, expected {expected[worst]:.{digits}g}.\n"
        f"Errors{among}: L1 {l1:.3g}, L2 {l2:.3g}, max {largest:.3g}."
    )
    return replace(
        failure,
        message=message,
        shape=list(place.shape),
        worst_index=worst_index,
        l1=_finite(l1),
        l2=_finite(l2),
        max=_finite(largest),
        error_map=_error_map(error),
    )


def _absolute_errors(got: Array, expected: Array) -> Array:
    agree = (got == expected) | np.isnan(expected)
    return np.where(agree, 0.0, np.nan_to_num(np.abs(got - expected), nan=np.inf, posinf=np.inf))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _error_map(error: Array) -> list[list[float | None]]:
    """The largest error in each cell of a grid: the last axis across, all the others down."""
    grid = error.reshape(-1, error.shape[-1] if error.ndim else 1)
    for axis, length in enumerate(grid.shape):
        starts = np.arange(min(length, _MAP_SIDE)) * length // min(length, _MAP_SIDE)
        grid = np.maximum.reduceat(grid, starts, axis=axis)
    return [[_finite(float(f"{cell:.3g}")) for cell in row] for row in grid]
