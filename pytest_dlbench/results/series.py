"""Many run files as one series for each benchmark, machine and way of measuring."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pytest_dlbench.errors import DlbenchError, Failure
from pytest_dlbench.results import outline, reader
from pytest_dlbench.results.records import Conditions, Identity, Result, from_json

MOST_FILES = 20_000
_SETTING_FIELDS = {known.name for known in (*fields(Identity), *fields(Conditions))}


@dataclass(frozen=True, eq=False)
class Origin:
    """One run. `order` is when its commit was made and written, or else when it ran."""

    path: Path
    when: float
    commit: str | None
    dirty: bool
    branch: str | None
    order: tuple[float, float]


class Point(NamedTuple):
    run: Origin
    seconds: float
    low: float | None
    high: float | None
    versions: dict[str, str]
    checked: bool
    rates: tuple[float | None, ...]


RATES = ("items_per_second", "flops_per_second", "bytes_per_second", "peak_memory")


@dataclass(eq=False)
class Series:
    """Attributes:
    setting: Its identity and conditions. `variant` is how those differ from its namesakes'.
    group, samples, result: Of its last point.
    """

    name: str
    hardware: str
    setting: dict[str, Any]
    points: list[Point] = field(default_factory=list)
    variant: str = ""
    group: str | None = None
    samples: list[float] = field(default_factory=list)
    result: Result | None = None


@dataclass(frozen=True)
class Failed:
    """A check that failed, with no time from that machine since."""

    name: str
    hardware: str
    run: Origin
    failure: Failure


@dataclass(frozen=True)
class History:
    runs: list[Origin]
    series: list[Series]
    failed: list[Failed]
    damaged: list[str]


def files(paths: Sequence[Path]) -> list[Path]:
    """A folder's baselines are copies of its runs, and are left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise DlbenchError(f"There is no {path}. Give run files, or a folder of them.")
        inside = (
            p for p in sorted(path.rglob("*.json")) if "baselines" not in p.relative_to(path).parts
        )
        for file in inside if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    if len(found) > MOST_FILES:
        raise DlbenchError(f"That is over {MOST_FILES:,} files. Give fewer folders.")
    return list(found.values())


def _host(machine: dict[str, Any]) -> str:
    """Hosted runners change their name and keep their CPU. Old files have only the name."""
    cpu = machine["cpu"] if isinstance(machine.get("cpu"), dict) else {}
    if brand := cpu.get("brand_raw") or cpu.get("brand"):
        return f"{brand}, {cpu['count']} cores" if cpu.get("count") else str(brand)
    return (
        " ".join(str(machine[key]) for key in ("node", "machine") if machine.get(key)) or "unknown"
    )


@lru_cache(maxsize=4096)
def _setting(identity: bytes, conditions: bytes) -> str:
    """The same however it was spaced, and whichever fields were added since."""
    merged = {**json.loads(identity), **(json.loads(conditions) or {})}
    known = {key: merged[key] for key in _SETTING_FIELDS if merged.get(key) is not None}
    if not isinstance(known.get("device_name", ""), str):
        raise ValueError("a device's name is not text")
    return json.dumps(known, sort_keys=True)


def _points(
    found: outline.Outline, run: Origin, shared: dict[Any, Any]
) -> Iterator[tuple[str, str, Point]]:
    python = (found.machine_info or {}).get("python_version")
    for entry in found.benchmarks:
        ours, setting = entry.ours, "{}"
        timed = ours and (ours.timing or ours.reported)
        if ours:
            setting = _setting(bytes(ours.identity), bytes(timed.conditions) if timed else b"null")
        versions = ({"Python": str(python)} if python else {}) | (ours.versions if ours else {})
        versions = shared.setdefault(tuple(versions.items()), versions)
        checked = ours is not None and ours.check != outline.NULL
        rates = tuple(getattr(timed, name, None) for name in RATES)
        yield entry.fullname, setting, Point(run, *entry.interval, versions, checked, rates)


def load(paths: Sequence[Path]) -> History:
    """A file that cannot be read is named in `damaged`, and the rest are kept."""
    runs, damaged, failed = list[Origin](), list[str](), list[Failed]()
    every: dict[tuple[str, str, str], list[Point]] = {}
    shared: dict[Any, Any] = {}
    taken: dict[object, list[tuple[float, bool]]] = {}
    for path in files(paths):
        try:
            found = outline.read(path)
            run, host = _origin(path, found), _host(found.machine_info or {})
            points, failures = reader.guarded(path, lambda: _taken(found, run, host, shared))  # noqa: B023
        except DlbenchError as error:
            damaged.append(str(error))
            continue
        # A copy of a file, or what --benchmark-json wrote of a run in the history, is no new run.
        stored = bool(
            found.dlbench and found.dlbench.failures is not None and not found.dlbench.copy
        )
        alike = taken.setdefault(
            (run.commit, host, hash(tuple((n, p[1:4]) for n, _, p in points))), []
        )
        if points and any(when == run.when or kept != stored for when, kept in alike):
            continue
        alike.append((run.when, stored))
        runs.append(run)
        failed += failures
        for name, setting, point in points:
            every.setdefault((name, host, setting), []).append(point)
    runs.sort(key=lambda run: (run.order, run.when))
    place = {run: index for index, run in enumerate(runs)}
    _join_unrecorded_arguments(every, place)
    series = []
    for (name, host, text), own in every.items():
        setting = json.loads(text)
        card = setting.pop("device_name", host)
        hardware = host if card in host else f"{card} in {host}"
        for lane, points in _lanes(sorted(own, key=lambda point: place[point.run])).items():
            series.append(Series(name, hardware, setting | dict(lane), points))
    _tell_apart(series)
    damaged += _complete(series)
    newest = {(f.name, f.hardware): f for f in sorted(failed, key=lambda f: place[f.run])}
    timed: dict[tuple[str, str], int] = {}
    for (name, host, _), own in every.items():
        timed[name, host] = max(timed.get((name, host), -1), *(place[point.run] for point in own))
    standing = [f for key, f in newest.items() if place[f.run] > timed.get(key, -1)]
    return History(runs, series, standing, damaged)


