"""Other layouts for the inputs of code that draws random numbers.

Such code may deal out its numbers in memory order, so that another layout is another draw and the
truth does not apply. Its outputs must still have the distribution that they have in the timed one.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import is_out_of_memory
from pytest_dlbench.checks import examples, thresholds
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, Refusal
from pytest_dlbench.checks.kernel import randomness
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker, ExampleSummary
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values


@dataclass(frozen=True)
class _InTimedLayout:
    """The kernel without an example's layouts, giving only the outputs with these names."""

    kernel: Evaluator
    names: Collection[str]

    @property
    def dtype(self) -> str:
        return self.kernel.dtype

    def run(self, values: Values, request: Request) -> Outcome:
        outcome = self.kernel.run(values, _without_layouts(request))
        outputs = {name: array for name, array in outcome.outputs.items() if name in self.names}
        return replace(outcome, outputs=outputs)


def is_affordable(checker: ExampleChecker, example: Example) -> bool:
    """A distribution takes some thirty calls, all on the host."""
    elements = examples.element_count(checker.case.arguments, example.sizes)
    return checker.kernel is checker.case.kernel and elements < thresholds.HOST_EXAMPLE


def check(checker: ExampleChecker, example: Example) -> ExampleSummary:
    """Raise `Fault`, `Discard` or `Refusal` unless the example passes."""
    try:
        # A list, so that one phase's other draw does not excuse the next from its comparison.
        alike = [_compare(checker, example, phase) for phase in sorted(checker.random_phases)]
    except (Fault, Discard):
        raise
    except Exception as error:
        if is_out_of_memory(checker.case.adapter, error):
            raise
        layouts = (f"{name} {layout}" for name, layout in example.layouts.items())
        raise Refusal(", ".join(layouts)) from error
    return checker.check(example) if all(alike) else ExampleSummary()


def _compare(checker: ExampleChecker, example: Example, phase: str) -> bool:
    """Whether the layout leaves every output as it is. If not, compares the distributions."""
    kernel = checker.kernel
    values = checker.values(example)
    request = checker.first.request(example, phase)
    outcome = kernel.run(values, request)
    if outcome.fault:
        raise outcome.fault
    usual = kernel.run(values, _without_layouts(request))
    if not _differing(usual, outcome):
        return True
    # An output that ignores the seed has no spread to allow for its sums in another order.
    reseeded = replace(request, example=replace(example, seed=example.seed + 1))
    random = _differing(usual, kernel.run(values, _without_layouts(reseeded)))
    randomness.require_same_distribution(
        kernel, _InTimedLayout(kernel, random), values, request, checker.first.precision
    )
    return False


def _without_layouts(request: Request) -> Request:
    return replace(request, example=replace(request.example, layouts={}))


def _differing(one: Outcome, other: Outcome) -> set[str]:
    return {
        name
        for name, array in one.outputs.items()
        if name not in other.outputs or not np.array_equal(array, other.outputs[name])
    }
