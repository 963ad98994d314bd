"""Decides whether what the kernel computed is right."""

import math

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.faults import Discard, Fault, beyond
from pytest_dlbench.checks.kernel import kinks
from pytest_dlbench.checks.kernel.expectation import Expectation, Tensors
from pytest_dlbench.checks.missing_writes import unwritten
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome
from pytest_dlbench.checks.tensor_names import (
    UPSTREAM,
    input_key,
    is_buffer,
    is_write,
    write_name,
    written_path,
)

# An error within this many times the tolerance has to show again with other values.
_MARGINAL = 4


def compare(trial: Expectation, outcome: Outcome) -> float:
    """Raises `Fault` or `Discard`. Otherwise returns the largest relative L2 error."""
    _require_untouched(trial, outcome)
    got, truth = (
        {name: array for name, array in tensors.items() if not _is_scratch(trial, name)}
        for tensors in (trial.tensors(outcome), trial.truth)
    )
    _require_same_shapes(trial, outcome, got)
    if not trial.oracle.has_reference:
        # Which entries an object gains may depend on the dtype, and on what it held already.
        given = trial.values.keys()
        truth = {n: a for n, a in truth.items() if written_path(n) in given}
    got = _comparable(trial, got | unwritten(trial.case, trial.values, got, truth))
    suspects = {name: array for name, array in got.items() if trial.excess(name, array) > 1}
    for name, array in list(suspects.items()):
        if not np.isfinite(trial.defined(name, array)).all():
            _require_reference_to_fail_too(trial, name, array)
    while suspects and trial.widen():
        suspects = {name: a for name, a in suspects.items() if trial.excess(name, a) > 1}
    if suspects:
        excused = kinks.excuse(trial, got, list(suspects))
        for name, array in suspects.items():
            excess = trial.excess(name, excused.near[name])
            if excess > 1:
                fault = _wrong(trial, outcome, name, array, doubtful=excess < _MARGINAL)
                # Beside a kink, or where terms cancel, unlucky values can cause any error.
                unlucky = excused.saw_kinks or trial.extreme or trial.is_ill_conditioned(name)
                if unlucky and not fault.doubtful:
                    fault.doubtful = fault.must_repeat = True
                raise fault
            # Rounding across a kink excuses single elements, never a steady lean one way.
            exact = excused.exact[name]
            if (
                exact.dtype.kind == "f"
                and trial.errors(name, exact).bias > trial.allowed(name).bias
            ):
                raise _wrong(trial, outcome, name, array, doubtful=True)
        got |= excused.near
    floats = [name for name, array in got.items() if array.dtype.kind == "f"]
    return 0.0 if trial.extreme else max((trial.errors(n, got[n]).l2 for n in floats), default=0.0)


def _require_untouched(trial: Expectation, outcome: Outcome) -> None:
    """What the kernel alone writes, it has to declare."""
    arguments = trial.case.arguments
    generated = {slot.name for slot in arguments.slots if slot.spec and not slot.in_object}
    stored = {
        written_path(name): array
        for name, array in outcome.outputs.items()
        if is_write(name) and name not in trial.truth
    }
    for name, after in (outcome.changed | stored).items():
        owner = arguments.owner(name)
        is_given = owner is not None and name not in generated
        is_state = is_buffer(name) or (
            write_name(name) in trial.truth and (trial.oracle.has_reference or is_given)
        )
        is_count = owner is not None and name not in trial.values and _is_whole_number(after)
        declared = name in arguments.inplace or arguments.is_declared(name)
        if owner is not None and name not in trial.values and _may_add_entries(trial, owner):
            continue
        if is_state or is_count or declared or (name in trial.case.trainable and arguments.inplace):
            continue
        key = "upstream" if name == UPSTREAM else input_key(owner or "")
        how = "True" if name in trial.case.trainable else f"[{key if key.isdigit() else repr(key)}]"
        before = trial.values.get(name)
        if before is not None and before.shape != after.shape:
            before = None
        raise Fault(
            f"{name} was overwritten",
            "the call changed it",
            tensor=name,
            evidence=lambda: None if before is None else (after, before),  # noqa: B023
            advice=f"If that is intended, pass inplace={how}.",
        )


def _may_add_entries(trial: Expectation, owner: str) -> bool:
    """A memo is the kernel's own affair, unless the reference says what the argument gains."""
    if not trial.oracle.has_reference:
        return True
    paths = (written_path(name) for name in trial.truth if is_write(name))
    return all(trial.case.arguments.owner(path) != owner for path in paths)


def _is_whole_number(array: Array) -> bool:
    return not array.shape and array.dtype.kind == "i"


def _require_same_shapes(trial: Expectation, outcome: Outcome, got: Tensors) -> None:
    ours, theirs = (
        [name for name in side.outputs if not is_write(name)] for side in (outcome, trial.outcome)
    )
    if set(ours) != set(theirs):
        detail = f"got {len(ours)} tensors, expected {len(theirs)}"
        if odd := [name for name in ours if name in outcome.in_objects and name not in theirs]:
            detail += f", counting those inside objects, such as {odd[0]}"
        advice = "Make the reference return the same tensors, in the same order."
        raise Fault("the outputs do not match", detail, advice=advice)
    for name, array in got.items():
        if name in trial.truth and array.shape != trial.truth[name].shape:
            detail = f"got {list(array.shape)}, expected {list(trial.truth[name].shape)}"
            raise Fault(f"{name} has the wrong shape", detail, tensor=name)


