"""Starting, pausing, watching and ending real processes. They run a stub in place of pytest."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest

from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.workers import processes
from pytest_dlbench.workers.messages import RunTest, WorkerSetup
from pytest_dlbench.workers.processes import WorkerCommand, WorkerDied
from pytest_dlbench.workers.ranks import network
from pytest_dlbench.workers.ranks.layout import RankLayout
from pytest_dlbench.workers.scheduler import AfterRounds, Participant, Schedule, Scheduler
from pytest_dlbench.workers.supervisor import Supervisor

# The id of a test is Python source, which is run at its start and in each of its turns.
STUB = """
import faulthandler, os, pathlib, subprocess, time
from pytest_dlbench.workers.messages import *
from pytest_dlbench.workers.parent_link import connect, read_setup

link = connect(read_setup())
rank = getattr(link, "rank", None)
faulthandler.enable()
pathlib.Path(f"pid-{os.environ['NAME']}-{rank or 0}").write_text(str(os.getpid()))
link.send(Hello([], {}))
while not isinstance(order := link.receive(), Quit):
    if isinstance(order, RunTest):
        source, answer = order.nodeid, Ready() if order.turn_seconds else Finished([], "passed")
    else:
        answer = Samples([(1.0, 0.0)])
    exec(source)
    link.send(answer)
pathlib.Path(f"left-{rank or 0}").touch()
"""
EARLIER_RELEASE = """
import json, os
from multiprocessing.connection import Connection

