"""Compares the stored numbers of two runs.

It exits with 1 if B is slower, has a test that failed or lost its time, or nothing could be
decided, and with 4 if a file cannot be read.
"""

import argparse
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import STORAGE, Limits, fraction


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "old", metavar="A", help="a dlbench or pytest-benchmark file, or a baseline"
    )
    parser.add_argument("new", metavar="B", help="the same, for the newer run")
    for name in ("--max-slowdown", "--max-memory-growth"):
        parser.add_argument(name, metavar="PERCENT")
    parser.add_argument("--strict", action="store_true", help="also fail on what is undecided")
    parser.add_argument("--markdown", action="store_true", help="print Markdown")
    parser.add_argument(
        "--storage",
        type=Path,
        default=Path(STORAGE),
        metavar="DIR",
        help="the history to learn drift from, and its baselines",
    )


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.compare import stored
    from pytest_dlbench.compare.verdicts import fails_gate, gate_objection
    from pytest_dlbench.report import verdicts as text
    from pytest_dlbench.results import baselines, reader

    limits = Limits(_limit(options.max_slowdown), _limit(options.max_memory_growth))
    old = baselines.load(options.storage, options.old)
    new = baselines.load(options.storage, options.new)
    verdicts = stored.between(old, new, list(reader.recent(options.storage)), limits)
    objection = gate_objection(verdicts)
    if lost := stored.lost_tests(old, new):
        objection = (
            f"The comparison fails. Tests that failed or lost their time in {options.new}: "
            f"{len(lost)}. The first is {next(iter(lost))!r}."
        )
    heading = (
        f"{options.new} against {options.old}, from stored numbers. "
        "The 95% bounds include the drift between runs."
    )
    if options.markdown:
        print(text.markdown(verdicts, heading, objection), end="")
    else:
        print(*text.terminal(verdicts, heading, objection), sep="\n")
    failed = objection or any(fails_gate(verdict, options.strict) for verdict in verdicts.values())
    return 1 if failed else 0


def _limit(text: str | None) -> float | None:
    try:
        return None if text is None else fraction(text)
    except ValueError as error:
        raise DlbenchError(f"{error}.") from None
