"""What a kernel's check has tried so far, and the record that it comes to."""

import math
from dataclasses import dataclass, field

from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.arguments import Sizes
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import percent
from pytest_dlbench.checks.first_call import FirstCalls
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker, ExampleSummary
from pytest_dlbench.checks.tensor_names import UPSTREAM, gradient_name
from pytest_dlbench.results.records import Check


@dataclass
class ExampleLog:
    """The examples that passed, and why the others were refused or discarded."""

    passed: list[tuple[Example, ExampleSummary]] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    discards: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    @property
    def examples(self) -> list[Example]:
        return [example for example, _ in self.passed]

    def worst_power(self) -> tuple[str | None, float]:
        """Each gradient has the power of its best example. Returns the worst gradient, if any."""
        best: dict[str, float] = {}
        for _, summary in self.passed:
            for name, power in summary.power.items():
                best[name] = min(power, best.get(name, power))
        return max(best.items(), key=lambda pair: pair[1], default=(None, 0.0))

    def timed_size(self, source: str | None) -> float:
        """The size of this source's gradient on the timed values, if that is known."""
        _, timed = self.passed[0]
        return timed.sizes.get(("backward", gradient_name(source or "")), math.inf)

    def record(self, checker: ExampleChecker, order: int, seconds: float) -> Check:
        first = checker.first
        oracle = checker.oracles[first.phases[-1]]
        source, power = self.worst_power()
        in_examples = [text for _, summary in self.passed for text in summary.left_out]
        errors = [error for _, summary in self.passed for error in summary.errors.values()]
        reference = "the test's own code" if checker.case.is_rival else "reference"
        return Check(
            against=oracle.describe(first.has_backward, reference),
            seed=checker.seed,
            examples=len(self.passed),
            discarded=len(self.discards),
            regimes=list(dict.fromkeys(example.regime for example in self.examples)),
            layouts=self._layouts(first),
            refused=list(dict.fromkeys(self.refused)),
            gradients=list(first.sources) if first.has_backward else [],
            order=order,
            worst_error=max(errors, default=0.0),
            timed_errors=self._timed_errors(checker),
            power=None if source is None else power,
            seconds=seconds,
            notes=self._all_notes(checker, has_power=source is not None) + oracle.shared.notes,
            left_out=list(dict.fromkeys([*self.left_out, *in_examples])),
            compared=[
                text
                for example, summary in self.passed
                if example.timed_values or _is_above(example.sizes, checker.case.timed.sizes)
                for text in summary.compared
            ],
        )

    def _timed_errors(self, checker: ExampleChecker) -> dict[str, float]:
        _, timed = self.passed[0]
        errors = {}
        for phase, error in timed.errors.items():
            oracle = checker.oracles[phase]
            if oracle.has_reference or oracle.outputs.dtype != checker.case.cell.dtype:
                errors[phase] = error
        return errors

    def _layouts(self, first: FirstCalls) -> list[str]:
        """An upstream gradient's layout counts only if some output has a shape that can take it."""
        shapes = [info.shape for info in first.infos.values()]
        tried = []
        for example in self.examples:
            for name, layout in example.layouts.items():
                if name != UPSTREAM or any(layouts.applies(layout, shape) for shape in shapes):
                    tried.append(f"{name} {layout}")
        return list(dict.fromkeys(tried))

    def _all_notes(self, checker: ExampleChecker, has_power: bool) -> list[str]:
        first = checker.first
        constant = first.request(checker.probe, "backward").constant
        notes = [f"{name} has no gradient" for name in sorted(constant - first.in_objects)]
        notes += self.notes
        if checker.case.tolerance:
            notes.append(f"tolerance raised to {percent(checker.case.tolerance)}")
        if not has_power:
            why = "every gradient is zero" if first.has_backward else "only outputs were checked"
            notes.append(f"no power: {why}")
        return notes


def _is_above(sizes: Sizes, timed: Sizes) -> bool:
    return any(size > timed[name] for name, size in sizes.items())
