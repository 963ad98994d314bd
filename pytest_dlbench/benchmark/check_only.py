"""The check alone, for ordinary tests."""

import secrets
from dataclasses import replace
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.benchmark import Benchmark
from pytest_dlbench.benchmark.call import Call
from pytest_dlbench.benchmark.calls.ownership import owner
from pytest_dlbench.errors import CannotRun, CheckFailed, unknown
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import PASSES, PRECISIONS, Cell, TimingSettings

_OPTIONS = ("reference", "kwargs", "inplace", "order", "tolerance", "output_dtype", "model")
_OWN = ("framework", "device", "precision", "gradients", "seed")


def check(
    fn: Any,
    /,
    *args: Any,
    framework: str | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    gradients: bool = True,
    seed: int | None = None,
    **options: Any,
) -> Check:
    """Check `fn` as the `dlbench` fixture does, and time nothing.

    It takes `reference`, `kwargs`, `inplace`, `order`, `tolerance`, `output_dtype` and `model`.
    `framework` defaults to that of `fn` or of a tensor argument, and otherwise to torch.

    Raises:
        CheckFailed: If `fn` is wrong, or cannot be shown to be right.
    """
    __tracebackhide__ = True
    call = Call.of(fn, args, options, (*_OPTIONS, *_OWN))
    adapter = frameworks.load(framework) if framework else owner(call)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    if device not in adapter.devices():
        raise unknown("device", device, adapter.devices())
    if reason := adapter.lacks(device, precision):
        raise CannotRun(reason)
    seed = secrets.randbelow(10_000) if seed is None else seed
    cell = Cell(adapter.name, str(device), str(precision), "forward")
    phases = PASSES if gradients else ["forward"]
    try:
        result = Benchmark(adapter, cell, phases, seed, TimingSettings(), False, None).run(call)
    except CheckFailed as failed:
        message = f"{failed.failure.message}\nNot timed. Replay: check(..., seed={seed})"
        raise CheckFailed(replace(failed.failure, message=message)) from failed.__cause__
    assert result.check is not None
    return result.check
