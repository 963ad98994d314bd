"""pytest inside a worker process: it collects as the parent did, then runs what it is told to."""

import ctypes
import faulthandler
import gc
import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Generator
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.plugin import options, pytest_internals, replay
from pytest_dlbench.plugin.items import is_benchmark, obstacle_of
from pytest_dlbench.plugin.worker.task import HEARTBEAT, WORKER_TASK, WORLD, TaskDetails, WorkerTask
from pytest_dlbench.plugin.worker.timeouts import PausableTimeout
from pytest_dlbench.timing import Block
from pytest_dlbench.workers import cores, heap_shuffle
from pytest_dlbench.workers.channel import PROTOCOL, SETUP_VARIABLE, Channel, Message
from pytest_dlbench.workers.ranks.link import Link
from pytest_dlbench.workers.revisions.imports import ImportRedirector
from pytest_dlbench.workers.revisions.own_code import OwnCode

_PR_SET_PDEATHSIG = 1
# What the parent does for the whole run, or what makes no sense without a terminal.
_SWITCHED_OFF = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "numprocesses")),
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave"), None),
    **dict.fromkeys(("benchmark_compare", "benchmark_compare_fail", "benchmark_histogram"), None),
    "dist": "no",
    **dict.fromkeys(("usepdb", "trace", "lf", "failedfirst", "stepwise"), False),
    "maxfail": 0,
    "continue_on_collection_errors": True,
}


def run_worker() -> None:
    setup = json.loads(os.environ.pop(SETUP_VARIABLE))
    if "ranks" in setup:
        channel: Channel | Link = Link(setup)
        # A rank on another host does not have its parent's folder.
        setup["scratch"] = tempfile.mkdtemp(dir=None if setup.get("remote") else setup["scratch"])
        os.environ["DLBENCH_SCRATCH"] = setup["scratch"]
    else:
        _end_with(setup["parent"])
        os.set_inheritable(setup["channel"], False)
        channel = Channel(setup["channel"])
    faulthandler.enable()
    heap_shuffle.shift()
    gc.disable()  # Until collection ends. A third of the time to import a framework goes on it.
    if not setup["cwd_on_path"]:
        sys.path.remove("")
    origin = None
    if setup["files"]:
        changed = json.loads(Path(setup["changed"]).read_text()) if setup["changed"] else None
        origin = ImportRedirector(Path(setup["repository"]), Path(setup["files"]), changed)
        origin.redirect()
    status = pytest.main(setup["arguments"], plugins=[WorkerPlugin(setup, channel, origin)])
    if setup.get("remote"):
        shutil.rmtree(setup["scratch"], ignore_errors=True)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # Unloading a framework takes longer than most benchmarks do.


def _end_with(parent: int) -> None:
    """A stopped process cannot notice that its parent has died, so the system has to.

    Any POSIX system hangs up on an orphaned process group that has a stopped member. Linux will
    also kill a running one.
    """
    os.setpgid(0, 0)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


