"""A fault that unlucky values could explain counts unless other values clear the code."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault

T = TypeVar("T")

# Far more than the number of planned examples, so that a retry does not repeat one of their seeds.
_SEED_STRIDE = 7919


@dataclass(frozen=True)
class RetryRule:
    """How much evidence it takes to clear a doubtful fault.

    Attributes:
        retries: The most sets of other values to try.
        passes_needed: How many of them have to pass.
        repeat_counts: Whether a second doubtful fault in the same tensor settles the matter.
    """

    retries: int
    passes_needed: int
    repeat_counts: bool


# A kernel's example is cheap, and one pass could be luck too. The counts are empirical.
KERNEL = RetryRule(retries=4, passes_needed=2, repeat_counts=False)
# A model's example is dear. It compares so many tensors that chance may strike one on each attempt,
# but hardly the same one twice. The counts are empirical.
LAYERS = RetryRule(retries=2, passes_needed=1, repeat_counts=True)


@dataclass(frozen=True)
class Attempt(Generic[T]):
    """What came of checking one set of values. It is empty if they had no right answer.

    Attributes:
        result: What the check returned, if it passed.
        faults: What it found if not, the worst first.
    """

    result: T | None = None
    faults: Sequence[Fault] = ()


def confirm(
    faults: Sequence[Fault],
    example: Example,
    attempt: Callable[[Example], Attempt[T]],
    rule: RetryRule,
) -> T:
    """Try `example` with other values, and return the first pass if they clear these faults.

    Otherwise this raises the `Fault` that settled the matter.
    """
    seen: set[str | None] = set()
    _raise_if_certain(faults, seen)
    passed: list[T] = []
    for retry in range(1, rule.retries + 1):
        if rule.repeat_counts:
            seen |= {fault.tensor for fault in faults}
        tried = attempt(
            replace(example, seed=example.seed + _SEED_STRIDE * retry, timed_values=False)
        )
        if tried.faults:
            faults = tried.faults
            retries_left = rule.retries - retry
            if len(passed) + retries_left < rule.passes_needed:
                break
            _raise_if_certain(faults, seen)
        elif tried.result is not None:
            passed.append(tried.result)
            if len(passed) == rule.passes_needed:
                return passed[0]
    raise faults[0]


def _raise_if_certain(faults: Sequence[Fault], seen: Collection[str | None]) -> None:
    for fault in faults:
        if not fault.doubtful or fault.tensor in seen:
            raise fault
