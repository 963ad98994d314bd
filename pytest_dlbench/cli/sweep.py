"""Runs the rows of a GpuDLBenchmark CSV or a dlbench .config as tests.

Other arguments go to pytest, as -k and --dl-compare do. It exits with 1 if a row fails, or would in
a dry run, and with 4 if the file is not valid.
"""

import argparse
import json
import math
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from pytest_dlbench.cli.run import run_pytest
from pytest_dlbench.errors import DlbenchError


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dlbench sweep FILE [options] [pytest arguments]"
    option = parser.add_argument
    option("-config", "--config", metavar="FILE", help="the same as FILE")
    option(
        "-log_dir",
        "--log-dir",
        default="dlbench-logs",
        metavar="DIR",
        help="default: %(default)s",
    )
    option(
        "-test_summary_file",
        "--summary",
        metavar="FILE",
        help="the CSV to add rows to; default: summary.csv among the logs",
    )
    option("--dry-run", action="store_true", help="list what would run")
    option("--resume", action="store_true", help="leave out what the last sweep has measured")
    add_data(parser)
    option("--tools", metavar="DIR", help="where external tools are; default: tools")
    option(
        "--tool",
        action="append",
        default=[],
        metavar="NAME=SCRIPT",
        help="run this script for a tool, even for one that dlbench has itself",
    )
    add_tool_options(parser)


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        "--dl-data",
        action="append",
        default=[],
        metavar="NAME[=PATH]",
        help="such as mnist=PATH, or synthetic. A network takes the first that suits it. "
        "Default: digits, or pydoc for text",
    )


def add_tool_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", default=sys.executable, help="what runs an external tool")
    parser.add_argument(
        "--time-limit",
        type=float,
        default=3600.0,
        metavar="SECONDS",
        help="for one run of an external tool; default: %(default)g",
    )


def interpreter(options: argparse.Namespace) -> str:
    """Checks the options of `add_tool_options`."""
    if not 0 < options.time_limit < math.inf:
        raise DlbenchError("--time-limit takes a positive number of seconds.")
    if not (found := shutil.which(options.python)):
        raise DlbenchError(f"--python {options.python}: there is no such program.")
    return str(Path(found).absolute())  # Not resolved, or it would leave its virtual environment.


def script(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise DlbenchError(f"There is no file {path}. Give the tool's <name>bm.py.")
    return path.resolve()


def run(options: argparse.Namespace, plugins: Sequence[object] = ()) -> int:
    from pytest_dlbench import datasets
    from pytest_dlbench.legacy import sweep_file
    from pytest_dlbench.results import disk

    rest = list(options.rest)
    if not options.config and (not rest or rest[0].startswith("-")):
        raise DlbenchError("Name the file first, as in `dlbench sweep runs.csv`.")
    file = Path(options.config or rest.pop(0))
    sweep_file.read(file)
    for text in options.data:
        datasets.named(text)
    if options.tools and not Path(options.tools).is_dir():
        raise DlbenchError(f"--tools {options.tools}: there is no such folder.")
    file, logs = file.resolve(), Path(options.log_dir).expanduser().absolute()
    summary = Path(options.summary or logs / "summary.csv").expanduser().absolute()
    disk.require_folder(logs, "-log_dir")
    disk.require_file(summary, "-test_summary_file", makes_folder=True)
    # dlbench keeps its files in configs/, beside tools/.
    usual = [Path("tools"), file.parent / "tools", file.parent.parent / "tools"]
    pairs = (text.partition("=") for text in options.tool)
    settings = {
        "logs": str(logs),
        "summary": str(summary),
        "data": [_absolute(text) for text in options.data],
        "folders": [str(p.absolute()) for p in ([Path(options.tools)] if options.tools else usual)],
        "scripts": {name.lower(): str(script(path)) for name, _, path in pairs},
        "python": interpreter(options),
        "time_limit": options.time_limit,
        "resume": options.resume,
        "dry_run": options.dry_run,
    }
    own = [
        "-p",
        "pytest_dlbench.plugin.legacy.sweep",
        f"--dl-sweep={json.dumps(settings)}",
        "--noconftest",
    ]
    own += ["--collect-only", "-qqq"] if options.dry_run else []
    return run_pytest(file.parent, [*own, str(file), *rest], plugins)


def _absolute(data: str) -> str:
    """A worker may start in another folder."""
    name, equals, path = data.partition("=")
    return f"{name}={Path(path).expanduser().absolute()}" if equals else data
