"""The other implementations that a benchmark races, and what becomes of one that fails."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from pytest_dlbench import retirement
from pytest_dlbench.adapter import Adapter, is_out_of_memory
from pytest_dlbench.checks import naming_any_loss, summary
from pytest_dlbench.errors import CheckFailed, DlbenchError, OutOfMemory
from pytest_dlbench.results.records import RivalOutcome, Timing, UntimedRival
from pytest_dlbench.timing import Workload

T = TypeVar("T")
U = TypeVar("U")

_LONGEST_REASON = 300


class RivalDroppedOut(Exception):
    """Ends a race in which a rival has failed. The others then start again."""


def has_any(rival: object) -> bool:
    """Whether a test's `rival=` names anything to race."""
    return bool(rival) if isinstance(rival, Mapping) else rival is not None


def require_names(rival: object) -> None:
    if isinstance(rival, list | tuple | set):
        raise DlbenchError('rival= takes several as a dict, such as rival={"native": fn}.')
    if isinstance(rival, Mapping):
        for name in rival:
            if not (isinstance(name, str) and name.strip()):
                raise DlbenchError(f"rival= has the key {name!r}. Give each rival a name as text.")


class Rivals:
    """What a test gave as `rival=`.

    One of a dict that fails drops out of the race. A lone rival is all that the test is about, so
    its failure is the test's.

    Attributes:
        given: Each one's callable or optimizer, by name.
        untimed: Those that have dropped out, by name.
    """

    def __init__(
        self,
        adapter: Adapter,
        rival: Any = None,
        name_of: Callable[[Any], str] = str,
        has_reference: bool = True,
    ) -> None:
        self._adapter = adapter
        self._has_reference = has_reference
        self._may_drop_out = isinstance(rival, Mapping)
        self.given: dict[str, Any] = {}
        if self._may_drop_out:
            self.given = dict(rival)
        elif rival is not None:
            self.given = {name_of(rival): rival}
        self.untimed: dict[str, UntimedRival] = {}

    def remaining(self, items: Mapping[str, T]) -> dict[str, T]:
        """The items of the rivals that are still in the race."""
        return {name: item for name, item in items.items() if name not in self.untimed}

    def each(self, items: Mapping[str, T], step: Callable[[T], U]) -> dict[str, U]:
        """Take a step with each remaining rival's item. Returns the results of those that pass."""
        results = {}
        for name, item in self.remaining(items).items():
            with self.blaming(name):
                results[name] = step(item)
        return results

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Around the work of one rival. If that fails, the rest of the block is left out."""
        try:
            with naming_any_loss(f"the rival {name}" if self._may_drop_out else "the rival"):
                yield
        except RivalDroppedOut:
            raise
        except Exception as error:
            if self._may_drop_out and not retirement.lost_device_error(error):
                self.untimed[name] = UntimedRival(name, self._outcome(error), _reason(error))
            elif isinstance(error, CheckFailed):
                message = f"The rival does not compute the same thing: {error.failure.message}"
                raise CheckFailed(replace(error.failure, message=message)) from error.__cause__
            else:
                raise

    def watched(self, name: str, workload: Workload) -> Workload:
        """The same calls. If one fails, it raises `RivalDroppedOut`."""

        @contextmanager
        def batch(calls: int) -> Iterator[Callable[[], object]]:
            with self.blaming(name), workload.batch(calls) as run:
                yield run
            if name in self.untimed:
                raise RivalDroppedOut

        return replace(workload, batch=batch)

    def settled(self, timing: Timing) -> Timing:
        """After the second check, which a rival that has been timed may still fail."""
        timed = [rival for rival in timing.rivals if rival.name not in self.untimed]
        fastest = min(timed, key=lambda rival: rival.speedup.value, default=None)
        untimed = [self.untimed[name] for name in self.given if name in self.untimed]
        missing = dict(timing.missing)
        if fastest is None:
            missing["rival"] = "no rival could be timed" if untimed else "no rival= was given"
        return replace(timing, rival=fastest, rivals=timed, untimed_rivals=untimed, missing=missing)

    def _outcome(self, error: Exception) -> RivalOutcome:
        causes = [one for one in (error, error.__cause__) if one is not None]
        if isinstance(error, OutOfMemory) or any(
            is_out_of_memory(self._adapter, one) for one in causes
        ):
            return "out of memory"
        if not isinstance(error, CheckFailed):
            return "unsupported"
        if error.failure.gave_up:
            return "unverified"
        if error.__cause__:
            return "unsupported"
        # With no reference, nothing says which of the two is right.
        return "wrong" if self._has_reference else "differs"


def _reason(error: Exception) -> str:
    is_ours = isinstance(error, CheckFailed | DlbenchError)
    text = str(error).partition("\n")[0] if is_ours else summary(error)
    return text[:_LONGEST_REASON].rstrip(".")
