"""The ranking of each contest."""

from collections.abc import Sequence

from pytest_dlbench.report import units
from pytest_dlbench.results.records import Result, Standing, Timing


def ranked(results: Sequence[Result]) -> list[str]:
    contests: dict[str, list[tuple[Standing, str, Timing]]] = {}
    for result in results:
        if result.standing and result.timing:
            name = " ".join(filter(None, (result.identity.framework, result.identity.mode)))
            contests.setdefault(result.standing.contest, []).append(
                (result.standing, name, result.timing)
            )
    reasons = (result.timing.missing.get("standing") for result in results if result.timing)
    lines = [f"Not ranked: {reason}." for reason in dict.fromkeys(reasons) if reason]
    for contest, rows in contests.items():
        rows.sort(key=lambda row: (row[0].rank, row[0].ratio.value))
        first = [name for standing, name, _ in rows if standing.rank == 1]
        outcome = (
            f"{first[0]} is fastest" if len(first) == 1 else f"a tie between {' and '.join(first)}"
        )
        lines += ["", f"{contest.partition('::')[2]}: {outcome}"]
        for standing, name, timing in rows:
            median, ratio = timing.median, standing.ratio
            seconds = units.seconds(median.value, units.digits(median.value, median.margin))
            place = f"{standing.rank}{'=' if standing.tied else ' '}"
            behind = units.ratio(ratio) if ratio.low < ratio.high else ""
            first_call = f"first call {units.seconds(timing.first_call):>6}"
            lines.append(f"{place:>4} {name:<20} {seconds:>8}  {first_call}  {behind}".rstrip())
    return [*lines, ""] if lines else []
