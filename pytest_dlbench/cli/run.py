"""Runs the shipped benchmarks.

`pytest --help` lists the --dl-* options.
"""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from pytest_dlbench import frameworks
from pytest_dlbench.errors import DlbenchError, unknown


def _benches() -> Path:
    """The shipped benchmarks are inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "benches" if (package / "benches").is_dir() else package.parent / "benches"


def _levels() -> list[str]:
    return sorted({path.parent.name for path in _benches().glob("*/test_*.py")})


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dlbench run [LEVEL ...] [pytest arguments]"
    parser.epilog = f"Levels: {', '.join(_levels())}. Default: all."


def run(options: argparse.Namespace) -> int:
    levels = list(takewhile(lambda argument: not argument.startswith("-"), options.rest))
    for level in levels:
        if level not in _levels():
            raise unknown("level", level, _levels())
    if not any(map(find_spec, frameworks.names())):
        choices = " or ".join(f"`pip install {name}`" for name in frameworks.names())
        raise DlbenchError(f"No framework is installed. Run {choices}.")
    paths = [str(_benches() / level) for level in levels or _levels()]
    arguments = [f"--confcutdir={_benches()}", *paths, *options.rest[len(levels) :]]
    return run_pytest(_benches().parent, arguments)


def run_pytest(root: Path, arguments: Sequence[str], plugins: Sequence[object] = ()) -> int:
    """Runs pytest with the suite's settings and a fixed root, so ids are the same from anywhere."""
    import pytest

    own = ["-c", str(_benches() / "run.ini"), f"--rootdir={root}"]
    own += ["-o", f"cache_dir={Path.cwd() / '.pytest_cache'}"]
    return int(pytest.main([*own, *arguments], list(plugins)))
