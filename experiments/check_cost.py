"""What the check costs: beside `gradcheck`, over the shipped layers, and as tensors grow.

python -m experiments.check_cost
"""

import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F

from pytest_dlbench import Dim, Input, check
from pytest_dlbench.timing import memory


def shipped_layers() -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.json")
        command = [sys.executable, "-m", "pytest_dlbench", "run", "layers", "--dl-framework=torch"]
        subprocess.run(
            [*command, f"--benchmark-json={out}"], cwd=folder, check=True, capture_output=True
        )
        infos = [
            entry["extra_info"]["dlbench"] for entry in json.loads(out.read_text())["benchmarks"]
        ]
    seconds = [info["check"]["seconds"] for info in infos if info["identity"]["phase"] == "forward"]
    median, slowest = statistics.median(seconds), max(seconds)
    print(f"{len(seconds)} checks of torch layers: median {median:.2f} s, slowest {slowest:.1f} s")


def beside_gradcheck() -> None:
    shapes = (1, 3, 32, 32), (8, 3, 3, 3), (8,)
    tensors = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    image = Input(Dim("batch", 1), 3, Dim("height", 32, min=3), Dim("width", 32, min=3))
    check(torch.sin, Input(2))  # Imports are neither check's cost.
    start = time.perf_counter()
    check(F.conv2d, image, Input(*shapes[1]), Input(*shapes[2]))
    middle = time.perf_counter()
    torch.autograd.gradcheck(F.conv2d, tensors)
    ours, theirs = middle - start, time.perf_counter() - middle
    print(f"3×32×32 convolution: {ours:.2f} s, gradcheck {theirs:.1f} s ({theirs / ours:.0f}×)")


def at_size(rows: int) -> str:
    def kernel(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w

    def run(rows: int) -> None:
        width = Dim("width", 1024)
        arguments = Input(Dim("rows", rows), width), Input(width)
        check(kernel, *arguments, reference=lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))

    run(2)
    start = time.perf_counter()
    peak = memory.memory_growth(lambda: run(rows))
    seconds, elements = time.perf_counter() - start, rows * 1024
    return (
        f"RMS norm on {rows}×1024: {seconds:.1f} s ({seconds / elements * 1e9:.0f} ns an element), "
        f"{peak / 1e9:.2f} GB ({peak / elements:.0f} bytes an element)"
    )


def main() -> None:
    shipped_layers()
    beside_gradcheck()
    for rows in (4096, 3 * 4096, 10 * 4096):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            print(fresh.submit(at_size, rows).result())


if __name__ == "__main__":
    main()
