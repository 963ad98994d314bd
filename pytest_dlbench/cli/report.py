"""Turns run files into a page that opens offline, a table, or a picture of one trend.

A damaged file is named, and the rest are shown.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.settings import STORAGE


def describe(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option(
        "paths", nargs="*", type=Path, metavar="PATH", help=f"files or folders; default: {STORAGE}"
    )
    option("--html", type=Path, metavar="OUT", help="the page")
    option("--csv", type=Path, metavar="OUT", help="a row for each benchmark in each run")
    option("--image", type=Path, metavar="OUT", help="one trend, as .svg or .png")
    option("--benchmark", default="", metavar="WORDS", help="which trend that is")


def _require_usable(options: argparse.Namespace, outputs: list[Path], inputs: list[Path]) -> None:
    if not outputs:
        raise DlbenchError("Say what to write, as in `dlbench report --html report.html`.")
    if options.image and options.image.suffix.lower() not in (".svg", ".png"):
        raise DlbenchError("--image takes a file that ends in .svg or .png.")
    if options.benchmark and not options.image:
        raise DlbenchError("--benchmark chooses the trend for --image. The page has a filter.")
    written = [path.resolve() for path in outputs]
    if (
        len(set(written)) < len(written)
        or any(path.suffix.lower() == ".json" for path in written)
        or set(written) & {path.resolve() for path in inputs}
    ):
        raise DlbenchError("Give each output a file of its own, which is not a run file.")


def run(options: argparse.Namespace) -> int:
    if not all(map(find_spec, ("ruptures", "vl_convert"))):
        raise DlbenchError(
            'A report needs the extra `report`: pip install "pytest-dlbench[report]"'
        )
    from pytest_dlbench.compare import trends
    from pytest_dlbench.report.page import outputs
    from pytest_dlbench.results import disk, reader, series

    paths = options.paths or [Path(STORAGE)]
    given = {"--html": options.html, "--csv": options.csv, "--image": options.image}
    _require_usable(options, [path for path in given.values() if path], paths)
    flags = {path: flag for flag, path in given.items() if path}
    for path, flag in flags.items():
        disk.require_file(path, flag, makes_folder=True)
    if not options.paths and not paths[0].exists():
        raise DlbenchError(f"There is no {STORAGE} here. Run some benchmarks, or name their files.")
    history = series.load(paths)
    for text in history.damaged:
        reader.print_left_out(text)
    if not (history.series or history.failed):
        raise DlbenchError(f"There is no benchmark to show in {', '.join(map(str, paths))}.")
    found = {one: trends.find([point.seconds for point in one.points]) for one in history.series}
    made = {}
    if options.image:
        made[options.image] = outputs.image(
            history, found, options.benchmark, options.image.suffix.lower()
        )
    if options.html:
        made[options.html] = outputs.html(history, found).encode()
    if options.csv:
        # Without the mark, a spreadsheet takes UTF-8 for its own code page.
        made[options.csv] = outputs.table(history, found).encode("utf-8-sig", "replace")
    for path, content in made.items():
        with disk.writing(path, flags[path]):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        print(f"Wrote {path}")
    return 0
