"""Picks out the kernel's tensors that have a right answer at the timed precision."""

import math

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, tolerance
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.missing_writes import unwritten
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome
from pytest_dlbench.checks.tensor_names import is_write, written_path

# At a row of zeros, a gradient this many times its usual size is set by an epsilon alone, which
# may differ between dtypes, as that of torch's RMSNorm does. Empirical.
_SET_BY_EPSILON = 1e4
# Confident logits make a loss a thousand times smaller. This leaves room for a regularizer in it.
_SMALL_LOSS = 0.1


def select(expected: Expectation, outcome: Outcome) -> Arrays:
    """The kernel's tensors that can be compared with the truth.

    Raises `Fault` if one is missing or misshapen, and `Discard` if a needed one has no answer.
    """
    got = _without_scratch(expected, expected.request.tensors(outcome))
    _require_same_outputs(expected, outcome)
    _require_same_shapes(expected, got)
    truth = _without_scratch(expected, expected.truth)
    if not expected.oracle.has_reference:
        # Which entries an object gains may depend on the dtype, and on what it held already.
        truth = {name: a for name, a in truth.items() if written_path(name) in expected.values}
    got |= unwritten(expected.case, expected.values, got, truth)
    for name in got.keys() & truth.keys() & expected.case.stored_in_fp8.keys():
        got[name] = _right_where_out_of_range(expected, name, got[name])
    got = _with_an_answer(expected, got)
    only_finite = expected.example.regime == examples.CONFIDENT and not _is_exact_loss(
        expected, got
    )
    for name in got.keys() & expected.gradient_sources.keys():
        if only_finite or not _gradient_has_digits(expected, name, got[name]):
            got[name] = _right_where_finite(expected, name, got[name])
    if any(np.isnan(expected.truth[name]).any() for name in expected.undefined):
        # A NaN spreads differently through different code. Only outputs beside it are compared.
        got = {name: array for name, array in got.items() if name in expected.outcome.outputs}
    if expected.example.regime == examples.PLAIN:
        _require_same_infinities(expected, got)
    return got


def _is_exact_loss(expected: Expectation, got: Arrays) -> bool:
    """Whether confident logits have made an output small, and the kernel has kept its digits.

    If none is small, the inputs only looked like logits and labels. Code that works in half
    precision throughout loses a small loss, and its gradient with it.
    """
    outputs = expected.outcome.outputs.keys() & expected.usual.keys()
    is_loss = any(expected.sizes[n] < _SMALL_LOSS * expected.usual[n].small for n in outputs)
    return is_loss and outputs_keep_digits(expected, got)


def outputs_keep_digits(expected: Expectation, answer: Arrays) -> bool:
    """Whether its outputs are near the truth's beside their own size, however small that is."""
    for name in answer.keys() & expected.outcome.outputs.keys():
        if tolerance.is_float(answer[name]):
            error = expected.where_defined(name, answer[name] - expected.truth[name])
            if not tolerance.rms(error) <= BLUNT * expected.sizes[name]:
                return False
    return True


def not_finite(expected: Expectation, name: str, array: Array, claim: str) -> Fault:
    """The fault of a tensor that is not finite in the same places as the truth."""
    truth = expected.truth[name]
    count = tolerance.count_different(np.isfinite(array), np.isfinite(truth))
    return Fault(
        f"{name} {claim}",
        f"in {max(count, 1)} of {array.size} elements",
        tensor=name,
        evidence=lambda: (array, truth),
    )


def _without_scratch(expected: Expectation, tensors: Arrays) -> Arrays:
    """A rival is held to the kernel, but not to what the kernel leaves in its scratch space."""
    case = expected.case
    if not case.is_rival:
        return dict(tensors)
    return {
        name: array
        for name, array in tensors.items()
        if name in expected.outcome.outputs or not case.arguments.is_declared(written_path(name))
    }


def _require_same_outputs(expected: Expectation, outcome: Outcome) -> None:
    ours = [name for name in outcome.outputs if not is_write(name)]
    theirs = [name for name in expected.outcome.outputs if not is_write(name)]
    if set(ours) == set(theirs):
        return
    detail = f"got {len(ours)} tensors, expected {len(theirs)}"
    if inside := [name for name in ours if name in outcome.in_objects and name not in theirs]:
        detail += f", counting those inside objects, such as {inside[0]}"
    advice = "Make the reference return the same tensors, in the same order."
    raise Fault("the outputs do not match", detail, advice=advice)


