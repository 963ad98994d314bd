"""Forked workers have to be what fresh ones would be. The framework here is a few lines long."""

import json
import os
import signal
import sys
from textwrap import dedent

import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.workers.forker import Forker
from pytest_dlbench.workers.messages import RunTest, WorkerSetup
from pytest_dlbench.workers.processes import WorkerCommand, WorkerDied
from pytest_dlbench.workers.supervisor import Supervisor
from tests.workers.test_supervisor import all_become

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

FRAMEWORK = """
import os
IMPORTED_IN = os.getpid()
MODE = os.environ.get("MODE")
CORES = len(os.sched_getaffinity(0))
os.environ.setdefault("LOG_LEVEL", "default")
"""
TEST = """
import json, os, signal, sys
{before}
import tinywork
{after}
from pytest_dlbench.workers import heap_shuffle
facts = dict(
    pid=os.getpid(), imported_in=tinywork.IMPORTED_IN, mode=tinywork.MODE, cores=tinywork.CORES,
    log_level=os.environ["LOG_LEVEL"], side=os.environ["SIDE"], luck=heap_shuffle._rng.random(),
)
with open("facts.json", "w") as file:
    json.dump(facts, file)

def test_crash():
    os.kill(os.getpid(), signal.SIGSEGV)
"""


class Sides:
    def __init__(self, folder):
        self.folder = folder
        self.framework = folder / "site" / "tinywork.py"
        self.framework.parent.mkdir()
        self.framework.write_text(FRAMEWORK)
        self.environment = {
            **os.environ,
            "PYTHONPATH": str(folder / "site"),
            "PYTHONHASHSEED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self.forker = Forker(folder, self.environment, timeout=120)
        self.supervisor = Supervisor(self.command, print, forker=self.forker)

    def command(self, side):
        return WorkerCommand(
            name=side,
            python=sys.executable,
            program="from pytest_dlbench.plugin.worker import main; main()",
            folder=self.folder / side,
            scratch=self.folder / "scratch",
            environment={**self.environment, "SIDE": side},
            setup=WorkerSetup(["-p", "pytest_dlbench.plugin"], {}, False, None, None, None, False),
            timeout=120,
            frameworks=("tinywork",),
        )

    def write(self, side, before="", after=""):
        (self.folder / side).mkdir(exist_ok=True)
        (self.folder / side / "test_it.py").write_text(TEST.format(before=before, after=after))

    def start(self, *sides):
        self.supervisor.dismiss()
        self.supervisor.start(*sides)
        return [json.loads((self.folder / side / "facts.json").read_text()) for side in sides]


@pytest.fixture
def sides(tmp_path):
    made = Sides(tmp_path)
    with made.supervisor:
        yield made
    made.forker.close()


def is_forked(facts):
    return facts["imported_in"] != facts["pid"]


def test_workers_share_one_import_of_the_framework_and_nothing_else(sides):
    sides.write("new", after="os.environ['MODE'] = 'too late'")
    sides.write("old")
    workers = [*sides.start("new", "old"), *sides.start("new", "old")]
    assert all(map(is_forked, workers))
    assert len({facts["imported_in"] for facts in workers}) == 1
    assert len({facts["pid"] for facts in workers}) == len({f["luck"] for f in workers}) == 4
    assert [facts["side"] for facts in workers] == ["new", "old", "new", "old"]
    assert {(facts["mode"], facts["log_level"]) for facts in workers} == {(None, "default")}
    assert sides.forker.obstacle is None

    with pytest.raises(WorkerDied, match=r"killed by SIGSEGV(.|\n)*test_crash"):
        sides.supervisor.worker("new").ask(RunTest("test_it.py::test_crash"))

    os.kill(workers[0]["imported_in"], signal.SIGKILL)
    assert all_become("gone", [workers[3]["pid"]])
    sides.supervisor.kill_all()
    assert not any(map(is_forked, sides.start("new", "old")))


def test_variables_that_both_sides_set_before_the_import_take_effect(sides):
    for side in ("new", "old"):
        sides.write(side, "os.environ['MODE'] = 'fast'; os.environ.setdefault('LOG_LEVEL', 'own')")
    for facts in sides.start("new", "old"):
        assert (is_forked(facts), facts["mode"], facts["log_level"]) == (True, "fast", "own")


@pytest.mark.parametrize(
    "before",
    [
        "if 'tinywork' not in sys.modules: os.environ['MODE'] = 'slow'",
        "os.environ['MODE'] = 'slow'; __import__('importlib').import_module('tinywork')\n"
        "del os.environ['MODE']",
    ],
    ids=["unless imported", "for the import alone"],
)
def test_a_variable_that_is_the_change_under_test_reaches_its_own_side_alone(sides, before):
    sides.write("new", before)
    sides.write("old")
    assert [facts["mode"] for facts in sides.start("new", "old")] == ["slow", None]
    assert "different variables" in sides.forker.obstacle


def test_a_side_gets_its_own_copy_of_the_framework(sides):
    sides.write("new")
    (sides.folder / "new" / "tinywork.py").write_text(f"{FRAMEWORK}MODE = 'own'")
    assert sides.start("new")[0]["mode"] == "own"
    assert sides.forker.obstacle == "the project has its own tinywork"


def test_cores_that_are_chosen_before_the_import_take_effect(sides):
    sides.write("new", "os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})")
    assert sides.start("new")[0]["cores"] == 1


def test_a_framework_that_starts_a_thread_is_imported_by_each_worker(sides):
    thread = """
        import threading, time
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    """
    sides.framework.write_text(FRAMEWORK + dedent(thread))
    sides.write("new")
    assert not is_forked(sides.start("new")[0])
    assert sides.forker.obstacle is None


def test_variables_that_are_added_later_reach_the_framework(sides):
    sides.write("new")
    assert sides.start("new")[0]["mode"] is None
    sides.forker.add_variables({"MODE": "shared"})
    [facts] = sides.start("new")
    assert (is_forked(facts), facts["mode"]) == (True, "shared")


def test_code_that_cannot_start_either_way_is_blamed_and_forking_goes_on(sides):
    sides.write("new")
    sides.write("old", "os._exit(3)")
    with pytest.raises(DlbenchError, match=r"worker for old did not start.*status 3"):
        sides.start("old")
    assert is_forked(sides.start("new")[0])