class WorkerPlugin:
    def __init__(
        self, setup: Message, channel: Channel | Link, origin: ImportRedirector | None
    ) -> None:
        self._setup, self._channel, self._origin = setup, channel, origin
        self._own_code = None
        if origin and origin.changed is not None:
            self._own_code = OwnCode(origin, is_working_tree=not setup["is_commit"])
        self._errors: dict[str, Message] = {}
        self._reports: list[pytest.TestReport] = []
        self._test_files: set[Path] = set()
        self._details = TaskDetails()
        self._timeouts = PausableTimeout()

    def pytest_configure(self, config: pytest.Config) -> None:
        config.pluginmanager.register(self._timeouts)
        if options.times_plain_benchmarks(config):
            from pytest_dlbench.plugin.worker.plain_benchmark import PlainBenchmarks

            config.pluginmanager.register(PlainBenchmarks())

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(
        self, parser: pytest.Parser, args: list[str]
    ) -> Generator[None, Any, Any]:
        """Leave out the options that only today's conftest.py has, with their values."""
        result = yield
        for flag in (
            parser.parse_known_and_unknown_args(args)[1] if self._setup["is_commit"] else ()
        ):
            if flag.startswith("-") and flag in args:
                at = args.index(flag)
                value = args[at + 1].partition("::")[0] if args[at + 1 :] else "-"
                has_value = not ("=" in flag or value.startswith("-") or os.path.exists(value))
                del args[at : at + 1 + has_value]
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        config.stash[WORKER_TASK] = WorkerTask()
        config.stash[HEARTBEAT] = lambda text: self._channel.send({"alive": text})
        if isinstance(link := self._channel, Link):
            from pytest_dlbench.benchmark.ranks.world import World

            config.stash[WORLD] = World(link.rank, self._setup["ranks"], link.allgather)
        vars(config.option).update({k: v for k, v in _SWITCHED_OFF.items() if k in config.option})
        config.option.basetemp = str(Path(self._setup["scratch"], "tmp"))
        vars(config.option).update(self._setup["options"])
        # This revision may lack a file or a test that the command line names.
        paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        if not config.getoption("pyargs"):
            config.args = [path for path in paths if os.path.exists(path)]
        return (yield)

    def pytest_exception_interact(self, call: pytest.CallInfo[Any], report: Any) -> None:
        details = TaskDetails() if call.when == "collect" else self._details
        details.note_error(call.excinfo.value if call.excinfo else None)
        if call.when == "collect":
            text = report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
            self._errors[str(report.nodeid)] = {"text": text, "lacks": details.lacks}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {self._as_in_checkout(str(item.nodeid)): item for item in session.items}
        self._test_files = {item.path for item in session.items}
        benchmarks = {nodeid: item for nodeid, item in items.items() if is_benchmark(item)}
        following = dict(zip(benchmarks, list(benchmarks.values())[1:], strict=False))
        import_module("pytest_dlbench.plugin.bench")  # Now, while both sides may run at once.
        gc.freeze()
        gc.enable()
        tests = [nodeid for nodeid, item in benchmarks.items() if not obstacle_of(item)]
        self._channel.send({"protocol": PROTOCOL, "tests": tests, "errors": self._errors})
        while "run" in (order := self._channel.receive()):
            if order["run"] not in items:
                reason = "; ".join(error["text"] for error in self._errors.values())
                raise pytest.UsageError(
                    f"{order['run']} was not collected in the worker: "
                    f"{reason or 'its id is not the same in every process'}"
                )
            self._run(items[order["run"]], following.get(order["run"]), order)
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None, order: Message) -> None:
        config, self._reports, self._details = item.config, [], TaskDetails()
        heap_shuffle.shift()
        config.stash[WORKER_TASK] = WorkerTask(
            full_check=order["full_check"],
            is_first_process=order["race"],
            next_turn=self._next_turn if order["turns"] else None,
            turn=order.get("turn_seconds"),
            is_outside_tests=self._is_outside_tests if options.gates(config) else None,
            test_file_changed=bool(self._origin and self._origin.changes_test(item.path)),
            todays_call=order.get("todays_call"),
            renamed=order.get("renamed", False),
            details=self._details,
        )
        # Fixtures stay up for the test that usually comes next, which may have been settled.
        pytest_internals.tear_down_fixtures(item.session, next_item=item)
        config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        serialise = config.hook.pytest_report_to_serializable
        last = replay.last_attempt(self._reports)
        self._send(
            {
                "reports": [serialise(config=config, report=report) for report in self._reports],
                "outcome": replay.outcome(last),
                "summary": replay.summary(last),
                "failure": next((report.longreprtext for report in last if report.failed), None),
                "origin": self._own_code and self._own_code.problem(),
                **asdict(self._details),
            }
        )

    def _send(self, message: Message) -> None:
        text = json.dumps(message, default=repr, skipkeys=True)
        self._channel.send(json.loads(self._as_in_checkout(text)))

    def _as_in_checkout(self, text: str) -> str:
        """This side's folder means nothing to a reader, and would make an id its own."""
        origin = self._origin
        return text.replace(str(origin.files), str(origin.repository)) if origin else text

    def _is_outside_tests(self, file: str) -> bool:
        is_test = Path(file) in self._test_files or Path(file).name == "conftest.py"
        return bool(self._origin and self._origin.is_own(file) and not is_test)

    def _next_turn(self, block: Block) -> bool:
        if block:
            self._channel.send({"block": block, "core": cores.current()})
        else:
            self._timeouts.pause()
            self._channel.send({"ready": True, "call": self._details.call})
        order = self._channel.receive()
        cores.move_to(order.get("core"))
        heap_shuffle.shift()
        if "turn" not in order:
            self._timeouts.resume()
        return "turn" in order
