"""GpuDLBenchmark's summary, with a row for every run whatever came of it. It is only added to."""

import csv
from collections.abc import Collection, Iterator, Mapping
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.legacy import csv_file
from pytest_dlbench.legacy.rows import Row
from pytest_dlbench.report.escaping import for_spreadsheet
from pytest_dlbench.results.records import Result, Telemetry

COLUMNS = (
    *(column for column in csv_file.COLUMNS if column != "enabled"),
    *("training_speed", "accuracy", "gpu_utilization", "mem_utilization", "max_memory_usage"),
    *("status", "data", "source", "reason", "test", "sweep"),
)
# The statuses of a row that a resumed sweep need not run again.
_MEASURED_STATUSES = ("ok", "unchecked")
# A test's name and its source.
Key = tuple[str, str]


class Summary:
    """The CSV file that a sweep adds its rows to.

    Attributes:
        path: The one that was asked for. If that holds something else, it gets a number.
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
        keys = {tuple(map(for_spreadsheet, key)): key for key in wanted}
        with self.path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
            whole = filter(_is_whole, csv.DictReader(file))
            rows = [(key, row) for row in whole if (key := keys.get((row["test"], row["source"])))]
        if rows:
            _, last_row = rows[-1]
            self.sweep = last_row["sweep"]
        of_sweep = [(key, row) for key, row in rows if row["sweep"] == self.sweep]
        return {key for key, row in of_sweep if row["status"] in _MEASURED_STATUSES}

    def open(self) -> None:
        """Writes the headings of a new file, or ends a row that a crash cut short."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        held = self.path.read_bytes() if self.path.exists() else b""
        with self.path.open("a", newline="", encoding="utf-8") as file:
            if not held:
                file.write(f"{','.join(COLUMNS)}\n")
            elif not held.endswith(b"\n"):
                file.write("\n")

    def add(
        self,
        row: Row,
        result: Result | None,
        *,
        status: str,
        data: str | None,
        source: str,
        reason: str,
        test: str,
    ) -> None:
        job = row.job
        devices = result.distributed.ranks if result and result.distributed else job.device_count
        synthetic = data == "synthetic" if data else row.synthetic
        cells = {
            "framework": row.tool,
            "network_type": job.kind,
            "network_name": job.network,
            "device_id": ";".join(map(str, dict.fromkeys(job.devices))),
            "device_count": devices,
            "cpu_count": job.threads,
            "batch_size": job.batch,
            "number_of_epochs": job.epochs,
            "epoch_size": job.epoch_size,
            "learning_rate": job.learning_rate,
            "synthetic": None if synthetic is None else int(synthetic),
            **(_measured(result, devices) if result else {}),
            "status": status,
            "data": data,
            "source": source,
            "reason": reason,
            "test": test,
            "sweep": self.sweep,
        }
        with self.path.open("a", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
            writer.writerow({column: for_spreadsheet(value) for column, value in cells.items()})


def _measured(result: Result, devices: int) -> dict[str, float]:
    """The columns that have a measured value, to six digits."""
    values: dict[str, float | None] = {}
    if training := result.training:
        values["training_speed"] = training.seconds_per_batch / devices
        values["accuracy"] = training.perplexity or training.accuracy
        if training.telemetry:
            values |= _card_readings(training.telemetry)
    elif reported := result.reported:
        values["training_speed"] = reported.seconds_per_batch / devices
        if reported.epochs:
            values["accuracy"] = max(reported.epochs, key=lambda epoch: epoch.epoch).accuracy
    return {column: float(f"{value:.6g}") for column, value in values.items() if value is not None}


def _card_readings(card: Telemetry) -> dict[str, float]:
    """In percent and in MiB, as nvidia-smi shows them."""
    readings = {
        "gpu_utilization": (card.utilization, 0.01),
        "mem_utilization": (card.memory_utilization, 0.01),
        "max_memory_usage": (card.memory_used, 2**20),
    }
    return {column: value / unit for column, (value, unit) in readings.items() if value is not None}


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
    """Whether a row ends in a whole time stamp, since a crash may have cut the last one short."""
    stamp = row["sweep"] or ""
    return stamp.endswith("Z") and stamp.replace("T", "").replace(".", "")[:-1].isdecimal()
