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
    AnswerDigests,
    CallChecker,
    CallCheckSettings,
    Case,
    DerivedArguments,
    ModelChecker,
    Scope,
    Survey,
    WholeGraphChecker,
    is_deep,
    kernel_checker,
    stays_on_device,
    survey_model,
)
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.results.records import Check
from pytest_dlbench.settings import INFERENCE_PHASES
from pytest_dlbench.timing import spread_threads

# Among the digests, it tells later processes that the model's survey has succeeded.
_TAKES_FLOAT64 = "surveyed"


def pass_of(phase: str) -> str:
    """A training step is checked by way of its backward pass, and decoding by its forward pass."""
    return "forward" if phase in INFERENCE_PHASES else "backward"


def is_model(case: Case, call: Call) -> bool:
    return is_deep(case) if call.model is None else call.model


def timed_error(check: Check | None, phase: str) -> float | None:
    """The error to show beside a rival's. A model's is the largest of any of its layers."""
    if check is None:
        return None
    if check.timed_errors is None:
        return check.worst_error
    return check.timed_errors.get(phase, check.timed_errors.get(pass_of(phase)))


def open_case(
    settings: BenchmarkSettings, call: Call, rival: Callable[..., Any] | None = None
) -> closing[Case]:
    """Borrows the call's own callable or else this rival, and the call's arguments."""
    fn = call.fn if rival is None else rival
    if not callable(fn):
        raise DlbenchError(
            f"dlbench got {type(fn).__name__} where a function or a module belongs. "
            "Write dlbench(fn, x), not dlbench(fn(x))."
        )
    derived = DerivedArguments(settings.adapter, settings.cell, call.args, call.kwargs)
    arguments = derived.arguments(call.inplace)
    is_rival = rival is not None and call.reference is None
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
    if call.check and is_model(case, call) and (checked := _check_model(case, wanted, earlier)):
        return checked
    scope = Scope.EVERYTHING if settings.full_check else Scope.FURTHER_PROCESS
    if earlier:
        return kernel_checker(case, replace(wanted, passes=wanted.own_passes), scope), earlier
    checker = kernel_checker(case, wanted, scope)
    spread_threads()
    return checker, PassedCheck(checker.check() if call.check else None, checker.first.seconds)


def check_rival(
    case: Case, call: Call, settings: BenchmarkSettings
) -> tuple[CallChecker, Check | None]:
    """Against the call's reference. A kernel's rival is checked at the timed shape alone."""
    settings = replace(settings, digests=AnswerDigests())
    if call.check and is_model(case, call):
        checker, passed = check_call(case, call, settings)
        _require_pass(checker, settings.cell.phase)
        return checker, passed.check
    wanted = _check_settings(case, call, settings)
    checker = kernel_checker(case, replace(wanted, passes=wanted.own_passes), Scope.RIVAL)
    _require_pass(checker, settings.cell.phase)
    return checker, checker.check() if call.check else None


def _require_pass(rival: CallChecker, phase: str) -> None:
    if pass_of(phase) not in rival.first.seconds:
        raise DlbenchError(
            "The rival has no gradient.\nDeclare phases=['forward'], or use another."
        )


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
        is_later_process=not settings.full_check,
        digests=settings.digests,
    )


def _check_model(
    case: Case, settings: CallCheckSettings, earlier: PassedCheck | None
) -> tuple[CallChecker, PassedCheck] | None:
    """None if no narrower parts let it run in float64. It is then checked as a kernel."""
    memory_limits.require_for_parameters(case)
    survey = None
    # A later process needs the survey only if it does not recognise the answers.
    if _TAKES_FLOAT64 not in settings.digests.earlier:
        survey = _survey(case, settings.seed)
        if survey is None:
            return None
        settings.digests.add(_TAKES_FLOAT64)
    settings.progress("making the first call")
    kind = ModelChecker if supports(case.adapter, SupportsAutograd) else WholeGraphChecker
    checker = kind(case, settings)
    seconds = checker.first.seconds
    if checker.recognises_answers():
        record = checker.record_of_recognition()
        return checker, PassedCheck(record, seconds, covers_other_phases=False)
    survey = survey or _survey(case, settings.seed)
    if survey is None:
        return None
    checker.check_first_calls(survey)
    check = checker.with_own_notes(earlier.check) if earlier else checker.check()
    return checker, PassedCheck(check, seconds)


def _survey(case: Case, seed: int) -> Survey | None:
    survey = survey_model(case, seed)
    if survey is None:
        return None
    return replace(survey, fits_in_fp64=memory_limits.require_for_activations(case, survey))