def _is_scratch(trial: Expectation, name: str) -> bool:
    """A rival is held to the kernel, and need not leave what that leaves in its scratch space."""
    case, path = trial.case, written_path(name)
    return case.is_rival and name not in trial.outcome.outputs and case.arguments.is_declared(path)


def _comparable(trial: Expectation, got: Tensors) -> Tensors:
    """The tensors that have a right answer at this precision."""
    got = {name: array for name, array in got.items() if name in trial.truth}
    usable = {name: array for name, array in got.items() if not _out_of_reach(trial, name, array)}
    for name in got.keys() - usable.keys():
        if trial.request.example.timed_values or name in trial.outcome.outputs:
            raise Discard(f"{name} {_out_of_reach(trial, name, got[name])}")
    for name in usable.keys() & trial.gradient_names.keys():
        if not _gradient_has_digits(trial, name, usable[name]):
            finite = np.isfinite(usable[name]) | (name not in trial.rounded)
            usable[name] = np.where(finite, trial.truth[name], usable[name])
    if any(np.isnan(trial.truth[name]).any() for name in trial.undefined):
        # A NaN spreads differently through different code. Only outputs beside it are judged.
        usable = {name: array for name, array in usable.items() if name in trial.outcome.outputs}
    for name in usable.keys() & trial.undefined.keys():
        infinite = np.isinf(trial.truth[name])
        plain = trial.request.example.regime == examples.PLAIN
        if plain and not np.array_equal(usable[name][infinite], trial.truth[name][infinite]):
            raise _not_finite(trial, name, usable[name], "is not infinite where it should be")
    return usable


def _gradient_has_digits(trial: Expectation, name: str, array: Array) -> bool:
    """If not, it is only asked to be finite wherever the reference's is."""
    regime = trial.request.example.regime
    if regime == examples.ZEROS:
        # At a row of zeros it may be set by an epsilon alone, which can depend on the dtype.
        return trial.sizes[name] < 1e4 * max(trial.usual.get(name, [math.inf]))
    if not trial.extreme:
        return True
    if regime == examples.TINY or not np.isfinite(array).all():
        return False
    # Past this, a saturated softmax leaves nothing but the rounding error of huge terms.
    harmless = regime == examples.SPREAD or trial.excess(name, array) <= 1
    return harmless or trial.acts_elementwise(trial.gradient_names[name])


def _out_of_reach(trial: Expectation, name: str, array: Array) -> str | None:
    truth = trial.truth[name]
    if name in trial.undefined:
        timed = trial.request.example.timed_values
        masked = name in trial.outcome.outputs and not (timed and np.isnan(truth).any())
        if not masked or trial.undefined[name].all():
            return "is not finite even in the exact computation"
    info = trial.case.cell.dtype
    limit = FORMATS[info].largest
    # The root mean square bounds the largest element, which spares a pass over most tensors.
    if array.dtype.kind == "f" and trial.sizes[name] * math.sqrt(truth.size) > limit / 2:
        too_large = np.abs(trial.defined(name, truth)).max() > limit / 2
        if too_large and not np.isfinite(array).all():
            return f"overflows {info}"
    return None


def _require_reference_to_fail_too(trial: Expectation, name: str, array: Array) -> None:
    if all(np.isfinite(trial.defined(n, other)).all() for n, other in trial.rounded.items()):
        raise _not_finite(trial, name, array, "is not finite")
    raise Discard(f"{name} overflows {trial.case.cell.dtype}, in the reference too")


def _not_finite(trial: Expectation, name: str, array: Array, claim: str) -> Fault:
    truth = trial.truth[name]
    count = int((np.isfinite(array) != np.isfinite(truth)).sum())
    return Fault(
        f"{name} {claim}",
        f"in {max(count, 1)} of {array.size} elements",
        tensor=name,
        evidence=lambda: (array, truth),
    )


def _wrong(trial: Expectation, outcome: Outcome, name: str, array: Array, doubtful: bool) -> Fault:
    truth = trial.truth[name]
    if trial.gradient_names.get(name) in outcome.missing:
        return missing_gradient(name, array, truth)
    if array.dtype.kind == "f" and truth.dtype.kind == "f":
        errors, allowed = trial.errors(name, array), trial.allowed(name)
        error, limit = (errors.l2, allowed.l2) if errors.l2 > allowed.l2 else errors.over(allowed)
        # Scaled back to the tensor's own size, which is what a reader takes a percentage to be of.
        factor = trial.scale(name) / trial.sizes[name] if trial.sizes[name] > 1e-9 else 1.0
        factor = factor if errors.l2 > allowed.l2 else 1.0
        where = " in its worst element" if error == errors.worst != errors.l2 else ""
        detail = beyond(error * factor, limit * factor, where)
    else:
        detail = f"{int((array != truth).sum())} of {array.size} elements differ"
    return Fault(
        f"{name} is wrong", detail, tensor=name, evidence=lambda: (array, truth), doubtful=doubtful
    )


def missing_gradient(name: str, zeros: Array, truth: Array | None) -> Fault:
    return Fault(
        f"{name} is missing",
        "the backward pass gave none, and the true one is not zero",
        tensor=name,
        evidence=lambda: None if truth is None else (zeros, truth),
        advice="If that is intended, use Input(..., grad=False), or check the forward pass only.",
    )
