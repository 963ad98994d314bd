"""Reads many run files into a `History`."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from datetime import datetime, timezone
from functools import lru_cache
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from pytest_dlbench.errors import DlbenchError, Failure
from pytest_dlbench.results import gate_reader, outline, param_values, reader
from pytest_dlbench.results.outline import BenchmarkOutline, FileOutline, TimingOutline
from pytest_dlbench.results.records import Conditions, Identity, Result, from_json
from pytest_dlbench.results.run_file import UNTIMED_LISTS, reasons_for_no_time
from pytest_dlbench.results.series import (
    RATES,
    FailedTest,
    GateRun,
    History,
    RunInfo,
    Series,
    SeriesPoint,
)

MOST_FILES = 20_000
_SETTING_FIELDS = {known.name for known in (*fields(Identity), *fields(Conditions))}
# What pytest-benchmark writes where it knows no commit, or no branch.
_NO_COMMIT = (None, "unversioned", "unknown")
_NO_BRANCH = ("(detached head)", "(unknown)")
# A library that has gone back to an earlier release this often is taken for a CI matrix.
_RETURNS_IN_A_MATRIX = 3
_NO_RATES = (None,) * len(RATES)
_rates_of = attrgetter(*RATES)


class _SeriesKey(NamedTuple):
    """What the points of a series share. `setting` is JSON, so that it can be hashed."""

    name: str
    host: str
    setting: str


_PointsByKey = dict[_SeriesKey, list[SeriesPoint]]


def load(paths: Sequence[Path]) -> History:
    """A file that cannot be read is named in `damaged`, and the rest are kept."""
    collected = _Collector()
    damaged = []
    for path in _run_files(paths):
        try:
            collected.add(path)
        except DlbenchError as error:
            damaged.append(str(error))
    runs = sorted(collected.runs, key=lambda run: (run.order, run.when))
    positions = {run: index for index, run in enumerate(runs)}
    _join_unrecorded_arguments(collected.points, positions)
    series = _series(collected.points, positions)
    _name_variants(series)
    damaged += _add_last_results(series)
    failed = _still_failing(collected.failures, collected.points, positions)
    return History(runs, series, failed, damaged, collected.gate)


def _run_files(paths: Sequence[Path]) -> list[Path]:
    """The files that are named or are in the folders that are named, each once."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise DlbenchError(f"There is no {path}. Give run files, or a folder of them.")
        for file in _files_in(path) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    if len(found) > MOST_FILES:
        raise DlbenchError(f"That is over {MOST_FILES:,} files. Give fewer folders.")
    return list(found.values())


def _files_in(folder: Path) -> list[Path]:
    """A folder's baselines are copies of its runs, and are left out."""
    files = sorted(folder.rglob("*.json"))
    return [file for file in files if "baselines" not in file.relative_to(folder).parts]


class _Collector:
    """Gathers the runs, points and failures of one file after another."""

    def __init__(self) -> None:
        self.runs: list[RunInfo] = []
        self.points: _PointsByKey = {}
        self.failures: list[FailedTest] = []
        self.gate: GateRun | None = None
        # Points with the same versions share one dict, which saves much memory in a long history.
        self._versions: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
        # For each set of times: when each run that had them was made, and if it was the original.
        self._seen: dict[object, list[tuple[float, bool]]] = defaultdict(list)

    def add(self, path: Path) -> None:
        """A file that raises adds nothing."""
        file = outline.read(path)
        run = _run_info(path, file)
        machine = file.machine_info or {}
        host = _host(machine)
        with reader.reading(path):
            run = replace(run, host=host, left_out=_left_out(file))
            failures = _failures(file, run, host)
            points = [
                (_series_key(entry, host), self._point(entry, run, machine.get("python_version")))
                for entry in file.benchmarks
            ]
            if self.gate is None or run.when > self.gate.run.when:
                self.gate = gate_reader.read(file, run, host) or self.gate
        if points and self._is_copy(file, run, host, points):
            return
        self.runs.append(run)
        self.failures += failures
        for key, point in points:
            self.points.setdefault(key, []).append(point)

    def _point(self, entry: BenchmarkOutline, run: RunInfo, python: object) -> SeriesPoint:
        versions = {"Python": str(python)} if python else {}
        timing = None
        if result := entry.result:
            versions |= result.versions
            timing = result.timing or result.reported
        versions = self._versions.setdefault(tuple(versions.items()), versions)
        checked = result is not None and result.check != outline.NULL
        rates = _rates_of(timing) if timing else _NO_RATES
        race = _race(timing) if timing and (timing.rival or timing.untimed_rivals) else None
        return SeriesPoint(run, *entry.median_and_bounds, versions, checked, rates, race)

    def _is_copy(
        self,
        file: FileOutline,
        run: RunInfo,
        host: str,
        points: Sequence[tuple[_SeriesKey, SeriesPoint]],
    ) -> bool:
        """Whether it is a copy of an earlier file, or the same run as --benchmark-json wrote it.

        A file that is neither is remembered.
        """
        section = file.dlbench
        is_original = section is not None and section.failures is not None and not section.copy
        times = tuple((key.name, point.seconds, point.low, point.high) for key, point in points)
        alike = self._seen[run.commit, host, hash(times)]
        if any(when == run.when or original != is_original for when, original in alike):
            return True
        alike.append((run.when, is_original))
        return False


