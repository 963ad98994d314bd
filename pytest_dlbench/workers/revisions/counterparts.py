"""Finds what stands for one of today's tests on the baseline's side, or says why nothing can."""

from collections.abc import Collection, Sequence

from pytest_dlbench.compare import differences
from pytest_dlbench.results.records import BenchmarkTime, Verdict
from pytest_dlbench.workers.benchmark_state import BenchmarkState, Counterpart
from pytest_dlbench.workers.channel import Message

# Each costs a run of the baseline's test up to its call of dlbench.
_MOST_RENAMES = 8


def of(
    nodeid: str, call: Message | None, old: Collection[str], gone: Sequence[str]
) -> list[Counterpart]:
    """In the order in which to try them. `gone` are the baseline's tests that today lacks."""
    todays = Counterpart(nodeid, from_todays_file=True)
    if nodeid in old:
        if call and call["outside_tests"] and call["file_changed"]:
            # The test may have changed what no description shows, such as a module's width.
            return [todays, Counterpart(nodeid)]
        return [Counterpart(nodeid), todays]
    if not (call and call["function"]):
        return [todays]
    # Its test may have been renamed. Such a counterpart has to time a function of the same name.
    file, name, words = _parts(nodeid)
    renamed = [other for other in gone if _parts(other)[1] == name]
    renamed += [other for other in gone if _parts(other)[::2] == (file, words)]
    others = [Counterpart(other) for other in dict.fromkeys(renamed) if call["cell"] in other]
    del others[_MOST_RENAMES:]
    return [todays, *others] if call["outside_tests"] else [*others, todays]


def _parts(nodeid: str) -> tuple[str, str, str]:
    """The file, the function and the parameters."""
    file, _, test = nodeid.partition("::")
    name, _, parameters = test.partition("[")
    return file, name, parameters


def mismatch(
    track: BenchmarkState, old: BenchmarkTime, new: BenchmarkTime, old_call: Message | None
) -> str | None:
    """How the counterpart in use turns out to have done other work than today's test."""
    assert track.counterparts
    call = track.call
    if track.counterparts[0].from_todays_file or (call and not call["file_changed"]):
        return differences.in_benchmark(old, new, same_test_file=True)
    if call and old_call and call["source"] != old_call["source"]:
        assert old.result is not None
        assert new.result is not None
        if (old_call["held"], old.result.parameters) != (call["held"], new.result.parameters):
            return "the test builds it with other sizes"
    return differences.in_benchmark(old, new)


def cannot_run(why: str, lacks_something: bool) -> Verdict:
    """For the baseline's own test on its own inputs."""
    if not lacks_something:
        return Verdict("not comparable", reason=f"the baseline fails: {why}")
    return Verdict(
        "not compared",
        reason=f"the baseline lacks something that it needs: {why.rstrip('.')}. Provide or install "
        "it, or pass the command that generates it as --dl-build",
    )
