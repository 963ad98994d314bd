"""The summary at the end of a run."""

from collections.abc import Mapping, Sequence

from pytest_dlbench.compare.cards import SlowCard, slow_cards
from pytest_dlbench.report import contests, distributed, rows, training
from pytest_dlbench.report.tables import aligned, text
from pytest_dlbench.report.tables.pivots import TimedTest, pivots
from pytest_dlbench.report.wrapping import wrapped
from pytest_dlbench.results.records import Result


def summary(
    results: Sequence[tuple[str, Result]],
    ending: Sequence[str] = (),
    verbose: bool = False,
    colour: bool = False,
    left_out: Mapping[str, str] | None = None,
) -> list[str]:
    """The tables of results, and the contests' rankings.

    Args:
        results: Each with its group, which is the test's id without the words of the matrix.
        ending: What `closing` gives.
        verbose: Show each result's full row in place of the tables.
        colour: Highlight the fastest time of each row.
        left_out: By its id, why a test failed or did not fit in memory.
    """
    tests = timed_tests(results)
    in_full = [test for test in tests if verbose or _needs_full_row(test.result)]
    in_tables = [
        test
        for test in tests
        if not (verbose or _needs_full_row(test.result) or test.result.standing)
    ]
    every = pivots(in_tables, left_out)
    names = text.short_names(every)
    tables = [text.table(pivot, names) for pivot in every]
    legend = list(dict.fromkeys(sentence for table in tables for sentence in table.legend))
    if tables:
        legend.append("-v shows every figure of each result.")
    return [
        *(line for table in tables for line in aligned.lines(table, colour)),
        *rows.lines(in_full),
        *contests.rankings([result for _, result in results]),
        *wrapped([*legend, *rows.legend(in_full), *ending]),
    ]


def timed_tests(results: Sequence[tuple[str, Result]]) -> list[TimedTest]:
    return [TimedTest(group, result, result.timing) for group, result in results if result.timing]


def closing(
    results: Sequence[tuple[str, Result]],
    failed: int,
    skipped: Mapping[str, int],
    timing_off: str | None,
    out_of_memory: Sequence[str] = (),
) -> list[str]:
    """What there is to say of a run beside its tables.

    Args:
        failed: How many benchmarks failed.
        skipped: How many dlbench skipped, by its reason.
        timing_off: Why nothing was timed, if timing was off.
        out_of_memory: The tests that did not fit.
    """
    plain = [result for _, result in results]
    return [
        *(training.of_tool(group, one.reported) for group, one in results if one.reported),
        *map(_slow_card, slow_cards(results)),
        *distributed.caveats(plain),
        *(f"{count} skipped: {reason}." for reason, count in skipped.items()),
        *(f"Out of memory: {name}." for name in out_of_memory),
        _tally(plain, failed, timing_off),
    ]


def _needs_full_row(result: Result) -> bool:
    """Whether it has a table of its own to show: of its layers, or of its pairs of ranks."""
    return bool(result.layers or (result.distributed and result.distributed.latency_matrix))


def _slow_card(card: SlowCard) -> str:
    return (
        f"{card.device} takes {card.ratio - 1:.0%} longer than its like ({card.model}), "
        f"and is slower in {card.slower} of {card.compared} benchmarks."
    )


def _tally(results: Sequence[Result], failed: int, timing_off: str | None) -> str:
    unchecked = sum(result.check is None for result in results)
    text = f"{len(results) - unchecked} checked"
    if any(result.timing for result in results):
        text += " and timed"
    if unchecked:
        text += f", {unchecked} UNCHECKED" if timing_off else f", {unchecked} timed but UNCHECKED"
    if failed:
        text += f", {failed} failed, with no time kept"
    if timing_off:
        text += f". Nothing was timed: {timing_off}"
    return f"{text}."
