"""Runs dlbench's tests in worker processes: for a gate, for repetition, or for isolation."""

import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.plugin import (
    gate_methods,
    options,
    pytest_internals,
    replay,
)
from pytest_dlbench.plugin.gate import Gate
from pytest_dlbench.plugin.items import VARIANT, is_benchmark, obstacle_of
from pytest_dlbench.plugin.progress import Progress
from pytest_dlbench.plugin.worker import command
from pytest_dlbench.results import git
from pytest_dlbench.results.records import Result, to_json
from pytest_dlbench.workers.benchmark_state import BenchmarkState
from pytest_dlbench.workers.contests import ContenderKind, ContestRunner
from pytest_dlbench.workers.merging import merge
from pytest_dlbench.workers.ranks.layout import HERE, RankLayout
from pytest_dlbench.workers.repetition import Repeater
from pytest_dlbench.workers.revisions import scratch as scratch_folder
from pytest_dlbench.workers.revisions import sides
from pytest_dlbench.workers.revisions.copies import WorkingTree
from pytest_dlbench.workers.revisions.sides import CodeVersion


class Controller:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._deselected: set[str] = set()
        self._gate: Gate | None = None
        self._share_a_card = False
        self._progress = Progress(config, "dlbench")
        self._cleanup = ExitStack()
        config.add_cleanup(self._cleanup.close)
        self._tree: WorkingTree | None = None
        if options.needs_code_snapshot(config) and not config.option.collectonly:
            # Before collection, which can take long enough for someone to save a file.
            with _as_usage_errors():
                if repository := git.repository_containing(config.rootpath):
                    started_in = config.invocation_params.dir.resolve()
                    self._tree = WorkingTree(repository, self._scratch / "new", started_in)
            if self._tree and not config.getoption("dl_build"):
                self._cleanup.callback(self._tree.hand_back)
        if config.getoption("dl_at"):  # These failures are another commit's, and no news for --lf.
            pytest_internals.leave_last_failed_cache_alone(config)

    @cached_property
    def _scratch(self) -> Path:
        return self._cleanup.enter_context(scratch_folder.folder())

    @cached_property
    def _today(self) -> CodeVersion:
        return sides.today(self._scratch, self._tree)

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        self._deselected |= {str(item.nodeid) for item in items}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        option = self._config.option
        if (
            not self._directs
            or option.collectonly
            or (session.testsfailed and not option.continue_on_collection_errors)
        ):
            return None
        variants = (item.stash[VARIANT] for item in session.items if VARIANT in item.stash)
        on_gpus = {p.cell.framework for p in variants if p.cell.device != "cpu" and not p.obstacle}
        # TensorFlow and JAX never hand a card's memory back, short of ending their process.
        self._share_a_card = len(on_gpus) > 1
        remotes = [item for item in session.items if self._needs_worker(item)]
        with _as_usage_errors(), _interrupted_by_sigterm(), closing(self._cleanup):
            try:
                if options.gates(self._config):
                    comparison = gate_methods.choose(
                        self._config, self._scratch, self._tree, remotes
                    )
                    self._gate = Gate(self._config, comparison, len(remotes))
                    self._config.pluginmanager.register(self._gate)
                for stretch in self._stretches(session.items):
                    local = [item for item in stretch if not self._needs_worker(item)]
                    for item, following in zip(local, [*local[1:], None], strict=False):
                        self._config.hook.pytest_runtest_protocol(item=item, nextitem=following)
                        _stop_if_asked(session)
                    if remote := {str(i.nodeid): i for i in stretch if self._needs_worker(i)}:
                        self._run_remote(session, remote)
            finally:
                self._progress.clear()
        if self._gate:
            self._gate.close(session, self._deselected)
        return True

    @property
    def _directs(self) -> bool:
        """An xdist worker is given its tests one at a time."""
        return not hasattr(self._config, "workerinput")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool | None:
        if self._directs or not self._needs_worker(item):
            return None
        pytest_internals.tear_down_fixtures(item.session, next_item=None)
        self._run_remote(item.session, {str(item.nodeid): item})
        return True

    def _stretches(self, items: Sequence[pytest.Item]) -> list[list[pytest.Item]]:
        """A sweep keeps the order of its rows. Other tests are grouped so as to share workers."""
        if not self._config.getoption("dl_sweep", None):
            # In a gate, one that cannot run waits until it is known whether the baseline has it.
            last = {item for item in items if self._gate and obstacle_of(item)}
            return [[i for i in items if i not in last], [i for i in items if i in last]]
        runs = groupby(items, lambda item: self._needs_worker(item) and _station(item))
        return [list(run) for _, run in runs]

    def _needs_worker(self, item: pytest.Item) -> bool:
        variant = item.stash.get(VARIANT, None)
        if obstacle_of(item):
            return False
        if variant and variant.rank_layout:
            return True
        if variant is None or "dlbench" not in getattr(item, "fixturenames", ()):
            return is_benchmark(item) and options.times_plain_benchmarks(self._config)
        if self._share_a_card and variant.cell.device != "cpu":
            return True
        if options.timing_is_off(self._config):
            return False
        apart = variant.marker.contest or _threads(item) is not None
        return apart or options.uses_workers(self._config)

    def _run_remote(self, session: pytest.Session, items: dict[str, pytest.Item]) -> None:
        gate = self._gate
        new, old = gate.sides if gate else (self._today, None)
        processes = options.processes(self._config) or 1

        def is_settled(track: BenchmarkState) -> bool:
            decided = not gate or gate.is_settled(items[track.nodeid], track)
            # One sample, as from `benchmark.pedantic`, has no interval.
            samples = sum(len(result.timing.samples) for result in track.new if result.timing)
            return decided and len(track.new) >= processes and samples != 1

        # In a gate, a contender is held against its own past instead.
        placed = (item for item in items.values() if "dlbench" in getattr(item, "fixturenames", ()))
        entrants = [] if gate else [item for item in placed if item.stash[VARIANT].marker.contest]
        others = {nodeid: item for nodeid, item in items.items() if item not in entrants}
        for station in dict.fromkeys(map(_station, others.values())):
            threads, rank_layout, framework = station
            given = self._config, self._progress, threads
            start = (
                partial(command.crew, *given, rank_layout)
                if rank_layout
                else partial(
                    command.worker, *given, {"dl_framework": [framework]} if framework else {}
                )
            )
            # Other hosts have the checkout, and not a copy of it.
            in_place = old is None and rank_layout and set(rank_layout.hosts) - set(HERE)
            side = sides.today(self._scratch, None) if in_place else new
            campaign = Repeater(start, side, old, self._progress)
            nodeids = [nodeid for nodeid, item in others.items() if _station(item) == station]
            try:
                self._follow(session, items, campaign.run(nodeids, is_settled))
            except KeyboardInterrupt:
                for track in campaign.unsettled:
                    self._report(items[track.nodeid], track)
                raise
            if gate:
                gate.new_tests |= campaign.new_tests.keys()
                gate.old_tests |= campaign.old_tests
        arena = ContestRunner(
            partial(command.contender, self._config, self._progress, self._scratch), self._progress
        )
        self._follow(session, items, arena.run(self._contests(entrants), processes))

    def _follow(
        self,
        session: pytest.Session,
        items: dict[str, pytest.Item],
        tracks: Generator[BenchmarkState, None, None],
    ) -> None:
        with closing(tracks):
            for track in tracks:
                self._report(items[track.nodeid], track)
                _stop_if_asked(session)

    def _contests(self, entrants: Sequence[pytest.Item]) -> dict[str, dict[str, ContenderKind]]:
        """Tests compete if their ids differ in framework and mode alone."""
        contests: dict[str, dict[str, ContenderKind]] = {}
        for item in entrants:
            variant, nodeid = item.stash[VARIANT], str(item.nodeid)
            cell = variant.cell
            name = f"{variant.group(nodeid)} {cell.device} {cell.precision} {cell.phase}"
            contests.setdefault(name, {})[nodeid] = ContenderKind(
                cell.framework, cell.mode, _threads(item)
            )
        return contests

    def _report(self, item: pytest.Item, track: BenchmarkState) -> None:
        self._progress.clear()
        if track.failure:
            reports = replay.failed(item.nodeid, item.location, track.failure)
        else:
            reports = replay.revived(item, track.reports)
        payload = reports[-1].dlbench
        passed = replay.outcome(replay.last_attempt(reports)) == "passed"
        if payload["result"] and passed and track.new:
            payload["result"] = to_json(merge(track.new))
        elif not payload.get("judged"):
            payload["result"] = None
        if self._gate and is_benchmark(item):
            self._gate.judge(item, track, reports)
        replay.log(self._config, item.nodeid, item.location, reports)

    def judge(self, item: pytest.Item, measure: Callable[[], Result]) -> tuple[Result, str | None]:
        """For a test that cannot take turns. Returns its result, and why it fails the gate."""
        return self._gate.judge_alone(item, measure) if self._gate else (measure(), None)


def _threads(item: pytest.Item) -> int | None:
    count: int | None = (
        pytest_internals.parameters(item).get("dl_threads") if VARIANT in item.stash else None
    )
    return count


def _station(item: pytest.Item) -> tuple[int | None, RankLayout | None, str | None]:
    """Tests with the same one share workers. TensorFlow fixes its thread count at first use."""
    if VARIANT not in item.stash:
        return None, None, None
    cell = item.stash[VARIANT].cell
    return (
        _threads(item),
        item.stash[VARIANT].rank_layout,
        None if cell.device == "cpu" else cell.framework,
    )


@contextmanager
def _as_usage_errors() -> Iterator[None]:
    try:
        with scratch_folder.naming_a_full_disk():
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
