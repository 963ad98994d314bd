"""pytest inside a worker process: it collects as the parent did, then runs what it is told to."""

import faulthandler
import gc
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Generator
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench import retirement
from pytest_dlbench.benchmark.profiles.rounds import ProfileOrder
from pytest_dlbench.compare.causes.profiles import SideProfile
from pytest_dlbench.plugin import options, pytest_internals, replay
from pytest_dlbench.plugin.items import is_benchmark, obstacle_of
from pytest_dlbench.plugin.worker.same_values import SameValues
from pytest_dlbench.plugin.worker.task import (
    HEARTBEAT,
    WORKER_TASK,
    WORLD,
    TaskDetails,
    WorkerTask,
    lacks_dependency,
)
from pytest_dlbench.plugin.worker.timeouts import PausableTimeout
from pytest_dlbench.results.records import to_json
from pytest_dlbench.timing import Block, current_core, move_to_core
from pytest_dlbench.workers import forking, heap_shuffle, messages, parent_link
from pytest_dlbench.workers.messages import (
    Channel,
    CollectionError,
    Finished,
    Heartbeat,
    Hello,
    Ready,
    RunTest,
    Samples,
    TakeTurn,
    WorkerSetup,
)
from pytest_dlbench.workers.parent_link import RankLink
from pytest_dlbench.workers.preloading import PreloadedFrameworks
from pytest_dlbench.workers.revisions.imports import ImportRedirector
from pytest_dlbench.workers.revisions.own_code import OwnCode

# What the parent does for the whole run, or what makes no sense without a terminal.
_SWITCHED_OFF = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "numprocesses"), None),
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave"), None),
    **dict.fromkeys(("benchmark_compare", "benchmark_compare_fail", "benchmark_histogram"), None),
    **dict.fromkeys(("usepdb", "trace", "lf", "failedfirst", "stepwise"), False),
    "dist": "no",
    "maxfail": 0,
    "continue_on_collection_errors": True,
}
_USED_BY_EVERY_WORKER = (
    "plugin.dlbench_fixture",
    "plugin.matrix.plugin",
    "plugin.recorder",
    "plugin.worker.plain_benchmark",
)


def run_worker() -> None:
    """Be a worker until the parent says to quit, and then end the process."""
    _work(parent_link.read_setup(), preloaded=None)


def serve_forks() -> None:
    """Be a fork server. Each process that it forks goes on as a worker."""
    gc.disable()
    for name in _USED_BY_EVERY_WORKER:
        import_module(f"pytest_dlbench.{name}")
    pytest_internals.import_built_in_plugins()
    pytest_internals.import_before_pytest_starts("hypothesis")
    _work(*forking.serve())


