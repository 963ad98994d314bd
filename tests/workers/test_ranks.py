"""Real ranks: what they measure, how they are started, and how they fail."""

import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from pytest_dlbench import DlbenchError
from pytest_dlbench.benchmark.ranks import network_addresses
from pytest_dlbench.workers.ranks import blame, hosts, launchers, network

BIN = Path(sys.executable).parent
RANKS = """
import os, pathlib, signal, time
import numpy as np, psutil
import torch.distributed as dist

pytestmark = pytest.mark.dlbench(ranks=2, phases="forward")
N = Input(Dim("n", 100))

def total(x):
    return x.sum(0)

@pytest.fixture(autouse=True)
def leave_a_trace():
    pathlib.Path(f"pid-{os.getpid()}").touch()
"""
needs_mpi = pytest.mark.skipif(
    not (find_spec("mpi4py") and network.is_available()), reason="needs MPI and a private network"
)


def assert_none_is_left(project):
    pids = [int(file.name[4:]) for file in project.path.glob("pid-*")]
    assert pids
    alive = [pid for pid in pids if psutil.pid_exists(pid)]
    assert all(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE for pid in alive)


def test_collectives_and_functions_give_one_result_each(project):
    project.run(
        RANKS
        + """
@pytest.mark.dlbench(ranks=3)
@pytest.mark.parametrize("size", [0, 1200])
@pytest.mark.parametrize("name", ["allreduce", "allgather", "reduce_scatter", "alltoall", "pairs"])
def test_op(dlbench, name, size):
    dlbench.collective(name, size)

@pytest.mark.dlbench(ranks=3)
def test_large(dlbench):
    dlbench.collective("allreduce", 3_000_000, algorithm="nccl/xring")

@pytest.mark.dlbench(ranks=3)
def test_the_slowest_rank_is_the_time(dlbench, dl_ranks, monkeypatch):
    from pytest_dlbench.frameworks.host_timer import HostTimer

    own = [1.0, 7.0, 2.0][dl_ranks.rank]
    monkeypatch.setattr(HostTimer, "__call__", lambda _, run: (run(), own)[1])
    monkeypatch.setattr("pytest_dlbench.timing.engine._TIMER_SHARE", 1.0)
    assert dlbench(dist.all_reduce, N, reference=total).timing.median.value == 7

@pytest.mark.dlbench(ranks=3)
def test_with_no_benchmark(dl_ranks):
    assert dl_ranks.share(dl_ranks.rank) == [0, 1, 2]
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
"""
    ).assert_outcomes(passed=13)
    results = {name.partition("torch")[0]: r["distributed"] for name, r in project.results.items()}
    assert len(results) == len(project.history[0]["benchmarks"]) == 12
    for name, factor in ("allreduce", 4 / 3), ("allgather", 2 / 3), ("alltoall", 2 / 3):
        found = results[f"test_op[{name}-1200-"]
        assert (found["message_bytes"], found["ranks"], found["loopback"]) == (1200, 3, True)
        assert found["bus_bandwidth"] == pytest.approx(factor * found["algorithm_bandwidth"])
        assert results[f"test_op[{name}-0-"]["bus_bandwidth"] is None
    matrix = results["test_op[pairs-1200-"]["bandwidth_matrix"]
    assert [[cell is None for cell in row] for row in matrix] == [
        [a == b for a in range(3)] for b in range(3)
    ]
    # Within the first half 2, between the leaders 2, and back within the half 1, over three ranks.
    assert results["test_large["]["bytes_sent"] == pytest.approx(5_000_000, rel=0.02)
    assert_none_is_left(project)


def test_wrong_functions_and_gradients_are_caught(project):
    outcome = project.run(
        RANKS
        + """
class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, right):
        ctx.right = right
        dist.all_reduce(y := x.clone())
        return y

    @staticmethod
    def backward(ctx, upstream):
        if ctx.right:
            dist.all_reduce(upstream := upstream.clone())
        return upstream, None

@pytest.mark.dlbench(phases=["forward", "backward"])
def test_right(dlbench):
    dlbench(Sum.apply, N, True, reference=lambda x, _: x.sum(0))

@pytest.mark.dlbench(phases="backward")
def test_gradient(dlbench):
    dlbench(Sum.apply, N, False, reference=lambda x, _: x.sum(0))

def test_the_tail_on_one_rank(dlbench):
    def evenly(link, x, members):
        link.allreduce(y := x.clone())
        end = len(x) if link.rank == 0 else len(x) // 2 * 2
        x[:end] = y[:end]

    dlbench.collective("allreduce", 400, algorithm=evenly)
"""
    )
    outcome.assert_outcomes(passed=2, failed=2)
    outcome.stdout.fnmatch_lines(
        [
            "On every rank: gradient of input 0 is wrong*",
            "On rank 1 of 2: output is wrong at elements=1*",
        ]
    )


