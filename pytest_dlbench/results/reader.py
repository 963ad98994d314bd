"""Reads run files: ours, and plain pytest-benchmark ones of any age."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.results.file_schema import (
    SavedBenchmark,
    SavedDlbenchSection,
    SavedFile,
    SavedMachine,
)
from pytest_dlbench.results.records import BenchmarkTime, Run, from_json
from pytest_dlbench.results.run_file import FORMAT_VERSION

LARGEST_FILE = 500_000_000
_RUNS_TO_LEARN_FROM = 30
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1e-15, 1e9
# What a file with the wrong contents makes its reader raise.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def read(path: Path) -> Run:
    with reading(path), _no_garbage_collection():
        return _run(path, _decode(path, contents(path)))


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and looking for some took four fifths of the time to read them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _decode(path: Path, text: bytes) -> SavedFile:
    import msgspec

    with suppress(msgspec.DecodeError):
        file = msgspec.json.decode(text, type=SavedFile)
        require_format(path, file.dlbench.format)
        return file
    # This way is several times slower. It takes the Infinity that pytest-benchmark writes.
    content = json.loads(text)
    # The format comes first, since a later one need not have this one's fields.
    require_format(path, (content.get("dlbench") or {}).get("format", FORMAT_VERSION))
    return from_json(SavedFile, content)


def print_left_out(damage: str) -> None:
    print(f"dlbench: left out: {damage}", file=sys.stderr)


def recent(storage: Path, on_damage: Callable[[str], None] = print_left_out) -> Iterator[Run]:
    """The latest runs, oldest first. For one that cannot be read, `on_damage` is told why."""
    for path in sorted(storage.glob("*.json"))[-_RUNS_TO_LEARN_FROM:]:
        try:
            yield read(path)
        except DlbenchError as error:
            on_damage(str(error))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a file's contents make the block raise into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise DlbenchError(f"{path} cannot be read: {error.strerror}.") from None
    except _DAMAGE as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise DlbenchError(
            f"{path} is damaged, or is not a pytest-benchmark file ({cause}). "
            "Restore it, or run the benchmarks again."
        ) from None


def contents(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_FILE:
        raise DlbenchError(f"{path} is over 500 MB, which is more than a run file can be.")
    return path.read_bytes()


def require_format(path: Path, number: object) -> None:
    if not isinstance(number, int):
        raise ValueError(f"its format is {number!r}, which is not a number")
    if number > FORMAT_VERSION:
        raise DlbenchError(
            f"{path} is in format {number}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade pytest-dlbench."
        )


def require_time(name: str, seconds: float) -> None:
    if not _SHORTEST_SECONDS < seconds < _LONGEST_SECONDS:
        raise ValueError(f"{name} has no possible time: {seconds:g} s")


def _run(path: Path, file: SavedFile) -> Run:
    machine = file.machine_info
    benchmarks = {entry.fullname: _time(entry, machine.cpu.name) for entry in file.benchmarks}
    if len(benchmarks) != len(file.benchmarks):
        raise ValueError("it lists a benchmark twice")
    return Run(
        path=str(path),
        benchmarks=benchmarks,
        source=file.dlbench.source,
        python=machine.python_version,
        failed_checks=tuple(failure.fullname for failure in file.dlbench.failures),
        machine=_described(machine),
        failure_reasons=_failure_reasons(file.dlbench),
        untimed_reasons=_untimed_reasons(file.dlbench),
        finished=file.dlbench.finished,
        matrix_options=file.dlbench.matrix_options,
    )


def _time(entry: SavedBenchmark, cpu: str | None) -> BenchmarkTime:
    result = entry.extra_info.dlbench
    time = BenchmarkTime.of(result) if result else BenchmarkTime(entry.stats.median, cpu)
    require_time(entry.fullname, time.seconds)
    if timing := time.timing:
        if not timing.measurements or not all(one.samples for one in timing.measurements):
            raise ValueError(f"{entry.fullname} lacks samples")
        samples = timing.samples
        # The mean shows a NaN, which the other two may pass over.
        for seconds in (min(samples), max(samples), sum(samples) / len(samples)):
            require_time(entry.fullname, seconds)
    return time


def _described(machine: SavedMachine) -> dict[str, str]:
    facts = {
        "cpu": machine.cpu.name,
        "cores": machine.cpu.count,
        "system": " ".join(filter(None, (machine.system, machine.release))),
        "Python": machine.python_version,
    }
    return {label: str(value) for label, value in facts.items() if value}


def _failure_reasons(section: SavedDlbenchSection) -> dict[str, str]:
    reasons = {
        test.fullname: f"it failed: {test.reason}" for test in section.untimed if test.failed
    }
    for failure in section.failures:
        reasons[failure.fullname] = f"it failed its check: {failure.first_line}"
    return reasons


def _untimed_reasons(section: SavedDlbenchSection) -> dict[str, str]:
    not_failed = [test for test in section.untimed if not test.failed]
    return {test.fullname: test.reason for test in section.out_of_memory + not_failed}
