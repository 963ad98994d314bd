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
    upwards = subgradients.upward_steps(expected)
    shifted = list(map(dict, expected.differences(upwards).sides))
    reordered = list(_in_other_orders(expected, upwards))
    if all(_is_a_choice(expected, name, outside[name], shifted, reordered) for name in names):
        raise Discard(f"{names[0]} depends on which of several tied values is chosen")


def _in_other_orders(expected: Expectation, upwards: Arrays) -> Iterator[Arrays]:
    rng = values.generator(expected.example.seed, "orders")
    lengths = sorted({step.shape[-1] for step in upwards.values() if step.ndim})
    for _ in range(_DRAWS):
        factors = {length: rng.uniform(-1, 1, length) for length in lengths}
        steps = {
            name: step * factors[step.shape[-1]] for name, step in upwards.items() if step.ndim
        }
        yield from map(dict, expected.differences(steps).sides)


def _is_a_choice(
    expected: Expectation, name: str, got: Array, shifted: list[Arrays], reordered: list[Arrays]
) -> bool:
    """Each wrong row has to be one of its answers, or to have too many for all to be seen."""
    answers = [one[name] for one in reordered if name in one]
    if not answers or not all(name in one for one in shifted):
        return False
    truth = expected.truth[name]
    limit = expected.allowed(name).worst * expected.element_scales(name)

    def same_rows(one: Array, other: Array) -> Array:
        return np.asarray((np.abs(one - other) <= limit).all(axis=-1))

    # A row that changes when all values move together sits on a step, and not on a tie.
    is_steady = np.all([same_rows(one[name], truth) for one in shifted], axis=0)
    is_seen = np.any([same_rows(got, answer) for answer in answers], axis=0)
    counts = np.zeros(is_seen.shape, int)
    for at, answer in enumerate(answers):
        counts += ~np.any(
            [np.zeros_like(is_seen), *(same_rows(answer, a) for a in answers[:at])], axis=0
        )
    return bool((same_rows(got, truth) | (is_steady & (is_seen | (counts > _FEW_ANSWERS)))).all())
