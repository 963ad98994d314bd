"""The distributed level against independent measurements.

`python -m experiments.ranks bare` alternates dlbench's all-reduce with a bare
loop. `python -m experiments.ranks link` makes two network namespaces, which needs root and
iproute2, runs across them in each documented way, and reads the link's own counters.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

BIN = Path(sys.executable).parent
SIZES = [2**12, 2**22, 2**26]
CALLS = [500, 300, 30]
LOOP = f"""
import json, sys, time, pytest, torch, torch.distributed as dist

def loop(size):
    torch.set_num_threads(1)
    x, calls = torch.zeros(size // 4), dict(zip({SIZES}, {CALLS}))[size]
    for _ in range(calls):  # The first second is up to 15% slower.
        dist.all_reduce(x)
    dist.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(x)
    return (time.perf_counter() - start) / calls
"""
TIMED = f"""{LOOP}
@pytest.mark.dlbench(ranks=2, phases="forward")
@pytest.mark.parametrize("size", {SIZES})
def test_it(dlbench, benchmark, dl_ranks, size):
    before = loop(size)
    dlbench.collective("allreduce", size)
    benchmark.extra_info["bare"] = max(dl_ranks.share((before + loop(size)) / 2))
"""
BARE = f"""{LOOP}
store = dist.FileStore(sys.argv[2], 2)
dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
print(json.dumps([loop(size) for size in {SIZES}]))
dist.destroy_process_group()
"""
# Reads the interface's counter around the very calls whose bytes dlbench counts.
COUNTED = """
import psutil, pytest
from pytest_dlbench import compressors, schemes, zoo
from pytest_dlbench.benchmark.ranks import wire

NETWORK = zoo.Chain(zoo.Dense(1024, 2048), zoo.Relu(), zoo.Dense(2048, 10))

@pytest.fixture(autouse=True)
def link(monkeypatch, benchmark, dl_ranks):
    counted, seen = wire.sent_during, []

    def both(run):
        before = psutil.net_io_counters(True)["link"]
        own = counted(run)
        dl_ranks.share()
        after = psutil.net_io_counters(True)["link"]
        seen.append((after.bytes_sent + after.bytes_recv - before.bytes_sent - before.bytes_recv))
        benchmark.extra_info["link"] = seen[1] / 2 / 4 if seen[1:] else None
        return own

    monkeypatch.setattr(wire, "sent_during", both)

@pytest.mark.dlbench(ranks=2, phases="forward")
@pytest.mark.parametrize("name", ["allreduce", "allgather"])
def test_collective(dlbench, name):
    dlbench.collective(name, 2**24)

@pytest.mark.dlbench(ranks=2, phases="train")
@pytest.mark.parametrize(
    "scheme", [schemes.Ddp(), compressors.Fp16(), compressors.topk(0.05)], ids=str
)
def test_scheme(dlbench, scheme):
    dlbench.scheme(scheme, NETWORK, shape=[1024], batch=8)
"""


def entries(folder: Path) -> list[dict]:
    [file] = folder.glob(".benchmarks/dlbench/*.json")
    found = json.loads(file.read_text())["benchmarks"]
    file.unlink()
    return found


def bare(folder: Path, rounds: int = 9) -> None:
    (folder / "test_it.py").write_text(TIMED)
    ours, beside, theirs = [], [], []
    for index in range(rounds):
        subprocess.run([BIN / "pytest", "-q"], cwd=folder, check=True, stdout=subprocess.DEVNULL)
        found = entries(folder)
        ours.append([entry["stats"]["median"] for entry in found])
        beside.append([entry["extra_info"]["bare"] for entry in found])
        loops = [
            subprocess.Popen(
                [sys.executable, "-c", BARE, str(rank), folder / f"store{index}"],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stdout=subprocess.PIPE,
                # As torchrun does. Linux schedules by session, which is worth 8% on two cores.
                start_new_session=True,
            )
            for rank in range(2)
        ]
        theirs.append(list(map(max, *(json.loads(loop.communicate()[0]) for loop in loops))))
    for at, size in enumerate(SIZES):
        own = statistics.median(times[at] for times in ours)
        print(f"{size} bytes: dlbench {own * 1e3:.3g} ms")
        for name, others in ("in the same ranks", beside), ("in its own processes", theirs):
            ratios = [a[at] / b[at] for a, b in zip(ours, others, strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"  {statistics.median(ratios):.2f} ({spread}) times a bare loop {name}")


@contextmanager
def namespaces():
    names = [f"dlbench{os.getpid()}{side}" for side in "ab"]

    def ip(text: str) -> None:
        subprocess.run(["ip", *text.split()], check=True)

    try:
        for name in names:
            ip(f"netns add {name}")
        ip(f"link add name link netns {names[0]} type veth peer name link netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.9.0.{number}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def link(folder: Path) -> None:
    (folder / "test_it.py").write_text(COUNTED)
    with namespaces() as names:
        # In place of ssh, which takes a host and then a command for its shell.
        shell = folder / "enter"
        shell.write_text(
            f'#!/bin/sh\n[ "$1" = -x ] && shift\nhost=$1; shift\n'
            f"[ $host = 10.9.0.1 ] && name={names[0]} || name={names[1]}\n"
            'exec ip netns exec $name sh -c "$*"\n'
        )
        shell.chmod(0o755)
        (folder / "hosts").write_text("10.9.0.1\n10.9.0.2\n")
        inside = [["ip", "netns", "exec", name] for name in names]
        torchrun = [BIN / "torchrun", "--nnodes=2", "--nproc-per-node=1", "--master-addr=10.9.0.1"]
        mpiexec = [BIN / "mpiexec", "-f", "hosts", "-launcher-exec", shell, "-iface", "link"]
        ways = {
            "torchrun": [
                [*prefix, *torchrun, f"--node-rank={rank}", "-m", "pytest"]
                for rank, prefix in enumerate(inside)
            ],
            "mpiexec": [[*inside[0], *mpiexec, "-n", "2", BIN / "pytest"]],
            "--dl-hosts": [[BIN / "pytest", "--dl-hosts=hosts", f"--dl-ssh={shell}"]],
        }
        for way, commands in ways.items():
            runs = [
                subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
                for command in commands
            ]
            print(way, "exited with", [run.wait() for run in runs])
            for entry in entries(folder):
                ranks, seen = (
                    entry["extra_info"]["dlbench"]["distributed"],
                    entry["extra_info"]["link"],
                )
                counted = (ranks["compression"] or {}).get("counted")
                print(
                    f"  {entry['name']}: {ranks['hosts']} hosts, link {seen:,.0f} bytes, "
                    f"reported {ranks['bytes_sent'] / seen:.3f} of that"
                    + (f", by payload {counted / seen:.3f}" if counted else "")
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        {"bare": bare, "link": link}[sys.argv[1]](Path(scratch))