@pytest.mark.parametrize(
    ("fault", "lines"),
    [
        ("1 / 0", ["*rank 1 of 2 failed*", "*1 / 0", "*ZeroDivisionError*"]),
        ("os.kill(os.getpid(), 9)", ["*rank 1 of 2 was killed by SIGKILL*"]),
        ("time.sleep(600)", ["*rank 1 hung*", "*time.sleep(600)"]),
        ("os.kill(os.getpid(), signal.SIGSTOP)", ["*rank 1 hung*", "*test_it.py*in faulty"]),
        ("return", ["*rank 1 skipped a collective*rank 0 still waited*", "*dist.all_reduce(x)"]),
    ],
    ids=["raises", "killed", "hangs", "stopped", "skips"],
)
def test_a_rank_that_goes_wrong_is_named_and_fails_its_test_alone(project, fault, lines):
    after = "def test_after(dl_ranks): ..." if fault == "1 / 0" else ""
    outcome = project.run(
        RANKS
        + f"""
def test_it(dlbench, dl_ranks):
    calls = []

    def faulty(x):
        calls.append(1)
        if dl_ranks.rank == 1 and len(calls) == 12:
            {fault}
        dist.all_reduce(x)

    dlbench(faulty, N, reference=total)

{after}
""",
        "--dl-timeout=6",
    )
    outcome.assert_outcomes(failed=1, passed=bool(after))
    outcome.stdout.fnmatch_lines(lines)
    assert not project.entries
    assert_none_is_left(project)


@needs_mpi
def test_mpi_runs_in_a_network_of_its_own_and_a_hung_rank_is_named(project):
    outcome = project.run(
        RANKS
        + """
pytestmark = pytest.mark.dlbench(ranks=3, frameworks="numpy", phases="forward")

@pytest.mark.parametrize("size", [0, 400])
def test_ring(dlbench, size):
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    dlbench.collective("allreduce", size, algorithm="collective/rechd")

def test_hangs(dl_ranks):
    time.sleep(600 * (dl_ranks.rank == 2))
    dl_ranks.communicator.native.Barrier()
""",
        "--dl-timeout=6",
    )
    outcome.assert_outcomes(passed=2, failed=1)
    outcome.stdout.fnmatch_lines(["*rank 2 hung*"])
    assert_none_is_left(project)


def test_an_engine_that_cannot_be_kept_to_loopback_runs_only_on_request(project, monkeypatch):
    pytest.importorskip("mpi4py")
    monkeypatch.setattr(network, "is_available", lambda: False)
    source = RANKS + '@pytest.mark.dlbench(frameworks="numpy")\ndef test_it(dl_ranks): ...'
    outcome = project.run(source, "-rs")
    outcome.assert_outcomes(skipped=1)
    outcome.stdout.fnmatch_lines(["*--dl-open-ports*"])


ONE = RANKS + 'def test_it(dlbench):\n    dlbench.collective("allreduce", 400)\n'


def test_two_runs_at_once_one_of_them_under_xdist(project):
    project.write(ONE)
    command = [sys.executable, "-m", "pytest", "--dl-max-time=0.02"]
    runs = [subprocess.Popen([*command, *more], cwd=project.path) for more in ([], ["-n1"])]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(project.history) == 1


def test_a_host_file_starts_ranks_through_ssh(project):
    (project.path / "hosts").write_text("localhost\nnode-b slots=2  # far away\n")
    (project.path / "ssh").write_text('echo "$1" >> asked; cd /; exec env -i sh -c "$2"')
    project.run(ONE, "--dl-hosts=hosts", "--dl-ssh=sh ssh").assert_outcomes(passed=1)
    assert (project.path / "asked").read_text().split() == ["node-b"] * 2
    assert list(project.results) == ["test_it[torch-cpu-fp32-forward-ranks3]"]


