"""Trains in one of dlbench's own frameworks, as a tool of dlbench's protocol.

The check comes first. Nothing but the result's line goes to standard output.
"""

import argparse
import secrets
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from pytest_dlbench.cli import sweep
from pytest_dlbench.errors import CheckFailed, DlbenchError

_FLAGS = ("network", "batchSize", "numEpochs", "epochSize", "lr", "devId")


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tool", choices=("pytorch", "tensorflow", "jax"))
    for flag in _FLAGS:
        parser.add_argument(f"-{flag}", required=True)
    parser.add_argument("-log", help="a file to add each epoch's figures to")
    for flag in ("-netType", "-cpuCount", "-gpuCount", "-hostFile"):
        parser.add_argument(flag)
    parser.add_argument("-debug", nargs="?", const="True", help="show progress")
    sweep.add_data(parser)


def _job(options: argparse.Namespace) -> Any:
    from pytest_dlbench.sweep import rows

    def take(flag: str, parse: Callable[[str], Any], absent: Any = None) -> Any:
        try:
            return absent if (text := getattr(options, flag)) is None else parse(text)
        except ValueError as error:
            raise DlbenchError(f"-{flag}: {error}.") from None

    devices = take("devId", rows.devices)
    if rows.CPU not in devices:
        take("gpuCount", lambda text: rows.require_count(devices, rows.whole(1)(text)))
    return rows.Job(
        take("netType", rows.kind, ""),
        take("network", rows.name),
        devices,
        take("cpuCount", rows.whole(0), 0),
        take("batchSize", rows.whole(1)),
        take("numEpochs", rows.whole(1)),
        take("epochSize", rows.whole(1, also=-1)),
        take("lr", rows.rate),
        take("hostFile", lambda text: None if text.lower() == "none" else Path(text)),
    )


def run(options: argparse.Namespace) -> int:
    from pytest_dlbench import datasets
    from pytest_dlbench.report.training import table
    from pytest_dlbench.sweep import own, protocol, rows

    def log(*lines: str) -> None:
        try:
            with open(options.log, "a", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)
        except OSError as error:
            raise DlbenchError(f"-log {options.log} cannot be written: {error.strerror}.") from None

    def progress(text: str) -> None:
        if options.debug not in (None, "False"):
            print(text, file=sys.stderr)

    job, note = _job(options), log if options.log else lambda *lines: None
    data = own.data_for(job, None, list(map(datasets.named, options.data)))
    note(f"{options.tool}, {job.network}, on {data}")
    print(f"dlbench: training {job.network} on {data}", file=sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            result = own.run(job, rows.OURS[options.tool], data, secrets.randbelow(2**16), progress)
    except (CheckFailed, DlbenchError) as error:
        note(f"{error}\nNot timed.")
        print(f"dlbench: {error}\nNot timed.", file=sys.stderr)
        return 1
    assert result.training is not None
    note(*table(result.training))
    print(protocol.line_of(result.training))
    return 0
