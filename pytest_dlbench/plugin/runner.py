"""Runs one test's benchmark: from options to settings, and from its outcome to pytest's."""

import os
import re
import shlex
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import pytest

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings, SharedChecks
from pytest_dlbench.benchmark.subject import Subject
from pytest_dlbench.checks import AnswerDigests
from pytest_dlbench.errors import CannotRun, CheckFailed, DlbenchError, OutOfMemory
from pytest_dlbench.plugin import options, pytest_benchmark_internals, pytest_internals
from pytest_dlbench.plugin.items import VARIANT
from pytest_dlbench.plugin.parametrization import parametrization_of
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.plugin.reports import REPORT_DATA, SKIP_PREFIX, ReportData
from pytest_dlbench.plugin.worker.task import WORKER_TASK, WorkerTask
from pytest_dlbench.report.units import ratio
from pytest_dlbench.results.records import Result, to_json
from pytest_dlbench.settings import TimingSettings

_SHARED_CHECKS = pytest.StashKey[dict[str, SharedChecks]]()
_PACKAGE = str(Path(__file__).parents[1])
_QUICK_MAX_TIME = 0.2


class BenchmarkRunner:
    """Hands a test's subject to the lifecycle, and passes, skips or fails the test."""

    def __init__(self, request: pytest.FixtureRequest, benchmark: Any, threads: int | None) -> None:
        self._item = request.node
        self._config = request.config
        self._benchmark = benchmark
        self._threads = threads
        self._task = self._config.stash.get(WORKER_TASK, WorkerTask())
        self._variant = self._item.stash[VARIANT]
        self._seed = options.seed(self._config)
        self._size = None
        if "dl_size" in request.fixturenames:
            self._size = str(request.getfixturevalue("dl_size"))
        self._report = ReportData(benchmark, self._variant.group(self._item.nodeid))
        self._item.stash[REPORT_DATA] = self._report

    def run(self, make_subject: Callable[[], Subject], takes_dl_input: bool = False) -> Result:
        """Making the subject may raise a `DlbenchError` too."""
        __tracebackhide__ = True
        if not pytest_benchmark_internals.claim(self._benchmark):
            _fail("A test has one result, so it may time one call. Use parametrize for more.")
        progress = Progress(self._config, self._item.name)
        try:
            result = run(make_subject(), self.settings(progress))
        except CheckFailed as failed:
            message = self._explain_failed_check(failed, takes_dl_input)
        except CannotRun as reason:
            message = self._skip_unless_named(reason)
        except DlbenchError as error:
            self._skip_if_allowed(error)
            message = f"{error}\nNot timed."
        else:
            result = replace(result, parametrization=parametrization_of(self._item))
            self._require_speedup(result)
            self._report.result = to_json(result)
            return result
        finally:
            progress.clear()
        # Out here, the exception and the tensors that its frames hold are already let go.
        raise pytest.fail.Exception(message, pytrace=False)

    def settings(self, progress: Callable[[str], None]) -> BenchmarkSettings:
        """What is measured once for a test is left out of its further processes."""
        marker = self._variant.marker
        cell = self._variant.cell
        task = self._task
        is_first = task.is_first_process
        forward_only = marker.why_forward_only(cell, self._variant.model)
        memory_limit = marker.max_memory_growth or self._config.getoption("dl_max_memory_growth")
        return BenchmarkSettings(
            adapter=frameworks.load(cell.framework),
            cell=cell,
            phases=("forward",) if forward_only else marker.phases,
            seed=self._seed,
            timing=self._timing_settings(),
            timed=not options.timing_is_off(self._config),
            shared_checks=self._shared_checks(),
            min_speedup=marker.min_speedup if is_first else None,
            size=self._size,
            offered_threads=self._threads or options.offered_threads(self._config),
            progress=progress,
            next_turn=task.next_turn,
            known=task.known,
            needs_memory=bool(memory_limit),
            layers=is_first and self._config.getoption("dl_layers"),
            trace=self._trace_path() if is_first else None,
            profile=task.profile,
            is_first_process=is_first,
            full_check=task.full_check,
            digests=AnswerDigests(task.digests),
        )

    def _timing_settings(self) -> TimingSettings:
        option = self._config.getoption
        marker = self._variant.marker
        is_first = self._task.is_first_process
        max_time, min_rounds = pytest_benchmark_internals.budget(self._benchmark)
        if self._size == "quick" and max_time == TimingSettings.max_time:
            max_time = _QUICK_MAX_TIME
        max_time = option("dl_max_time") or marker.max_time or max_time
        settings = TimingSettings(
            max_time=max_time,
            target=option("dl_target"),
            min_samples=min_rounds,
            pin_allocator=option("dl_allocator") == "pinned",
            threads=self._threads,
            cache=option("dl_cache") or marker.cache,
            energy=is_first and option("dl_energy"),
            sustain=option("dl_sustain") if is_first and marker.sustained else None,
        )
        return settings.in_turns(self._task.turn) if self._task.turn else settings

    def _trace_path(self) -> Path | None:
        if not self._config.getoption("dl_trace"):
            return None
        folder = options.folder(self._config, "dl_trace")
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise DlbenchError(f"--dl-trace needs a folder that can be written: {error}.") from None
        file, _, test = self._item.nodeid.partition("::")
        return folder / re.sub(r"[^\w.-]+", "_", f"{Path(file).name}::{test}").strip("_")

    def _shared_checks(self) -> SharedChecks:
        """A test that can see its phase may do something else in each, and shares nothing."""
        arguments = pytest_internals.direct_arguments(self._item)
        users = pytest_internals.fixtures_using(self._item, "dl_phase")
        if "dl_phase" in arguments or users != ["dlbench"] or "request" in arguments:
            return {}
        cell = self._variant.cell
        key = f"{self._report.group} {cell.framework} {cell.device} {cell.precision} {cell.mode}"
        return self._config.stash.setdefault(_SHARED_CHECKS, {}).setdefault(key, {})

    def _explain_failed_check(self, failed: CheckFailed, takes_dl_input: bool) -> str:
        self._report.failure = to_json(failed.failure)
        self._task.details.note_error(failed)
        message = f"{failed.failure.message}\nNot timed. Replay: {self._replay_command()}"
        if failed.__cause__:
            message += f"\n\n{_users_traceback(failed.__cause__)}"
            if takes_dl_input:
                message += "\n\nIf it takes another input, give one sample's shape with --dl-input."
        return message

    def _skip_unless_named(self, reason: CannotRun) -> str:
        """A precision that was named and has no kernel is a failure. Returns its message."""
        precision = self._variant.cell.precision
        if reason.__cause__ and precision in options.named(self._config)["precision"]:
            return f"--dl-precision {precision} cannot run: {reason}.\nNot timed."
        raise pytest_internals.skip_exception(f"{SKIP_PREFIX}{reason}") from None

    def _skip_if_allowed(self, error: DlbenchError) -> None:
        if not isinstance(error, OutOfMemory):
            return
        self._task.details.out_of_memory = True
        if self._variant.marker.may_run_out_of_memory:
            self._report.out_of_memory = str(error).partition("\n")[0]
            raise pytest_internals.skip_exception(self._report.out_of_memory) from None

    def _require_speedup(self, result: Result) -> None:
        __tracebackhide__ = True
        least = self._variant.marker.min_speedup
        if not least:
            return
        if why_off := options.timing_is_off(self._config):
            self._report.untested = f"it is right, but min_speedup was not tested ({why_off})"
        rival = result.timing.rival if result.timing else None
        if result.timing and result.timing.untimed_rivals and not rival:
            self._report.untested = "it is right, but min_speedup was not tested (no rival ran)"
        if rival and rival.speedup.value < least:
            _fail(
                f"The speed-up over {rival.name} is {ratio(rival.speedup)}, "
                f"and min_speedup asks for {least:g}×."
            )

    def _replay_command(self) -> str:
        option = self._config.getoption
        file = os.path.relpath(self._item.path, self._config.invocation_params.dir)
        test = f"{file}::{str(self._item.nodeid).partition('::')[2]}"
        words = ["pytest", test, "--dl-seed", str(self._seed)]
        if option("dl_size") and self._size:
            words += ["--dl-size", self._size]
        words += [f"--dl-model={name}" for name in option("dl_model")]
        if option("dl_model") and option("dl_input"):
            words.append(f"--dl-input={'x'.join(map(str, option('dl_input')))}")
        words += [f"--dl-data={name}" for name in option("dl_data")]
        if self._variant.rank_layout:
            words.append(f"--dl-ranks={self._variant.rank_layout.ranks}")
        return shlex.join(words)


def _fail(message: str) -> NoReturn:
    __tracebackhide__ = True
    pytest.fail(message, pytrace=False)


def _users_traceback(error: BaseException) -> str:
    """Without dlbench's own frames."""
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(_PACKAGE)]
    lines = [*traceback.format_list(users), *traceback.format_exception_only(error)]
    return "".join(lines).rstrip()
