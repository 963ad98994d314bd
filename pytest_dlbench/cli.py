"""The `dlbench` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.settings import Limits, fraction


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dlbench", description="Checked deep-learning benchmarks."
    )
    parser.add_argument("--version", action="version", version=version("pytest-dlbench"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run",
        usage="dlbench run [LEVEL ...] [pytest arguments]",
        help="run the shipped benchmarks",
        description=f"Runs the shipped benchmarks. Levels: {', '.join(_levels())}. Default: all. "
        "`pytest --help` lists the --dl-* options.",
        allow_abbrev=False,
    )
    _add_compare(commands.add_parser("compare", help="compare two run files", allow_abbrev=False))
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return _run(rest) if options.command == "run" else _compare(options)
    except DlbenchError as error:
        print(f"dlbench: {error}", file=sys.stderr)
        return 4


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Compares the stored numbers of two runs. Exits with 1 if B is slower, or if nothing "
        "could be decided, and with 4 if a file cannot be read."
    )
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
        default=Path(".benchmarks/dlbench"),
        metavar="DIR",
        help="the history to learn drift from, and its baselines",
    )


def _compare(options: argparse.Namespace) -> int:
    from pytest_dlbench.history import baselines, reader
    from pytest_dlbench.regression import stored, suite
    from pytest_dlbench.report import verdicts as text

    try:
        given = (options.max_slowdown, options.max_memory_growth)
        limits = Limits(*(None if limit is None else fraction(limit) for limit in given))
    except ValueError as error:
        raise DlbenchError(f"{error}.") from None
    old, new = (baselines.load(options.storage, name) for name in (options.old, options.new))
    verdicts = stored.between(old, new, list(reader.recent(options.storage)), limits)
    objection = suite.objection(verdicts)
    heading = (
        f"{options.new} against {options.old}, from stored numbers. "
        "The 95% bounds include the drift between runs."
    )
    if options.markdown:
        print(text.markdown(verdicts, heading, objection), end="")
    else:
        print(*text.terminal(verdicts, heading, objection), sep="\n")
    failed = objection or any(suite.fails(verdict, options.strict) for verdict in verdicts.values())
    return 1 if failed or new.failed else 0


def _suite() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).parent
    return package / "benches" if (package / "benches").is_dir() else package.parent / "benches"


def _levels() -> list[str]:
    return sorted({path.parent.name for path in _suite().glob("*/test_*.py")})


def _run(arguments: Sequence[str]) -> int:
    import pytest

    levels = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    for level in levels:
        if level not in _levels():
            raise unknown("level", level, _levels())
    if not any(map(find_spec, frameworks.names())):
        choices = " or ".join(f"`pip install {name}`" for name in frameworks.names())
        raise DlbenchError(f"No framework is installed. Run {choices}.")
    suite = _suite()
    # The suite's own root and settings, so that ids are the same wherever it is started.
    own = ["-c", str(suite / "run.ini"), f"--rootdir={suite.parent}", f"--confcutdir={suite}"]
    own += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    paths = [str(suite / level) for level in levels or _levels()]
    return int(pytest.main([*own, *paths, *arguments[len(levels) :]]))
