"""The ranking of each contest, as lines for the terminal."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pytest_dlbench.report import labels, units
from pytest_dlbench.results.records import Result, Standing, Timing


class _Contender(NamedTuple):
    """A row of a contest's ranking."""

    name: str
    standing: Standing
    timing: Timing


def rankings(results: Sequence[Result]) -> list[str]:
    contests: dict[str, list[_Contender]] = defaultdict(list)
    for result in results:
        if result.standing and result.timing:
            name = labels.framework_and_mode(result.identity)
            contender = _Contender(name, result.standing, result.timing)
            contests[result.standing.contest].append(contender)
    reasons = (result.timing.missing.get("standing") for result in results if result.timing)
    lines = [f"Not ranked: {reason}." for reason in dict.fromkeys(reasons) if reason]
    for contest, contenders in contests.items():
        lines += ["", *_ranking(contest, contenders)]
    return [*lines, ""] if lines else []


def _ranking(contest: str, contenders: Sequence[_Contender]) -> list[str]:
    ranked = sorted(contenders, key=lambda one: (one.standing.rank, one.standing.ratio.value))
    winners = [one.name for one in ranked if one.standing.rank == 1]
    if len(winners) == 1:
        outcome = f"{winners[0]} is fastest"
    else:
        outcome = f"a tie between {' and '.join(winners)}"
    return [f"{labels.without_file(contest)}: {outcome}", *map(_row, ranked)]


def _row(contender: _Contender) -> str:
    name, standing, timing = contender
    place = f"{standing.rank}{'=' if standing.tied else ' '}"
    seconds = units.estimated_seconds(timing.median)
    first_call = f"first call {units.seconds(timing.first_call):>6}"
    # The fastest has the ratio 1 with no interval, which is not worth showing.
    behind = units.ratio(standing.ratio) if standing.ratio.low < standing.ratio.high else ""
    return f"{place:>4} {name:<20} {seconds:>8}  {first_call}  {behind}".rstrip()
