"""Collects a sweep file as tests, one for each row. `dlbench sweep` loads it with `-p`."""

import argparse
import json
from collections import Counter
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from pytest_dlbench import datasets
from pytest_dlbench.errors import CannotRun, DlbenchError, NotInstalled
from pytest_dlbench.legacy import native, sweep_file, tools
from pytest_dlbench.legacy.rows import Row
from pytest_dlbench.plugin import registration
from pytest_dlbench.plugin.legacy import external
from pytest_dlbench.plugin.legacy.summary import ENTRY, Entry, Recorder
from pytest_dlbench.plugin.worker.task import WORKER_TASK
from pytest_dlbench.results.records import Result
from pytest_dlbench.settings import usable_cores


@dataclass(frozen=True)
class Settings:
    """What `dlbench sweep` was told. `scripts` go by tool, and stand in for a framework too."""

    logs: str
    summary: str
    data: list[str]
    folders: list[str]
    scripts: dict[str, str]
    python: str
    time_limit: float
    resume: bool
    dry_run: bool


_SETTINGS = pytest.StashKey[Settings]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--dl-sweep", type=json.loads, help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    settings = config.stash[_SETTINGS] = Settings(**config.getoption("dl_sweep"))
    registration.listener(config)
    if WORKER_TASK not in config.stash:
        summary, logs = Path(settings.summary), Path(settings.logs)
        recorder = Recorder(config, summary, logs, settings.resume, settings.dry_run)
        config.pluginmanager.register(recorder, Recorder.NAME)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Module | None:
    if parent.session.isinitpath(file_path):
        return SweepFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(obj: object) -> Generator[None, Any, Any]:
    made = yield
    for node in made if isinstance(made, list) else ():
        node.stash[ENTRY] = vars(obj)["entry"]
    return made


class SweepFile(pytest.Module):
    def _getobj(self) -> ModuleType:
        """A module of tests that exists only in memory."""
        settings, module = self.config.stash[_SETTINGS], ModuleType("sweep")
        try:
            sweep = sweep_file.read(self.path)
            named = {datasets.named(text): text.partition("=")[2] for text in settings.data}
        except DlbenchError as error:
            raise self.CollectError(str(error)) from None
        seen: Counter[str] = Counter()
        for row in sweep.rows:
            test, entry = _test(row, settings, named, sweep.labels)
            name = _name(entry)
            seen[name] += 1
            vars(test)["entry"] = entry
            vars(module)[name if seen[name] == 1 else f"{name}_again{seen[name]}"] = test
        return module


def _name(entry: Entry) -> str:
    """From what the row says and not where it stands, so that a baseline survives an edit."""
    job = entry.row.job
    where = "" if job.on_cpu else "gpu" + "+".join(map(str, job.devices))
    where = f"x{len(job.devices)}" if job.on_cpu and job.devices[1:] else where
    size = f"n{job.epoch_size}" if job.epoch_size > 0 else "all"
    words = [
        entry.row.tool,
        job.network,
        entry.data,
        where,
        f"b{job.batch}",
        f"e{job.epochs}",
        size,
    ]
    words += [
        f"lr{job.learning_rate:g}",
        f"t{job.threads}",
        job.host_file.stem if job.host_file else None,
    ]
    return "_".join(["test", *filter(None, words)])


def _test(
    row: Row, settings: Settings, named: dict[datasets.Data, str], labels: dict[str, str]
) -> tuple[Callable[..., None], Entry]:
    info, name = {"line": row.line, **labels}, None
    try:
        if row.framework is None or row.tool in settings.scripts:
            if row.synthetic:
                raise CannotRun("the tool protocol has no flag for synthetic data")
            if row.job.on_cpu and row.job.devices[1:]:
                raise CannotRun("a tool takes one CPU. Give its threads as cpu_count")
            folders = list(map(Path, settings.folders))
            script = Path(settings.scripts.get(row.tool) or tools.find(row.tool, folders))
            return _external(row, script, settings, info), Entry(row, source=str(script))
        data = native.data_for(row.job, row.synthetic, list(named))
        name = data.name
        return _own(row, row.framework, data, info), Entry(row, name, source=named.get(data, ""))
    except DlbenchError as error:
        status = "not installed" if isinstance(error, NotInstalled) else "cannot run"
        reason = str(error) + "." * (not str(error).endswith((".", "?")))

        def refuse() -> Result:
            raise DlbenchError(reason)

        def test(request: pytest.FixtureRequest, benchmark: Any) -> None:
            external.record(request.node, benchmark, refuse)

        return test, Entry(row, name, status, reason)


def _own(row: Row, framework: str, data: datasets.Data, info: dict[str, Any]) -> Any:
    job, parallel = row.job, native.is_parallel(row.job)
    # Either gives the row processes of its own, so that a crash is that row's alone.
    apart: dict[str, Any] = {"ranks": len(job.devices), "hosts": job.host_file} if parallel else {}
    apart |= {"threads": job.threads or usable_cores()} if job.threads or not parallel else {}

    @pytest.mark.dlbench(
        frameworks=framework, devices=native.devices(job, framework), phases="train", **apart
    )
    def test(dlbench: Any, benchmark: Any) -> None:
        benchmark.extra_info["sweep"] = info
        train = partial(dlbench.scheme, native.scheme(framework)) if parallel else dlbench.fit
        train(**native.arguments(job, data))

    return test


def _external(row: Row, script: Path, settings: Settings, info: dict[str, Any]) -> Any:
    tool = tools.Tool(script, settings.python, settings.time_limit)

    def test(request: pytest.FixtureRequest, benchmark: Any) -> None:
        benchmark.extra_info["sweep"] = info
        recorder: Any = request.config.pluginmanager.get_plugin(Recorder.NAME)
        item = request.node
        external.record(item, benchmark, lambda: tool.run(row.job, recorder.new_log(item)))

    return test