def _join_unrecorded_arguments(
    every: dict[tuple[str, str, str], list[Point]], place: dict[Origin, int]
) -> None:
    """Runs that do not record a test's plain arguments join the line of the first that does."""
    for key in sorted(every, key=lambda key: min(place[point.run] for point in every[key])):
        name, host, text = key
        setting = json.loads(text)
        if setting.pop("arguments", None) is not None:
            every[key] += every.pop((name, host, json.dumps(setting, sort_keys=True)), [])


def _taken(found: outline.Outline, run: Origin, host: str, shared: dict[Any, Any]) -> Any:
    failures = [
        Failed(str(one.pop("fullname")), host, run, from_json(Failure, one))
        for one in (found.dlbench and found.dlbench.failures) or ()
    ]
    return list(_points(found, run, shared)), failures


def _origin(path: Path, found: outline.Outline) -> Origin:
    info, source = found.commit_info or {}, found.dlbench.source if found.dlbench else {}
    commit = source.get("commit") or info.get("id")
    known = commit not in (None, "unversioned", "unknown")
    dirty = bool(source.get("dirty") if source.get("commit") else info.get("dirty"))
    when = outline.moment(found.datetime) or path.stat().st_mtime
    made, written = (outline.moment(info.get(key)) or when for key in ("time", "author_time"))
    # A rebase makes many commits in one second.
    order = made, written if info.get("author_time") else made
    branch = str(info["branch"]) if known and info.get("branch") else None
    branch = None if branch in ("(detached head)", "(unknown)") else branch
    return Origin(path, when, str(commit) if known else None, dirty, branch, order)


def _lanes(points: Sequence[Point]) -> dict[tuple[tuple[str, str], ...], list[Point]]:
    """A library that goes back and forth is a CI matrix, in which each release has its own line."""
    names = []
    for name in sorted({name for point in points for name in point.versions}):
        turns = [release for release, _ in groupby(point.versions.get(name) for point in points)]
        names += [name] if len(turns) - len(set(turns)) >= 3 else []
    lanes: dict[tuple[tuple[str, str], ...], list[Point]] = {}
    for point in points:
        lanes.setdefault(tuple((n, point.versions.get(n, "")) for n in names), []).append(point)
    return lanes


def _shown(value: object) -> str:
    return ", ".join(map(str, value.values())) if isinstance(value, dict) else str(value)


def _tell_apart(series: Sequence[Series]) -> None:
    namesakes: dict[tuple[str, str], list[Series]] = {}
    for one in series:
        namesakes.setdefault((one.name, one.hardware), []).append(one)
    for group in (group for group in namesakes.values() if group[1:]):
        keys = Counter((key, str(value)) for one in group for key, value in one.setting.items())
        for one in group:
            own = (
                f"{k} {_shown(v)}" for k, v in one.setting.items() if keys[k, str(v)] < len(group)
            )
            one.variant = ", ".join(own)


def _drawable(result: Result) -> Result:
    """Raises `ValueError` for what has the right types, and yet no run can have written."""
    ranks = result.distributed
    twin = ranks.compression.twin if ranks and ranks.compression else None
    if any(training and not training.curves for training in (result.training, twin)):
        raise ValueError("a training run has no curve")
    for matrix in (ranks.latency_matrix, ranks.bandwidth_matrix) if ranks else ():
        if matrix is not None and not any(map(any, matrix)):
            raise ValueError("a matrix of ranks is empty")
    if result.timing and result.timing.items_per_second:
        Identity.shapes(result.identity.inputs)
        Identity.shapes(result.identity.outputs)
    return result


def _complete(series: Sequence[Series]) -> list[str]:
    """Reads each series' last file whole. Returns what was damaged in them."""
    wanted: dict[Path, dict[str, Series]] = {}
    for one in series:
        wanted.setdefault(one.points[-1].run.path, {})[one.name] = one

    def take(path: Path, content: bytes) -> None:
        for entry in json.loads(content)["benchmarks"]:
            if one := wanted[path].get(entry["fullname"]):
                ours = (entry.get("extra_info") or {}).get("dlbench")
                one.result = _drawable(from_json(Result, ours)) if ours else None
                one.group = str(entry["group"]) if entry.get("group") else None
                one.samples = [float(s) for s in entry["stats"].get("data") or () if s and s > 0]

    damaged = []
    for path in wanted:
        try:
            reader.parsed(path, lambda content: take(path, content))  # noqa: B023
        except DlbenchError as error:
            damaged.append(str(error))
    return damaged
