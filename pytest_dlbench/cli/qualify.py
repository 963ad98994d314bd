"""Holds a new machine's run against a trusted machine's, across hardware.

It exits with 0 if the new one qualifies, with 1 if not, and with 4 if a file cannot be read.
"""

import argparse
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import fraction

_ROWS_SHOWN = 12


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trusted", type=Path, help="a run's file from the trusted machine")
    parser.add_argument("new", type=Path, help="the same run's file from the new one")
    parser.add_argument(
        "--max-slowdown",
        default="15%",
        metavar="PERCENT",
        help="for a device overall; default: 15%%",
    )
    parser.add_argument("--all", action="store_true", help="list every benchmark")


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench.compare.qualification import qualify
    from pytest_dlbench.report import qualification
    from pytest_dlbench.results import reader

    try:
        limit = fraction(options.max_slowdown)
    except ValueError as error:
        raise DlbenchError(f"--max-slowdown: {error}.") from None
    if options.trusted.resolve() == options.new.resolve():
        raise DlbenchError("That is one file twice. Give a run from each machine.")
    found = qualify(reader.read(options.trusted), reader.read(options.new), limit)
    print(*qualification.summary(found, None if options.all else _ROWS_SHOWN), sep="\n")
    return 0 if found.qualified else 1
