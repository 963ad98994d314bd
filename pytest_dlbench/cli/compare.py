"""Compares the stored numbers of two runs.

It exits with 1 if B is slower, has a test that failed or lost its time, or nothing could be
decided, and with 4 if a file cannot be read.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Verdict
from pytest_dlbench.settings import STORAGE, Limits, fraction

if TYPE_CHECKING:
    from pytest_dlbench.results.reader import SavedRun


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

    try:
        given = (options.max_slowdown, options.max_memory_growth)
        limits = Limits(*(None if limit is None else fraction(limit) for limit in given))
    except ValueError as error:
        raise DlbenchError(f"{error}.") from None
    old, new = (baselines.load(options.storage, name) for name in (options.old, options.new))
    verdicts = stored.between(old, new, list(reader.recent(options.storage)), limits)
    lost = _lost(old, new)
    verdicts |= {name: Verdict("not compared", reason=reason) for name, reason in lost.items()}
    objection = gate_objection(verdicts)
    if lost:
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


def _lost(old: "SavedRun", new: "SavedRun") -> dict[str, str]:
    """Why each test has no time in `new`, unless it was deleted, deselected or marked to skip."""
    lost = dict(new.broken)
    for name in old.benchmarks:
        if name in new.benchmarks or name in lost:
            continue
        if name in new.not_timed:
            lost[name] = new.not_timed[name]
        elif not new.finished:
            lost[name] = "the run was killed or stopped before its last test"
    return lost
