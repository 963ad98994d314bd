"""False alarms and caught slowdowns, over whole runs of the real commands.

    python -m experiments.gate --runs 30 --log gate.jsonl

A scratch repository has 8 unchanged workloads and 4 that now do 10% more work (twice the work, for
`stored` and beside a neighbour). Each finished run is appended to the log, and a later call carries
on from there. Run nothing else on the machine meanwhile.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from pytest_dlbench.compare.verdicts import fails_gate
from pytest_dlbench.results.records import Verdict, from_json

METHODS = ("side-by-side", "pytest-benchmark", "stored")
# Takes one core about half of the time, in bursts.
BUSY = """
import random, time
while True:
    end = time.monotonic() + random.uniform(0.05, 0.5)
    while time.monotonic() < end:
        pass
    time.sleep(random.uniform(0.05, 0.5))
"""
# Another multi-threaded job, which keeps every core busy.
NEIGHBOUR = """
import torch
x = torch.randn(512, 512)
while True:
    x @ x
"""
MACHINES = {"quiet": None, "busy": BUSY, "neighbour": NEIGHBOUR}


@contextmanager
def beside(program: str) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        try:
            yield
        finally:
            process.kill()


def pytest(folder: Path, more: int, *options: str) -> tuple[str, float]:
    source = Path(__file__).with_name("gate_suite.py").read_text()
    (folder / "test_suite.py").write_text(source.replace("\nMORE = 0", f"\nMORE = {more}"))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    start = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stdout + done.stderr, time.perf_counter() - start


def one_run(method: str, machine: str, folder: Path) -> dict[str, Any]:
    """`slower` lists the workloads that turned the run red."""
    out = folder / "out.json"
    more = 10 if method == "stored" or machine == "neighbour" else 1
    if method == "pytest-benchmark":
        pytest(folder, 0, "-k", "theirs", "--benchmark-save=base")
        gate = "--benchmark-compare", "--benchmark-compare-fail=median:5%"
        output, seconds = pytest(folder, more, "-k", "theirs", *gate)
        lines = [line for line in output.splitlines() if "has failed PercentageRegression" in line]
        return {"seconds": seconds, "slower": [line.split("[")[1].split("]")[0] for line in lines]}
    if method == "stored":
        pytest(folder, 0, "-k", "ours", "--dl-save=base")
        options = ["--dl-compare=base", "--dl-stored"]
    else:
        git = ["git", "-c", "user.name=experiment", "-c", "user.email=experiment@localhost"]
        shutil.copy(Path(__file__).with_name("gate_suite.py"), folder / "test_suite.py")
        for step in (["init", "-q"], ["add", "test_suite.py"], ["commit", "-qm", "Baseline"]):
            subprocess.run([*git, *step], cwd=folder, check=True)
        options = ["--dl-against=HEAD"]
    output, seconds = pytest(folder, more, "-k", "ours", f"--benchmark-json={out}", *options)
    entries = json.loads(out.read_text())["benchmarks"]
    verdicts = {e["params"]["workload"]: e["extra_info"]["dlbench"]["verdict"] for e in entries}
    if len(verdicts) != 12:
        raise SystemExit(output)
    slower = [name for name, v in verdicts.items() if fails_gate(from_json(Verdict, v), False)]
    return {"seconds": seconds, "slower": slower, "verdicts": verdicts}


def summarise(runs: list[dict[str, Any]]) -> None:
    table = Table("method", "machine", "runs with a false alarm", "slowdowns caught", "seconds")
    for method, machine in sorted({(run["method"], run["machine"]) for run in runs}):
        own = [run for run in runs if (run["method"], run["machine"]) == (method, machine)]
        alarms = sum(any(name.startswith("unchanged") for name in run["slower"]) for run in own)
        caught = sum(name.startswith("grown") for run in own for name in run["slower"])
        seconds = [run["seconds"] for run in own]
        table.add_row(
            method,
            machine,
            f"{alarms} of {len(own)}",
            f"{caught} of {4 * len(own)}",
            f"median {statistics.median(seconds):.0f}, longest {max(seconds):.0f}",
        )
    Console(width=110).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="for each method and machine")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=list(MACHINES))
    options = parser.parse_args()
    options.log.touch()
    runs = [json.loads(line) for line in options.log.read_text().splitlines()]
    for count in range(options.runs):
        for machine in options.machines:
            for method in options.methods:
                if (
                    sum((run["method"], run["machine"]) == (method, machine) for run in runs)
                    > count
                ):
                    continue
                other = MACHINES[machine]
                with (
                    tempfile.TemporaryDirectory() as folder,
                    beside(other) if other else nullcontext(),
                ):
                    found = one_run(method, machine, Path(folder))
                runs.append({"method": method, "machine": machine, **found})
                with options.log.open("a") as log:
                    print(json.dumps(runs[-1]), file=log)
    summarise(runs)


if __name__ == "__main__":
    main()
