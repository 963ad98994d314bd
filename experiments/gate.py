"""False alarms and caught slowdowns, over whole runs of the real commands.

    python -m experiments.gate --runs 100 --log gate.jsonl --methods side-by-side

A scratch repository has unchanged workloads, and some that a second commit gives 10% more work: 5%
for `2%`, and twice the work for `stored` and beside a neighbour. The methods take turns, since a
shared machine has slow spells. Each finished run is appended to the log, and a later call carries
on from there. Run nothing else on the machine meanwhile.
"""

import argparse
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from pytest_dlbench.compare.verdicts import fails_gate
from pytest_dlbench.results.records import Verdict, from_json


@dataclass(frozen=True)
class Method:
    """A way to gate. Its grown workloads go from `calls` calls to `more` on top of those."""

    options: tuple[str, ...] = ("--dl-against=HEAD~1",)
    suite: str = "gate_suite.py"
    calls: int = 10
    more: int = 1


METHODS = {
    "side-by-side": Method(),
    "2%": Method(("--dl-against=HEAD~1", "--dl-max-slowdown=2%"), calls=20),
    "fresh-workers": Method(("--dl-against=HEAD~1", "--dl-fresh-workers")),
    "tensorflow": Method(suite="gate_suite_tensorflow.py"),
    "jax": Method(suite="gate_suite_jax.py"),
    "gpu": Method(suite="gate_suite_gpu.py"),
    "stored": Method(("--dl-compare=base", "--dl-stored"), more=10),
    "pytest-benchmark": Method(("--benchmark-compare", "--benchmark-compare-fail=median:5%")),
    # The same as the first, with the pytest-dlbench of --other-python.
    "other-release": Method(),
}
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


def commit(folder: Path, method: Method, more: int) -> None:
    source = Path(__file__).with_name(method.suite).read_text()
    source = source.replace("\nCALLS = 10\nMORE = 0", f"\nCALLS = {method.calls}\nMORE = {more}")
    (folder / "test_suite.py").write_text(source)
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
    git = ["git", "-c", "user.name=experiment", "-c", "user.email=experiment@localhost"]
    for step in (["init", "-q"], ["add", "test_suite.py"], ["commit", "-qm", f"{more} more"]):
        subprocess.run([*git, *step], cwd=folder, check=True)


def pytest(python: str, folder: Path, *options: str) -> tuple[str, float]:
    start = time.perf_counter()
    command = [python, "-m", "pytest", "-q", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.stdout + done.stderr, time.perf_counter() - start


def one_run(name: str, machine: str, python: str, folder: Path) -> dict[str, Any]:
    """`slower` lists the workloads that turned the run red. `seconds` includes any saving."""
    method = METHODS[name]
    tests = "-k", "theirs" if name == "pytest-benchmark" else "ours"
    save = {"pytest-benchmark": "--benchmark-save=base", "stored": "--dl-save=base"}.get(name)
    commit(folder, method, more=0)
    saving = pytest(python, folder, *tests, save)[1] if save else 0.0
    commit(folder, method, method.calls if machine == "neighbour" else method.more)
    if name == "pytest-benchmark":
        output, seconds = pytest(python, folder, *tests, *method.options)
        lines = [line for line in output.splitlines() if "has failed PercentageRegression" in line]
        slower = [line.split("[")[1].split("]")[0] for line in lines]
        return {"seconds": saving + seconds, "slower": slower, "grown": 4}
    out = folder / "out.json"
    output, seconds = pytest(python, folder, *tests, f"--benchmark-json={out}", *method.options)
    run = json.loads(out.read_text())
    if run["dlbench"].get("failures") or not run["benchmarks"]:
        raise SystemExit(output)
    verdicts = {
        entry["params"]["workload"]: entry["extra_info"]["dlbench"]["verdict"]
        for entry in run["benchmarks"]
    }
    return {
        "seconds": saving + seconds,
        "slower": [one for one, v in verdicts.items() if fails_gate(from_json(Verdict, v), False)],
        "grown": sum(one.startswith("grown") for one in verdicts),
        "verdicts": verdicts,
    }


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
            f"{caught} of {sum(run['grown'] for run in own)}",
            f"median {statistics.median(seconds):.1f}, longest {max(seconds):.0f}",
        )
    Console(width=110).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30, help="for each method and machine")
    parser.add_argument("--log", type=Path, required=True)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["side-by-side"])
    parser.add_argument("--machines", nargs="+", choices=MACHINES, default=["quiet", "busy"])
    parser.add_argument("--other-python", help="one that has another release of pytest-dlbench")
    options = parser.parse_args()
    if "other-release" in options.methods and not options.other_python:
        parser.error("other-release needs --other-python")
    options.log.touch()
    runs = [json.loads(line) for line in options.log.read_text().splitlines()]
    for count, machine, method in itertools.product(
        range(options.runs), options.machines, options.methods
    ):
        if sum((run["method"], run["machine"]) == (method, machine) for run in runs) > count:
            continue
        other = MACHINES[machine]
        python = options.other_python if method == "other-release" else sys.executable
        with tempfile.TemporaryDirectory() as folder, beside(other) if other else nullcontext():
            found = one_run(method, machine, python, Path(folder))
        runs.append({"method": method, "machine": machine, **found})
        with options.log.open("a") as log:
            print(json.dumps(runs[-1]), file=log)
    summarise(runs)


if __name__ == "__main__":
    main()
