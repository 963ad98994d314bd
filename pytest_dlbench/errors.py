"""What can go wrong. Every message names the cause and the next step."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches


@dataclass(frozen=True)
class Failure:
    """Why a check failed.

    Attributes:
        message: What the user is shown.
        seed: The seed with which `--dl-seed` repeats it.
        tensor: The output or gradient that was wrong.
        sizes: The size of each `Dim` in the example that failed.
        regime: The kind of values in that example.
        layouts: The memory layouts of its inputs, by name.
        shape: The shape of `tensor`.
        worst_index: Where in it the largest error is.
        l1, l2, max: Its error, by each of these norms.
        error_map: A coarse grid of the largest errors over it. One that is not finite is None.
        gave_up: The code may be right, but the check could not show it.
    """

    message: str
    seed: int
    tensor: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    regime: str | None = None
    layouts: dict[str, str] = field(default_factory=dict)
    shape: list[int] | None = None
    worst_index: list[int] | None = None
    l1: float | None = None
    l2: float | None = None
    max: float | None = None
    error_map: list[list[float | None]] | None = None
    gave_up: bool = False


class DlbenchError(Exception):
    """A benchmark or an option that cannot be used as it is written."""


class CannotRun(DlbenchError):
    """A benchmark that cannot run here, as on a device that is absent, and so is skipped."""


class NotInstalled(CannotRun):
    """A framework, tool or data set that is not installed."""


class OutOfMemory(DlbenchError):
    """A benchmark that does not fit in memory."""


class CheckFailed(AssertionError):
    """The code under test gave a wrong answer, or could not be shown to give the right one."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def unknown(what: str, name: object, known: Iterable[str]) -> DlbenchError:
    """The error for a name that is not one of `known`."""
    choices = list(known)
    guess = suggestion(name, choices)
    return DlbenchError(f"Unknown {what} {name!r}.{guess} Choose from: {', '.join(choices)}.")


def suggestion(name: object, known: Sequence[str]) -> str:
    """A sentence to append, which names the nearest of `known`. It is empty if none is near."""
    close = get_close_matches(str(name).lower(), known, n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""
