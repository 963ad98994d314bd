"""Checks an example that stays on the device, with a smaller plan each time memory runs out."""

import copy
import math
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Protocol

from pytest_dlbench.adapter import FLOATS, Shape, SupportsLargeTensors, is_out_of_memory, require
from pytest_dlbench.checks import examples, thresholds, tolerance
from pytest_dlbench.checks.call_errors import raised
from pytest_dlbench.checks.device_execution import DeviceExecution
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.example_checker import (
    ExampleChecker,
    ExampleSummary,
    confirm_gradients,
)
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.large.comparison import SlicedComparison
from pytest_dlbench.checks.large.memory import within_memory
from pytest_dlbench.checks.large.separability import AxisFinder, Shapes
from pytest_dlbench.checks.large.sliced_call import SlicedCall
from pytest_dlbench.checks.large.slicing import Slice, Slicing
from pytest_dlbench.checks.large.wider_slices import RowsDependOnEachOther
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tolerance import UsualSizes

# If a slice does not fit, the next plan's have this share of its elements.
_SMALLER_SLICES = 1 / 16


class TooLarge(Discard):
    """No plan for the oracle fits in memory."""


class StandIn(Evaluator, Protocol):
    """Takes a small example, and runs the kernel on large tensors that hold it."""

    def values(self, example: Example) -> Values: ...