def _work(setup: WorkerSetup, preloaded: PreloadedFrameworks | None) -> None:
    parent = parent_link.connect(setup)
    scratch = _own_scratch(setup)
    faulthandler.enable()
    heap_shuffle.shuffle()
    gc.disable()  # Until collection ends. A third of the time to import a framework goes on it.
    if not setup.cwd_on_path:
        sys.path.remove("")
    plugin = WorkerPlugin(setup, parent, scratch, _redirect_imports(setup), preloaded)
    if preloaded:
        preloaded.hide()
    status = pytest.main(setup.arguments, plugins=[plugin])
    if setup.remote:
        shutil.rmtree(scratch, ignore_errors=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Unloading a framework takes longer than most benchmarks do.


def _own_scratch(setup: WorkerSetup) -> Path:
    """A folder that no other process uses."""
    assert setup.scratch is not None
    if setup.ranks is None:
        return Path(setup.scratch)
    # A rank on another host does not have its parent's folder.
    folder = tempfile.mkdtemp(dir=None if setup.remote else setup.scratch)
    os.environ["DLBENCH_SCRATCH"] = folder
    return Path(folder)


def _redirect_imports(setup: WorkerSetup) -> ImportRedirector | None:
    """None if this worker runs the user's checkout itself."""
    if not (setup.repository and setup.files):
        return None
    changed = json.loads(Path(setup.changed).read_text()) if setup.changed else None
    imports = ImportRedirector(Path(setup.repository), Path(setup.files), changed)
    imports.install()
    return imports


class WorkerPlugin:
    """A pytest plugin that runs the tests which the parent orders, and sends it their reports."""

    def __init__(
        self,
        setup: WorkerSetup,
        parent: Channel | RankLink,
        scratch: Path,
        imports: ImportRedirector | None,
        preloaded: PreloadedFrameworks | None,
    ) -> None:
        self._preloaded = preloaded
        self._setup = setup
        self._parent = parent
        self._scratch = scratch
        self._imports = imports
        self._own_code = None
        if imports and setup.changed:
            record = Path(setup.changed).with_name("files-in-order")
            self._own_code = OwnCode(imports, not setup.is_commit, record)
        self._timeouts = PausableTimeout()
        self._collection_errors: dict[str, CollectionError] = {}
        self._test_files: set[Path] = set()
        # Of the test that is running.
        self._reports: list[pytest.TestReport] = []
        self._details = TaskDetails()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._timeouts)
        config.pluginmanager.register(SameValues())
        if options.times_plain_benchmarks(config):
            from pytest_dlbench.plugin.worker.plain_benchmark import PlainBenchmarks

            config.pluginmanager.register(PlainBenchmarks())

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, Any, Any]:
        """Leave out the options that only today's conftest.py has."""
        result = yield
        if self._setup.is_commit:
            _, unknown = parser.parse_known_and_unknown_args(args)
            for flag in unknown:
                if flag.startswith("-") and flag in args:
                    _remove_option(args, flag)
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        config.stash[WORKER_TASK] = WorkerTask()
        config.stash[HEARTBEAT] = lambda text: self._parent.send(Heartbeat(text))
        if isinstance(self._parent, RankLink) and self._setup.ranks:
            from pytest_dlbench.benchmark.ranks.world import World

            world = World(self._parent.rank, self._setup.ranks, self._parent.allgather)
            config.stash[WORLD] = world
        vars(config.option).update({k: v for k, v in _SWITCHED_OFF.items() if k in config.option})
        config.option.basetemp = str(self._scratch / "tmp")
        vars(config.option).update(self._setup.options)
        if not config.getoption("pyargs"):
            # This revision may lack a file or a test that the command line names.
            paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
            config.args = [path for path in paths if os.path.exists(path)]
        return (yield)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        error = call.excinfo.value if call.excinfo else None
        if call.when != "collect":
            self._details.note_error(error)
            return
        text = report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
        self._collection_errors[str(report.nodeid)] = CollectionError(text, lacks_dependency(error))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {self._as_in_checkout(str(item.nodeid)): item for item in session.items}
        self._test_files = {item.path for item in session.items}
        benchmarks = {nodeid: item for nodeid, item in items.items() if is_benchmark(item)}
        following = _following(items) | _following(benchmarks)
        as_if_fresh = self._preloaded.finish() if self._preloaded else ([], None)
        # These take a while, and for now both sides may run at once.
        import_module("pytest_dlbench.plugin.dlbench_fixture")
        if self._own_code:
            self._own_code.problem()
        gc.freeze()
        gc.enable()
        runnable = [nodeid for nodeid, item in benchmarks.items() if not obstacle_of(item)]
        self._parent.send(Hello(runnable, self._collection_errors, *as_if_fresh))
        while isinstance(order := self._parent.receive(), RunTest):
            if order.nodeid not in items:
                reason = "; ".join(error.text for error in self._collection_errors.values())
                raise pytest.UsageError(
                    f"{order.nodeid} was not collected in the worker: "
                    f"{reason or 'its id is not the same in every process'}"
                )
            self._run(items[order.nodeid], following.get(order.nodeid), order)
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None, order: RunTest) -> None:
        config = item.config
        self._reports = []
        self._details = TaskDetails()
        heap_shuffle.shuffle()
        config.stash[WORKER_TASK] = WorkerTask(
            full_check=order.full_check,
            digests=order.digests,
            is_first_process=order.is_first_process,
            next_turn=self._next_turn if order.turn_seconds else None,
            turn=order.turn_seconds,
            known=order.known if order.turn_seconds else None,
            profile=self._profile_order(order.profile) if order.profile else None,
            is_outside_tests=self._is_outside_tests if options.gates(config) else None,
            changed_files=self._imports.changed_for_test(item.path) if self._imports else (),
            todays_call=order.todays_call,
            renamed=order.renamed,
            details=self._details,
        )
        # Fixtures stay up for the test that usually comes next, which may have been settled.
        pytest_internals.tear_down_fixtures(item.session, next_item=item)
        config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        finished = messages.encode(self._finished(config))
        self._parent.send(messages.decode(self._as_in_checkout(finished)))

    def _profile_order(self, trace: str) -> ProfileOrder:
        def deliver(profile: SideProfile) -> None:
            self._details.profile = json.dumps(to_json(profile), ensure_ascii=False)

        return ProfileOrder(self._next_turn, Path(trace), deliver)

    def _finished(self, config: pytest.Config) -> Finished:
        serialise = config.hook.pytest_report_to_serializable
        last = replay.last_attempt(self._reports)
        return Finished(
            reports=[serialise(config=config, report=report) for report in self._reports],
            outcome=replay.outcome(last),
            summary=replay.summary(last),
            failure=next((report.longreprtext for report in last if report.failed), None),
            foreign_code=self._own_code.problem() if self._own_code else None,
            call=self._details.call,
            on_todays_inputs=self._details.on_todays_inputs,
            lacks_dependency=self._details.lacks_dependency,
            out_of_memory=self._details.out_of_memory,
            profile=self._details.profile,
            is_retired=retirement.is_retired(),
        )

    def _next_turn(self, block: Block) -> bool:
        """Hand over the last turn's samples, or say that the test is ready, and wait."""
        if not block:
            self._timeouts.pause()
            self._parent.send(Ready(self._details.call))
        elif isinstance(self._parent, RankLink):
            self._parent.send(Samples(block))  # With one core named, all ranks would move to it.
        else:
            self._parent.send(Samples(block, current_core()))
        order = self._parent.receive()
        if isinstance(order, TakeTurn):
            move_to_core(order.core)
        else:
            self._timeouts.resume()
        heap_shuffle.shuffle()
        return isinstance(order, TakeTurn)

    def _as_in_checkout(self, text: str) -> str:
        """This side's folder means nothing to a reader, and would make an id its own."""
        if self._imports is None:
            return text
        return text.replace(str(self._imports.files), str(self._imports.repository))

    def _is_outside_tests(self, file: str) -> bool:
        is_test = Path(file) in self._test_files or Path(file).name == "conftest.py"
        return bool(self._imports and self._imports.is_own(file) and not is_test)


def _following(items: dict[str, pytest.Item]) -> dict[str, pytest.Item]:
    return dict(zip(items, list(items.values())[1:], strict=False))


def _remove_option(args: list[str], flag: str) -> None:
    """Remove an unknown option, and the next argument if that can only be its value."""
    at = args.index(flag)
    del args[at]
    if "=" in flag or at == len(args):
        return
    following = args[at].partition("::")[0]
    if not (following.startswith("-") or os.path.exists(following)):
        del args[at]
