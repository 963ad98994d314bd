"""Whether a contest was fair, and its contenders' standings if it can be ranked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pytest_dlbench.compare import ranking
from pytest_dlbench.compare.gate_methods import Evidence
from pytest_dlbench.results.records import Identity, Result


def unfairness(results: Sequence[Result]) -> str | None:
    """Why the contenders cannot be shown to do the same work, if they cannot.

    Their outputs agree because each has been held to the zoo's one reference, on its weights.
    """
    if any(result.check is None for result in results):
        return "a contender is unchecked"
    frameworks = {result.identity.framework for result in results}
    if len(frameworks) > 1 and not all(result.identity.model for result in results):
        return "only a layer or a model of the zoo can be shown to be the same in two frameworks"
    for what, values in _what_must_be_equal(results).items():
        if len(values) > 1:
            return f"the contenders differ in {what} ({', '.join(sorted(map(str, values)))})"
    return None


def _what_must_be_equal(results: Sequence[Result]) -> dict[str, set[object]]:
    return {
        "model": {result.identity.model for result in results},
        "parameters": {result.parameters for result in results},
        "FLOPs": {result.flops for result in results},
        # Sorted, since each framework has its own order of dimensions.
        "input shapes": {
            str(list(map(sorted, Identity.shapes(result.identity.inputs)))) for result in results
        },
        "recipe": {str(result.identity.recipe) for result in results},
        "threads": {result.timing.conditions.threads for result in results if result.timing},
    }


def rank(
    contest: str, contenders: Sequence[Evidence], rounds: Sequence[Mapping[str, float]]
) -> None:
    """Put its standing in each contender's first result, or else the reason why it has none.

    Each of the `rounds` gives every contender's seconds per call, by the id of its test.
    """
    timings = [result.timing for one in contenders for result in one.new if result.timing]
    if any(measurement.disturbed for timing in timings for measurement in timing.measurements):
        # Threads that wait for a core cost some frameworks far more than others.
        for timing in timings:
            timing.missing["standing"] = f"other processes disturbed {contest.partition('::')[2]}"
        return
    series = {one.nodeid: [seconds[one.nodeid] for seconds in rounds] for one in contenders}
    standings = ranking.standings(contest, series)
    for one in contenders:
        one.new[0] = replace(one.new[0], standing=standings[one.nodeid])
