"""The older dlbench's .config: lines of `key: value`, and rows of experiments between { and }."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_dlbench.errors import DlbenchError, unknown
from pytest_dlbench.legacy import cells
from pytest_dlbench.legacy.problems import Problems, SweepCell
from pytest_dlbench.legacy.rows import CPU, NATIVE_TOOLS, Row, Sweep, SweepJob
from pytest_dlbench.workers.ranks import hosts

_LABELS = ("flag", "cpu_name", "gpu_name", "device_name", "cuda", "cudnn", "cuda_driver")
_KEYS = ("tools", "experiments", "host_file", "cpu_count", *_LABELS)
_PARSERS: dict[str, Callable[[str], object]] = {
    "network type": cells.kind,
    "network": cells.name,
    "device ids": cells.devices,
    "device count": cells.whole(1),
    "batch size": cells.whole(1),
    "epochs": cells.whole(1),
    "epoch size": cells.whole(1, also=-1),
    "learning rate": cells.rate,
}


class _Text(NamedTuple):
    """A key's value or an experiment, and the number of its line."""

    line: int
    text: str


_ABSENT = _Text(0, "")


def read(lines: Sequence[str], folder: Path, problems: Problems) -> Sweep:
    """A relative `host_file` starts in `folder`."""
    keys, experiments = _sections(lines, problems)
    tools = _tools(keys.get("tools", _ABSENT), problems)
    has_native_tool = any(tool in NATIVE_TOOLS for tool in tools)
    cpu_count = _cpu_count(keys.get("cpu_count", _ABSENT), problems)
    host_file = _host_file(keys.get("host_file", _ABSENT), folder, has_native_tool, problems)
    jobs = {}
    for experiment in experiments:
        if job := _job(experiment, cpu_count, host_file, problems):
            jobs[experiment.line] = job
            if has_native_tool:
                _check_network(job, experiment.line, problems)
    rows = [
        Row(line, tool, NATIVE_TOOLS.get(tool), job, synthetic=None)
        for tool in tools
        for line, job in jobs.items()
    ]
    return Sweep(rows, labels={key: keys[key].text for key in _LABELS if key in keys})


def text_for(tool: str, job: SweepJob) -> str:
    """A file that `read` takes for this one job."""
    count = job.threads if job.on_cpu and job.threads else job.device_count
    fields = [job.kind or "cnn", job.network, ",".join(map(str, job.devices)), count]
    fields += [job.batch, job.epochs, job.epoch_size, job.learning_rate]
    host_file = job.host_file.absolute() if job.host_file else None
    lines = [f"tools: {tool}", f"cpu_count: {job.threads}", f"host_file: {host_file}"]
    lines += ["{", ";".join(map(str, fields)), "}"]
    return "".join(f"{line}\n" for line in lines)


def _sections(lines: Sequence[str], problems: Problems) -> tuple[dict[str, _Text], list[_Text]]:
    """The keys' values and the experiments, without comments."""
    keys: dict[str, _Text] = {}
    experiments = []
    opened_on = None
    for line, whole in enumerate(lines, 1):
        text = whole.partition("#")[0].strip()
        if opened_on is None and "{" in text:
            opened_on = line
            text = text.partition("{")[2]
        if opened_on is not None:
            experiment, closed, _ = text.partition("}")
            if experiment.strip(" \t;"):
                experiments.append(_Text(line, experiment))
            if closed:
                opened_on = None
        elif text:
            _add_key(keys, line, text, problems)
    if opened_on is not None:
        problems.add(opened_on, None, "this { is never closed with }")
    return keys, experiments


def _add_key(keys: dict[str, _Text], line: int, text: str, problems: Problems) -> None:
    key, colon, value = (part.strip() for part in text.partition(":"))
    if not colon:
        problems.add(line, None, "expected `key: value`, or a row between { and }")
    elif key.lower() not in _KEYS:
        problems.add(line, None, str(unknown("key", key[:40], _KEYS)))
    elif key.lower() in keys:
        problems.add(line, None, f"{key} is on line {keys[key.lower()].line} already")
    else:
        keys[key.lower()] = _Text(line, value)


def _tools(given: _Text, problems: Problems) -> list[str]:
    listed = [text for text in given.text.split(",") if text.strip()]
    if not listed:
        problems.add(given.line, None, "There is no line such as `tools: pytorch,tensorflow`")
    names = [problems.parse(given.line, SweepCell("tools", text), cells.name) for text in listed]
    return [name for name in dict.fromkeys(names) if name]


def _cpu_count(given: _Text, problems: Problems) -> int | None:
    if not given.text:
        return None
    return problems.parse(given.line, SweepCell("cpu_count", given.text), cells.whole(0))


def _host_file(
    given: _Text, folder: Path, has_native_tool: bool, problems: Problems
) -> Path | None:
    """An external tool may have a format of its own, so the file is read only for a native one."""
    if given.text.lower() in ("", "none"):
        return None
    path = folder / Path(given.text).expanduser()
    if not path.is_file():
        problems.add(given.line, "host_file", f"there is no file {path}. Write None for one host")
    elif has_native_tool:
        problems.parse(given.line, SweepCell("host_file", given.text), lambda _: hosts.read(path))
    return path


def _check_network(job: SweepJob, line: int, problems: Problems) -> None:
    try:
        job.require_known_network()
    except DlbenchError as error:
        problems.add(line, "2 (network)", str(error))


def _job(
    experiment: _Text, cpu_count: int | None, host_file: Path | None, problems: Problems
) -> SweepJob | None:
    line = experiment.line
    texts = experiment.text.strip().rstrip(";").split(";")
    if len(texts) != len(_PARSERS):
        fields = "; ".join(_PARSERS)
        problems.add(line, None, f"it has {len(texts)} fields, and needs these 8: {fields}")
        return None
    row = {
        field: SweepCell(f"{number} ({field})", text)
        for number, (field, text) in enumerate(zip(_PARSERS, texts, strict=True), 1)
    }
    values = problems.parse_row(line, row, _PARSERS)
    if values is None:
        return None
    devices, count = values["device ids"], values["device count"]
    threads = cpu_count or 0
    devices_on_all_hosts = None
    if devices != (CPU,):
        try:
            devices_on_all_hosts = _devices_on_all_hosts(devices, count, host_file)
        except (ValueError, DlbenchError) as error:
            problems.add(line, row["device count"].column, str(error))
    elif count > 1 or cpu_count is None:
        # The count is the threads, except in older files, which count the one CPU here.
        threads = count
    return SweepJob(
        kind=values["network type"],
        network=values["network"],
        devices=devices,
        threads=threads,
        batch=values["batch size"],
        epochs=values["epochs"],
        epoch_size=values["epoch size"],
        learning_rate=values["learning rate"],
        host_file=host_file,
        devices_on_all_hosts=devices_on_all_hosts,
    )


def _devices_on_all_hosts(devices: Sequence[int], count: int, host_file: Path | None) -> int | None:
    """dlbench's multi-node files list one host's ids, and count the devices of all the hosts."""
    if host_file is None or count == len(devices):
        cells.require_count(devices, count)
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
