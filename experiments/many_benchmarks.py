"""Whether a benchmark costs the same late in a long run: `python -m experiments.many_benchmarks`.

It exits with 1 if the run writes over ten times its file's size, or if its last hundred benchmarks
take over 20% longer than its first hundred. The very first is left out: it pays for the imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

WINDOW = 100
TESTS = """
import pytest, torch
from pytest_dlbench import Input

@pytest.mark.dlbench(phases="forward", max_time=0.01)
@pytest.mark.parametrize("number", range({count}))
def test_negation(dlbench, number):
    dlbench(torch.neg, Input(8), reference=lambda x: -x)
"""
CONFTEST = """
import json, pathlib, time
import psutil

ends = []

def pytest_runtest_logfinish():
    ends.append((time.perf_counter(), time.process_time()))

def pytest_unconfigure():
    found = {"ends": ends, "closing": time.perf_counter() - ends[-1][0]}
    found["written"] = psutil.Process().io_counters().write_chars
    pathlib.Path("measured.json").write_text(json.dumps(found))
"""


def main(count: int, folder: Path) -> int:
    (folder / "test_many.py").write_text(TESTS.format(count=count))
    (folder / "conftest.py").write_text(CONFTEST)
    command = [sys.executable, "-m", "pytest", "-q"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    measured = json.loads((folder / "measured.json").read_text())
    [file] = folder.glob(".benchmarks/dlbench/*.json")
    size, written = file.stat().st_size, measured["written"]
    kept = len(json.loads(file.read_text())["benchmarks"])
    print(f"{kept} results in {size / 1e6:.1f} MB; wrote {written / size:.1f} times that")
    growth = {}
    for index, clock in enumerate(("wall", "CPU")):
        ends = [end[index] for end in measured["ends"]]
        first, last = (ends[WINDOW] - ends[0]) / WINDOW, (ends[-1] - ends[-1 - WINDOW]) / WINDOW
        growth[clock] = last / first - 1
        print(
            f"{clock} time each: {1e3 * first:.1f} ms in the first hundred, "
            f"{1e3 * last:.1f} ms in the last ({growth[clock]:+.0%})"
        )
    print(f"the summary and the rest of the ending: {measured['closing']:.1f} s")
    return int(kept != count or written > 10 * size or growth["wall"] > 0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=3000)
    options = parser.parse_args()
    if options.count <= 2 * WINDOW:
        parser.error(f"--count has to be over {2 * WINDOW}")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(options.count, Path(scratch)))
