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
    add_data_option(parser)
    option("--tools", metavar="DIR", help="where external tools are; default: tools")
    option(
        "--tool",
        action="append",
        default=[],
        metavar="NAME=SCRIPT",
        help="run this script for a tool, even for one that dlbench has itself",
    )
    add_tool_options(parser)


def add_data_option(parser: argparse.ArgumentParser) -> None:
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


def tool_interpreter(options: argparse.Namespace) -> str:
    """The path of `--python`. It raises if that, or another of `add_tool_options`, is not valid."""
    if not 0 < options.time_limit < math.inf:
        raise DlbenchError("--time-limit takes a positive number of seconds.")
    if not (found := shutil.which(options.python)):
        raise DlbenchError(f"--python {options.python}: there is no such program.")
    return str(Path(found).absolute())  # Not resolved, or it would leave its virtual environment.


def tool_script(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise DlbenchError(f"There is no file {path}. Give the tool's <name>bm.py.")
    return path.resolve()


def run(options: argparse.Namespace, plugins: Sequence[object] = ()) -> int:
    from pytest_dlbench import datasets
    from pytest_dlbench.legacy import sweep_file

    file, pytest_arguments = _file_and_pytest_arguments(options)
    # The plugin reads these again. A mistake in them is found here, before pytest starts.
    sweep_file.read(file)
    for text in options.data:
        datasets.named(text)
    file = file.resolve()
    own = [
        "-p",
        "pytest_dlbench.plugin.legacy.sweep",
        f"--dl-sweep={json.dumps(_plugin_settings(options, file))}",
        "--noconftest",
    ]
    if options.dry_run:
        own += ["--collect-only", "-qqq"]
    return run_pytest(file.parent, [*own, str(file), *pytest_arguments], plugins)


def _file_and_pytest_arguments(options: argparse.Namespace) -> tuple[Path, list[str]]:
    if options.config:
        return Path(options.config), options.rest
    if not options.rest or options.rest[0].startswith("-"):
        raise DlbenchError("Name the file first, as in `dlbench sweep runs.csv`.")
    return Path(options.rest[0]), options.rest[1:]


def _plugin_settings(options: argparse.Namespace, file: Path) -> dict[str, object]:
    """Paths are made absolute, since a worker may start in another folder."""
    from pytest_dlbench.results import disk

    folders = _tool_folders(options.tools, file)
    logs = Path(options.log_dir).expanduser().absolute()
    summary = Path(options.summary or logs / "summary.csv").expanduser().absolute()
    disk.require_folder(logs, "-log_dir")
    disk.require_file(summary, "-test_summary_file", makes_folder=True)
    tools = (text.partition("=") for text in options.tool)
    return {
        "logs": str(logs),
        "summary": str(summary),
        "data": [_with_absolute_path(text) for text in options.data],
        "folders": [str(folder.absolute()) for folder in folders],
        "scripts": {name.lower(): str(tool_script(path)) for name, _, path in tools},
        "python": tool_interpreter(options),
        "time_limit": options.time_limit,
        "resume": options.resume,
        "dry_run": options.dry_run,
    }


def _tool_folders(named: str | None, file: Path) -> list[Path]:
    if not named:
        # The older dlbench keeps its files in configs/, beside tools/.
        return [Path("tools"), file.parent / "tools", file.parent.parent / "tools"]
    if not Path(named).is_dir():
        raise DlbenchError(f"--tools {named}: there is no such folder.")
    return [Path(named)]


def _with_absolute_path(data: str) -> str:
    name, equals, path = data.partition("=")
    return f"{name}={Path(path).expanduser().absolute()}" if equals else data