def _race(timing: TimingOutline) -> dict[str, float | str | None]:
    figures: dict[str, float | str | None] = {"error": timing.error}
    for rival in timing.rivals or filter(None, [timing.rival]):
        figures |= {
            f"{rival.name} outcome": "timed",
            f"{rival.name} median": rival.median.value,
            f"{rival.name} speedup": rival.speedup.value,
            f"{rival.name} speedup_low": rival.speedup.low,
            f"{rival.name} speedup_high": rival.speedup.high,
            f"{rival.name} peak_memory": rival.peak_memory,
            f"{rival.name} error": rival.error,
        }
    return figures | {f"{rival.name} outcome": rival.outcome for rival in timing.untimed_rivals}


def _run_info(path: Path, file: FileOutline) -> RunInfo:
    info = file.commit_info or {}
    source = file.dlbench.source if file.dlbench else {}
    if source.get("commit"):
        commit, dirty = source["commit"], source.get("dirty")
    else:
        commit, dirty = info.get("id"), info.get("dirty")
    when = _timestamp(file.datetime) or path.stat().st_mtime
    order = _commit_order(info, when)
    if commit in _NO_COMMIT:
        return RunInfo(path, when, None, bool(dirty), None, order)
    branch = info.get("branch")
    branch = str(branch) if branch and branch not in _NO_BRANCH else None
    return RunInfo(path, when, str(commit), bool(dirty), branch, order)


def _commit_order(commit_info: Mapping[str, Any], when: float) -> tuple[float, float]:
    """A rebase makes many commits in one second, so the time of writing breaks ties."""
    made = _timestamp(commit_info.get("time")) or when
    if not commit_info.get("author_time"):
        return made, made
    return made, _timestamp(commit_info["author_time"]) or when


def _timestamp(text: object) -> float | None:
    try:
        when = datetime.fromisoformat(str(text).replace("Z", "+00:00"))
    except ValueError:
        return None
    # Old files give UTC with no zone.
    return when.replace(tzinfo=when.tzinfo or timezone.utc).timestamp()


def _host(machine: Mapping[str, Any]) -> str:
    """Hosted runners change their name and keep their CPU. Old files have only the name."""
    cpu = machine["cpu"] if isinstance(machine.get("cpu"), dict) else {}
    if brand := cpu.get("brand_raw") or cpu.get("brand"):
        return f"{brand}, {cpu['count']} cores" if cpu.get("count") else str(brand)
    names = [str(machine[key]) for key in ("node", "machine") if machine.get(key)]
    return " ".join(names) or "unknown"


def _left_out(file: FileOutline) -> dict[str, str]:
    if file.dlbench is None:
        return {}
    return reasons_for_no_time({name: getattr(file.dlbench, name) or [] for name in UNTIMED_LISTS})


def _failures(file: FileOutline, run: RunInfo, host: str) -> list[FailedTest]:
    if not (file.dlbench and file.dlbench.failures):
        return []
    return [
        FailedTest(str(saved["fullname"]), host, run, from_json(Failure, saved))
        for saved in file.dlbench.failures
    ]


def _series_key(entry: BenchmarkOutline, host: str) -> _SeriesKey:
    result = entry.result
    if result is None:
        return _SeriesKey(entry.fullname, host, "{}")
    timing = result.timing or result.reported
    conditions = timing.conditions if timing else outline.NULL
    return _SeriesKey(entry.fullname, host, _setting(bytes(result.identity), bytes(conditions)))


@lru_cache(maxsize=4096)
def _setting(identity: bytes, conditions: bytes) -> str:
    """One text for both, which is the same however they were spaced or later added to."""
    merged = {**json.loads(identity), **(json.loads(conditions) or {})}
    known = {key: merged[key] for key in _SETTING_FIELDS if merged.get(key) is not None}
    if not isinstance(known.get("device_name", ""), str):
        raise ValueError("a device's name is not text")
    return json.dumps(known, sort_keys=True)


def _join_unrecorded_arguments(points: _PointsByKey, positions: Mapping[RunInfo, int]) -> None:
    """Runs that do not record a test's plain arguments join the series of the first that does."""

    def first_position(key: _SeriesKey) -> int:
        return min(positions[point.run] for point in points[key])

    for key in sorted(points, key=first_position):
        setting = json.loads(key.setting)
        if setting.pop("arguments", None) is not None:
            without_arguments = key._replace(setting=json.dumps(setting, sort_keys=True))
            points[key] += points.pop(without_arguments, [])


