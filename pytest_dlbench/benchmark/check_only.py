"""The check alone, for ordinary tests."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from pytest_dlbench import frameworks
from pytest_dlbench.benchmark.calls.call import Call, refuse_keywords
from pytest_dlbench.benchmark.calls.ownership import adapter_for
from pytest_dlbench.benchmark.run import run
from pytest_dlbench.benchmark.settings import BenchmarkSettings
from pytest_dlbench.benchmark.subjects.call import CallSubject
from pytest_dlbench.errors import CannotRun, CheckFailed, unknown
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import DECODING_PHASES, PASSES, PRECISIONS, Cell

# Short enough to type into a replay.
_SEEDS = 10_000


def check(
    fn: Any,
    /,
    *args: Any,
    reference: Callable[..., Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    inplace: bool | Collection[int | str] = False,
    order: int = 1,
    tolerance: float | str | None = None,
    output_dtype: str | None = None,
    model: bool | None = None,
    framework: str | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    gradients: bool = True,
    phases: str | Collection[str] | None = None,
    seed: int | None = None,
    **unknown_keywords: Any,
) -> Check:
    """Check the outputs and gradients of `fn(*args)` as the `dlbench` fixture does. Time nothing.

    Args:
        fn: A function, a module, or a layer or network of the zoo.
        args: `Input(...)` for each tensor to generate. Tensors and other values are passed on.
        reference: What `fn` should equal: a function or module of its framework, or NumPy code.
            Without one, `fn` is compared with itself in float64 and with finite differences.
        kwargs: Keyword arguments for `fn` and the reference. They may hold inputs.
        inplace: What `fn` overwrites on purpose: positions, keywords and "upstream", or True.
        order: 2 checks second-order gradients too.
        tolerance: For a deliberate approximation: the relative error to allow, such as "0.1%".
        output_dtype: For an operator that returns another dtype than it is given.
        model: Whether to check it as a deep network. By default its number of layers decides.
        framework: By default that of `fn` or of a tensor argument, and otherwise torch.
        device: "cpu", "cuda0" and so on.
        precision: "fp32", "tf32", "fp16", "bf16" or "autocast".
        gradients: False checks the outputs alone.
        phases: In the place of `gradients`, any of "forward", "backward", "prefill" and "decode".
            The last two check a causal language model against its cache.
        seed: Replays a failure. It is otherwise new each time.
        unknown_keywords: Refused, with the nearest name that is known.

    Returns:
        What was tried, and how small an error would have been caught.

    Raises:
        CheckFailed: If `fn` is wrong, or cannot be shown to be right.
    """
    __tracebackhide__ = True
    refuse_keywords(unknown_keywords, check)
    call = Call(
        fn,
        args,
        reference=reference,
        kwargs=kwargs or {},
        inplace=inplace,
        order=order,
        tolerance=tolerance,
        output_dtype=output_dtype,
        model=model,
    )
    adapter = frameworks.load(framework) if framework else adapter_for(call)
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    if device not in adapter.devices():
        raise unknown("device", device, adapter.devices())
    if reason := adapter.lacks(device, precision):
        raise CannotRun(reason)
    if seed is None:
        seed = secrets.randbelow(_SEEDS)
    checked = _checked_phases(phases, gradients)
    # The check of decode includes that of prefill, and either includes the others that are named.
    phase = next((name for name in reversed(DECODING_PHASES) if name in checked), "forward")
    cell = Cell(adapter.name, str(device), str(precision), phase)
    settings = BenchmarkSettings(adapter, cell, checked, seed, timed=False, shared_checks=None)
    try:
        result = run(CallSubject(call), settings)
    except CheckFailed as failed:
        message = f"{failed.failure.message}\nNot timed. Replay: check(..., seed={seed})"
        raise CheckFailed(replace(failed.failure, message=message)) from failed.__cause__
    assert result.check is not None
    return result.check


def _checked_phases(phases: str | Collection[str] | None, gradients: bool) -> Collection[str]:
    if not phases:
        return PASSES if gradients else ["forward"]
    named = [phases] if isinstance(phases, str) else list(phases)
    known = (*PASSES, *DECODING_PHASES)
    for name in named:
        if name not in known:
            raise unknown("phase", name, known)
    return named
