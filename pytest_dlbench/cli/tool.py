"""Trains in one of dlbench's own frameworks, as a tool of dlbench's protocol.

The check comes first. Nothing but the result's line goes to standard output.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pytest_dlbench.cli import sweep
from pytest_dlbench.errors import DlbenchError

_FLAGS = ("network", "batchSize", "numEpochs", "epochSize", "lr", "devId")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", choices=("pytorch", "tensorflow", "jax"))
    for flag in _FLAGS:
        parser.add_argument(f"-{flag}", required=True)
    parser.add_argument("-log", help="a file to add each epoch's figures to")
    for flag in ("-netType", "-cpuCount", "-gpuCount", "-hostFile"):
        parser.add_argument(flag)
    parser.add_argument("-debug", nargs="?", const="True", help="say more")
    sweep.add_data(parser)


def _job(options: argparse.Namespace) -> Any:
    from pytest_dlbench.legacy import rows

    def take(flag: str, parse: Callable[[str], Any], absent: Any = None) -> Any:
        try:
            return absent if (text := getattr(options, flag)) is None else parse(text)
        except ValueError as error:
            raise DlbenchError(f"-{flag}: {error}.") from None

    devices = take("devId", rows.devices)
    host_file = take("hostFile", lambda text: None if text.lower() == "none" else Path(text))
    # With hosts it may count all of theirs, which is checked when the sweep is read.
    total = take("gpuCount", rows.whole(1)) if host_file and rows.CPU not in devices else None
    if rows.CPU not in devices and not host_file:
        take("gpuCount", lambda text: rows.require_count(devices, rows.whole(1)(text)))
    return rows.SweepJob(
        take("netType", rows.kind, ""),
        take("network", rows.name),
        devices,
        take("cpuCount", rows.whole(0), 0),
        take("batchSize", rows.whole(1)),
        take("numEpochs", rows.whole(1)),
        take("epochSize", rows.whole(1, also=-1)),
        take("lr", rows.rate),
        host_file,
        total,
    )


def _config(tool: str, job: Any) -> str:
    count = job.threads if job.on_cpu and job.threads else job.device_count
    row = [job.kind or "cnn", job.network, ",".join(map(str, job.devices)), count, job.batch]
    row += [job.epochs, job.epoch_size, job.learning_rate]
    host_file = job.host_file.absolute() if job.host_file else None
    keys = f"tools: {tool}\ncpu_count: {job.threads}\nhost_file: {host_file}"
    return f"{keys}\n{{\n{';'.join(map(str, row))}\n}}\n"


def run(options: argparse.Namespace) -> int:
    """As a sweep of one row, which leaves nothing behind but the log."""
    from pytest_dlbench.legacy import protocol
    from pytest_dlbench.results import disk
    from pytest_dlbench.results.records import Result, from_json

    job, results = _job(options), []
    _ = job.model
    if options.log:
        disk.require_file(Path(options.log), "-log")

    class Catcher:
        def pytest_runtest_logreport(self, report: Any) -> None:
            if result := (getattr(report, "dlbench", None) or {}).get("result"):
                results.append(from_json(Result, result))

    with tempfile.TemporaryDirectory(prefix="dlbench-") as folder, redirect_stdout(sys.stderr):
        (file := Path(folder, "tool.config")).write_text(_config(options.tool, job), "utf-8")
        sweep.describe(parser := argparse.ArgumentParser())
        given = parser.parse_args([f"--config={file}", f"--log-dir={folder}"])
        given.data, given.rest = (
            options.data,
            [f"--dl-storage={folder}", "-o", f"cache_dir={folder}"],
        )
        given.rest += ["-q"] if options.debug in (None, "False") else []
        status = sweep.run(given, [Catcher()])
        logged = "".join(log.read_text("utf-8") for log in Path(folder).glob("*/*.log"))
    if not status and results and results[0].training:
        print(protocol.line_of(results[0].training))
    if options.log:
        with disk.writing(options.log, "-log"), open(options.log, "a", encoding="utf-8") as log:
            log.write(logged)
    return status
