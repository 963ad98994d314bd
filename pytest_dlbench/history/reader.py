"""Reads run files: ours, and plain pytest-benchmark ones of any age."""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.history.run_file import FORMAT_VERSION
from pytest_dlbench.records import Figure, Result, Run, Source, from_json

LARGEST_FILE = 500_000_000
_RUNS_TO_LEARN_FROM = 30
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

T = TypeVar("T")


def read(path: Path) -> Run:
    return parsed(path, lambda content: _run(path, json.loads(content)))


def parsed(path: Path, parse: Callable[[bytes], T]) -> T:
    def load() -> T:
        if path.stat().st_size > LARGEST_FILE:
            raise DlbenchError(f"{path} is over 500 MB, which is more than a run file can be.")
        return parse(path.read_bytes())

    return guarded(path, load)


def guarded(path: Path, work: Callable[[], T]) -> T:
    """Whatever a file's contents make `work` raise becomes an error that names the file."""
    try:
        return work()
    except OSError as error:
        raise DlbenchError(f"{path} cannot be read: {error.strerror}.") from None
    except _DAMAGE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise DlbenchError(
            f"{path} is damaged, or is not a pytest-benchmark file ({cause}). "
            "Restore it, or run the benchmarks again."
        ) from None


def require_format(path: Path, number: object) -> None:
    if not isinstance(number, int):
        raise ValueError(f"its format is {number!r}, which is not a number")
    if number > FORMAT_VERSION:
        raise DlbenchError(
            f"{path} is in format {number}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade pytest-dlbench."
        )


def recent(storage: Path) -> Iterator[Run]:
    """The latest runs, oldest first. One that cannot be read only teaches nothing."""
    for path in sorted(storage.glob("*.json"))[-_RUNS_TO_LEARN_FROM:]:
        with suppress(DlbenchError):
            yield read(path)


def _run(path: Path, document: Any) -> Run:
    ours = document.get("dlbench") or {}
    require_format(path, ours.get("format", FORMAT_VERSION))
    machine = document.get("machine_info") or {}
    cpu = machine.get("cpu") or {}
    hardware = cpu.get("brand_raw") or cpu.get("brand")
    figures = {entry["fullname"]: _figure(entry, hardware) for entry in document["benchmarks"]}
    if len(figures) != len(document["benchmarks"]):
        raise ValueError("it lists a benchmark twice")
    source = from_json(Source, ours["source"]) if "source" in ours else Source(None, False)
    system = " ".join(str(machine[key]) for key in ("system", "release") if machine.get(key))
    facts = {"cpu": hardware, "cores": cpu.get("count"), "system": system}
    facts |= {"Python": machine.get("python_version")}
    return Run(
        str(path),
        figures,
        source,
        machine.get("python_version"),
        tuple(failure["fullname"] for failure in ours.get("failures", ())),
        {name: str(value) for name, value in facts.items() if value},
    )


def _figure(entry: Any, hardware: str | None) -> Figure:
    info = (entry.get("extra_info") or {}).get("dlbench")
    figure = (
        Figure.of(from_json(Result, info)) if info else Figure(entry["stats"]["median"], hardware)
    )
    if type(figure.seconds) not in (int, float) or not 0 < figure.seconds < math.inf:
        raise ValueError(f"the median of {entry['fullname']} is {figure.seconds!r}")
    for measurement in figure.timing.measurements if figure.timing else ():
        if len(measurement.samples) < 2 or min(measurement.samples) <= 0:
            raise ValueError(f"{entry['fullname']} lacks samples, or has one that is no time")
    if figure.timing and not figure.timing.measurements:
        raise ValueError(f"{entry['fullname']} has no measurements")
    return figure
