"""What every checker offers."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.digests import AnswerDigests
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.results.records import Check


class Checker(Protocol):
    """Shows that one piece of code is right. Each method raises `CheckFailed` if it cannot."""

    def check(self) -> Check:
        """Before timing. Returns the record of what was tried."""

    def check_again(self) -> None:
        """After timing, on the very objects that were timed, since code can go wrong with use."""


class CallChecker(Checker, Protocol):
    """The checker of a function or a model. Creating one makes the first calls."""

    case: Case
    first: FirstCalls

    def stage_for_timing(self, phase: str) -> StagedTensors:
        """The tensors to time that pass on, which `check_again` later fills with new values.

        The right answer for those values is worked out now. Otherwise code that goes wrong with
        use would be compared with its own wrong answers.
        """


@dataclass(frozen=True)
class CallCheckSettings:
    """What to check a function or a model for.

    Attributes:
        passes: "forward", "backward" or both. They are checked together, whichever one is timed.
        own_passes: Those of them in which no other test calls the timed callable.
        timed: Whether timing, and so a second check, will follow.
        is_later_process: The whole check has passed in another process, with the same seed.
    """

    reference: Callable[..., Any] | None
    passes: Collection[str]
    own_passes: Collection[str]
    seed: int
    order: int
    output_dtype: str | None
    timed: bool
    progress: Callable[[str], None]
    is_later_process: bool
    digests: AnswerDigests
