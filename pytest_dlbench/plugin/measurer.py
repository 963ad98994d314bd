"""One test's measurement: its settings going in, and its outcome coming out."""

import os
import re
import shlex
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.gates import Passed
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError, Failure, OutOfMemory
from pytest_dlbench.plugin import options, pytest_benchmark_internals, pytest_internals
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.plugin.reports import REPORT_DATA, ReportData
from pytest_dlbench.plugin.worker.task import WORKER_TASK, WorkerTask
from pytest_dlbench.report.units import ratio
from pytest_dlbench.results.records import Result, to_json
from pytest_dlbench.settings import WARMUP_IN_TURNS, TimingSettings

_CHECKS = pytest.StashKey[dict[str, dict[Hashable, Passed | Failure]]]()
_PACKAGE = str(Path(__file__).parents[1])
_QUICK_MAX_TIME = 0.2


class Measurer:
    def __init__(self, request: pytest.FixtureRequest, benchmark: Any, threads: int | None) -> None:
        self._request, self._item, self._config = request, request.node, request.config
        self._benchmark, self._threads = benchmark, threads
        self.task = self._config.stash.get(WORKER_TASK, WorkerTask())
        self.variant = self._item.stash[VARIANT]
        self._seed = options.seed(self._config)
        self._size = (
            str(request.getfixturevalue("dl_size")) if "dl_size" in request.fixturenames else None
        )
        self._note = self._item.stash[REPORT_DATA] = ReportData(
            benchmark, self.variant.group(self._item.nodeid)
        )

    def measure(self, run: Callable[[Benchmark], Result], own_model: bool = False) -> Result:
        __tracebackhide__ = True
        if not pytest_benchmark_internals.claim(self._benchmark):
            _fail("A test has one result, so it may time one call. Use parametrize for more.")
        progress = Progress(self._config, self._item.name)
        try:
            result = run(self._benchmark_for(progress))
        except CheckFailed as failed:
            self._note.failure = to_json(failed.failure)
            self.task.details.note_error(failed)
            message = f"{failed.failure.message}\nNot timed. Replay: {self._replay()}"
            message += _users_frames(failed.__cause__)
            if failed.__cause__ and own_model:
                message += "\n\nIf it takes another input, give one sample's shape with --dl-input."
        except CannotRun as reason:
            if failed_by_name := self._named_precision(reason):
                message = failed_by_name
            else:
                raise pytest_internals.skip_exception(f"dlbench: {reason}") from None
        except DlbenchError as error:
            self.task.details.out_of_memory = isinstance(error, OutOfMemory)
            if isinstance(error, OutOfMemory) and self.variant.marker.may_run_out_of_memory:
                self._note.out_of_memory = str(error).partition("\n")[0]
                raise pytest_internals.skip_exception(self._note.out_of_memory) from None
            message = f"{error}\nNot timed."
        else:
            self._require_speedup(result)
            threads = self._threads or options.offered_threads(self._config)
            result = replace(result, offered_threads=threads)
            self._note.result = to_json(result)
            return result
        finally:
            progress.clear()
        # Out here, the exception and the tensors that its frames hold are already let go.
        raise pytest.fail.Exception(message, pytrace=False)

    def _benchmark_for(self, progress: Progress) -> Benchmark:
        option, support, cell = self._config.getoption, self.variant.marker, self.variant.cell
        max_time, min_rounds = pytest_benchmark_internals.budget(self._benchmark)
        if self._size == "quick" and max_time == TimingSettings.max_time:
            max_time = _QUICK_MAX_TIME
        max_time = option("dl_max_time") or support.max_time or max_time
        settings = TimingSettings(
            max_time=max_time * (WARMUP_IN_TURNS if self.task.next_turn else 1),
            target=option("dl_target"),
            min_samples=min_rounds,
            pin_allocator=option("dl_allocator") == "pinned",
            threads=self._threads,
            turn=self.task.turn or TimingSettings.turn,
            cache=option("dl_cache") or support.cache,
            energy=option("dl_energy") and self.task.is_first_process,
            sustain=option("dl_sustain")
            if support.sustained and self.task.is_first_process
            else None,
        )
        forward_only = support.why_forward_only(cell, self.variant.model)
        phases = ("forward",) if forward_only else support.phases
        return Benchmark(
            adapter=frameworks.load(cell.framework),
            cell=cell,
            phases=phases,
            seed=self._seed,
            settings=settings,
            timed=not options.timing_is_off(self._config),
            shared=self._shared_checks(),
            full_check=self.task.full_check,
            min_speedup=support.min_speedup if self.task.is_first_process else None,
            size=self._size,
            progress=progress,
            next_turn=self.task.next_turn,
            whole=self.task.is_first_process,
            layers=option("dl_layers") and self.task.is_first_process,
            trace=self._trace() if option("dl_trace") and self.task.is_first_process else None,
        )

    def _trace(self) -> Path:
        folder = options.folder(self._config, "dl_trace")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DlbenchError(f"--dl-trace needs a folder that can be written: {error}.") from None
        return folder / re.sub(r"[^\w.-]+", "_", self._item.nodeid.rpartition("/")[2]).strip("_")

    def _shared_checks(self) -> dict[Hashable, Passed | Failure]:
        """A test that can see its phase may do something else in each, and shares nothing."""
        arguments = pytest_internals.direct_arguments(self._item)
        users = pytest_internals.fixtures_using(self._item, "dl_phase")
        if "dl_phase" in arguments or users != ["dlbench"] or "request" in arguments:
            return {}
        cell = self.variant.cell
        key = f"{self._note.group} {cell.framework} {cell.device} {cell.precision} {cell.mode}"
        return self._config.stash.setdefault(_CHECKS, {}).setdefault(key, {})

    def _named_precision(self, reason: CannotRun) -> str | None:
        precision = self.variant.cell.precision
        if reason.__cause__ and precision in options.named(self._config)["precision"]:
            return f"--dl-precision {precision} cannot run: {reason}.\nNot timed."
        return None

    def _require_speedup(self, result: Result) -> None:
        __tracebackhide__ = True
        least = self.variant.marker.min_speedup
        rival = result.timing.rival if result.timing else None
        if least and (off := options.timing_is_off(self._config)):
            self._note.untested = f"it is right, but min_speedup was not tested ({off})"
        if least and rival and rival.speedup.value < least:
            _fail(
                f"The speed-up over {rival.name} is {ratio(rival.speedup)}, "
                f"and min_speedup asks for {least:g}×."
            )

    def _replay(self) -> str:
        file = os.path.relpath(self._item.path, self._config.invocation_params.dir)
        test = f"{file}::{str(self._item.nodeid).partition('::')[2]}"
        size = ["--dl-size", self._size] if self._config.getoption("dl_size") and self._size else []
        models = [f"--dl-model={name}" for name in self._config.getoption("dl_model")]
        if models and (sample := self._config.getoption("dl_input")):
            models.append(f"--dl-input={'x'.join(map(str, sample))}")
        data = [f"--dl-data={name}" for name in self._config.getoption("dl_data")]
        data += [f"--dl-ranks={self.variant.rank_layout.ranks}"] if self.variant.rank_layout else []
        return shlex.join(["pytest", test, "--dl-seed", str(self._seed), *size, *models, *data])


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    pytest.fail(message, pytrace=False)


def _users_frames(error: BaseException | None) -> str:
    if error is None:
        return ""
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_PACKAGE)
    ]
    lines = [*traceback.format_list(frames), *traceback.format_exception_only(error)]
    return "\n\n" + "".join(lines).rstrip()
