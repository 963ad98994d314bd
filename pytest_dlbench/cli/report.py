"""Turns run files into a page that opens offline, a table, or a picture of a trend or a plot.

A damaged file is named, and the rest are shown.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.results.series import History
from pytest_dlbench.settings import PLOTS, STORAGE


def describe(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "paths", nargs="*", type=Path, metavar="PATH", help=f"files or folders; default: {STORAGE}"
    )
    option("--html", type=Path, metavar="OUT", help="the page")
    option("--csv", type=Path, metavar="OUT", help="a row for each benchmark in each run")
    option("--image", type=Path, metavar="OUT", help="a trend or some plots, as .svg or .png")
    option("--benchmark", default="", metavar="WORDS", help="words of the image's captions")
    option(
        "--plot",
        type=lambda text: text.lower().replace("-", "").split(","),
        action="extend",
        default=[],
        metavar="KIND[,KIND]",
        help=f"what the image plots against a test's parameter: {', '.join(PLOTS)}",
    )


def run(options: argparse.Namespace) -> int:
    if not (find_spec("ruptures") and find_spec("vl_convert")):
        raise DlbenchError(
            'A report needs the extra `report`: pip install "pytest-dlbench[report]"'
        )
    from pytest_dlbench.results import disk

    given = {"--html": options.html, "--csv": options.csv, "--image": options.image}
    outputs = {flag: path for flag, path in given.items() if path}
    _require_usable_options(options, list(outputs.values()))
    for flag, path in outputs.items():
        disk.require_file(path, flag, makes_folder=True)
    # Everything is made before anything is written, so that an error leaves no file changed.
    for flag, content in _contents(_history(options.paths), options).items():
        path = outputs[flag]
        with disk.writing(path, flag):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        print(f"Wrote {path}")
    return 0


def _require_usable_options(options: argparse.Namespace, outputs: list[Path]) -> None:
    if not outputs:
        raise DlbenchError("Say what to write, as in `dlbench report --html report.html`.")
    if options.image and options.image.suffix.lower() not in (".svg", ".png"):
        raise DlbenchError("--image takes a file that ends in .svg or .png.")
    if (options.benchmark or options.plot) and not options.image:
        raise DlbenchError("--benchmark and --plot choose for --image. The page has a filter.")
    for kind in options.plot:
        if kind not in PLOTS:
            raise unknown("plot", kind, PLOTS)
    written = {path.resolve() for path in outputs}
    read = {path.resolve() for path in options.paths or [Path(STORAGE)]}
    is_run_file = written & read or any(path.suffix.lower() == ".json" for path in written)
    if len(written) < len(outputs) or is_run_file:
        raise DlbenchError("Give each output a file of its own, which is not a run file.")


def _history(named: list[Path]) -> History:
    from pytest_dlbench.results import history_reader, reader

    if not named and not Path(STORAGE).exists():
        raise DlbenchError(f"There is no {STORAGE} here. Run some benchmarks, or name their files.")
    paths = named or [Path(STORAGE)]
    history = history_reader.load(paths)
    for damage in history.damaged:
        reader.print_left_out(damage)
    if not (history.series or history.failed or history.gate):
        raise DlbenchError(f"There is no benchmark to show in {', '.join(map(str, paths))}.")
    return history


def _contents(history: History, options: argparse.Namespace) -> dict[str, bytes]:
    """Each output that was asked for, by its flag."""
    from pytest_dlbench.compare import trends
    from pytest_dlbench.report.page import picture, table, web_page

    found = {one: trends.find([point.seconds for point in one.points]) for one in history.series}
    contents = {}
    if options.image:
        suffix = options.image.suffix.lower()
        contents["--image"] = picture.draw(history, found, options.benchmark, options.plot, suffix)
    if options.html:
        contents["--html"] = web_page.html(history, found).encode()
    if options.csv:
        # Without the byte order mark, a spreadsheet takes UTF-8 for its own code page.
        contents["--csv"] = table.as_csv(history, found).encode("utf-8-sig", "replace")
    return contents
