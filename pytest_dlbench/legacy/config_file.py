"""dlbench's .config."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.legacy import rows
from pytest_dlbench.legacy.rows import CPU, Problems, Row, Sweep, SweepJob
from pytest_dlbench.workers.ranks import hosts

_LABELS = ("flag", "cpu_name", "gpu_name", "device_name", "cuda", "cudnn", "cuda_driver")
_KEYS = ("tools", "experiments", "host_file", "cpu_count", *_LABELS)
_PARSERS: dict[str, Callable[[str], Any]] = {
    "network type": rows.kind,
    "network": rows.name,
    "device ids": rows.devices,
    "device count": rows.whole(1),
    "batch size": rows.whole(1),
    "epochs": rows.whole(1),
    "epoch size": rows.whole(1, also=-1),
    "learning rate": rows.rate,
}
Lines = dict[str, tuple[int, str]]


def read(lines: Sequence[str], folder: Path, problems: Problems) -> Sweep:
    """A relative `host_file` starts in `folder`."""
    keys, experiments = _sections(lines, problems)
    line, listed = keys.get("tools", (0, ""))
    names = [problems.take(line, "tools", rows.name, t) for t in listed.split(",") if t.strip()]
    if not names:
        problems.add(line, None, "There is no line such as `tools: pytorch,tensorflow`")
    line, text = keys.get("cpu_count", (0, ""))
    cpu_count = problems.take(line, "cpu_count", rows.whole(0), text) if text else None
    line, text = keys.get("host_file", (0, ""))
    host_file = None if text.lower() in ("", "none") else folder / Path(text).expanduser()
    if host_file and not host_file.is_file():
        problems.add(line, "host_file", f"there is no file {host_file}. Write None for one host")
    elif host_file and set(names) & rows.OURS.keys():
        problems.take(line, "host_file", lambda text: hosts.read(Path(text)), str(host_file))
    tools = [name for name in dict.fromkeys(names) if name]
    jobs = {}
    for line, text in experiments:
        if job := _job(line, text, cpu_count, host_file, problems):
            jobs[line] = job
            try:
                _ = any(tool in rows.OURS for tool in tools) and job.model
            except DlbenchError as error:
                problems.add(line, "2 (network)", str(error))
    found = [
        Row(at, tool, rows.OURS.get(tool), job, None) for tool in tools for at, job in jobs.items()
    ]
    return Sweep(found, labels={key: keys[key][1] for key in _LABELS if key in keys})


def _sections(lines: Sequence[str], problems: Problems) -> tuple[Lines, list[tuple[int, str]]]:
    keys: Lines = {}
    experiments, opened = [], None
    for line, whole in enumerate(lines, 1):
        text = whole.partition("#")[0].strip()
        if opened is None and "{" in text:
            opened, text = line, text.partition("{")[2]
        if opened is not None:
            row, closed, _ = text.partition("}")
            experiments += [(line, row)] if row.strip(" \t;") else []
            opened = None if closed else opened
        elif text:
            key, colon, value = (part.strip() for part in text.partition(":"))
            if not colon:
                problems.add(line, None, "expected `key: value`, or a row between { and }")
            elif key.lower() not in _KEYS:
                problems.add(line, None, str(unknown("key", key[:40], _KEYS)))
            elif key.lower() in keys:
                problems.add(line, None, f"{key} is on line {keys[key.lower()][0]} already")
            else:
                keys[key.lower()] = line, value
    if opened is not None:
        problems.add(opened, None, "this { is never closed with }")
    return keys, experiments


def _job(
    line: int, text: str, cpu_count: int | None, host_file: Path | None, problems: Problems
) -> SweepJob | None:
    values = text.strip().rstrip(";").split(";")
    if len(values) != len(_PARSERS):
        fields = "; ".join(_PARSERS)
        problems.add(line, None, f"it has {len(values)} fields, and needs these 8: {fields}")
        return None
    pairs = enumerate(zip(_PARSERS, values, strict=True), 1)
    cells = {field: (f"{at} ({field})", value) for at, (field, value) in pairs}
    given: Any = rows.parsed(problems, line, cells, _PARSERS)
    if given is None:
        return None
    kind, network, devices, count, *rest = given.values()
    threads, total = cpu_count or 0, None
    if devices == (CPU,):
        # Older files count the one CPU here, and give its threads in cpu_count.
        threads = cpu_count if count == 1 and cpu_count is not None else count
    else:
        try:
            total = _devices_on_all_hosts(devices, count, host_file)
        except (ValueError, DlbenchError) as error:
            problems.add(line, cells["device count"][0], str(error))
    batch, epochs, epoch_size, rate = rest
    return SweepJob(
        kind, network, devices, threads, batch, epochs, epoch_size, rate, host_file, total
    )


def _devices_on_all_hosts(devices: Sequence[int], count: int, host_file: Path | None) -> int | None:
    """dlbench's multi-node files list one host's ids, and count the devices of all the hosts."""
    if host_file is None or count == len(devices):
        rows.require_count(devices, count)
        return None
    if not host_file.is_file():
        return None  # That is a problem of its own line.
    total = len(hosts.read(host_file, len(devices)))
    if count != total:
        raise ValueError(
            f"it is {count}, and the device ids name {len(devices)}, "
            f"which is {total} on all the hosts of {host_file.name}"
        )
    return total
