"""What a check has tried so far, and the record that it comes to."""

from dataclasses import dataclass, field

from pytest_dlbench.checks import layouts
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import percent
from pytest_dlbench.checks.kernel.example_checker import ExampleChecker, ExampleSummary
from pytest_dlbench.checks.tensor_names import UPSTREAM
from pytest_dlbench.results.records import Check


@dataclass
class Ledger:
    judged: list[tuple[Example, ExampleSummary]] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    discards: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def tried(self) -> list[Example]:
        return [example for example, _ in self.judged]

    def bluntest(self) -> tuple[str | None, float]:
        """The sharpest example counts for each gradient, and the bluntest gradient for the test."""
        best: dict[str, float] = {}
        for _, finding in self.judged:
            best |= {name: min(p, best.get(name, p)) for name, p in finding.power.items()}
        return max(best.items(), key=lambda pair: pair[1]) if best else (None, 0.0)

    def record(self, judge: ExampleChecker, order: int, seconds: float) -> Check:
        first, (source, power) = judge.first, self.bluntest()
        constant = first.request(judge.probe, "backward").constant
        notes = [f"{name} has no gradient" for name in sorted(constant - first.in_objects)]
        notes += self.notes
        if judge.case.tolerance:
            notes.append(f"tolerance raised to {percent(judge.case.tolerance)}")
        if judge.random_phases:
            notes.append("draws random numbers, so inputs keep their timed layout")
        if source is None:
            why = "every gradient is zero" if first.has_backward else "only outputs were checked"
            notes.append(f"no power: {why}")
        moved = [
            f"{name} {layout}"
            for example in self.tried
            for name, layout in example.layouts.items()
            if name != UPSTREAM
            or any(layouts.applies(layout, i.shape) for i in first.infos.values())
        ]
        return Check(
            against=judge.oracles[first.phases[-1]].describe(first.has_backward),
            seed=judge.seed,
            examples=len(self.judged),
            discarded=len(self.discards),
            regimes=list(dict.fromkeys(example.regime for example in self.tried)),
            layouts=list(dict.fromkeys(moved)),
            refused=list(dict.fromkeys(self.refused)),
            gradients=list(first.sources) if first.has_backward else [],
            order=order,
            worst_error=max(finding.error for _, finding in self.judged),
            power=None if source is None else power,
            seconds=seconds,
            notes=notes,
        )
