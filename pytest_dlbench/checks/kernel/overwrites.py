"""A kernel has to declare what it writes, unless the truth writes it too."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import error_text
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.request import Outcome, Request
from pytest_dlbench.checks.tensor_names import (
    is_buffer,
    is_write,
    write_name,
    written_path,
)

# A cache may hold hundreds of tensors.
_MOST_NAMED = 5


def require_declared(calls: Iterable[tuple[Expectation, Outcome]]) -> None:
    """Raise `Fault` if the kernel wrote to something that it had no right to, in any call."""
    writes = [(expected, *write) for expected, got in calls for write in _undeclared(expected, got)]
    if not writes:
        return
    expected, path, after = writes[0]
    found = overwritten(expected.case, [path for _, path, _ in writes])
    before = expected.values.get(path)
    if before is not None and before.shape == after.shape:
        found.evidence = lambda: (after, before)
    raise found


def overwritten(case: Case, paths: Sequence[str]) -> Fault:
    """The fault of writing to these tensors, with an `inplace=` that can be pasted as it is."""
    first, *others = dict.fromkeys(paths)
    detail = "the call changed it"
    if others:
        detail += f", and also {', '.join(others[:_MOST_NAMED])}"
    if len(others) > _MOST_NAMED:
        detail += f" and {len(others) - _MOST_NAMED} more"
    declaration = True if set(paths) & set(case.trainable) else case.arguments.inplace_with(paths)
    advice = f"If that is intended, pass inplace={declaration}."
    return Fault(f"{first} was overwritten", detail, tensor=first, advice=advice)


def explained(case: Case, fault: Fault) -> Fault:
    """If autograd refused one of the first call's writes, a call on copies shows all of them."""
    cause = fault.__cause__
    if not (isinstance(cause, Exception) and error_text.is_about_overwriting(cause)):
        return fault
    case.arguments.copied |= {slot.name for slot in case.arguments.slots}
    forward = Request(case.timed, case.cell.dtype, training=True, record=False)
    paths: list[str] = []
    for request in (forward, replace(forward, record=True, sources=case.differentiated)):
        with suppress(Exception):  # The first error is then the one to report.
            paths += case.run_timed_values(request).changed
    declared = case.arguments.inplace
    paths = [path for path in paths if path not in declared and not is_buffer(path)]
    return overwritten(case, paths) if paths else fault


def _undeclared(expected: Expectation, outcome: Outcome) -> Iterator[tuple[str, Array]]:
    stored = {
        written_path(name): array
        for name, array in outcome.outputs.items()
        if is_write(name) and name not in expected.truth
    }
    for path, after in (outcome.changed | stored).items():
        allowed = (
            _is_declared(expected, path)
            or _is_state(expected, path)
            or _is_bookkeeping(expected, path, after)
        )
        if not allowed:
            yield path, after


def _is_declared(expected: Expectation, path: str) -> bool:
    arguments = expected.case.arguments
    if path in expected.case.trainable and arguments.inplace:
        return True
    return path in arguments.inplace or arguments.is_declared(path)


def _is_state(expected: Expectation, path: str) -> bool:
    """Whether it is meant to change, so that its new value is compared instead."""
    if is_buffer(path):
        return True
    if write_name(path) not in expected.truth:
        return False
    if expected.oracle.has_reference:
        return True
    # The truth is the kernel's own, so its write proves nothing. A tensor that the test gave may be
    # state, such as running statistics. One that is drawn for an `Input` is not.
    arguments = expected.case.arguments
    drawn = {slot.name for slot in arguments.slots if slot.spec and not slot.in_object}
    return arguments.owner(path) is not None and path not in drawn


def _is_bookkeeping(expected: Expectation, path: str, after: Array) -> bool:
    """Whether it is a counter in an argument, or a new entry that the kernel caches there."""
    arguments = expected.case.arguments
    owner = arguments.owner(path)
    if owner is None or path in expected.values:
        return False
    is_counter = not after.shape and after.dtype.kind == "i"
    if is_counter or not expected.oracle.has_reference:
        return True
    # If the reference writes to this argument, it defines what the argument gains.
    by_reference = (written_path(name) for name in expected.truth if is_write(name))
    return all(arguments.owner(written) != owner for written in by_reference)
