"""What the check costs: on the shipped layers, beside `gradcheck`, and at a language model's sizes.

    python -m experiments.check_cost [PART ...]

Each large case runs in a process of its own, and its memory is the most that it adds to that.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from experiments import large_kernels
from experiments.large_kernels import Kernel, plain_int
from pytest_dlbench import CheckFailed, Dim, Input, check
from pytest_dlbench.timing import memory_growth

_SIZES = {"Dims": Dim, "ints": plain_int}
_KERNELS = ("rms_norm", "layer_norm", "swiglu", "cross_entropy")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def shipped_layers() -> None:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run.json")
        command = [sys.executable, "-m", "pytest_dlbench", "run", "layers"]
        start = time.perf_counter()
        subprocess.run(
            [*command, f"--benchmark-json={out}"], cwd=folder, check=True, capture_output=True
        )
        whole = time.perf_counter() - start
        infos = [
            entry["extra_info"]["dlbench"] for entry in json.loads(out.read_text())["benchmarks"]
        ]
    seconds = defaultdict(list)
    for info in infos:
        if info["identity"]["phase"] == "forward":
            seconds[info["identity"]["framework"]].append(info["check"]["seconds"])
    for framework, each in seconds.items():
        median = statistics.median(each)
        print(f"{len(each)} {framework} layers: median {median:.2f} s, slowest {max(each):.1f} s")
    print(f"The whole layer suite, with {len(infos)} results: {whole:.0f} s")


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


def _assert_close(kernel: Kernel) -> None:
    """The usual test: draw the inputs, run both sides, and compare outputs and gradients."""
    ours = []
    for spec in kernel.inputs:
        shape = [dim.size if isinstance(dim, Dim) else dim for dim in spec.dims]
        if isinstance(spec.integers, int):
            ours.append(torch.randint(spec.integers, shape))
        else:
            ours.append(torch.randn(shape, dtype=_DTYPES[kernel.precision], requires_grad=True))
    exact = [x.detach().double().requires_grad_() if x.requires_grad else x for x in ours]
    output = kernel.fn(*ours)
    truth = kernel.reference(*exact)
    upstream = torch.randn_like(output)
    output.backward(upstream)
    truth.backward(upstream.double())
    gradients = [(a.grad, b.grad) for a, b in zip(ours, exact, strict=True) if a.requires_grad]
    for got, expected in [(output, truth), *gradients]:
        torch.testing.assert_close(got.double(), expected, rtol=0.05, atol=0.05)


def _check(kernel: Kernel) -> str:
    """What was compared, or the first line of the failure."""
    try:
        passed = check(
            kernel.fn,
            *kernel.inputs,
            reference=kernel.reference,
            precision=kernel.precision,
            gradients=kernel.gradients,
        )
    except CheckFailed as failed:
        return "FAILED: " + " ".join(str(failed).splitlines()[:2])
    return "; ".join([*passed.compared, *passed.notes])


def _timed(run: Callable[[Kernel], Any], kernel: Kernel) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run(kernel)
    return time.perf_counter() - start, result


def _once(make: Callable[..., Kernel], *arguments: Any) -> str:
    check(torch.sin, Input(2))  # Imports are not the check's cost.
    results: list[tuple[float, str]] = []
    peak = memory_growth(lambda: results.append(_timed(_check, make(*arguments))))
    [(seconds, text)] = results
    return f"{seconds:.1f} s, {peak / 1e9:.2f} GB. {text}"


def _side_by_side(name: str, form: str) -> str:
    """The faster of two turns each, since the first to touch new memory pays more for it."""
    check(torch.sin, Input(2))
    kernel = getattr(large_kernels, name)(_SIZES[form], 1)
    ours = []
    theirs = []
    for _ in range(2):
        seconds, text = _timed(_check, kernel)
        if text.startswith("FAILED"):
            return text
        ours.append(seconds)
        theirs.append(_timed(_assert_close, kernel)[0])
    return f"{min(ours):.2f} s, assert_close {min(theirs):.2f} s ({min(ours) / min(theirs):.2f}×)"


def in_a_process(title: str, run: Callable[..., str], *arguments: Any) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        print(f"{title}: {fresh.submit(run, *arguments).result()}", flush=True)


def beside_assert_close() -> None:
    for name in _KERNELS:
        for form in _SIZES:
            in_a_process(f"{name}, {form}", _side_by_side, name, form)


def growth() -> None:
    for form, size in _SIZES.items():
        for scale in (1, 3, 10):
            in_a_process(f"rms_norm ×{scale}, {form}", _once, large_kernels.rms_norm, size, scale)


def logits() -> None:
    make = large_kernels.cross_entropy
    for form, size in _SIZES.items():
        in_a_process(f"8192×128256 logits, {form}", _once, make, size, 64)
        in_a_process("  wrong in the last row", _once, make, size, 64, True)


def offsets() -> None:
    for dtype in (torch.int32, torch.int64):
        in_a_process(f"{dtype} offsets past 2^31", _once, large_kernels.row_copy, dtype)


def long_attention() -> None:
    """One head's float64 scores take 0.54 GB, and a backward pass holds several such tensors."""
    in_a_process("8 heads of length 8192", _once, large_kernels.attention, Dim, 8192)


PARTS = (
    shipped_layers,
    beside_gradcheck,
    beside_assert_close,
    growth,
    logits,
    offsets,
    long_attention,
)


def run_named_parts(description: str, *available: Callable[[], None]) -> None:
    """Those that the command line names, or else all of them."""
    parts = {part.__name__: part for part in available}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    for name in parser.parse_args().parts or parts:
        parts[name]()


if __name__ == "__main__":
    run_named_parts(__doc__, *PARTS)
