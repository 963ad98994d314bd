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
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from pytest_dlbench.plugin.errand import BEAT, ERRAND, WORLD, Errand
from pytest_dlbench.timing.engine import Block
from pytest_dlbench.workers import ballast, cores
from pytest_dlbench.workers.channel import PROTOCOL, SETUP_VARIABLE, Channel, Message
from pytest_dlbench.workers.origin import Origin
from pytest_dlbench.workers.ranks.link import Link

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


def main() -> None:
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
    ballast.shift()
    gc.disable()  # Until collection ends. A third of the time to import a framework goes on it.
    if not setup["cwd_on_path"]:
        sys.path.remove("")
    origin = Origin(Path(setup["repository"]), Path(setup["files"])) if setup["files"] else None
    if origin:
        origin.redirect()
    status = pytest.main(setup["arguments"], plugins=[Servant(setup, channel, origin)])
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


class Servant:
    def __init__(self, setup: Message, channel: Channel | Link, origin: Origin | None) -> None:
        self._setup, self._channel, self._origin = setup, channel, origin
        self._errors: dict[str, str] = {}
        self._reports: list[pytest.TestReport] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Any:
        config.stash[ERRAND] = Errand()
        config.stash[BEAT] = lambda text: self._channel.send({"alive": text})
        if isinstance(link := self._channel, Link):
            from pytest_dlbench.distributed.world import World

            config.stash[WORLD] = World(link.rank, self._setup["ranks"], link.allgather)
        vars(config.option).update({k: v for k, v in _SWITCHED_OFF.items() if k in config.option})
        config.option.basetemp = str(Path(self._setup["scratch"], "tmp"))
        vars(config.option).update(self._setup["options"])
        # This revision may lack a file or a test that the command line names.
        paths = dict.fromkeys(argument.partition("::")[0] for argument in config.args)
        if not config.getoption("pyargs"):
            config.args = [path for path in paths if os.path.exists(path)]
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._errors[str(report.nodeid)] = (
                report.longreprtext.strip().splitlines()[-1].removeprefix("E").strip()
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        config = session.config
        items = {
            str(i.nodeid): i for i in session.items if "dl_ranks" in getattr(i, "fixturenames", ())
        }
        following = dict(zip(items, list(items.values())[1:], strict=False))
        import_module("pytest_dlbench.plugin.bench")  # Now, while both sides may run at once.
        gc.freeze()
        gc.enable()
        self._channel.send({"protocol": PROTOCOL, "tests": list(items), "errors": self._errors})
        while "run" in (order := self._channel.receive()):
            if order["run"] not in items:
                reason = (
                    "; ".join(self._errors.values()) or "its id is not the same in every process"
                )
                raise pytest.UsageError(f"{order['run']} was not collected in the worker: {reason}")
            ballast.shift()
            item, self._reports = items[order["run"]], []
            config.stash[ERRAND] = Errand(
                order["check"],
                order["race"],
                self._next_turn if order["turns"] else None,
                order.get("turn_seconds"),
            )
            # Fixtures stay up for the test that usually comes next, which may have been settled.
            session._setupstate.teardown_exact(item)
            config.hook.pytest_runtest_protocol(item=item, nextitem=following.get(order["run"]))
            serialise = config.hook.pytest_report_to_serializable
            self._channel.send(
                {
                    "reports": [
                        serialise(config=config, report=report) for report in self._reports
                    ],
                    "summary": next((_first_line(r) for r in self._reports if not r.passed), None),
                    "failure": next((r.longreprtext for r in self._reports if r.failed), None),
                    "origin": self._origin and self._origin.problem(),
                }
            )
        return True

    def _next_turn(self, block: Block) -> bool:
        self._channel.send({"block": block, "core": cores.current()} if block else {"ready": True})
        order = self._channel.receive()
        cores.move_to(order.get("core"))
        ballast.shift()
        return "turn" in order


def _first_line(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    crash = getattr(report.longrepr, "reprcrash", None)
    return (crash.message if crash else report.longreprtext).strip().partition("\n")[0]
