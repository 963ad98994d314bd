"""Reads run files: ours, and plain pytest-benchmark ones of any age."""

import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results import layout
from pytest_dlbench.results.records import BenchmarkTime, Run, from_json
from pytest_dlbench.results.run_file import FORMAT_VERSION

LARGEST_FILE = 500_000_000
_RUNS_TO_LEARN_FROM = 30
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)
_SHORTEST, _LONGEST = 1e-15, 1e9

T = TypeVar("T")


@dataclass(frozen=True)
class SavedRun(Run):
    """A run, with what its file says of the tests that have no time.

    Attributes:
        broken: Why each test failed, whether in its check or otherwise.
        not_timed: Why a test that ran, and did not fail, gave no time.
        finished: False if it was killed or stopped before its last test.
        matrix_options: The options that decided which tests were made.
    """

    broken: dict[str, str] = field(default_factory=dict)
    not_timed: dict[str, str] = field(default_factory=dict)
    finished: bool = True
    matrix_options: dict[str, Any] = field(default_factory=dict)


def read(path: Path) -> SavedRun:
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


def require_time(name: str, seconds: float) -> None:
    if not _SHORTEST < seconds < _LONGEST:
        raise ValueError(f"{name} has no possible time: {seconds:g} s")


def print_left_out(damage: str) -> None:
    print(f"dlbench: left out: {damage}", file=sys.stderr)


def recent(storage: Path, on_damage: Callable[[str], None] = print_left_out) -> Iterator[Run]:
    """The latest runs, oldest first. For one that cannot be read, `on_damage` is told why."""
    for path in sorted(storage.glob("*.json"))[-_RUNS_TO_LEARN_FROM:]:
        try:
            yield read(path)
        except DlbenchError as error:
            on_damage(str(error))


def _run(path: Path, content: Any) -> SavedRun:
    # First, since a later format need not have this one's fields.
    require_format(path, (content.get("dlbench") or {}).get("format", FORMAT_VERSION))
    document = from_json(layout.Document, content)
    ours, machine = document.dlbench, document.machine_info
    hardware = machine.cpu.brand_raw or machine.cpu.brand
    figures = {entry.fullname: _figure(entry, hardware) for entry in document.benchmarks}
    if len(figures) != len(document.benchmarks):
        raise ValueError("it lists a benchmark twice")
    system = " ".join(filter(None, (machine.system, machine.release)))
    facts = {"cpu": hardware, "cores": machine.cpu.count, "system": system}
    facts |= {"Python": machine.python_version}
    broken = {one.fullname: f"it failed: {one.reason}" for one in ours.untimed if one.failed}
    for failure in ours.failures:
        broken[failure.fullname] = f"it failed its check: {failure.first_line}"
    not_timed = [*ours.out_of_memory, *(one for one in ours.untimed if not one.failed)]
    return SavedRun(
        str(path),
        figures,
        ours.source,
        machine.python_version,
        failed=tuple(failure.fullname for failure in ours.failures),
        machine={name: str(value) for name, value in facts.items() if value},
        broken=broken,
        not_timed={one.fullname: one.reason for one in not_timed},
        finished=ours.finished,
        matrix_options=ours.matrix_options,
    )


def _figure(entry: layout.Entry, hardware: str | None) -> BenchmarkTime:
    result = entry.extra_info.dlbench
    figure = BenchmarkTime.of(result) if result else BenchmarkTime(entry.stats.median, hardware)
    require_time(entry.fullname, figure.seconds)
    if timing := figure.timing:
        if not timing.measurements or not all(one.samples for one in timing.measurements):
            raise ValueError(f"{entry.fullname} lacks samples")
        for sample in timing.samples:
            require_time(entry.fullname, sample)
    return figure
