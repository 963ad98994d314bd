"""The check as a whole: everything that has to pass before, and after, a timing."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import examples
from pytest_dlbench.checks.call_errors import raised
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.explanation import cannot_vouch, failed
from pytest_dlbench.checks.faults import Discard, Fault, Refusal, percent
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel import randomness
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker
from pytest_dlbench.checks.ledger import Ledger
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.process import own_numpy
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.results.records import Check

_REUSED = "new values in the same buffers"


class Gate:
    """Makes the kernel's first calls. Every method raises `CheckFailed` if the kernel is wrong."""

    def __init__(
        self,
        case: Case,
        reference: Callable[..., Any] | None,
        phases: Collection[str],
        seed: int,
        output_dtype: str | None = None,
    ) -> None:
        self.case, self._reference, self._seed = case, reference, seed
        self._started = time.perf_counter()
        self._ledger = Ledger()
        try:
            self.first = FirstCalls(case, phases, output_dtype)
        except Fault as fault:
            self._fail(fault, case.timed)

    @cached_property
    def _judge(self) -> ExampleChecker:
        if not any(outcome.outputs for outcome in self.first.outcomes.values()):
            self._give_up(
                "the call returned no tensor",
                "Return its result, or declare the arguments that it writes with inplace=",
            )
        try:
            return ExampleChecker(self.case, self.first, self._reference, self._seed)
        except Discard as discard:
            self._give_up(
                str(discard), "Give it the same arguments as the kernel", discard.__cause__
            )

    def verify(
        self,
        order: int = 1,
        progress: Callable[[str], None] = lambda text: None,
        drawn: bool = True,
    ) -> Check:
        """Without `drawn`, only the timed shape is checked."""
        with own_numpy():
            self._require_something_to_compare()
            plan = self._plan() if drawn else []
            progress("checking the timed shape")
            self._check_timed_shape(plan)
            for index, example in enumerate(plan):
                progress(f"checking example {index + 1} of {len(plan)}")
                self._check_drawn(example, measure_power=index == 0)
            if drawn:
                self._check_reused_buffers()
                self._check_two_live_calls()
                self._check_evaluation_mode(plan)
            self._check_distributions()
            if order > 1:
                self._check_second_order(plan)
            self._require_drawn_shapes(plan)
            self._require_power()
            return self._ledger.record(self._judge, order, time.perf_counter() - self._started)

    def verify_timed_shape(self) -> Check:
        """For a further process, in which an autotuner may have chosen other code."""
        with own_numpy():
            self._check_timed_shape([self._judge.probe])
            self._check_distributions()
            return self._ledger.record(self._judge, 1, time.perf_counter() - self._started)

    def _plan(self) -> list[Example]:
        from pytest_dlbench.checks import search

        case, judge = self.case, self._judge
        plan = examples.plan(
            case.arguments,
            case.adapter.has_strides,
            self.first.has_backward,
            self._seed,
            search.draws,
        )
        if judge.random_phases:
            # Random numbers are dealt out in memory order, so another layout is another draw.
            plan = [example for example in plan if set(example.layouts) <= {UPSTREAM}]
        if case.cell.dtype == "fp16" and not judge.reference:
            # Much correct code overflows fp16 here, and only a reference can show that it need not.
            plan = [example for example in plan if example.regime not in examples.SCALES]
        return plan

    def _require_something_to_compare(self) -> None:
        case = self.case
        floating = any(s.floating for s in case.arguments.slots) or any(
            array.dtype.kind == "f" for array in case.initial.values()
        )
        for oracle in self._judge.oracles.values():
            exact = floating and oracle.outputs.dtype != case.cell.dtype
            if not (self._judge.reference or exact or self.first.has_backward):
                self._give_up(
                    "it has no reference, no gradient and no wider precision to be compared with",
                    "Pass reference=",
                )

    def _check_timed_shape(self, plan: list[Example]) -> None:
        judge, timed = self._judge, self.case.timed
        alone = not plan or judge.probe.sizes == timed.sizes
        if not alone:
            judge.calibrate()
        try:
            finding = judge.check(timed, self.first.outcomes, measure_power=alone)
        except Discard as discard:
            self._give_up(
                f"at the timed shape, {discard}",
                "Keep the values inside the operator's domain with Input(..., low=, high=)",
                discard.__cause__,
            )
        except Fault as fault:
            # A small example makes a better message, and is far cheaper to shrink.
            for example in plan:
                self._check_drawn(example)
            self._shrink_and_fail(fault, timed)
        self._ledger.judged.append((timed, finding))
        self.first.outcomes.clear()
        judge.note_timed(finding)

    def _check_drawn(self, example: Example, measure_power: bool = False, order: int = 1) -> None:
        """If the reference refuses the shape, the regime or layout moves to one that it takes."""
        others = [] if example.only_tries_a_shape else examples.fallback_sizes(self.case.arguments)
        for sizes in (example.sizes, *others):
            example = replace(example, sizes=sizes)
            try:
                finding = self._judge.check(example, order=order, measure_power=measure_power)
            except Fault as fault:
                self._shrink_and_fail(fault, example, order)
            except Refusal as refusal:
                self._ledger.refused.append(str(refusal))
            except Discard as discard:
                self._ledger.discards.append(str(discard))
                if discard.for_shape:
                    continue
            else:
                self._ledger.judged.append((example, finding))
            return

    def _check_reused_buffers(self) -> None:
        probe, kernel = self._judge.probe, self.case.kernel
        for phase in self.first.phases:
            staged = kernel.stage(self._judge.values(probe), probe)
            recheck = self.prepare_recheck(phase, probe, _REUSED)
            with kernel.context(probe):
                kernel.execute(staged, self.first.timed_request(probe, phase))
                recheck(staged)

    def _check_two_live_calls(self) -> None:
        """A model that uses an operator twice runs both forward passes before either backward."""
        if not self.first.has_backward:
            return
        judge = self._judge
        values, request = judge.values(judge.probe), self.first.request(judge.probe, "backward")
        between = judge.values(replace(judge.probe, seed=self._seed + 2))
        when = "with a second call before its backward pass"
        try:
            outcome = self.case.kernel.run(values, replace(request, meanwhile=between))
            # Running statistics have rightly moved twice.
            trial = judge.expectation(values, request, "backward")
            compare(trial, replace(outcome, changed=trial.outcome.changed))
        except Fault as fault:
            # Unless the example fails by itself too, in which case the plan has dealt with it.
            if judge.passes(judge.probe) and (fault.must_repeat or not fault.doubtful):
                self._fail(fault, judge.probe, when)
        except Discard as discard:
            self._ledger.discards.append(str(discard))
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            self._ledger.refused.append("a second call before the backward pass")

    def _check_evaluation_mode(self, plan: list[Example]) -> None:
        if not (self.case.has_modes and self.first.has_backward):
            return
        self._ledger.notes += self._judge.calibrate_evaluation()
        if self.first.in_evaluation is None:
            return
        chosen = plan[:1]
        if self._judge.modes_differ():
            chosen += [e for e in plan if e.regime in (examples.OFFSET, examples.NEGATIVE)]
            chosen += [*plan[1:3], replace(self.case.timed, timed_values=False)]
        for example in chosen:
            self._check_drawn(replace(example, evaluation=True))

    def recheck_untimed(self, phase: str) -> None:
        """What a timed phase gets after its timing: other values at the timed shape."""
        timed = self.case.timed
        self.prepare_recheck(phase, when="")(self.case.kernel.stage(self.case.values(timed), timed))

    def _check_distributions(self) -> None:
        judge, timed = self._judge, self.case.timed
        for phase in sorted(judge.random_phases):
            if judge.reference:
                values, request = judge.values(timed), self.first.request(timed, phase)
                try:
                    randomness.require_same_distribution(
                        self.case.kernel, judge.reference, values, request, self.first.precision
                    )
                except Fault as fault:
                    self._fail(fault, timed)

    def _check_second_order(self, plan: list[Example]) -> None:
        if not self.first.has_backward:
            self._give_up("order=2 needs a backward pass", "Declare the backward phase")
        self._judge.calibrate_second_order()
        before = len(self._ledger.judged)
        smooth = [
            e for e in plan if e.regime in (examples.PLAIN, examples.OFFSET) and not e.layouts
        ]
        for example in (self._judge.probe, *smooth, replace(self.case.timed, timed_values=False)):
            self._check_drawn(example, order=2)
        if len(self._ledger.judged) == before:
            self._give_up(f"at second order, {self._ledger.discards[-1]}", "Use another reference")

    def prepare_recheck(
        self, phase: str, example: Example | None = None, when: str = f"after timing, {_REUSED}"
    ) -> Callable[[StagedTensors], None]:
        """Work out the truth for new values now. The result tries them in buffers used before.

        The truth comes first, because a kernel that goes wrong with use would otherwise be
        compared with its own wrong answers.
        """
        judge, kernel = self._judge, self.case.kernel
        sizes = (example or self.case.timed).sizes
        options = [
            Example(sizes, self._seed + 1, regime) for regime in (examples.OFFSET, examples.PLAIN)
        ]

        def trial_for(fresh: Example) -> Any:
            request = self.first.timed_request(fresh, phase)
            return request, judge.expectation(self._new_values(fresh), request, phase)

        ready = {}
        with own_numpy(), suppress(Discard):
            ready[examples.OFFSET] = trial_for(options[0])

        def recheck(staged: StagedTensors) -> None:
            for fresh in options:
                try:
                    with own_numpy():
                        request, trial = ready.pop(fresh.regime, None) or trial_for(fresh)
                        kernel.refill(staged, trial.values)
                        try:
                            compare(trial, kernel.execute(staged, request))
                        except Fault as fault:
                            judge.confirm(fault, fresh)
                        return
                except Fault as fault:
                    self._fail(fault, fresh, when)
                except Discard as discard:
                    self._ledger.discards.append(str(discard))
                except Exception as error:
                    if is_out_of_memory(self.case.adapter, error):
                        raise
                    if fresh is options[-1]:
                        self._fail(raised(error, "forward"), fresh, when)
            if example is None:
                self._give_up(
                    f"with new values, {self._ledger.discards[-1]}",
                    "Narrow the range of the inputs",
                )

        return recheck

    def _new_values(self, example: Example) -> Values:
        values, slots = dict(self._judge.values(example)), self.case.arguments.slots
        if example.regime == examples.OFFSET and not any(s.spec and s.floating for s in slots):
            # Nothing is known of a given tensor's domain. Scaling down leaves most of them intact.
            for slot in slots:
                if slot.floating:
                    values[slot.name] = rounded(values[slot.name] * 0.75, self.case.cell.dtype)
        return values

    def _require_drawn_shapes(self, plan: list[Example]) -> None:
        timed = self.case.timed.sizes
        if any(e.sizes != timed for e in plan) and all(
            e.sizes == timed for e in self._ledger.tried
        ):
            self._give_up(
                f"every drawn shape was discarded ({self._ledger.discards[0]})",
                "Declare the sizes that work with Dim(min=, multiple_of=), or use plain ints",
            )

    def _require_power(self) -> None:
        if not self.first.has_backward:
            return
        source, power = self._ledger.bluntest()
        if source is None or power >= 0.25:
            for example in (self._judge.probe, replace(self.case.timed, timed_values=False)):
                self._check_drawn(example, measure_power=True)
            source, power = self._ledger.bluntest()
        if power >= 1:
            size = f"an error under {percent(power)}" if np.isfinite(power) else "any error"
            self._give_up(
                f"it cannot tell the gradient of {source} from zero ({size} would pass)",
                "Narrow the range of the inputs, or check smaller parts"
                if self._judge.reference
                else "Pass reference=, or let the kernel take float64",
            )

    def _shrink_and_fail(self, fault: Fault, example: Example, order: int = 1) -> NoReturn:
        from pytest_dlbench.checks import search

        def attempt(smaller: Example) -> Fault | None:
            try:
                self._judge.check(smaller, order=order)
            except Fault as again:
                # It must not slip into another fault, such as a size too small to be accepted.
                same = (again.tensor, bool(again.__cause__)) == (
                    fault.tensor,
                    bool(fault.__cause__),
                )
                return again if same else None
            except (Discard, Refusal):
                pass
            return None

        example, fault = search.shrink(self.case.arguments.dims, example, fault, attempt)
        self._fail(fault, example)

    def _fail(self, fault: Fault, example: Example, when: str = "") -> NoReturn:
        raise failed(
            fault, example, self.case.cell.precision, self._seed, when
        ) from fault.__cause__

    def _give_up(self, why: str, advice: str, cause: BaseException | None = None) -> NoReturn:
        raise cannot_vouch(why, advice, self._seed) from cause
