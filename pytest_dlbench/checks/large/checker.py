"""The stages of a kernel's check, where its tensors are large or may become so."""

from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from pytest_dlbench.adapter import SupportsLargeTensors, Tensor, require, supports
from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.checker import CallCheckSettings
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.examples import Example, describe_sizes
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.guards import overwritten_by_the_next_call
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.checker import KernelChecker, Scope
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary, confirm_gradients
from pytest_dlbench.checks.kernel.reused_buffers import ReusedBuffers
from pytest_dlbench.checks.large.blocks import BlockChecker, NoBlocks, TimedShapeChecker
from pytest_dlbench.checks.large.example_checker import LargeExampleChecker, TooLarge
from pytest_dlbench.checks.large.first_answers import FirstAnswers
from pytest_dlbench.checks.large.largest import LargestSizes, growing_dims
from pytest_dlbench.checks.large.memory import fits_on_host, has_room_for_copies, within_memory
from pytest_dlbench.checks.large.reused_buffers import LargeReusedBuffers
from pytest_dlbench.checks.large.shared_calls import SharedCalls
from pytest_dlbench.checks.tensor_names import gradient_name


def can_stay_on_device(case: Case) -> bool:
    """A tensor in an object may be a part of some structure, which slices would break."""
    in_objects = any(slot.in_object for slot in case.arguments.slots)
    return supports(case.adapter, SupportsLargeTensors) and not in_objects


def stays_on_device(case: Case) -> bool:
    """Whether a kernel's timed values do. A training step keeps its own on the host."""
    elements = examples.element_count(case.arguments, case.timed.sizes)
    shapes = case.arguments.shapes(case.timed.sizes).values()
    # Attention's arguments are small beside the scores of two long sequences.
    long = sum(max(shape[:-1], default=0) >= thresholds.LONG_SEQUENCE for shape in shapes)
    is_large = elements >= (thresholds.HOST_EXAMPLE if long > 1 else thresholds.ON_DEVICE)
    return is_large and can_stay_on_device(case) and case.cell.phase != "train"


def kernel_checker(case: Case, settings: CallCheckSettings, scope: Scope) -> KernelChecker:
    """The one that suits the kernel's sizes. It has made the first calls."""
    case.copy_weights()
    case.use_device(stays_on_device(case))
    if case.timed.on_device or growing_dims(case.arguments):
        return LargeKernelChecker(case, settings, scope)
    return KernelChecker(case, settings, scope)


