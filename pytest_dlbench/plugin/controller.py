"""Runs dlbench's tests in worker processes: for a gate, for repetition, or for isolation."""

import signal
import threading
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import gate_baseline, options, pytest_internals, replay
from pytest_dlbench.plugin.gate import Gate
from pytest_dlbench.plugin.items import VARIANT, is_benchmark, obstacle_of
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.plugin.worker.command import (
    WorkerKind,
    contender_command,
    new_forker,
    worker_command,
)
from pytest_dlbench.plugin.worker.early_imports import imported_frameworks, importing_early
from pytest_dlbench.results import git
from pytest_dlbench.results.records import Result, to_json
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.contests import ContenderKind, ContestRunner
from pytest_dlbench.workers.cores import OtherJobs
from pytest_dlbench.workers.merging import merge
from pytest_dlbench.workers.repetition import Repeater
from pytest_dlbench.workers.revisions import scratch
from pytest_dlbench.workers.revisions.sides import Workspace


class Controller:
    """A pytest plugin that takes over the test loop, and reports on what workers ran."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._deselected: set[str] = set()
        self._gate: Gate | None = None
        self._frameworks_share_a_card = False
        self._running_here: Sequence[pytest.Item] | None = None
        self._moved_to_workers: set[pytest.Item] = set()
        self._progress = Progress(config, "dlbench")
        self._cleanup = ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._other_jobs = OtherJobs()
        self._forker = new_forker(config)
        if self._forker:
            self._cleanup.callback(self._forker.close)
            if options.uses_workers(config) and not config.option.collectonly:
                self._forker.start_early()  # The first workers will wait for its imports.
        if options.needs_code_snapshot(config) and not config.option.collectonly:
            # Before collection, which can take long enough for someone to save a file.
            self._copy_working_tree()
        if config.getoption("dl_at"):  # These failures are another commit's, and no news for --lf.
            pytest_internals.leave_last_failed_cache_alone(config)

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace(self._cleanup.enter_context(scratch.temporary_folder()))

    def _copy_working_tree(self) -> None:
        with _as_usage_errors():
            repository = git.repository_containing(self._config.rootpath)
            if repository is None:
                return
            tree = self._workspace.copy_working_tree(repository, self._config.invocation_params.dir)
        if not self._config.getoption("dl_build"):
            self._cleanup.callback(tree.hand_back)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, Any, Any]:
        """A controller that a marker calls for is made too late for this."""
        if self._forker is None or self._config.option.collectonly:
            return (yield)
        with importing_early(self._config, self._forker):
            return (yield)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected |= {str(item.nodeid) for item in items}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option = self._config.option
        collection_failed = session.testsfailed and not option.continue_on_collection_errors
        if self._is_xdist_worker or option.collectonly or collection_failed:
            return None
        self._frameworks_share_a_card = len(_frameworks_on_gpus(session.items)) > 1
        with _as_usage_errors(), _interrupted_by_sigterm(), closing(self._cleanup):
            try:
                if options.gates(self._config):
                    self._open_gate([item for item in session.items if self._needs_worker(item)])
                for batch in self._batches(session.items):
                    self._run_here([item for item in batch if not self._needs_worker(item)])
                    self._run_in_workers([item for item in batch if self._needs_worker(item)])
            finally:
                self._progress.clear()
        if self._gate:
            self._gate.close(session, self._deselected)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        """xdist keeps the test loop to itself, and gives its workers their tests one at a time."""
        if not (self._is_xdist_worker and self._needs_worker(item)):
            return None
        pytest_internals.tear_down_fixtures(item.session, next_item=None)
        self._run_in_workers([item])
        return True

    def run_after_retirement(self, item: pytest.Item) -> bool | None:
        """Run a test in a worker, and with it the others that this process still had to run.

        None for a test that has to stay: a worker could not hand back pytest-benchmark's figures.
        """
        if is_benchmark(item) and not _uses_dlbench(item):
            return None
        if item in self._moved_to_workers:
            return True
        planned = [item] if self._is_xdist_worker else self._running_here or item.session.items
        rest = planned[planned.index(item) :]
        moved = [one for one in rest if _uses_dlbench(one) or not is_benchmark(one)]
        self._moved_to_workers.update(moved)
        with suppress(Exception):  # A fixture may need the GPU to tear down.
            pytest_internals.tear_down_fixtures(item.session, next_item=None)
        with _as_usage_errors():
            self._run_in_workers(moved)
        return True

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._forker and self._forker.obstacle:
            line = f"dlbench's workers started afresh, which is slower: {self._forker.obstacle}."
            terminalreporter.write_line(line)

    def judge(self, item: pytest.Item, measure: Callable[[], Result]) -> tuple[Result, str | None]:
        """Measure a test that cannot take turns. Returns its result, and why it fails the gate."""
        if self._gate is None:
            return measure(), None
        return self._gate.judge_alone(item, measure)

    @property
    def _is_xdist_worker(self) -> bool:
        return hasattr(self._config, "workerinput")

    def _open_gate(self, benchmarks: Sequence[pytest.Item]) -> None:
        plan = gate_baseline.choose(self._config, self._workspace, benchmarks)
        self._gate = Gate(self._config, plan, len(benchmarks))
        self._config.pluginmanager.register(self._gate)

    def _batches(self, items: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
        """Lists that run one after another. Within one, tests are reordered to share workers."""
        if self._config.getoption("dl_sweep", None):
            # A sweep keeps the order of its rows.
            runs = groupby(items, lambda item: self._needs_worker(item) and _worker_kind(item))
            return [list(run) for _, run in runs]
        if self._gate is None:
            return [list(items)]
        # One that cannot run waits until it is known whether the baseline has it.
        runnable = [item for item in items if not obstacle_of(item)]
        return [runnable, [item for item in items if obstacle_of(item)]]

    def _needs_worker(self, item: pytest.Item) -> bool:
        variant = item.stash.get(VARIANT, None)
        if obstacle_of(item):
            return False
        if variant and variant.rank_layout:
            return True
        if variant is None or not _uses_dlbench(item):
            return is_benchmark(item) and options.times_plain_benchmarks(self._config)
        # TensorFlow and JAX never hand a card's memory back, short of ending their process.
        if self._frameworks_share_a_card and variant.cell.device != "cpu":
            return True
        if options.timing_is_off(self._config):
            return False
        if variant.marker.contest or _threads(item) is not None:
            return True
        return options.uses_workers(self._config)

    def _run_here(self, items: Sequence[pytest.Item]) -> None:
        self._running_here = items
        for item, following in zip(items, [*items[1:], None], strict=False):
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            _stop_if_asked(item.session)

    def _run_in_workers(self, items: Sequence[pytest.Item]) -> None:
        by_kind: dict[WorkerKind, dict[str, pytest.Item]] = {}
        contenders: dict[str, pytest.Item] = {}
        for item in items:
            # In a gate, a contender is held against its own past instead.
            if self._gate is None and _uses_dlbench(item) and item.stash[VARIANT].marker.contest:
                contenders[str(item.nodeid)] = item
            else:
                by_kind.setdefault(_worker_kind(item), {})[str(item.nodeid)] = item
        for kind, alike in by_kind.items():
            self._repeat(kind, alike)
        if contenders:
            self._hold_contests(contenders)

    def _repeat(self, kind: WorkerKind, items: Mapping[str, pytest.Item]) -> None:
        """Run tests that need the same kind of worker, until each is settled."""
        old = self._gate.plan.old if self._gate else None
        if old is None and kind.rank_layout and kind.rank_layout.has_other_hosts:
            new = self._workspace.in_place  # Other hosts have the checkout, and no copy of it.
        elif self._gate:
            new = self._gate.plan.new
        else:
            new = self._workspace.today
        # With a server for each side, every pair would have the same luck in its address layouts.
        forker = self._forker if old is None or old.version.python == new.python else None
        explaining = self._gate.explaining(items) if self._gate else None
        used = {
            item.stash[VARIANT].cell.framework for item in items.values() if _uses_dlbench(item)
        }
        frameworks = {*used, *imported_frameworks(self._config)}
        make_command = partial(worker_command, self._config, kind, frameworks)
        repeater = Repeater(
            make_command, new, old, self._progress, self._other_jobs, forker, explaining
        )
        settled = repeater.run(list(items), lambda one: self._is_settled(items[one.nodeid], one))
        try:
            self._report_each(items, settled)
        except KeyboardInterrupt:
            for state in repeater.unsettled:
                self._report(items[state.nodeid], state)
            raise
        if self._gate:
            self._gate.note_collected(repeater.new_tests, repeater.old_tests)

    @property
    def _least_processes(self) -> int:
        return options.processes(self._config) or 1

    def _is_settled(self, item: pytest.Item, state: BenchmarkState) -> bool:
        if self._gate and not self._gate.is_settled(item, state):
            return False
        # One sample, as from `benchmark.pedantic`, has no interval.
        samples = sum(len(result.timing.samples) for result in state.new if result.timing)
        return len(state.new) >= self._least_processes and samples != 1

    def _hold_contests(self, items: Mapping[str, pytest.Item]) -> None:
        """Tests compete if their ids differ in framework and mode alone."""
        contests: dict[str, dict[str, ContenderKind]] = {}
        for nodeid, item in items.items():
            variant = item.stash[VARIANT]
            cell = variant.cell
            name = f"{variant.group(nodeid)} {cell.device} {cell.precision} {cell.phase}"
            kind = ContenderKind(cell.framework, cell.mode, _threads(item))
            contests.setdefault(name, {})[nodeid] = kind
        make_command = partial(contender_command, self._config, self._workspace.scratch)
        runner = ContestRunner(make_command, self._progress, self._forker)
        self._report_each(items, runner.run(contests, self._least_processes))

    def _report_each(
        self, items: Mapping[str, pytest.Item], states: Generator[BenchmarkState, None, None]
    ) -> None:
        with closing(states):
            for state in states:
                item = items[state.nodeid]
                self._report(item, state)
                _stop_if_asked(item.session)

    def _report(self, item: pytest.Item, state: BenchmarkState) -> None:
        """Log one test's reports, with the merged result of its processes and its verdict."""
        self._progress.clear()
        if state.failure:
            reports = replay.failed(item.nodeid, item.location, state.failure)
        else:
            reports = replay.deserialised(item, state.reports)
        payload = reports[-1].dlbench
        passed = replay.outcome(replay.last_attempt(reports)) == "passed"
        if payload["result"] and passed and state.new:
            payload["result"] = to_json(merge(state.new))
        elif not payload.get("judged"):
            payload["result"] = None
        if self._gate and is_benchmark(item):
            self._gate.judge(item, state, reports)
        replay.log(self._config, item.nodeid, item.location, reports)


def _uses_dlbench(item: pytest.Item) -> bool:
    return "dlbench" in getattr(item, "fixturenames", ())


def _frameworks_on_gpus(items: Sequence[pytest.Item]) -> set[str]:
    variants = [item.stash[VARIANT] for item in items if VARIANT in item.stash]
    return {one.cell.framework for one in variants if one.cell.device != "cpu" and not one.obstacle}


def _threads(item: pytest.Item) -> int | None:
    """The test's own thread count, if there is a test for each of several."""
    count: int | None = pytest_internals.parameters(item).get("dl_threads")
    return count


def _worker_kind(item: pytest.Item) -> WorkerKind:
    variant = item.stash.get(VARIANT, None)
    if variant is None:
        return WorkerKind()
    gpu_framework = None if variant.cell.device == "cpu" else variant.cell.framework
    return WorkerKind(_threads(item), variant.rank_layout, gpu_framework)


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        with scratch.explaining_a_full_disk():
            yield
    except DlbenchError as error:
        raise pytest.UsageError(f"dlbench: {error}") from None


@contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """A CI system cancels a job so, and what has been measured is to be kept as for Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _stop_if_asked(session: pytest.Session) -> None:
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
