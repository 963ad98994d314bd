"""Outputs that depend on which of several tied scores is chosen, as a router's experts do.

Any choice is right, so such an example has no one answer. Ties are broken only along the last axis,
and alike in all tensors. `x > y` at `x == y`, and `sign` at zero, still have to match.
"""

from collections.abc import Iterator

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, values
from pytest_dlbench.checks.faults import Discard
from pytest_dlbench.checks.kernel import subgradients
from pytest_dlbench.checks.kernel.expectation import Arrays, Expectation
from pytest_dlbench.checks.tolerance import is_float

_WITH_TIES = (examples.TIES, examples.WHOLE, examples.ZEROS)
# Each draw gives an order and its reverse. A row with at most so many answers has then shown them
# all: one of four is missed in 64 orders once in a hundred million times.
_DRAWS = 32
_FEW_ANSWERS = 4


def require_one_answer(expected: Expectation, outside: Arrays) -> None:
    """Raise `Discard` if another choice among tied scores can account for the wrong outputs."""
    names = [name for name in outside if name in expected.outcome.outputs]
    if expected.example.regime not in _WITH_TIES or not names:
        return
    if not all(is_float(expected.truth[name]) and expected.truth[name].ndim for name in names):
        return
    if all(_is_a_choice(expected, name, outside[name]) for name in names):
        raise Discard(f"{names[0]} depends on which of several tied values is chosen")


def _is_a_choice(expected: Expectation, name: str, got: Array) -> bool:
    """Each wrong row has to be one of its answers, or to have too many for all to be seen."""
    truth = expected.truth[name]
    limit = expected.allowed(name).worst * expected.element_scales(name)

    def rows_differ(one: Array, other: Array) -> Array:
        is_close = np.abs(one - other) <= limit
        return np.asarray(expected.where_defined(name, ~is_close).any(axis=-1))

    unexplained = rows_differ(got, truth)
    upwards = subgradients.upward_steps(expected)
    shifted = _one_sided_limits(expected, name, upwards)
    # A row that jumps when all values move together sits on a step, and not on a tie.
    if len(shifted) < 2 or any((unexplained & rows_differ(one, truth)).any() for one in shifted):
        return False
    answers: list[Array] = []
    counts = np.zeros(unexplained.shape, int)
    for answer in _in_other_orders(expected, name, upwards):
        counts += np.all([rows_differ(answer, earlier) for earlier in answers], axis=0)
        answers.append(answer)
        unexplained &= rows_differ(got, answer) & (counts <= _FEW_ANSWERS)
        if not unexplained.any():
            return True
    return False


def _in_other_orders(expected: Expectation, name: str, upwards: Arrays) -> Iterator[Array]:
    rng = values.generator(expected.example.seed, "orders")
    lengths = sorted({step.shape[-1] for step in upwards.values() if step.ndim})
    for _ in range(_DRAWS):
        factors = {length: rng.uniform(-1, 1, length) for length in lengths}
        steps = {
            source: step * factors[step.shape[-1]] for source, step in upwards.items() if step.ndim
        }
        yield from _one_sided_limits(expected, name, steps)


def _one_sided_limits(expected: Expectation, name: str, steps: Arrays) -> list[Array]:
    """What an output tends to as these steps shrink to nothing, on each side that has an answer.

    A step that breaks a tie also moves the output along its slope, and that can exceed the
    tolerance. A second step adds as much again but no second jump, so the slope can be taken out.
    """
    limits = []
    for side in (1, -1):
        near, far = (expected.truth_at(expected.moved(steps, side * times)) for times in (1, 2))
        if name in near and name in far:
            limits.append(2 * near[name] - far[name])
    return limits
