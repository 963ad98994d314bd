"""Finds what stands for one of today's tests on the baseline's side, or says why nothing can."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_dlbench.compare import differences
from pytest_dlbench.results.records import BenchmarkTime, Result, Verdict
from pytest_dlbench.workers.messages import CallDescription

# Each costs a run of the baseline's test up to its call of dlbench.
_MOST_RENAMES = 8


@dataclass(frozen=True)
class Counterpart:
    """A test that may stand for one of today's on the baseline's side.

    Attributes:
        from_todays_file: Whether it is today's test on the baseline's code, or the baseline's own.
    """

    nodeid: str
    from_todays_file: bool = False


class _TestId(NamedTuple):
    """The parts of an id such as `file::function[parameters]`."""

    file: str
    function: str
    parameters: str

    @classmethod
    def parse(cls, nodeid: str) -> "_TestId":
        file, _, test = nodeid.partition("::")
        function, _, parameters = test.partition("[")
        return cls(file, function, parameters)


def candidates(
    nodeid: str, call: CallDescription | None, old: Collection[str], new: Collection[str]
) -> list[Counterpart]:
    """The counterparts of a test, in the order in which to try them.

    `old` and `new` are the ids of the baseline's tests and of today's.
    """
    todays = Counterpart(nodeid, from_todays_file=True)
    if nodeid in old:
        # Today's conftest.py would also give the baseline today's settings, and hide their cost.
        if call and call.outside_tests and call.file_changed and not call.conftest_changed:
            # The test may have changed what no description shows, such as a module's width.
            return [todays, Counterpart(nodeid)]
        return [Counterpart(nodeid), todays]
    # It may have been renamed. Such a counterpart has to time a function of the same name.
    if call is None or not call.function:
        return [todays]
    gone = [other for other in old if other not in new]
    renamed = [Counterpart(other) for other in _former_names(nodeid, gone) if call.cell in other]
    del renamed[_MOST_RENAMES:]
    return [todays, *renamed] if call.outside_tests else [*renamed, todays]


def _former_names(nodeid: str, gone: Sequence[str]) -> list[str]:
    """Those with the same function, and then those with the same file and parameters."""
    own = _TestId.parse(nodeid)
    others = {other: _TestId.parse(other) for other in gone}
    moved = [other for other, parts in others.items() if parts.function == own.function]
    renamed = [
        other
        for other, parts in others.items()
        if (parts.file, parts.parameters) == (own.file, own.parameters)
    ]
    return list(dict.fromkeys(moved + renamed))


def mismatch(
    counterpart: Counterpart,
    old: Result,
    old_call: CallDescription | None,
    new: Result,
    new_call: CallDescription | None,
) -> str | None:
    """How a counterpart turns out to have done other work than today's test, if it has."""
    old_time, new_time = BenchmarkTime.of(old), BenchmarkTime.of(new)
    if counterpart.from_todays_file or (new_call and not new_call.file_changed):
        return differences.in_benchmark(old_time, new_time, same_test_file=True)
    if new_call and old_call:
        test_changed = new_call.test_checksum != old_call.test_checksum
        if test_changed and new_call.outside_tests and new_call.conftest_changed:
            return "the test has changed"
        may_be_resized = test_changed or new_call.conftest_changed
        if may_be_resized and (old_call.held, old.parameters) != (new_call.held, new.parameters):
            return "the test builds it with other sizes"
    return differences.in_benchmark(old_time, new_time)


def cannot_run(why: str, lacks_dependency: bool) -> Verdict:
    """The verdict when the baseline's own test fails on its own inputs."""
    if not lacks_dependency:
        return Verdict("not comparable", reason=f"the baseline fails: {why}")
    return Verdict(
        "not compared",
        reason=f"the baseline lacks something that it needs: {why.rstrip('.')}. Provide or install "
        "it, or pass the command that generates it as --dl-build",
    )