def _require_same_shapes(expected: Expectation, got: Arrays) -> None:
    for name, array in got.items():
        if name in expected.truth and array.shape != expected.truth[name].shape:
            detail = f"got {list(array.shape)}, expected {list(expected.truth[name].shape)}"
            raise Fault(f"{name} has the wrong shape", detail, tensor=name)


def _right_where_out_of_range(expected: Expectation, name: str, array: Array) -> Array:
    """Above the range of 8 bits a kernel may saturate or overflow, and below it underflow."""
    number = FORMATS[expected.case.stored_in_fp8[name]]
    truth = expected.truth[name]
    saturated = ~np.isfinite(array) | (array == np.sign(truth) * number.largest)
    is_above = (np.abs(truth) > number.largest) & saturated
    is_below = np.abs(array - truth) <= number.smallest / 2
    return np.where(is_above | is_below, truth, array)


def _with_an_answer(expected: Expectation, got: Arrays) -> Arrays:
    """Only a drawn example's gradients and state may go without one. Otherwise it is discarded."""
    kept = {}
    for name, array in got.items():
        if name not in expected.truth:
            continue
        reason = _why_no_answer(expected, name, array)
        if reason is None:
            kept[name] = array
        elif expected.example.timed_values or name in expected.outcome.outputs:
            raise Discard(f"{name} {reason}")
    return kept


def _why_no_answer(expected: Expectation, name: str, array: Array) -> str | None:
    if name in expected.undefined and not _is_partly_masked(expected, name):
        return "is not finite even in the exact computation"
    if _rightly_overflows(expected, name, array):
        return f"overflows {expected.case.cell.dtype}"
    return None


def _is_partly_masked(expected: Expectation, name: str) -> bool:
    """Whether a tensor that is not all finite can be compared in the rest, as masked logits can."""
    if expected.undefined[name].all():
        return False
    if name not in expected.outcome.outputs:
        return expected.has_only_poles(name)
    return not (expected.example.timed_values and np.isnan(expected.truth[name]).any())


def _rightly_overflows(expected: Expectation, name: str, array: Array) -> bool:
    truth = expected.truth[name]
    limit = tolerance.overflow_limit(expected.case.cell.dtype)
    # The L2 norm bounds the largest element, which spares a pass over most tensors.
    return (
        tolerance.is_float(array)
        and expected.sizes[name] * math.sqrt(truth.size) > limit
        and tolerance.abs_max(expected.where_defined(name, truth)) > limit
        and not tolerance.all_finite(array)
    )


def _gradient_has_digits(expected: Expectation, name: str, array: Array) -> bool:
    """Whether correct code can be expected to get this gradient's value, at these inputs."""
    regime = expected.example.regime
    if regime == examples.ZEROS:
        return expected.sizes[name] < _SET_BY_EPSILON * max(expected.usual.get(name, [math.inf]))
    if not expected.is_extreme:
        return True
    if regime == examples.TINY or not tolerance.all_finite(array):
        return False
    if regime == examples.LARGE_8 or expected.excess(name, array) <= 1:
        return True
    # At larger scales, a saturated softmax leaves nothing but the rounding error of huge terms.
    return expected.acts_elementwise(expected.gradient_sources[name])


def _right_where_finite(expected: Expectation, name: str, array: Array) -> Array:
    """The truth in place of a gradient that has only to be finite, if the reference has one."""
    acceptable = np.isfinite(array) | (name not in expected.reference_at_precision)
    return np.where(acceptable, expected.truth[name], array)


def _require_same_infinities(expected: Expectation, got: Arrays) -> None:
    for name in got.keys() & expected.undefined.keys() & expected.outcome.outputs.keys():
        truth = expected.truth[name]
        infinite = np.isinf(truth)
        if not np.array_equal(got[name][infinite], truth[infinite]):
            raise not_finite(expected, name, got[name], "is not infinite where it should be")
