"""Checks a call for the values of each `Choice` that are not timed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.checks import Choices, Combination
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError
from pytest_dlbench.results.records import Check

# Checks a call that has no choices left.
CheckCall = Callable[[Call], Check | None]


class CallChoices:
    """A call as the test wrote it. `timed` is that call with the first value of each choice."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._choices = Choices(call.args, call.kwargs)
        self.timed = self._chosen(self._choices.timed)

    def _chosen(self, combination: Combination) -> Call:
        args, kwargs = self._choices.arguments(combination)
        return replace(self._call, args=args, kwargs=kwargs)

    @contextmanager
    def naming(self, combination: Combination | None = None) -> Iterator[None]:
        """Around a check, whose failure then names its values: by default the timed ones."""
        try:
            yield
        except CheckFailed as failed:
            if not self._choices.timed:
                raise
            values = self._choices.describe(combination or self._choices.timed)
            message = f"With {values}: {failed.failure.message}"
            raise CheckFailed(replace(failed.failure, message=message)) from failed.__cause__

    def with_others(self, timed: Check | None, check: CheckCall) -> Check | None:
        """Check the other combinations, and add them to the record of the timed one."""
        if timed is None or not self._choices.timed:
            return timed
        record = replace(timed, choices=[self._choices.describe(self._choices.timed)])
        for combination in self._choices.others():
            values = self._choices.describe(combination)
            try:
                other = self._check(combination, check)
            except CannotRun as reason:
                record = replace(record, refused=[*record.refused, f"{values}: {reason}"])
            except CheckFailed as failed:
                raise self._simplest(failed, combination, check) from failed.__cause__
            except DlbenchError as error:
                raise type(error)(f"With {values}: {error}") from error.__cause__
            else:
                assert other is not None
                record = _joined(record, other, values)
        return record

    def _check(self, combination: Combination, check: CheckCall) -> Check | None:
        with self.naming(combination):
            return check(self._chosen(combination))

    def _simplest(
        self, failed: CheckFailed, combination: Combination, check: CheckCall
    ) -> CheckFailed:
        """Each choice goes back to its timed value, if the same tensor is still wrong with that."""
        for position in range(len(combination)):
            simpler = (*combination[:position], 0, *combination[position + 1 :])
            if simpler in (combination, self._choices.timed):
                continue
            with suppress(DlbenchError):
                try:
                    self._check(simpler, check)
                except CheckFailed as again:
                    if again.failure.tensor == failed.failure.tensor:
                        failed, combination = again, simpler
        return CheckFailed(failed.failure)


def _joined(record: Check, other: Check, values: str) -> Check:
    powers = [power for power in (record.power, other.power) if power is not None]
    return replace(
        record,
        choices=[*record.choices, values],
        examples=record.examples + other.examples,
        discarded=record.discarded + other.discarded,
        rounding=list(dict.fromkeys([*record.rounding, *other.rounding])),
        refused=list(dict.fromkeys([*record.refused, *other.refused])),
        worst_error=max(record.worst_error, other.worst_error),
        power=max(powers, default=None),
        seconds=record.seconds + other.seconds,
        left_out=[*record.left_out, *(f"with {values}, {text}" for text in other.left_out)],
    )
