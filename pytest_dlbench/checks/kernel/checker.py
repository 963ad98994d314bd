"""The check of a kernel: its stages, in order. `ExampleChecker` checks each example."""

import time
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from typing import NoReturn

import numpy as np

from pytest_dlbench.adapter import (
    SupportsAutotuners,
    SupportsMemoryGuards,
    is_out_of_memory,
    supports,
)
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.autotuning import Autotuning, examples_for_configurations
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallChecker, CallCheckSettings
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Discard, Fault, Refusal, percent
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.guards import MemoryGuards
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel import (
    combinations,
    overwrites,
    power,
    random_layouts,
    randomness,
    repeated_indices,
)
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker, ExampleSummary
from pytest_dlbench.checks.kernel.example_log import ExampleLog
from pytest_dlbench.checks.kernel.reused_buffers import ReusedBuffers
from pytest_dlbench.checks.numpy_state import own_numpy
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.results.records import Check

_IN_REUSED_BUFFERS = "new values in the same buffers"
# Power varies with the values, so a blunt check gets this many draws at the timed shape. Empirical.
_POWER_DRAWS = 4


class Scope(Enum):
    """How much of a kernel's check to run."""

    EVERYTHING = auto()
    # The drawn examples passed in another process, but an autotuner may choose other code here.
    FURTHER_PROCESS = auto()
    # A rival has to be right where it is timed, and nowhere else.
    RIVAL = auto()


