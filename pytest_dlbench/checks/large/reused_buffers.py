"""New values in large buffers that a kernel has used before."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from pytest_dlbench.adapter import SupportsLargeTensors, require
from pytest_dlbench.checks import thresholds
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.failure_message import FailureReporter
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import StagedTensors
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.example_log import ExampleLog
from pytest_dlbench.checks.kernel.expectation import Expectation
from pytest_dlbench.checks.kernel.reused_buffers import GIVEN_TENSOR_SCALE, ReusedBuffers
from pytest_dlbench.checks.large.example_checker import LargeExampleChecker
from pytest_dlbench.checks.large.tiles import TiledKernel, Tiling
from pytest_dlbench.checks.request import Request


class LargeReusedBuffers(ReusedBuffers):
    """A block that is repeated can clear the kernel. Otherwise every value is new."""

    def __init__(
        self, checker: LargeExampleChecker, phase: str, log: ExampleLog, reporter: FailureReporter
    ) -> None:
        case = checker.case
        self._large = checker
        self._tiled = _tiled_kernel(checker, phase)
        in_blocks = checker.through(self._tiled, checker.phases)
        super().__init__(in_blocks, phase, case.timed.sizes, log, reporter)

    def _expect(self, example: Example) -> tuple[Request, Expectation]:
        if self._tiled is None:
            raise Discard("no axis separates")
        return super()._expect(example)

    def _compare_on(self, example: Example, staged: StagedTensors) -> None:
        with suppress(Fault, Discard):
            request, expectation = self._prepared or self._expect(example)
            self._prepared = None
            assert self._tiled is not None
            compare(expectation, self._tiled.run(expectation.values, request, into=staged))
            return
        whole = replace(example, on_device=True)
        try:
            self._compare_whole(whole, staged, is_preferred=example is self._preferred)
        except Fault as fault:
            if fault.__cause__ is not None and example is self._preferred:
                raise Discard(fault.detail) from fault.__cause__
            self._large.confirm(fault, whole)

    def _compare_whole(self, example: Example, staged: StagedTensors, is_preferred: bool) -> None:
        checker = self._large
        adapter = require(self._case.adapter, SupportsLargeTensors)
        new = self._case.stage_on_device(example, checker.seed)
        if is_preferred:
            for slot in self._scaled_slots():
                new.tensors[slot.name] = new.tensors[slot.name] * GIVEN_TENSOR_SCALE
        tensors = {n: adapter.copy_into(staged.tensors[n], t) for n, t in new.tensors.items()}
        request = checker.first.timed_request(example, self._phase)
        outcome = checker.run_on_device(StagedTensors(new.values, tensors), request, self._phase)
        checker.compare_on_device(new, {self._phase: request}, {self._phase: outcome})


def _tiled_kernel(checker: LargeExampleChecker, phase: str) -> TiledKernel | None:
    case = checker.case
    shapes = case.arguments.shapes(case.timed.sizes)
    request = checker.first.request(case.timed, phase)
    tiling = Tiling.of(checker.slicing(request, phase, shapes, thresholds.HOST_EXAMPLE), shapes)
    if tiling is None or checker.probe.on_device:
        return None
    return TiledKernel(case, tiling, partial(checker.oracle_of, phase=phase), checker.seed)
