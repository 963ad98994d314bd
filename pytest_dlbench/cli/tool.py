"""Trains in one of dlbench's own frameworks, as a tool of dlbench's protocol.

The check comes first. Nothing but the result's line goes to standard output.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pytest_dlbench.cli import sweep
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.records import Result, from_json

if TYPE_CHECKING:
    from pytest_dlbench.legacy.rows import SweepJob

T = TypeVar("T")

_REQUIRED_FLAGS = ("network", "batchSize", "numEpochs", "epochSize", "lr", "devId")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", choices=("pytorch", "tensorflow", "jax"))
    for flag in _REQUIRED_FLAGS:
        parser.add_argument(f"-{flag}", required=True)
    parser.add_argument("-log", help="a file to add each epoch's figures to")
    for flag in ("-netType", "-cpuCount", "-gpuCount", "-hostFile"):
        parser.add_argument(flag)
    parser.add_argument("-debug", nargs="?", const="True", help="say more")
    sweep.add_data_option(parser)


class _ResultCatcher:
    """A plugin that keeps the result of the sweep's one test."""

    def __init__(self) -> None:
        self.result: Result | None = None

    def pytest_runtest_logreport(self, report: Any) -> None:
        if result := (getattr(report, "dlbench", None) or {}).get("result"):
            self.result = from_json(Result, result)


def run(options: argparse.Namespace) -> int:
    """Runs the job as a sweep of one row, which leaves nothing behind but the log."""
    from pytest_dlbench.legacy import config_file, protocol
    from pytest_dlbench.results import disk

    job = _job(options)
    job.require_known_network()
    if options.log:
        disk.require_file(Path(options.log), "-log")
    catcher = _ResultCatcher()
    with tempfile.TemporaryDirectory(prefix="dlbench-") as folder, redirect_stdout(sys.stderr):
        file = Path(folder, "tool.config")
        file.write_text(config_file.text_for(options.tool, job), "utf-8")
        status = sweep.run(_sweep_options(options, file), [catcher])
        logged = "".join(log.read_text("utf-8") for log in Path(folder).glob("*/*.log"))
    if status == 0 and catcher.result and catcher.result.training:
        print(protocol.line_of(catcher.result.training))
    if options.log:
        with disk.writing(options.log, "-log"), open(options.log, "a", encoding="utf-8") as log:
            log.write(logged)
    return status


def _sweep_options(options: argparse.Namespace, file: Path) -> argparse.Namespace:
    """Those of a sweep of `file`, which writes only in that file's folder."""
    folder = file.parent
    parser = argparse.ArgumentParser()
    sweep.describe(parser)
    parsed = parser.parse_args([f"--config={file}", f"--log-dir={folder}"])
    parsed.data = options.data
    parsed.rest = [f"--dl-storage={folder}", "-o", f"cache_dir={folder}"]
    if options.debug in (None, "False"):
        parsed.rest.append("-q")
    return parsed


def _job(options: argparse.Namespace) -> "SweepJob":
    from pytest_dlbench.legacy import cells
    from pytest_dlbench.legacy.rows import CPU, SweepJob

    def parsed(flag: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(getattr(options, flag))
        except ValueError as error:
            raise DlbenchError(f"-{flag}: {error}.") from None

    devices = parsed("devId", cells.devices)
    host_file = None
    if options.hostFile is not None and options.hostFile.lower() != "none":
        host_file = Path(options.hostFile)
    devices_on_all_hosts = None
    if options.gpuCount is not None and CPU not in devices:
        count = parsed("gpuCount", cells.whole(1))
        if host_file:
            # It may count the devices of all the hosts, which is checked when the sweep is read.
            devices_on_all_hosts = count
        else:
            parsed("gpuCount", lambda _: cells.require_count(devices, count))
    return SweepJob(
        kind="" if options.netType is None else parsed("netType", cells.kind),
        network=parsed("network", cells.name),
        devices=devices,
        threads=0 if options.cpuCount is None else parsed("cpuCount", cells.whole(0)),
        batch=parsed("batchSize", cells.whole(1)),
        epochs=parsed("numEpochs", cells.whole(1)),
        epoch_size=parsed("epochSize", cells.whole(1, also=-1)),
        learning_rate=parsed("lr", cells.rate),
        host_file=host_file,
        devices_on_all_hosts=devices_on_all_hosts,
    )