def test_a_baseline_of_ranks_is_saved_and_gates_side_by_side(project):
    project.run(ONE, f"--dl-against={sys.executable}", "--dl-max-slowdown=5000%").assert_outcomes(
        passed=1
    )
    [result] = project.results.values()
    assert (result["verdict"]["method"], result["distributed"]["ranks"]) == ("side by side", 2)


@needs_mpi
@pytest.mark.parametrize("launcher", ["torchrun", "mpiexec"])
def test_under_a_launcher_one_rank_reports_for_all(project, launcher):
    project.write(
        ONE
        + """
def test_fails_on_one(dl_ranks):
    assert dl_ranks.rank == 0, "only here"

def test_goes_on(dlbench):
    dlbench.collective("broadcast", 400)

@pytest.mark.dlbench(ranks=1)
def test_single(dl_ranks): ...
"""
    )
    start = {
        "torchrun": [BIN / "torchrun", "--nproc-per-node=3", "--master-addr=127.0.0.1"],
        "mpiexec": [
            "env",
            "HYDRA_IFACE=lo",
            shutil.which("mpiexec", path=BIN),
            "-n",
            "3",
            sys.executable,
        ],
    }
    private = network.PrivateNetwork()
    given = "-m", "pytest", "--dl-max-time=0.02", "--benchmark-json=out.json", "--junitxml=out.xml"
    outcome = project.pytester.run(*private.prefix, *start[launcher], *given)
    private.close()
    outcome.stdout.fnmatch_lines(
        ["*rank 1 of 3 failed*", "*only here*", "*1 failed, 2 passed, 1 skipped*"]
    )
    assert outcome.stdout.str().count("2 passed") == len(project.history) == 1
    assert [result["distributed"]["ranks"] for result in project.results.values()] == [3, 3]


@pytest.mark.parametrize(
    "environment", [{}, {"RANK": "0", "WORLD_SIZE": "2"}, {"PMI_RANK": "0", "PMI_SIZE": "1"}]
)
def test_stray_variables_are_no_launcher(environment):
    assert launchers.detect(environment) is None


def test_host_files(tmp_path):
    (file := tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# mine\r\na:2\r\n\r\n me@b SLOTS=1\r\nc\r\n"
    )
    assert hosts.read(file, 3) == ("a", "a", "me@b", "c", "c", "c")
    for text in "a\n-oProxyCommand=x", "a\nb:0", "a\nb c":
        file.write_text(text)
        with pytest.raises(DlbenchError, match="line 2"):
            hosts.read(file)


def test_hosts_meet_on_the_subnet_that_they_share():
    docker = ["docker0", "172.17.0.1/16"]
    every = [[docker, ["eth0", "10.0.0.1/24"]]] * 2 + [[docker, ["ib0", "10.0.0.2/24"]]]
    assert network_addresses.route(every, [0, 0, 1], 2) == ("10.0.0.2", "ib0")


def test_ranks_in_different_collectives_are_all_shown():
    stack = ['  File "torch/distributed/distributed_c10d.py", line 1, in f\n    work.wait()\n']
    text = blame.stuck([], {0: stack, 1: stack}, "5 s")
    assert text.startswith("ranks 0 and 1 all waited for 5 s, in collectives that do not match.")


@pytest.mark.parametrize(
    ("framework", "ranks"), [("torch", 3), ("torch", 5), pytest.param("numpy", 5, marks=needs_mpi)]
)
def test_the_engines_own_sum_at_two_levels(project, framework, ranks):
    source = f"""
@pytest.mark.dlbench(ranks={ranks}, frameworks="{framework}")
def test_levels(dl_ranks):
    from pytest_dlbench.algorithms import Spec

    link = dl_ranks.communicator
    for spec in ("nccl/nccl", "nccl/nccl#4", "xring/nccl#2", "nccl/rechd#7"):
        x = np.arange(5.0) * (link.rank + 1)
        Spec(spec)(link, torch.from_numpy(x) if link.name == "gloo" else x, range(link.size))
        assert x.tolist() == [n * sum(range(link.size + 1)) for n in range(5)]
"""
    project.run(RANKS + source, "--dl-timeout=30").assert_outcomes(passed=1)
