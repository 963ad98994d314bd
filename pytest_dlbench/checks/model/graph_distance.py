"""How far one value of a graph is from the right one."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.tolerance import Errors

# Attention masks add -10,000 or less. Such elements would set the scale and hide any error in the
# others, so they are measured apart.
_MASKED_BELOW = -5000
_WRONG = Errors(math.inf, math.inf, math.inf)


def distance(got: Array, truth: Array) -> Errors:
    """It is infinite if the shapes differ, or any integer, string or element that is not finite."""
    if got.shape != truth.shape:
        return _WRONG
    if not (tolerance.is_float(truth) and tolerance.is_float(got)):
        return Errors() if np.array_equal(got, truth) else _WRONG
    finite = np.isfinite(truth)
    if not np.array_equal(got[~finite], truth[~finite], equal_nan=True):
        return _WRONG
    errors = Errors()
    masked = truth < _MASKED_BELOW
    for part in (finite & masked, finite & ~masked):
        scale = max(tolerance.rms(truth[part]), tolerance.least_scale("fp32"))
        errors = errors.at_least(tolerance.measure(got[part], truth[part], scale), 1)
    return errors


@dataclass(frozen=True)
class ComparedTensors:
    """A value as the runtime gives it, and as it should be."""

    name: str
    got: Array
    truth: Array

    def fault(self, errors: Errors, allowed: Errors, advice: str) -> Fault:
        name, got, truth = self.name, self.got, self.truth
        if got.shape != truth.shape:
            detail = f"got {list(got.shape)}, expected {list(truth.shape)}"
            return Fault(f"{name} has the wrong shape", detail, tensor=name, advice=advice)
        if not tolerance.is_float(truth):
            how = f"{tolerance.count_different(got, truth)} of {truth.size} elements differ"
        elif math.isfinite(errors.l2):
            how = f"it is {errors.describe(allowed)}"
        else:
            how = "it is not finite in the same places"
        fault = Fault(
            f"{name} is wrong", f"against the reference {how}", tensor=name, advice=advice
        )
        if got.dtype.kind in "fiub" and truth.dtype.kind in "fiub":
            fault.evidence = lambda: (got, truth)
        return fault


def paired(got: Tensors, truth: Tensors) -> list[ComparedTensors]:
    """The numbers of one map, such as a row's probabilities, are measured together."""
    if unmatched := got.keys() ^ truth.keys():
        name = min(unmatched)
        detail = f"only the {'runtime' if name in got else 'reference'} returns it"
        raise Fault(f"{name} is wrong", detail, tensor=name)
    pairs, maps = [], defaultdict(list)
    for name, right in truth.items():
        if "][" in name and right.shape == got[name].shape == () and tolerance.is_float(right):
            maps[name.rpartition("[")[0]].append(name)
        else:
            pairs.append(ComparedTensors(name, got[name], right))
    for name, keys in maps.items():
        ours, right = (np.array([side[key] for key in keys]) for side in (got, truth))
        pairs.append(ComparedTensors(name, ours, right))
    return pairs