def _series(points: _PointsByKey, positions: Mapping[RunInfo, int]) -> list[Series]:
    series = []
    for key, unordered in points.items():
        setting = json.loads(key.setting)
        device = setting.pop("device_name", key.host)
        hardware = key.host if device in key.host else f"{device} in {key.host}"
        ordered = sorted(unordered, key=lambda point: positions[point.run])
        for releases, part in _split_by_release(ordered).items():
            series.append(Series(key.name, hardware, setting | dict(releases), part))
    return series


def _split_by_release(
    points: Sequence[SeriesPoint],
) -> dict[tuple[tuple[str, str], ...], list[SeriesPoint]]:
    """A library that goes back and forth is in a CI matrix, so each release gets a series."""
    alternating = []
    for library in sorted({library for point in points for library in point.versions}):
        releases = [release for release, _ in groupby(p.versions.get(library) for p in points)]
        if len(releases) - len(set(releases)) >= _RETURNS_IN_A_MATRIX:
            alternating.append(library)
    parts: dict[tuple[tuple[str, str], ...], list[SeriesPoint]] = {}
    for point in points:
        key = tuple((library, point.versions.get(library, "")) for library in alternating)
        parts.setdefault(key, []).append(point)
    return parts


def _name_variants(series: Iterable[Series]) -> None:
    """Sets `variant` where several series have the same name and hardware."""
    namesakes: dict[tuple[str, str], list[Series]] = defaultdict(list)
    for one in series:
        namesakes[one.name, one.hardware].append(one)
    for group in namesakes.values():
        counts = Counter((key, str(value)) for one in group for key, value in one.setting.items())
        for one in group:
            one.variant = ", ".join(
                f"{key} {_shown(value)}"
                for key, value in one.setting.items()
                if counts[key, str(value)] < len(group)
            )


def _shown(value: object) -> str:
    return ", ".join(map(str, value.values())) if isinstance(value, dict) else str(value)


def _add_last_results(series: Iterable[Series]) -> list[str]:
    """Reads the file of each series' last point whole. Returns what was damaged in those."""
    by_file: dict[Path, dict[str, Series]] = defaultdict(dict)
    for one in series:
        by_file[one.points[-1].run.path][one.name] = one
    damaged = []
    for path, by_name in by_file.items():
        try:
            with reader.reading(path):
                for entry in json.loads(reader.contents(path))["benchmarks"]:
                    if entry["fullname"] in by_name:
                        _add_last_result(by_name[entry["fullname"]], entry)
        except DlbenchError as error:
            damaged.append(str(error))
    return damaged


def _add_last_result(series: Series, entry: Mapping[str, Any]) -> None:
    if saved := (entry.get("extra_info") or {}).get("dlbench"):
        result = from_json(Result, saved)
        _require_drawable(result)
        series.result = result
    if entry.get("group"):
        series.group = str(entry["group"])
    if series.result and series.result.parametrization:
        series.params = series.result.parametrization.values
    else:
        series.params = param_values.from_entry(entry.get("params") or {})
    samples = entry["stats"].get("data") or ()
    series.samples = [float(sample) for sample in samples if sample and sample > 0]


def _require_drawable(result: Result) -> None:
    """Raises `ValueError` for a result that has the right types, and that no run can have made."""
    trainings = [result.training]
    matrices = []
    if ranks := result.distributed:
        matrices = [ranks.latency_matrix, ranks.bandwidth_matrix]
        if ranks.compression:
            trainings.append(ranks.compression.twin)
    if any(training and not training.curves for training in trainings):
        raise ValueError("a training run has no curve")
    if any(matrix is not None and not any(map(any, matrix)) for matrix in matrices):
        raise ValueError("a matrix of ranks is empty")
    if timing := result.timing:
        # Charts read these shapes, and divide by these numbers.
        Identity.shapes(result.identity.inputs)
        Identity.shapes(result.identity.outputs)
        estimates = [one for rival in timing.rivals for one in (rival.median, rival.speedup)]
        if not all(0 < one.low <= one.value <= one.high < math.inf for one in estimates):
            raise ValueError("a rival has no possible time")


def _still_failing(
    failures: Iterable[FailedTest], points: _PointsByKey, positions: Mapping[RunInfo, int]
) -> list[FailedTest]:
    """Each test's last failure on each machine, unless it has been timed there since."""
    last_failure = {}
    for failure in sorted(failures, key=lambda failure: positions[failure.run]):
        last_failure[failure.name, failure.hardware] = failure
    last_timed: dict[tuple[str, str], int] = defaultdict(lambda: -1)
    for key, own in points.items():
        last = max(positions[point.run] for point in own)
        last_timed[key.name, key.host] = max(last_timed[key.name, key.host], last)
    return [
        failure
        for test, failure in last_failure.items()
        if positions[failure.run] > last_timed[test]
    ]
