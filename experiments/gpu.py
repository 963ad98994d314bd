"""Every check that needs a GPU: `python -m experiments.gpu`. It exits with 1 if any is missed."""

import json
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

from pytest_dlbench import Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.devices.driver import why_no_gpu
from pytest_dlbench.settings import Cell

RUNS, CALLS, WITHIN = 5, 100, 0.03
SUITES = {
    "doctor": ["doctor"],
    "three frameworks in turn": ["run", "models", "--dl-device=cuda0", "-k", "test_model and fcn5"],
    "layers": ["run", "layers", "--dl-device=cuda0", "--dl-framework=torch", "--dl-size=quick"],
    "graph replay": [
        "run",
        "layers",
        "--dl-device=cuda0",
        "--dl-framework=torch",
        "-k",
        "dense and forward",
        "--dl-cache=graph",
    ],
    "limits and energy": [
        "run",
        "devices",
        "--dl-device=cuda",
        "--dl-framework=torch",
        "--dl-energy",
        "--dl-sustain=10",
    ],
    "training": ["run", "models", "--dl-device=cuda0", "-k", "time_to_accuracy or optimizer"],
    "ranks": ["run", "distributed", "--dl-device=cuda", "--dl-size=quick"],
}


def kernels():
    side = torch.cuda.Stream()

    def elsewhere(x):
        with torch.cuda.stream(side):
            return x.sin()

    return {
        "matmul": (torch.matmul, [(4096, 4096)] * 2),
        "a kernel of about 10 µs": (torch.sin, [(2**21,)]),
        "a side stream": (elsewhere, [(2**26,)]),
    }


def ours(fn, shapes):
    cell = Cell("torch", "cuda0", "fp32", "forward")
    settings = BenchmarkSettings(frameworks.load("torch"), cell, ["forward"], 0)
    call = Call(fn, [Input(*shape) for shape in shapes], check=False)
    result = run_benchmark(CallSubject(call), settings)
    return result.timing.median.value


def profiled(call):
    """The kernel's own time by CUPTI, on a cold cache."""
    from torch.profiler import ProfilerActivity, profile

    eraser = torch.empty(2**28, dtype=torch.uint8, device="cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for _ in range(CALLS):
            eraser.zero_()
            torch.cuda.synchronize()
            call()
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace.export_chrome_trace(file := f"{folder}/trace.json")
        events = json.loads(Path(file).read_text())["traceEvents"]
    own = [e["dur"] for e in events if e.get("cat") == "kernel" and "FillFunctor" not in e["name"]]
    return sum(own) / CALLS / 1e6


def timers():
    from triton.testing import do_bench

    met = True
    print(f"{'':24}{'dlbench':>20}{'do_bench':>20}{'profiler':>12}")
    for name, (fn, shapes) in kernels().items():
        inputs = [torch.randn(shape, device="cuda") for shape in shapes]

        def call(fn=fn, inputs=inputs):
            return fn(*inputs)

        series = list(
            zip(*((ours(fn, shapes), do_bench(call) / 1e3) for _ in range(RUNS)), strict=True)
        )
        medians, truth = list(map(statistics.median, series)), profiled(call)
        spreads = [(max(s) - min(s)) / median for s, median in zip(series, medians, strict=True)]
        good = abs(medians[0] / truth - 1) <= WITHIN and spreads[0] <= spreads[1]
        cells = "".join(
            f"{f'{m * 1e6:.2f} µs ±{s / 2:.1%}':>20}" for m, s in zip(medians, spreads, strict=True)
        )
        print(f"{name:24}{cells}{truth * 1e6:9.2f} µs  {'met' if good else 'MISSED'}")
        met &= good
    return met


def suites():
    statuses = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, arguments in SUITES.items():
            if name != "ranks" or torch.cuda.device_count() > 1:
                command = [sys.executable, "-m", "pytest_dlbench", *arguments]
                statuses[name] = subprocess.run(command, cwd=folder, check=False).returncode
    for name in SUITES:
        said = {None: "not run: it needs two GPUs", 0: "passed"}.get(statuses.get(name), "FAILED")
        print(f"{name}: {said}")
    return not any(statuses.values())


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit(f"Nothing was checked: {why_no_gpu()}.")
    if not find_spec("triton"):
        sys.exit("Nothing was checked: do_bench needs `pip install triton`.")
    passed = suites()
    sys.exit(0 if timers() and passed else 1)