class LargeKernelChecker(KernelChecker):
    """Goes through the same stages, and takes from the host those that are too large for it."""

    _examples: LargeExampleChecker
    _first_results: dict[str, Tensor]
    _timed_shape_fits = True
    _had_two_live_calls = False
    _small_second_check: ReusedBuffers | None = None

    def _new_example_checker(self) -> LargeExampleChecker:
        case = self.case
        settings = self._settings
        given = case, self.first, settings.reference, settings.seed
        least = examples.element_count(case.arguments, examples.least_sizes(case.arguments))
        if not case.timed.on_device or least < thresholds.IN_BLOCKS:
            return LargeExampleChecker(*given)
        has_reference = settings.reference not in (None, case.kernel.fn) and not case.is_rival
        if has_reference and settings.order == 1:
            with suppress(NoBlocks, MemoryError), within_memory(case):
                return BlockChecker(*given)
        if fits_on_host(least):
            with suppress(MemoryError), within_memory(case):
                return LargeExampleChecker(*given)
        if settings.reference is None or settings.order > 1:
            self._reporter.give_up(
                "every shape that it declares is too large for finite differences on the host",
                "Give one of its sizes as a Dim, or pass reference= and leave order= at 1",
            )
        self._log.left_out.append("only the timed shape was checked: no other fits on the host")
        return TimedShapeChecker(*given)

    @property
    def _measures(self) -> DeviceMeasures:
        adapter = require(self.case.adapter, SupportsLargeTensors)
        return DeviceMeasures(adapter, self.case.cell.device)

    @property
    def _has_examples(self) -> bool:
        return not self._examples.probe.on_device

    def _plan(self) -> list[Example]:
        """Where even a small example is dear, each regime and layout gets the least sizes."""
        if not self._has_examples:
            return []
        arguments = self.case.arguments
        plan = super()._plan()
        small = examples.small_sizes(arguments.dims)
        if examples.element_count(arguments, small) < thresholds.HOST_EXAMPLE:
            return plan
        shapes = [example for example in plan if example.only_tries_a_shape]
        least = examples.least_sizes(arguments)
        others = {
            repr((example.regime, example.layouts)): replace(example, sizes=least)
            for example in plan
            if not example.only_tries_a_shape
        }
        if self.case.timed.on_device and not isinstance(self._examples, BlockChecker):
            # The first example measures the power, which takes the host.
            tried = least, self.case.timed.sizes
            on_device = [replace(one, on_device=True) for one in shapes if one.sizes not in tried]
            shapes = [replace(plan[0], sizes=least), *on_device]
        return [*shapes, *others.values()]

    def _check_timed_values(self, measure_power: bool) -> ExampleSummary:
        """If the oracle does not fit at the timed sizes, it gets the largest that do."""
        checker = self._examples
        if isinstance(checker, BlockChecker):
            checker.calibrate()
            self._first_results = self._own_results()
        with suppress(TooLarge):
            return self._recognise_or_check(measure_power)
        self._timed_shape_fits = False
        return self._check_largest_that_fits(measure_power)

    def _recognise_or_check(self, measure_power: bool) -> ExampleSummary:
        """Answers that an earlier process has compared need no oracle."""
        digests = self._settings.digests
        if not (digests.are_kept and self.case.timed.on_device):
            return super()._check_timed_values(measure_power)
        digest = FirstAnswers(self.case, self.first, self._measures).digest()
        if digest in digests.earlier:
            return FirstAnswers(self.case, self.first, self._measures).as_recognised()
        summary = super()._check_timed_values(measure_power)
        digests.add(digest)
        return summary

    def _own_results(self) -> dict[str, Tensor]:
        """The tensors of the last first call, which have to survive the calls that follow.

        A module's may be views of its state, which the check itself goes on to change.
        """
        if not has_room_for_copies(self.case):
            return {}
        if self._guards is None or self.case.initial or self.first.written:
            return {}
        outcome = self.first.outcomes[self.first.phases[-1]]
        results = {name: outcome.outputs[name] for name in outcome.infos}
        return results | {gradient_name(name): g for name, g in outcome.gradients.items()}

    def _check_largest_that_fits(self, measure_power: bool) -> ExampleSummary:
        checker = self._examples
        self.first.outcomes.clear()
        self.case.release_timed_values()
        arguments = self.case.arguments
        sizes = self.case.timed.sizes
        while True:
            if sizes == examples.halved(arguments, sizes):
                self._reporter.give_up(
                    "the reference fits in memory at no declared size, and cannot run in slices",
                    "Give one of the sizes as a Dim",
                )
            sizes = examples.halved(arguments, sizes)
            with suppress(TooLarge):
                example = Example(sizes, checker.seed, on_device=True)
                summary = checker.check(example, measure_power=measure_power)
                summary.left_out.append(
                    "the reference does not fit in memory at the timed shape, "
                    f"so it was compared at {describe_sizes(sizes)}"
                )
                return summary

    def _check_plan(self, plan: list[Example]) -> None:
        checker = self._examples
        if not isinstance(checker, BlockChecker):
            super()._check_plan(plan)
            return
        if not has_room_for_copies(self.case):
            self.case.release_timed_values()
            if self._guards:
                self.case.kernel = replace(self.case.kernel, guards=None)
                self._log.left_out.append("its memory was not guarded: the copies would not fit")
        shared = SharedCalls(checker, self._log)
        checksum = self._measures.checksum
        before = {name: checksum(tensor) for name, tensor in self._first_results.items()}
        left = shared.check(plan)
        for name in before:
            if before[name] != checksum(self._first_results.pop(name)):
                self._reporter.fail(overwritten_by_the_next_call(name), self.case.timed)
        for example in left:
            if not (example.only_tries_a_shape and example.sizes == self.case.timed.sizes):
                self._check_drawn(example)
        self._had_two_live_calls = shared.had_two_live_calls
        if self.first.has_backward:
            self._measure_power_on_a_block(checker)

    def _check_drawn(self, example: Example, measure_power: bool = False, order: int = 1) -> None:
        try:
            with within_memory(self.case):
                super()._check_drawn(example, measure_power, order)
        except MemoryError:
            sizes = describe_sizes(example.sizes)
            self._log.left_out.append(f"some examples at {sizes} did not fit in memory")

    def _shrink_and_fail(self, fault: Fault, example: Example, order: int = 1) -> NoReturn:
        self.first.outcomes.clear()
        self.case.release_timed_values()
        super()._shrink_and_fail(fault, example, order)

    def _measure_power_on_a_block(self, checker: BlockChecker) -> None:
        probe = checker.probe
        _, timed = self._log.passed[0]
        with suppress(Discard):
            request = self.first.request(probe, "backward")
            expected = checker.expectation(checker.values(probe), request, "backward")
            timed.power = timed.power or confirm_gradients(expected, measure_power=True)

    def _check_reused_buffers(self) -> None:
        """Where that would take a full-size call, the check after timing does the same."""
        if self._has_examples and not isinstance(self._examples, BlockChecker):
            super()._check_reused_buffers()

    def _check_two_live_calls(self) -> None:
        if self._has_examples and not self._had_two_live_calls:
            super()._check_two_live_calls()

    def _check_evaluation_mode(self, plan: list[Example]) -> None:
        if self._has_examples:
            super()._check_evaluation_mode(plan)

    def _check_largest_sizes(self) -> None:
        on_device = can_stay_on_device(self.case)
        progress = self._settings.progress
        LargestSizes(
            self._examples, on_device, self._log, self._reporter, self._shrink_and_fail, progress
        ).check()

    def _check_untimed_passes(self) -> None:
        super()._check_untimed_passes()
        self.case.release_timed_values()

    def stage_for_timing(self, phase: str) -> StagedTensors:
        self.case.release_timed_values()
        oracle = self._examples.oracles[phase]
        is_own_truth = bool(oracle.differenced) or not oracle.has_reference
        if self.case.timed.on_device and self._has_examples and is_own_truth:
            # The large check may ask the kernel for the truth after timing. This one asks it now.
            self._small_second_check = self._in_small_buffers(phase)
        return super().stage_for_timing(phase)

    def check_again(self) -> None:
        if self._small_second_check:
            self._small_second_check.require(self._timed_tensors, "after timing")
        super().check_again()

    def _in_small_buffers(self, phase: str) -> ReusedBuffers:
        sizes = self._examples.probe.sizes
        return _InSmallBuffers(self._examples, phase, sizes, self._log, self._reporter)

    def _reused_buffers(self, phase: str, example: Example) -> ReusedBuffers:
        if not example.on_device:
            return super()._reused_buffers(phase, example)
        if not self._timed_shape_fits:
            return self._in_small_buffers(phase)
        return LargeReusedBuffers(self._examples, phase, self._log, self._reporter)


class _InSmallBuffers(ReusedBuffers):
    """Leaves the large buffers that it is given alone, and uses small ones of its own."""

    def require(self, staged: StagedTensors, when: str = "") -> None:
        probe = self._checker.probe
        kernel = self._case.kernel
        with kernel.context(probe):
            super().require(kernel.stage(self._checker.values(probe), probe), when)
