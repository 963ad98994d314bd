"""Chooses the checker that suits a callable, and runs it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import SupportsAutograd, supports
from pytest_dlbench.benchmark import memory_limits
from pytest_dlbench.benchmark.calls.call import Call
from pytest_dlbench.benchmark.settings import BenchmarkSettings, PassedCheck
from pytest_dlbench.checks import (
    CallChecker,
    CallCheckSettings,
    Case,
    DerivedArguments,
    ModelChecker,
    Scope,
    WholeGraphChecker,
    is_deep,
    kernel_checker,
    stays_on_device,
    survey_model,
)
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.settings import INFERENCE_PHASES


def pass_of(phase: str) -> str:
    """A training step is checked by way of its backward pass, and decoding by its forward pass."""
    return "forward" if phase in INFERENCE_PHASES else "backward"


def is_model(case: Case, call: Call) -> bool:
    return is_deep(case) if call.model is None else call.model


def open_case(settings: BenchmarkSettings, call: Call, fn: Callable[..., Any]) -> closing[Case]:
    """Borrows `fn`, which is the call's own callable or its rival, and the call's arguments."""
    if not callable(fn):
        raise DlbenchError(
            f"dlbench got {type(fn).__name__} where a function or a module belongs. "
            "Write dlbench(fn, x), not dlbench(fn(x))."
        )
    derived = DerivedArguments(settings.adapter, settings.cell, call.args, call.kwargs)
    arguments = derived.arguments(call.inplace)
    is_rival = fn is call.rival and call.reference is None
    memory_limits.require_to_hold(arguments, settings.cell)
    return closing(
        Case(settings.adapter, settings.cell, fn, arguments, call.allowed_error, is_rival, derived)
    )


def check_call(
    case: Case, call: Call, settings: BenchmarkSettings, earlier: PassedCheck | None = None
) -> tuple[CallChecker, PassedCheck]:
    """Raises `CheckFailed`. `earlier` is what another phase of the same test has shown."""
    wanted = _check_settings(case, call, settings)
    if not stays_on_device(case) or (call.check and is_model(case, call)):
        memory_limits.require_for_arguments(case.arguments, call.check)
    if model := _model_checker(case, call, wanted):
        check = model.with_own_notes(earlier.check) if earlier else model.check()
        return model, PassedCheck(check, model.first.seconds)
    scope = Scope.EVERYTHING if settings.full_check else Scope.FURTHER_PROCESS
    if earlier:
        return kernel_checker(case, replace(wanted, passes=wanted.own_passes), scope), earlier
    checker = kernel_checker(case, wanted, scope)
    return checker, PassedCheck(checker.check() if call.check else None, checker.first.seconds)


def check_rival(case: Case, call: Call, settings: BenchmarkSettings) -> CallChecker:
    """Against the call's reference. A kernel's rival is checked at the timed shape alone."""
    if call.check and is_model(case, call):
        checker, _ = check_call(case, call, settings)
        return checker
    wanted = _check_settings(case, call, settings)
    checker = kernel_checker(case, replace(wanted, passes=wanted.own_passes), Scope.RIVAL)
    if call.check:
        checker.check()
    return checker


def _check_settings(case: Case, call: Call, settings: BenchmarkSettings) -> CallCheckSettings:
    passes = ["forward"]
    if not all(weight.passes_gradients for weight in case.packed.values()):
        if pass_of(settings.cell.phase) != "forward":
            raise CannotRun("its quantised layers pass no gradient back")
    elif supports(settings.adapter, SupportsAutograd):
        passes = list(dict.fromkeys(map(pass_of, settings.phases)))
    stands_for_all = settings.shared_checks is None
    return CallCheckSettings(
        reference=call.reference,
        passes=passes,
        own_passes=passes if stands_for_all else [pass_of(settings.cell.phase)],
        seed=settings.seed,
        order=call.order,
        output_dtype=call.output_dtype,
        timed=settings.timed,
        progress=settings.progress,
    )


def _model_checker(
    case: Case, call: Call, settings: CallCheckSettings
) -> ModelChecker | WholeGraphChecker | None:
    """None for a kernel. So is a model checked if no narrower parts let it run in float64."""
    if not (call.check and is_model(case, call)):
        return None
    memory_limits.require_for_parameters(case)
    survey = survey_model(case, settings.seed)
    if survey is None:
        return None
    fits_in_fp64 = memory_limits.require_for_activations(case, survey)
    settings.progress("making the first call")
    if supports(case.adapter, SupportsAutograd):
        return ModelChecker(case, settings, survey, fits_in_fp64)
    return WholeGraphChecker(case, settings, survey)