setup = json.loads(os.environ["DLBENCH_WORKER"])
channel = Connection(1 if "ranks" in setup else setup["channel"])
channel.send_bytes(json.dumps({"protocol": 2, "tests": [], "errors": {}}).encode())
channel.recv_bytes()
"""
RANKS = RankLayout("torch", 2, ("cpu",))
MPI = pytest.param(
    RankLayout("numpy", 2, ("cpu",), private=True),
    id="mpi",
    marks=pytest.mark.skipif(
        not (find_spec("mpi4py") and network.is_available()),
        reason="needs MPI and a private network",
    ),
)
ALONE_OR_RANKS = [pytest.param(None, id="alone"), pytest.param(RANKS, id="ranks")]
each_kind = pytest.mark.parametrize("layout", ALONE_OR_RANKS)
each_kind_and_mpi = pytest.mark.parametrize("layout", [*ALONE_OR_RANKS, MPI])


def command(folder, name, layout, timeout=60.0, program=STUB):
    return WorkerCommand(
        name=name,
        python=sys.executable,
        program=program,
        folder=folder,
        scratch=folder / "scratch",
        environment={**os.environ, "NAME": name},
        setup=WorkerSetup([], {}, False, None, None, None, False),
        timeout=timeout,
        rank_layout=layout,
        remote_shell=["sh", "-c", 'exec sh -c "NAME=$NAME; export NAME; $1"'],
    )


def pids(folder, name="*"):
    return [int(file.read_text()) for file in sorted(folder.glob(f"pid-{name}-*"))]


def status(pid):
    try:
        return psutil.Process(pid).status().replace(psutil.STATUS_ZOMBIE, "gone")
    except psutil.NoSuchProcess:
        return "gone"


def all_become(wanted, pids):
    """A signal takes a moment to arrive."""
    assert pids
    for _ in range(2000):
        if {status(pid) for pid in pids} == {wanted}:
            return True
        time.sleep(0.01)
    return False


@pytest.fixture
def supervise(tmp_path):
    made = []

    def make(layout, progress=lambda text: None, **options):
        made.append(Supervisor(lambda name: command(tmp_path, name, layout, **options), progress))
        return made[-1]

    yield make
    for supervisor in made:
        supervisor.kill_all()


@each_kind_and_mpi
def test_only_the_participant_whose_turn_it_is_runs(supervise, tmp_path, layout):
    supervisor = supervise(layout)
    supervisor.start("a", "b")
    schedule = Schedule(0.01, (AfterRounds(3),))
    participants = []
    for name, other in ("ab", "ba"):
        source = (
            f"import psutil\nothers = list(map(psutil.Process, {pids(tmp_path, other)}))\n"
            "while any(other.status() != psutil.STATUS_STOPPED for other in others): pass"
        )
        participants.append(Participant(supervisor.worker(name), RunTest(source), schedule))
    turns = Scheduler().run(participants, schedule)
    assert (len(turns.rounds), turns.left) == (3, [])
    assert all_become(psutil.STATUS_STOPPED, pids(tmp_path))


def test_a_rank_on_another_host_is_left_running(supervise, tmp_path):
    supervise(replace(RANKS, hosts=("localhost", "node-b"))).worker("a").ask(RunTest("pass"))
    here, there = pids(tmp_path)
    assert all_become(psutil.STATUS_STOPPED, [here])
    assert status(there) != psutil.STATUS_STOPPED


@each_kind_and_mpi
def test_a_dismissed_worker_leaves_by_itself(supervise, tmp_path, layout):
    supervisor = supervise(layout)
    supervisor.start("a", "b")
    supervisor.dismiss(keep={"b"})
    assert len(list(tmp_path.glob("left-*"))) == len(pids(tmp_path, "a"))
    assert all_become("gone", pids(tmp_path, "a"))
    assert supervisor.worker("b").ask(RunTest("pass")).outcome == "passed"


@each_kind
def test_a_dead_worker_is_replaced_and_a_live_one_is_kept(supervise, layout):
    supervisor = supervise(layout)
    first = supervisor.worker("a")
    assert supervisor.worker("a") is first
    with pytest.raises(WorkerDied, match="exited with status 3"):
        first.ask(RunTest("os._exit(3)"))
    assert not first.alive
    assert supervisor.worker("a").ask(RunTest("pass")).outcome == "passed"


def test_a_kill_is_taken_for_a_lack_of_memory(supervise):
    with pytest.raises(WorkerDied, match="killed by SIGKILL") as caught:
        supervise(None).worker("a").ask(RunTest("os.kill(os.getpid(), 9)"))
    assert caught.value.out_of_memory


@each_kind
def test_a_death_is_seen_though_a_child_holds_the_channel_open(supervise, tmp_path, layout):
    source = (
        "if pid := os.fork():\n"
        "    pathlib.Path(f'pid-child-{pid}').write_text(str(pid)); os._exit(3)\n"
        "time.sleep(600)"
    )
    with pytest.raises(WorkerDied, match="exited with status 3"):
        supervise(layout).worker("a").ask(RunTest(source))
    assert all_become("gone", pids(tmp_path))


@pytest.mark.parametrize(
    ("layout", "text"),
    [(None, "gave no answer in 3 s"), (RANKS, "rank 1 hung")],
    ids=["alone", "ranks"],
)
def test_a_worker_that_hangs_says_where_and_is_ended(supervise, tmp_path, layout, text):
    worker = supervise(layout, timeout=3).worker("a")
    with pytest.raises(WorkerDied, match=text) as caught:
        worker.ask(RunTest("time.sleep(0 if rank == 0 else 600)"))
    assert not caught.value.out_of_memory
    assert all_become("gone", pids(tmp_path))


@each_kind
def test_heartbeats_put_the_deadline_off(supervise, layout):
    heard = []
    worker = supervise(layout, heard.append, timeout=3).worker("a")
    source = "for _ in range(20): link.send(Heartbeat('busy')); time.sleep(0.2)"
    assert worker.ask(RunTest(source)).outcome == "passed"
    assert set(heard) == {"busy"}


def test_ranks_meet_through_their_parent(supervise):
    source = "assert link.allgather(str(rank)) == ['0', '1']"
    assert supervise(RANKS).worker("a").ask(RunTest(source)).outcome == "passed"


def test_a_rank_that_leaves_while_another_waits_for_it_is_named(supervise):
    with pytest.raises(WorkerDied, match="rank 0 left the test"):
        supervise(RANKS).worker("a").ask(RunTest("rank and link.allgather('')"))


@each_kind
def test_another_release_is_refused_in_so_many_words(supervise, layout):
    with pytest.raises(DlbenchError, match="for a did not start: it has another release"):
        supervise(layout, program=EARLIER_RELEASE).start("a")


def test_how_processes_are_started_can_be_replaced(tmp_path):
    started = []

    def start(command):
        started.append(command.name)
        return processes.LoneProcess(command)

    with Supervisor(lambda name: command(tmp_path, name, None), print, start) as supervisor:
        supervisor.start("a")
    assert started == ["a"]
    assert all_become("gone", pids(tmp_path))


@each_kind_and_mpi
def test_no_paused_worker_outlives_a_parent_that_is_killed(tmp_path, layout):
    source = f"""
import pathlib, time
from tests.workers.test_supervisor import RankLayout, Supervisor, command
folder = pathlib.Path({str(tmp_path)!r})
supervisor = Supervisor(lambda name: command(folder, name, {layout!r}), print)
supervisor.start("a")
print(flush=True)
time.sleep(600)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "TMPDIR": str(tmp_path)}
    arguments = [sys.executable, "-c", source]
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE) as parent:
        try:
            parent.stdout.readline()
            assert all_become(psutil.STATUS_STOPPED, pids(tmp_path))
            descendants = [child.pid for child in psutil.Process(parent.pid).children(True)]
        finally:
            parent.send_signal(signal.SIGKILL)
    assert all_become("gone", descendants)
