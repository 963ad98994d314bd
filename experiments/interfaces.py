"""What each kind of benchmark costs through each interface: `python -m experiments.interfaces`.

It needs transformers, Flax and Equinox. A copy to a GPU is left to `experiments.gpu`.
"""

import argparse
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from experiments import report

CASES = Path(__file__).with_name("interface_cases.py")
# For `dlbench run`: the level and the tests, of each kind.
SHIPPED = {
    "function": ("layers", "gemm and skinny and fp32"),
    "model": ("models", "test_model and fcn5 and fp32"),
    "optimizer": ("models", "test_optimizer and adagrad"),
    "collective": ("distributed", "alltoall and 4MB and c10d"),
}
# For `dlbench compare` and `dlbench report`: how many runs, and of how many benchmarks.
HISTORIES = [(2, 10), (1000, 10), (2, 3000), (30, 3000)]


def timed(label: str, folder: Path, *arguments: str | Path) -> None:
    """Runs a Python module in a fresh process, and prints what that took."""
    cpu_before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - start
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_before
    print(
        f"{label}: {seconds:.1f} s, {cpu:.1f} s of CPU, exit status {done.returncode}", flush=True
    )
    if done.returncode:
        print(done.stdout[-2000:], done.stderr[-2000:])


def check_and_fixture(folder: Path) -> None:
    """Imports are left out of each figure, and a subject's phases are added up."""
    shutil.copy(CASES, folder / "test_cases.py")
    timed("all the cases", folder, "pytest", "-q", "--junitxml=times.xml", "--dl-seed=0")
    seconds: Counter[str] = Counter()
    for case in ElementTree.parse(folder / "times.xml").iter("testcase"):
        name = re.sub(r"\w+-cpu-fp32-\w+-?", "", case.attrib["name"])
        seconds[name + "".join(f" ({outcome.tag})" for outcome in case)] += float(case.get("time"))
    for name, total in seconds.items():
        print(f"  {name}: {total:.2f} s")


def shipped(folder: Path) -> None:
    for kind, (level, tests) in SHIPPED.items():
        for size in ("quick", "full"):
            options = "-k", tests, "--dl-framework=torch", f"--dl-size={size}"
            timed(f"run, {kind}, {size}", folder, "pytest_dlbench", "run", level, *options)


def stored(folder: Path, template: Path) -> None:
    for runs, benchmarks in HISTORIES:
        with tempfile.TemporaryDirectory() as scratch:
            report.write(template, Path(scratch), runs, benchmarks)
            *_, old, new = sorted(Path(scratch).iterdir())
            size = f"{runs} runs of {benchmarks}"
            command = "pytest_dlbench", "compare", old, new, "--storage", scratch
            timed(f"compare, {size}", folder, *command)
            command = "pytest_dlbench", "report", scratch, "--html", "report.html"
            timed(f"report, {size}", folder, *command)


def main(folder: Path, template: Path | None) -> None:
    if template is None:
        check_and_fixture(folder)
        template = min(folder.glob(".benchmarks/dlbench/*.json"))
        shipped(folder)
    stored(folder, template)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stored", type=Path, metavar="RUN.json", help="only compare and report")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), options.stored)