class KernelChecker(CallChecker):
    """Checks a callable's outputs and gradients, at the timed shape and on drawn examples."""

    def __init__(self, case: Case, settings: CallCheckSettings, scope: Scope) -> None:
        self.case = case
        self._settings = settings
        self._scope = scope
        self._reporter = FailureReporter(case.cell.precision, settings.seed)
        self._started = time.perf_counter()
        self._log = ExampleLog()
        self._random_layouts: list[Example] = []
        try:
            self.first = FirstCalls(case, settings.passes, settings.output_dtype)
        except Fault as fault:
            self._reporter.fail(overwrites.explained(case, fault), case.timed)
        # The first calls were timed, and may have compiled and tuned, so they had none of this.
        self._guards: MemoryGuards | None = None
        if scope is Scope.EVERYTHING and supports(case.adapter, SupportsMemoryGuards):
            self._guards = MemoryGuards(case.adapter, case.kernel.fn)
        self._autotuning: Autotuning | None = None
        if supports(case.adapter, SupportsAutotuners):
            self._autotuning = Autotuning(case.adapter.autotuners())
        case.kernel = replace(case.kernel, guards=self._guards, autotuning=self._autotuning)

    def check(self) -> Check:
        with own_numpy():
            if self._scope is Scope.EVERYTHING:
                return self._check_everything()
            if self._scope is Scope.RIVAL:
                self._require_something_to_compare()
                self._check_timed_shape([])
                self._check_distributions()
                self._require_power()
            else:
                self._check_timed_shape([self._examples.probe])
                self._check_distributions()
            return self._record(order=1)

    def stage_for_timing(self, phase: str) -> StagedTensors:
        self._second_check = self._reused_buffers(phase, self.case.timed)
        self._timed_tensors = self.case.stage_timed_values()
        return self._timed_tensors

    def check_again(self) -> None:
        self._second_check.require(self._timed_tensors, f"after timing, {_IN_REUSED_BUFFERS}")

    @cached_property
    def _examples(self) -> ExampleChecker:
        if not any(outcome.outputs for outcome in self.first.outcomes.values()):
            self._reporter.give_up(
                "the call returned no tensor",
                "Return its result, or declare the arguments that it writes with inplace=",
            )
        try:
            return self._new_example_checker()
        except Discard as discard:
            self._reporter.give_up(
                str(discard), "Give it the same arguments as the kernel", discard.__cause__
            )

    def _new_example_checker(self) -> ExampleChecker:
        return ExampleChecker(self.case, self.first, self._settings.reference, self._settings.seed)

    def _check_everything(self) -> Check:
        self._require_something_to_compare()
        plan = self._plan()
        self._settings.progress("checking the timed shape")
        self._check_timed_shape(plan)
        self._check_plan([*plan, *combinations.plan(self._examples, plan)])
        self._check_memory()
        self._check_configurations(plan)
        self._check_reused_buffers()
        self._check_two_live_calls()
        self._check_evaluation_mode(plan)
        self._check_distributions()
        self._check_random_layouts()
        if self._settings.order > 1:
            self._check_second_order(plan)
        self._require_drawn_shapes(plan)
        self._require_power()
        self._check_largest_sizes()
        record = self._record(self._settings.order)
        self._check_untimed_passes()
        return record

    def _record(self, order: int) -> Check:
        return self._log.record(self._examples, order, time.perf_counter() - self._started)

    def _plan(self) -> list[Example]:
        from pytest_dlbench.checks import search

        case = self.case
        plan = examples.plan(
            case.arguments,
            case.adapter.has_strides,
            self.first.has_backward,
            self._settings.seed,
            search.draws,
        )
        if self._examples.random_phases:
            # Random numbers are dealt out in memory order, so another layout is another draw.
            # Telling that from a fault takes the first example's middling sizes.
            self._random_layouts = [
                replace(example, sizes=plan[0].sizes)
                for example in plan
                if set(example.layouts) - {UPSTREAM}
            ]
            plan = [example for example in plan if set(example.layouts) <= {UPSTREAM}]
        if case.cell.dtype == "fp16" and not self._examples.reference:
            # Much correct code overflows fp16 here, and only a reference can show that it need not.
            plan = [example for example in plan if example.regime not in examples.SCALES]
        return plan

    def _require_something_to_compare(self) -> None:
        case = self.case
        takes_floats = any(slot.floating for slot in case.arguments.slots)
        holds_floats = any(array.dtype.kind == "f" for array in case.initial.values())
        for oracle in self._examples.oracles.values():
            is_wider = (takes_floats or holds_floats) and oracle.outputs.dtype != case.cell.dtype
            if not (self._examples.reference or is_wider or self.first.has_backward):
                self._reporter.give_up(
                    "it has no reference, no gradient and no wider precision to be compared with",
                    "Pass reference=",
                )

    def _check_timed_shape(self, plan: list[Example]) -> None:
        timed = self.case.timed
        is_only_shape = not plan or self._examples.probe.sizes == timed.sizes
        if not is_only_shape:
            self._examples.calibrate()
        try:
            summary = self._check_timed_values(measure_power=is_only_shape)
        except Discard as discard:
            self._reporter.give_up(
                f"at the timed shape, {discard}",
                "Keep the values inside the operator's domain with Input(..., low=, high=)",
                discard.__cause__,
            )
        except Fault as fault:
            # A small example makes a better message, and is far cheaper to shrink.
            if self._examples.probe.sizes != timed.sizes or not timed.on_device:
                for example in plan:
                    self._check_drawn(example)
            self._shrink_and_fail(fault, timed)
        self._log.passed.append((timed, summary))
        self.first.outcomes.clear()
        self._examples.note_timed(summary)

    def _check_timed_values(self, measure_power: bool) -> ExampleSummary:
        return self._examples.check(
            self.case.timed, self.first.outcomes, measure_power=measure_power
        )

    def _check_plan(self, plan: list[Example]) -> None:
        for index, example in enumerate(plan):
            self._settings.progress(f"checking example {index + 1} of {len(plan)}")
            self._check_drawn(example, measure_power=index == 0)

    def _check_largest_sizes(self) -> None:
        """Only `LargeKernelChecker` is given a kernel with sizes above the timed ones."""

    def _check_drawn(self, example: Example, measure_power: bool = False, order: int = 1) -> None:
        """If the reference refuses the shape, the regime or layout moves to one that it takes."""
        choices = [example.sizes]
        if not example.only_tries_a_shape:
            choices += examples.fallback_sizes(self.case.arguments)
        for sizes in choices:
            if (
                sizes == self.case.timed.sizes != self._examples.probe.sizes
                and not example.on_device
            ):
                sizes = self.case.timed_on_host.sizes
            example = replace(example, sizes=sizes)
            try:
                summary = self._examples.check(example, order=order, measure_power=measure_power)
            except Fault as fault:
                self._shrink_and_fail(fault, example, order)
            except Refusal as refusal:
                self._log.refused.append(str(refusal))
            except Discard as discard:
                self._log.discards.append(str(discard))
                if discard.for_shape:
                    continue
            else:
                self._log.passed.append((example, summary))
            return

    def _check_memory(self) -> None:
        """The drawn examples were guarded. This adds the timed shape, and a result's lifetime."""
        if self._guards is None:
            return
        on_host = [self._examples.probe] if self._examples.kernel is self.case.kernel else []
        timed = self._drawn_at_timed_shape
        if timed.sizes != self._examples.probe.sizes:
            on_host.append(timed)
        for example in (one for one in on_host if not one.on_device):
            for phase in self.first.phases:
                self._check_two_calls_in_turn(self._guards, example, phase)
        self._log.left_out += self._guards.left_out()

    def _check_two_calls_in_turn(self, guards: MemoryGuards, first: Example, phase: str) -> None:
        second = replace(first, seed=self._settings.seed + 3)
        calls = [
            (self._examples.values(example), self.first.request(example, phase))
            for example in (first, second)
        ]
        try:
            guards.check_two_calls(self.case.kernel, self._examples.reference, calls)
        except Fault as fault:
            self._reporter.fail(fault, second, self._with_configurations(second))

    def _check_configurations(self, plan: list[Example]) -> None:
        """Any of an autotuner's configurations may win on another shape or another card."""
        autotuning = self._autotuning
        if autotuning is None or not (configurations := autotuning.configurations()):
            return
        # Pruning may admit a configuration only at sizes that are too large for the host.
        too_large = [self._drawn_at_timed_shape] if self.case.timed.on_device else []
        chosen = examples_for_configurations(self.case.arguments, plan, self.case.timed_on_host)
        for index, configuration in enumerate(configurations):
            self._settings.progress(f"checking configuration {index + 1} of {len(configurations)}")
            with autotuning.forcing(configuration):
                for example in chosen:
                    self._check_drawn(example)
                for example in (*autotuning.reaching(configuration), *too_large):
                    if not autotuning.has_launched(configuration):
                        self._check_drawn(example)
        self._log.notes += autotuning.notes()

    def _with_configurations(self, example: Example) -> str:
        """Which configurations the kernel is launched with on this example, in words."""
        autotuning = self._autotuning
        if autotuning is None or not autotuning.configurations():
            return ""
        if not example.on_device:
            autotuning.forget_launches()
            with suppress(Exception):
                request = self.first.request(example, self.first.phases[-1])
                self._examples.kernel.run(self._examples.values(example), request)
        return autotuning.describe_launches()

    def _reused_buffers(self, phase: str, example: Example) -> ReusedBuffers:
        return ReusedBuffers(self._examples, phase, example.sizes, self._log, self._reporter)

    def _check_reused_buffers(self) -> None:
        probe = self._examples.probe
        kernel = self.case.kernel
        for phase in self.first.phases:
            staged = kernel.stage(self._examples.values(probe), probe)
            reused = self._reused_buffers(phase, probe)
            with kernel.context(probe):
                kernel.execute(staged, self.first.timed_request(probe, phase))
                reused.compare(staged, _IN_REUSED_BUFFERS)

    def _check_untimed_passes(self) -> None:
        """A timed pass gets other values at the timed shape afterwards. These get them now.

        A gradient that is wrong there has to fail the test's other phases too.
        """
        for phase in self.first.phases:
            is_others_gradient = phase == "backward" and self.case.cell.phase != "backward"
            if is_others_gradient or not self._settings.timed:
                reused = self._reused_buffers(phase, self.case.timed)
                reused.require(self.case.stage_timed_values())

    def _check_two_live_calls(self) -> None:
        """A model that uses an operator twice runs both forward passes before either backward."""
        if not self.first.has_backward:
            return
        probe = self._examples.probe
        values = self._examples.values(probe)
        request = self.first.request(probe, "backward")
        between = self._examples.values(replace(probe, seed=self._settings.seed + 2))
        try:
            outcome = self._examples.kernel.run(values, replace(request, meanwhile=between))
            expectation = self._examples.expectation(values, request, "backward")
            # Running statistics have rightly moved twice.
            compare(expectation, replace(outcome, changed=expectation.outcome.changed))
        except Fault as fault:
            # Unless the example fails by itself too, in which case the plan has dealt with it.
            if self._examples.passes(probe) and (fault.must_repeat or not fault.doubtful):
                self._reporter.fail(fault, probe, "with a second call before its backward pass")
        except Discard as discard:
            self._log.discards.append(str(discard))
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            self._log.refused.append("a second call before the backward pass")

    def _check_evaluation_mode(self, plan: list[Example]) -> None:
        if not (self.case.has_modes and self.first.has_backward):
            return
        self._log.notes += self._examples.calibrate_evaluation()
        if self.first.in_evaluation is None:
            return
        chosen = plan[:1]
        if self._examples.modes_differ():
            chosen += [e for e in plan if e.regime in (examples.OFFSET, examples.NEGATIVE)]
            chosen += [*plan[1:3], self._drawn_at_timed_shape]
        for example in chosen:
            self._check_drawn(replace(example, evaluation=True))

    @property
    def _drawn_at_timed_shape(self) -> Example:
        return replace(self.case.timed, timed_values=False)

    def _check_distributions(self) -> None:
        reference = self._examples.reference
        if not reference:
            return
        timed = self.case.timed_on_host
        for phase in sorted(self._examples.random_phases):
            values = self._examples.values(timed)
            request = self.first.request(timed, phase)
            try:
                randomness.require_same_distribution(
                    self.case.kernel, reference, values, request, self.first.precision
                )
            except Fault as fault:
                self._reporter.fail(fault, timed)

    def _check_random_layouts(self) -> None:
        for example in self._random_layouts:
            if not random_layouts.is_affordable(self._examples, example):
                self._log.notes.append("draws random numbers, so inputs keep their timed layout")
                return
            try:
                self._log.passed.append((example, random_layouts.check(self._examples, example)))
            except Fault as fault:
                self._reporter.fail(fault, example)
            except Refusal as refusal:
                self._log.refused.append(str(refusal))
            except Discard as discard:
                self._log.discards.append(str(discard))

    def _check_second_order(self, plan: list[Example]) -> None:
        if not self.first.has_backward:
            self._reporter.give_up("order=2 needs a backward pass", "Declare the backward phase")
        self._examples.calibrate_second_order()
        passed_before = len(self._log.passed)
        smooth = [
            e for e in plan if e.regime in (examples.PLAIN, examples.OFFSET) and not e.layouts
        ]
        at_timed_shape = replace(self.case.timed_on_host, timed_values=False)
        for example in (self._examples.probe, *smooth, at_timed_shape):
            self._check_drawn(replace(example, on_device=False), order=2)
        if len(self._log.passed) == passed_before:
            why = f"at second order, {self._log.discards[-1]}"
            self._reporter.give_up(why, "Use another reference")

    def _require_drawn_shapes(self, plan: list[Example]) -> None:
        timed = self.case.timed.sizes
        were_planned = any(example.sizes != timed for example in plan)
        have_passed = any(example.sizes != timed for example in self._log.examples)
        if were_planned and not have_passed:
            self._reporter.give_up(
                f"every drawn shape was discarded ({self._log.discards[0]})",
                "Declare the sizes that work with Dim(min=, multiple_of=), or use plain ints",
            )

    def _require_power(self) -> None:
        if not self.first.has_backward:
            return
        needed = power.needed(self.first.precision, self.case.tolerance)
        source, worst = self._log.worst_power()
        timed = self._drawn_at_timed_shape
        others = [replace(timed, seed=self._settings.seed + n) for n in range(1, _POWER_DRAWS)]
        for example in (self._examples.probe, timed, *others):
            if worst <= needed and (source is not None or example in others):
                return
            self._check_drawn(example, measure_power=True)
            source, worst = self._log.worst_power()
        if not power.is_too_blunt(
            worst, needed, self._log.timed_size(source), self.first.precision
        ):
            return
        size = f"an error under {percent(worst)}" if np.isfinite(worst) else "any error"
        if self._examples.reference:
            advice = "Narrow the range of the inputs, or check smaller parts"
        else:
            advice = "Pass reference=, or let the kernel take float64"
        other = "zero" if worst >= 1 else f"one that is {percent(needed)} off"
        why = f"it cannot tell the gradient of {source} from {other} ({size} would pass)"
        self._reporter.give_up(why, advice)

    def _shrink_and_fail(self, fault: Fault, example: Example, order: int = 1) -> NoReturn:
        from pytest_dlbench.checks import search

        def attempt(smaller: Example) -> Fault | None:
            try:
                self._examples.check(smaller, order=order)
            except Fault as again:
                # It must not slip into another fault, such as a size too small to be accepted.
                raised_alike = bool(again.__cause__) == bool(fault.__cause__)
                if again.tensor == fault.tensor and raised_alike:
                    return again
            except (Discard, Refusal):
                pass
            return None

        smallest, its_fault = search.shrink(self.case.arguments, example, fault, attempt)
        if advice := repeated_indices.advice(self._examples, [smallest, example], order):
            its_fault.advice = f"{its_fault.advice} {advice}".strip()
        self._reporter.fail(its_fault, smallest, self._with_configurations(smallest))
