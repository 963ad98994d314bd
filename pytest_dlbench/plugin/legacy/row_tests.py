"""Makes the test function of a sweep's row, and names it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench import datasets
from pytest_dlbench.errors import CannotRun, DlbenchError, NotInstalled
from pytest_dlbench.legacy import native, tools
from pytest_dlbench.legacy.rows import Row, SweepJob
from pytest_dlbench.plugin.legacy import external
from pytest_dlbench.plugin.legacy.stash import RowInfo, RowRefusal, SweepSettings
from pytest_dlbench.plugin.legacy.summary import SummaryWriter
from pytest_dlbench.results.records import Result
from pytest_dlbench.settings import usable_cores

_Test = Callable[..., None]


class RowTestMaker:
    """Makes each row a test that trains in one of our frameworks, runs a tool, or fails."""

    def __init__(self, settings: SweepSettings, labels: dict[str, str]) -> None:
        self._settings = settings
        self._labels = labels
        self._data_paths = {datasets.named(text): text.partition("=")[2] for text in settings.data}

    def make(self, row: Row) -> tuple[_Test, RowInfo]:
        data = None
        try:
            if row.framework is None or row.tool in self._settings.scripts:
                script = self._find_script(row)
                return self._tool_test(row, script), RowInfo(row, source=str(script))
            data = native.data_for(row.job, row.synthetic, list(self._data_paths))
            test = self._training_test(row, row.framework, data)
            return test, RowInfo(row, data.name, source=self._data_paths.get(data, ""))
        except DlbenchError as error:
            refusal = _refusal(error)
            info = RowInfo(row, data.name if data else None, refusal=refusal)
            return _failing_test(refusal.reason), info

    def _find_script(self, row: Row) -> Path:
        if row.synthetic:
            raise CannotRun("the tool protocol has no flag for synthetic data")
        if row.job.on_cpu and len(row.job.devices) > 1:
            raise CannotRun("a tool takes one CPU. Give its threads as cpu_count")
        folders = [Path(folder) for folder in self._settings.folders]
        return Path(self._settings.scripts.get(row.tool) or tools.find(row.tool, folders))

    def _extra_info(self, row: Row) -> dict[str, Any]:
        return {"line": row.line, **self._labels}

    def _tool_test(self, row: Row, script: Path) -> _Test:
        tool = tools.Tool(script, self._settings.python, self._settings.time_limit)

        def test(request: pytest.FixtureRequest, benchmark: Any) -> None:
            benchmark.extra_info["sweep"] = self._extra_info(row)
            item = request.node
            writer = request.config.pluginmanager.get_plugin(SummaryWriter.NAME)
            assert isinstance(writer, SummaryWriter)
            external.record(item, benchmark, lambda: tool.run(row.job, writer.new_log(item)))

        return test

    def _training_test(self, row: Row, framework: str, data: datasets.Data) -> _Test:
        job = row.job

        def test(dlbench: Any, benchmark: Any) -> None:
            benchmark.extra_info["sweep"] = self._extra_info(row)
            if native.is_parallel(job):
                dlbench.scheme(native.scheme(framework), **native.arguments(job, data))
            else:
                dlbench.fit(**native.arguments(job, data))

        devices = native.devices(job, framework)
        mark = pytest.mark.dlbench.with_args(
            frameworks=framework, devices=devices, phases="train", **_process_keywords(job)
        )
        marked_test: _Test = mark(test)
        return marked_test


def _process_keywords(job: SweepJob) -> dict[str, Any]:
    """Both ranks= and threads= take a row out of pytest's process, so a crash fails it alone."""
    if not native.is_parallel(job):
        return {"threads": job.threads or usable_cores()}
    keywords: dict[str, Any] = {"ranks": len(job.devices), "hosts": job.host_file}
    if job.threads:
        keywords["threads"] = job.threads
    return keywords


def _refusal(error: DlbenchError) -> RowRefusal:
    status = "not installed" if isinstance(error, NotInstalled) else "cannot run"
    reason = str(error)
    if not reason.endswith((".", "?")):
        reason += "."
    return RowRefusal(status, reason)


def _failing_test(reason: str) -> _Test:
    def refuse() -> Result:
        raise DlbenchError(reason)

    def test(request: pytest.FixtureRequest, benchmark: Any) -> None:
        external.record(request.node, benchmark, refuse)

    return test


def name_for(info: RowInfo) -> str:
    """The name has no line number, so that a baseline still applies after rows are moved."""
    job = info.row.job
    words = [
        "test",
        info.row.tool,
        job.network,
        info.data,
        _devices_word(job),
        f"b{job.batch}",
        f"e{job.epochs}",
        f"n{job.epoch_size}" if job.epoch_size > 0 else "all",
        f"lr{job.learning_rate:g}",
        f"t{job.threads}",
        job.host_file.stem if job.host_file else None,
    ]
    return "_".join(filter(None, words))


def _devices_word(job: SweepJob) -> str | None:
    if not job.on_cpu:
        return "gpu" + "+".join(map(str, job.devices))
    if len(job.devices) > 1:
        return f"x{len(job.devices)}"
    return None
