"""Checks a kernel whose every declared shape is large on small blocks, by way of `tiles`."""

from collections.abc import Mapping
from dataclasses import replace

from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, MemoryFault, WrongSlope
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.large.example_checker import LargeExampleChecker
from pytest_dlbench.checks.large.memory import fits_on_host
from pytest_dlbench.checks.large.separability import AxisFinder, cut_shapes, small_values
from pytest_dlbench.checks.large.slicing import Slicing
from pytest_dlbench.checks.large.tiles import TiledKernel, Tiling
from pytest_dlbench.checks.request import Outcome, Request


class NoBlocks(Exception):
    """The reference lacks gradients of its own, or no fixed axis separates."""


class BlockChecker(LargeExampleChecker):
    """Its examples on the host are blocks. Creating one raises `NoBlocks` if there can be none.

    The kernel is never called at a size that the test did not declare.
    """

    tiled: TiledKernel

    def check(
        self,
        example: Example,
        outcomes: Mapping[str, Outcome] | None = None,
        *,
        order: int = 1,
        measure_power: bool = False,
    ) -> ExampleSummary:
        """The repeating may cause a fault, so one counts only if the whole example has one too.

        Only a block shows the slopes at a kink, misused memory and confident logits.
        """
        try:
            return super().check(example, outcomes, measure_power=measure_power)
        except Fault as fault:
            # In fp16, their small gradient may underflow at full size and not in the block's truth.
            is_confident = example.regime == examples.CONFIDENT and self.case.cell.dtype != "fp16"
            if example.on_device or is_confident or isinstance(fault, WrongSlope | MemoryFault):
                raise
        return super().check(replace(example, on_device=True), measure_power=measure_power)

    def _find_probe(self) -> tuple[Example, Oracle]:
        phase = self.first.phases[-1]
        probe = Example(examples.least_sizes(self.case.arguments), self.seed)
        request = self.first.request(probe, phase)
        oracle = self._reference_on_cut_shapes(request, self.first.outcomes[phase])
        shapes = self.case.arguments.shapes(probe.sizes)
        finder = AxisFinder(self.case, oracle, request, only_dims=False)
        tiling = Tiling.of(finder.slicing(shapes, thresholds.HOST_EXAMPLE, only_fixed=True), shapes)
        if tiling is None:
            raise NoBlocks
        self.tiled = TiledKernel(self.case, tiling, lambda _: oracle, self.seed)
        self._use(self.tiled)
        return probe, oracle

    def _reference_on_cut_shapes(self, request: Request, outcome: Outcome) -> Oracle:
        for shapes in cut_shapes(self.case):
            if not fits_on_host(Slicing().slice_elements(shapes, [])):
                break
            values = small_values(self.case, shapes, request.example, largest_index=0)
            try:
                oracle = self._finder.reference_alone(values, request, outcome)
            except Discard:
                continue
            if oracle and self._has_all_its_gradients(oracle, values, request):
                return oracle
            break
        raise NoBlocks

    def _oracle_for(self, phase: str) -> Oracle:
        """A reference whose rows separate draws no random numbers."""
        return self._best


class TimedShapeChecker(LargeExampleChecker):
    """For a kernel that has no blocks and no example that fits on the host."""

    def _find_probe(self) -> tuple[Example, Oracle]:
        return self.case.timed, self._finder.untried()

    def _oracle_for(self, phase: str) -> Oracle:
        return self._best

    def _hold_caches_constant(self) -> None:
        """That would take the host."""