class LargeExampleChecker(ExampleChecker):
    """An `ExampleChecker` that also takes examples that are `on_device`."""

    _stand_in: StandIn | None = None

    def through(self, stand_in: StandIn | None, phases: Sequence[str]) -> "LargeExampleChecker":
        """A checker with the same oracles, for these phases, that runs the kernel in this way."""
        other = copy.copy(self)
        other.phases = list(phases)
        other._use(stand_in)
        return other

    def _use(self, stand_in: StandIn | None) -> None:
        self._stand_in = stand_in
        self.kernel = stand_in or self.case.kernel

    def values(self, example: Example) -> Values:
        return self._stand_in.values(example) if self._stand_in else super().values(example)

    def _check_once(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None,
        order: int,
        measure_power: bool,
    ) -> ExampleSummary:
        if not example.on_device:
            return super()._check_once(example, outcomes, order, measure_power)
        try:
            return self._check_on_device(example, outcomes, measure_power)
        except Fault as fault:
            traceback.clear_frames(fault.__traceback__)  # They hold the large tensors.
            raise

    def _check_on_device(
        self, example: Example, outcomes: Mapping[str, Outcome] | None, measure_power: bool
    ) -> ExampleSummary:
        requests = self.requests(example)
        staged = self._stage(example)
        if not outcomes:
            outcomes = {}
            for phase, request in requests.items():
                outcomes[phase] = self.run_on_device(staged, request, phase)
                if outcomes[phase].changed.keys() - self.case.arguments.inplace:
                    self.case.release_timed_values()
                    staged = self._stage(example)
        return self.compare_on_device(staged, requests, outcomes, measure_power)

    def _stage(self, example: Example) -> StagedTensors:
        if example.timed_values and example.sizes == self.case.timed.sizes:
            return self.case.stage_timed_values()
        return self.case.stage_on_device(example, self.seed)

    def run_on_device(self, staged: StagedTensors, request: Request, phase: str) -> Outcome:
        kernel = self.case.kernel
        try:
            with kernel.context(request.example):
                return DeviceExecution(kernel, staged, request).run()
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            failure = error
        if not self.probe.on_device:
            small = replace(request.example, sizes=self.probe.sizes, on_device=False)
            self._excuse_exception(self.values(small), replace(request, example=small), phase)
        raise raised(failure, phase, self._advice_on_exception(request))

    def compare_on_device(
        self,
        staged: StagedTensors,
        requests: Mapping[str, Request],
        outcomes: Mapping[str, Outcome],
        measure_power: bool = False,
    ) -> ExampleSummary:
        """`staged` has the values that the kernel was given."""
        summary = ExampleSummary()
        errors: dict[str, float] = {}
        for phase in reversed(list(requests)):
            if phase == "forward" and self._repeats_backward(outcomes):
                summary.sizes |= {(phase, name): size for (_, name), size in summary.sizes.items()}
                of_outputs = (errors.get(name, 0.0) for name in outcomes[phase].outputs)
                summary.errors[phase] = max(of_outputs, default=0.0)
                continue
            request = self.for_the_truth(requests[phase])
            outcome = outcomes[phase]
            for name in outcome.tracked - request.constant:
                if request.sources and outcome.infos[name].dtype in FLOATS:
                    self.case.kernel.upstream(staged, request, name, outcome.infos[name])
            comparison, parts = self._compare_within_memory(staged, request, phase, outcome)
            errors = comparison.tolerance.errors
            summary.errors[phase] = max(errors.values(), default=0.0)
            summary.sizes |= {(phase, n): size for n, size in comparison.tolerance.sizes.items()}
            comparison.describe(summary, phase, len(parts))
            if request.sources:
                for_host = comparison.end_of(parts[0], self._slice_elements("cpu"))
                self._confirm_gradients(comparison, for_host, summary, measure_power)
        return summary

    def _repeats_backward(self, outcomes: Mapping[str, Outcome]) -> bool:
        """Whether the forward phase gave the very bits that were compared for the backward one."""
        if "backward" not in outcomes or (self.case.has_modes and self.probe.on_device):
            return False
        forward = outcomes["forward"]
        backward = outcomes["backward"]
        if forward.changed or backward.changed or _kinds(forward) != _kinds(backward):
            return False
        measures = DeviceMeasures(
            require(self.case.adapter, SupportsLargeTensors), self.case.cell.device
        )
        return forward.outputs.keys() == forward.infos.keys() and not any(
            measures.count_different(tensor, backward.outputs[name])
            for name, tensor in forward.outputs.items()
        )

    def _compare_within_memory(
        self, staged: StagedTensors, request: Request, phase: str, outcome: Outcome
    ) -> tuple[SlicedComparison, list[Slice]]:
        shapes = {name: tuple(tensor.shape) for name, tensor in staged.tensors.items()}
        expect = partial(self._expect_slice, phase)
        for oracle, slicing, rows in self._plans(request, phase, shapes):
            call = SlicedCall(self.case, staged, request, slicing)
            parts, needed = slicing.most_telling_first(
                slicing.slices(shapes, rows), shapes, request.example.seed
            )
            comparison = SlicedComparison(call, oracle, outcome, expect, self.first.precision)
            try:
                with suppress(MemoryError), within_memory(self.case):
                    comparison.run(parts, needed)
                    return comparison, parts
            except RowsDependOnEachOther:
                self._axis_finder(request, phase).give_up()
                return self._compare_within_memory(staged, request, phase, outcome)
        raise TooLarge("the reference does not fit in memory, whole or in slices")

    def _plans(
        self, request: Request, phase: str, shapes: Shapes
    ) -> Iterator[tuple[Oracle, Slicing, list[int]]]:
        """The usual slices, then smaller ones, and then those in ever narrower dtypes."""
        widest = self.oracle_of(request, phase)
        usual = self._slice_elements(self.case.cell.device)
        # A GPU's slices are larger, but the host has to be able to take a part of one.
        slicing = self.slicing(request, phase, shapes, self._slice_elements("cpu"))
        rows = slicing.rows_beside_shared(shapes, usual)
        yield widest, slicing, rows
        fewer = int(usual * _SMALLER_SLICES)
        finer = self.slicing(request, phase, shapes, min(fewer, self._slice_elements("cpu")))
        fewer_rows = finer.rows_for(shapes, slicing.shared_elements(shapes) + fewer)
        if fewer_rows != rows:
            yield widest, finer, fewer_rows
        for oracle in widest.narrower(self.case.cell.dtype):
            yield oracle, finer, fewer_rows

    def _slice_elements(self, device: str) -> int:
        variables = sum(array.size for array in self.case.initial.values())
        return max(thresholds.piece_size(device), 2 * variables)

    @cached_property
    def _axis_finders(self) -> dict[tuple[str, tuple[str, ...], bool], AxisFinder]:
        return {}

    def slicing(self, request: Request, phase: str, shapes: Shapes, elements: int) -> Slicing:
        """Along which axes the oracle can be run in slices of about so many elements."""
        if phase in self.random_phases:
            return Slicing()
        return self._axis_finder(request, phase).slicing(shapes, elements)

    def _axis_finder(self, request: Request, phase: str) -> AxisFinder:
        key = phase, request.sources, request.example.evaluation
        if key not in self._axis_finders:
            oracle = self.oracle_of(request, phase)
            runs_kernel = self.case.is_rival or not oracle.has_reference or bool(oracle.differenced)
            self._axis_finders[key] = AxisFinder(self.case, oracle, request, only_dims=runs_kernel)
        return self._axis_finders[key]

    def _expect_slice(
        self,
        phase: str,
        values: Values,
        request: Request,
        oracle: Oracle,
        sizes: Mapping[str, float],
    ) -> Expectation:
        """A slice's usual sizes are those of the other slices, since a mean scales them all."""
        checker = self.through(self._stand_in, self.phases)
        checker.oracles = dict.fromkeys(self.oracles, oracle)
        expected = checker.expectation(values, request, phase)
        if not expected.is_extreme and request.example.regime != examples.ZEROS:
            expected.usual = {name: UsualSizes(size, size) for name, size in sizes.items() if size}
        return expected

    def _confirm_gradients(
        self,
        comparison: SlicedComparison,
        part: Slice,
        summary: ExampleSummary,
        measure_power: bool,
    ) -> None:
        """Finite differences and the power are measured on one slice."""
        is_own = comparison.oracle.differenced is not None
        if not (is_own or measure_power):
            return
        with suppress(MemoryError), within_memory(self.case):
            if expected := comparison.expectation(part):
                summary.power = confirm_gradients(expected, measure_power)
                return
        if is_own:
            summary.left_out.append(
                "finite differences confirm its gradients only at smaller sizes"
            )
        else:
            summary.power = dict(_power_on_device(comparison))


def _kinds(outcome: Outcome) -> dict[str, tuple[Shape, str]]:
    return {name: (info.shape, info.dtype) for name, info in outcome.infos.items()}


def _power_on_device(comparison: SlicedComparison) -> Iterator[tuple[str, float]]:
    request = comparison.request
    sizes = comparison.tolerance.sizes
    gradients = {source: request.gradient_name(source) for source in request.sources}
    largest = max(sizes.get(name, 0.0) for name in gradients.values())
    for source, name in gradients.items():
        if name not in sizes:
            yield source, math.inf
        elif sizes[name] > tolerance.VANISHING_GRADIENT * largest:
            yield source, tolerance.power(comparison.tolerance.allowed(name), 1.0)
