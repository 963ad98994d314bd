"""Holds a new machine's run against a trusted machine's, across hardware.

It exits with 0 if the new one qualifies, with 1 if not, and with 4 if a file cannot be read.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import fraction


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
    from pytest_dlbench.report import verdicts
    from pytest_dlbench.results import reader

    try:
        limit = fraction(options.max_slowdown)
    except ValueError as error:
        raise DlbenchError(f"--max-slowdown: {error}.") from None
    if options.trusted.resolve() == options.new.resolve():
        raise DlbenchError("That is one file twice. Give a run from each machine.")
    trusted, new = reader.read(options.trusted), reader.read(options.new)
    found = qualify(trusted, new, limit)
    # `qualify` starts from the trusted machine's times, and these are faults where it has none.
    objections = [
        f"{name}: {reason.rstrip('.')}"
        for name, reason in new.broken.items()
        if name not in found.verdicts
    ]
    if not trusted.finished:
        objections.append("the trusted machine's run stopped before its last test. Run it again")
    found = replace(found, objections=[*found.objections, *objections])
    print(*verdicts.qualification(found, None if options.all else 12), sep="\n")
    return int(bool(found.objections or found.doubts))
