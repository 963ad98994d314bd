"""A kernel has to declare what it writes, unless the truth writes it too."""

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.request import Outcome
from pytest_dlbench.checks.tensor_names import (
    UPSTREAM,
    input_key,
    is_buffer,
    is_write,
    write_name,
    written_path,
)


def require_declared(expected: Expectation, outcome: Outcome) -> None:
    """Raise `Fault` if the kernel wrote to something that it had no right to."""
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
            raise _overwritten(expected, path, after)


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


def _overwritten(expected: Expectation, path: str, after: Array) -> Fault:
    before = expected.values.get(path)

    def evidence() -> tuple[Array, Array] | None:
        if before is None or before.shape != after.shape:
            return None
        return after, before

    return Fault(
        f"{path} was overwritten",
        "the call changed it",
        tensor=path,
        evidence=evidence,
        advice=f"If that is intended, pass inplace={_declaration(expected, path)}.",
    )


def _declaration(expected: Expectation, path: str) -> str:
    """The value of `inplace=` that would allow this write, as Python source."""
    if path in expected.case.trainable:
        return "True"
    if path == UPSTREAM:
        return "['upstream']"
    key = input_key(expected.case.arguments.owner(path) or "")
    return f"[{key}]" if key.isdigit() else f"[{key!r}]"
