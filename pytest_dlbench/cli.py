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
    _, rest = parser.parse_known_args(argv)
    try:
        return _run(rest)
    except DlbenchError as error:
        print(f"dlbench: {error}", file=sys.stderr)
        return 4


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
