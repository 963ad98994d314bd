"""GpuDLBenchmark's summary, with a row for every run whatever came of it. It is only added to."""

import csv
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import csv_file
from pytest_dlbench.legacy.rows import Row
from pytest_dlbench.report.spreadsheet import as_text
from pytest_dlbench.results.records import Result

_MEASURED = ("training_speed", "accuracy", "gpu_utilization", "mem_utilization", "max_memory_usage")
COLUMNS = (
    *csv_file.COLUMNS[:11],
    *_MEASURED,
    "status",
    "data",
    "source",
    "reason",
    "test",
    "sweep",
)
DONE = ("ok", "unchecked")
# A test's name and its source.
Key = tuple[str, str]


class Summary:
    """Attributes:
    path: The one asked for, unless that holds something else. Then it has a number.
    sweep: When the sweep began, which its rows and its folder of logs are named by.
    """

    def __init__(self, asked: Path) -> None:
        if asked.is_dir():
            raise DlbenchError(f"{asked} is a folder. Give the summary a file's name.")
        self.path = next(path for path in _numbered(asked) if _is_free_or_ours(path))
        self.sweep = f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%fZ}"

    def resume(self, wanted: Collection[Key]) -> set[Key]:
        """Goes on with the last sweep that had any of these, and returns those that it measured."""
        if not self.path.exists():
            return set()
        keys = {tuple(map(as_text, key)): key for key in wanted}
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            whole = filter(_is_whole, csv.DictReader(file))
            rows = [(key, row) for row in whole if (key := keys.get((row["test"], row["source"])))]
        self.sweep = rows[-1][1]["sweep"] if rows else self.sweep
        return {key for key, row in rows if row["sweep"] == self.sweep and row["status"] in DONE}

    def open(self) -> None:
        """Gives it its headings, or ends a row that a crash cut short."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        held = self.path.read_bytes() if self.path.exists() else b""
        with self.path.open("a", newline="", encoding="utf-8") as file:
            if not held:
                file.write(f"{','.join(COLUMNS)}\n")
            elif not held.endswith(b"\n"):
                file.write("\n")

    def add(self, row: Row, result: Result | None, **own: str | None) -> None:
        job = row.job
        count = result.distributed.ranks if result and result.distributed else job.device_count
        measured, ids = _measured(result, count), ";".join(map(str, dict.fromkeys(job.devices)))
        synthetic = own["data"] == "synthetic" if own["data"] else row.synthetic
        given = [row.tool, job.kind, job.network, ids, count]
        given += [job.threads, job.batch, job.epochs, job.epoch_size, job.learning_rate]
        cells = dict(
            zip(COLUMNS, [*given, None if synthetic is None else int(synthetic)], strict=False)
        )
        cells |= {**measured, **own, "sweep": self.sweep}
        with self.path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writerow({column: as_text(value) for column, value in cells.items()})


def _measured(result: Result | None, devices: int) -> dict[str, float | None]:
    speed = accuracy = None
    if result and (training := result.training):
        speed, accuracy = training.seconds_per_batch, training.perplexity or training.accuracy
    elif result and (said := result.reported):
        last = max(said.epochs, key=lambda epoch: epoch.epoch, default=None)
        speed, accuracy = said.seconds_per_batch, last.accuracy if last else None
    found = {"training_speed": speed and speed / devices, "accuracy": accuracy}
    if card := result.training.telemetry if result and result.training else None:
        # As nvidia-smi shows them: in percent and in MiB.
        given = card.utilization, card.memory_utilization, card.memory_used
        for column, value, unit in zip(_MEASURED[2:], given, (0.01, 0.01, 2**20), strict=True):
            found[column] = value and value / unit
    return {column: value and float(f"{value:.6g}") for column, value in found.items()}


def _numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in count(2))


def _is_free_or_ours(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        first = file.readline(1000)
    return not first or first.strip() == ",".join(COLUMNS)


def _is_whole(row: Mapping[str, str | None]) -> bool:
    """A crash may have cut the last one short."""
    stamp = row["sweep"] or ""
    return stamp.endswith("Z") and stamp.replace("T", "").replace(".", "")[:-1].isdecimal()
