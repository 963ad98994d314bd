"""The harness against clocks that are known to be right, side by side in one run.

python -m experiments.harness
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
import torch
from rich.console import Console
from rich.table import Table

from pytest_dlbench import Input, frameworks
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.run import run as run_benchmark
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.settings import Cell, TimingSettings
from pytest_dlbench.timing.engine import spin

ROUNDS = 15


def ours(framework: str, phase: str, fn: Any, *args: Any) -> float:
    cell, timing = Cell(framework, "cpu", "fp32", phase), TimingSettings(max_time=0.3)
    settings = BenchmarkSettings(frameworks.load(framework), cell, [phase], 0, timing)
    timing = run_benchmark(CallSubject(Call(fn, args, check=False)), settings).timing
    assert timing is not None
    return timing.median.value


def by_timeit(statement: str, number: int, **names: Any) -> float:
    return (
        statistics.median(timeit.repeat(statement, number=number, repeat=30, globals=names))
        / number
    )


def small_op() -> tuple[float, float]:
    x = torch.randn(16, 64)
    measured = ours("torch", "forward", torch.softmax, x, -1)
    with torch.no_grad():
        return measured, by_timeit("softmax(x, -1)", 1000, softmax=torch.softmax, x=x)


def busy_wait() -> tuple[float, float]:
    return ours("torch", "forward", lambda x: spin(0.001) or x, Input(1)), 0.001


def backward_alone() -> tuple[float, float]:
    """A 5 ms forward pass must add nothing to a 2 ms backward pass."""

    def timed_with(forward: float) -> float:
        class Slow(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x, seconds: spin(seconds) or x.clone())
            backward = staticmethod(lambda ctx, upstream: (spin(0.002) or upstream, None))

        return ours("torch", "backward", Slow.apply, Input(1), forward)

    return timed_with(0.005), timed_with(0.0)


def asynchronous(waiting: bool = True) -> tuple[float, float]:
    """In this mode a TensorFlow call returns as soon as its work is queued, as on a GPU."""
    x = tf.random.normal((768, 768))
    truth = by_timeit("matmul(x, x)", 1, matmul=tf.matmul, x=x)
    tf.config.experimental.set_synchronous_execution(False)
    try:
        if waiting:
            return ours("tensorflow", "forward", tf.matmul, x, x), truth
        return by_timeit("matmul(x, x)", 1, matmul=tf.matmul, x=x), truth
    finally:
        tf.test.experimental.sync_devices()
        tf.config.experimental.set_synchronous_execution(True)


def added_to_other_suites() -> float:
    """The median difference in wall time that the plugin makes to a suite that does not use it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_other.py").write_text("def test_other():\n    assert 1 + 1 == 2\n")

        def run(*options: str) -> float:
            start = time.perf_counter()
            command = [sys.executable, "-m", "pytest", "-q", *options]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return time.perf_counter() - start

        run()
        return statistics.median(run() - run("-p", "no:dlbench") for _ in range(2 * ROUNDS))


def main() -> None:
    cases: dict[tuple[str, str], Callable[[], tuple[float, float]]] = {
        ("a small softmax", "timeit"): small_op,
        ("a busy-wait", "its length"): busy_wait,
        ("backward after a slow forward", "after a fast one"): backward_alone,
        ("an asynchronous matmul", "the synchronous one"): asynchronous,
        ("the same by timeit, not dlbench", "the synchronous one"): lambda: asynchronous(False),
    }
    table = Table("workload", "measured", "against", "which is", "difference")
    for (name, against), case in cases.items():
        pairs = [case() for _ in range(ROUNDS)]
        measured, truth = (statistics.median(side) for side in zip(*pairs, strict=True))
        ratio = statistics.median(one / other for one, other in pairs)
        table.add_row(
            name,
            f"{measured * 1e6:,.2f} µs",
            against,
            f"{truth * 1e6:,.2f} µs",
            f"{ratio - 1:+.1%}",
        )
    Console(width=110).print(table)
    print(f"Added to a suite that does not use the plugin: {added_to_other_suites() * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
