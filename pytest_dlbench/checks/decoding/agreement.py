"""Whether the calls that are timed give the logits that they should."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.decoding.layerwise import token_errors
from pytest_dlbench.checks.decoding.prompts import Prompts
from pytest_dlbench.checks.faults import Fault, beyond

# Compiled or on a GPU, a mixture rounds otherwise, and may send a row's token to another expert.
# If that befell one row in four, it would still hardly befall the same row in this many tries.
_TRIES = 8


@dataclass(frozen=True)
class Answers:
    """Logits and the right ones, each as (calls, batch, vocabulary).

    The first call is the prompt's if `first_call` is 0, and else that decode step.
    """

    got: Array
    expected: Array
    first_call: int = 0

    @property
    def are_identical(self) -> bool:
        return np.array_equal(self.got, self.expected)

    @property
    def errors(self) -> Array:
        return token_errors(self.got, self.expected)


def lasting_fault(
    first: Answers, try_again: Callable[[], Answers], prompts: Prompts, limit: float
) -> Fault | None:
    """That of a row whose logits are beyond `limit` in every try."""
    wrong = first.errors > limit
    for _ in range(_TRIES - 1):
        if wrong.any():
            wrong &= try_again().errors > limit
    if not wrong.any():
        return None
    index, row = map(int, np.argwhere(wrong)[0])
    call = first.first_call + index
    token = prompts.depth - 1 + call - int(prompts.padding[row])
    error = float(first.errors[index, row])
    how_wrong = beyond(error, limit) if math.isfinite(error) else "not finite"
    return Fault(
        f"{'decode' if call else 'prefill'} is wrong",
        f"at token {token} of row {row}, the logits are {how_wrong}",
        tensor="logits",
        evidence=lambda: (first.got[index, row], first.expected[index, row]),
    )
