"""Lets several examples share one call of the kernel: a block for each regime, and new layouts.

A shared call only clears examples. Those that it does not clear are then checked one by one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import examples, layouts
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.kernel.comparison import compare
from pytest_dlbench.checks.kernel.example_checker import ExampleSummary
from pytest_dlbench.checks.kernel.example_log import ExampleLog
from pytest_dlbench.checks.large.blocks import BlockChecker
from pytest_dlbench.checks.large.slicing import Slice, Slicing
from pytest_dlbench.checks.request import Outcome, Request, Values, mapped
from pytest_dlbench.checks.tensor_names import UPSTREAM

# The regimes of each call. The first sets the tolerance of the sums, and unless it is extreme, it
# also fills the tensors that all rows share.
_GROUPS = (
    (
        examples.ZEROS,
        examples.WHOLE,
        examples.TIES,
        examples.NEGATIVE,
        examples.OFFSET,
        examples.MASKED,
    ),
    (examples.LARGE_300, examples.LARGE_30, examples.LARGE_8, examples.TINY),
)
# Each layout costs a full-size call, so one is left out where a tensor takes these others. An
# ignored inner stride shows in a transposed tensor, and an ignored row stride in a padded one.
_SHOWN_BY = {
    layouts.SLICED: (layouts.TRANSPOSED, layouts.PADDED),
    layouts.EXPANDED: (layouts.CONSTANT,),
}


@dataclass
class SharedCalls:
    """Checks what it can of a plan, and logs what passes.

    Attributes:
        had_two_live_calls: Whether one that passed had another call before its backward pass.
    """

    checker: BlockChecker
    log: ExampleLog
    had_two_live_calls: bool = False
    _regimes: set[str] = field(default_factory=set)
    _layouts: set[tuple[str, str]] = field(default_factory=set)
    _frozen: set[tuple[str, ...]] = field(default_factory=set)

    def check(self, plan: Sequence[Example]) -> list[Example]:
        """Returns the examples that are left."""
        plan = [example for example in plan if self._is_worth_a_call(example, plan)]
        calls = zip_longest(self._regime_groups(plan), _layout_groups(plan))
        for number, (regimes, changed) in enumerate(calls):
            seed = plan[0].seed + len(plan) + number * len(_GROUPS[0])
            blocks = self._blocks(regimes or [examples.PLAIN], changed or {}, seed)
            if number and not regimes and self._pass_frozen_in_turn(blocks[0], plan):
                continue
            if not self._passes(blocks, two_live=number == 0) and regimes:
                self._passes([replace(block, layouts={}) for block in blocks], two_live=False)
        return [example for example in plan if not self._is_cleared(example)]

    def _blocks(self, regimes: list[str], changed: dict[str, str], seed: int) -> list[Example]:
        return [
            replace(self.checker.probe, seed=seed + at, regime=regime, layouts=changed)
            for at, regime in enumerate(regimes)
        ]

    def _pass_frozen_in_turn(self, block: Example, plan: Sequence[Example]) -> bool:
        """Backward passes that have every gradient between them stand in for a block's phases."""
        frozen = [example.frozen for example in plan if example.frozen]
        if self._frozen.issuperset(frozen):
            return False
        cleared = set(self._layouts)
        if all(self._passes([replace(block, frozen=names)], two_live=False) for names in frozen):
            self._frozen.update(frozen)
            return True
        self._layouts = cleared
        return False

    def _is_worth_a_call(self, example: Example, plan: Sequence[Example]) -> bool:
        shapes = [info.shape for info in self.checker.first.infos.values()]

        def is_tried(name: str, layout: str) -> bool:
            if not any(other.layouts == {name: layout} for other in plan):
                return False
            return name != UPSTREAM or any(layouts.applies(layout, shape) for shape in shapes)

        for name, layout in example.layouts.items():
            others = _SHOWN_BY.get(layout)
            if not is_tried(name, layout) or (
                others and all(is_tried(name, one) for one in others)
            ):
                return False
        return True

    def _regime_groups(self, plan: Sequence[Example]) -> Iterator[list[str]]:
        tiling = self.checker.tiled.tiling
        shapes = self.checker.case.arguments.shapes(self.checker.probe.sizes)
        room = max(tiling.first.length(shapes) // tiling.rows[0], 1)
        planned = {example.regime for example in plan}
        for group in _GROUPS:
            regimes = [regime for regime in group if regime in planned]
            for start in range(0, len(regimes), room):
                yield regimes[start : start + room]

    def _is_cleared(self, example: Example) -> bool:
        if example.frozen:
            return example.frozen in self._frozen
        if example.sizes != self.checker.probe.sizes:
            return False
        if example.layouts:
            return self._layouts.issuperset(example.layouts.items())
        return example.regime in self._regimes - {examples.PLAIN}

    def _passes(self, blocks: list[Example], two_live: bool) -> bool:
        checker = self.checker
        values = self._joined(blocks)
        requests = checker.requests(blocks[0])
        two_live = two_live and checker.first.has_backward
        if two_live:
            requests["backward"] = replace(requests["backward"], meanwhile={})
        try:
            outcomes = checker.tiled.run_each(values, requests)
        except Exception:
            return False  # One by one, each example says why it was refused or did not fit.
        if any(outcome.fault for outcome in outcomes.values()):
            return False
        requests = {phase: replace(request, meanwhile=None) for phase, request in requests.items()}
        try:
            passed, discards = self._compare(blocks, values, requests, outcomes)
        except Fault:
            return False
        self.log.passed += passed
        self.log.discards += discards
        self._regimes.update(block.regime for block in blocks)
        if passed:
            self._layouts.update(blocks[0].layouts.items())
            self.had_two_live_calls |= two_live
        return True

    def _joined(self, blocks: list[Example]) -> Values:
        """An expanded tensor has the first block's rows throughout."""
        axis = self.checker.tiled.tiling.first
        drawn = [self.checker.values(block) for block in blocks]
        values = dict(drawn[0])
        if blocks[0].regime in examples.SCALES:
            values = dict(self.checker.values(replace(blocks[0], regime=examples.PLAIN)))
        for slot in self.checker.case.arguments.slots:
            if slot.name in axis.arguments:
                joined = np.concatenate(
                    [one[slot.name] for one in drawn], axis.arguments[slot.name]
                )
                layout = blocks[0].layouts.get(slot.name, slot.layout)
                values[slot.name] = layouts.conform(layout, joined)
        return values

    def _compare(
        self,
        blocks: list[Example],
        values: Values,
        requests: Mapping[str, Request],
        outcomes: Mapping[str, Outcome],
    ) -> tuple[list[tuple[Example, ExampleSummary]], list[str]]:
        """Each block's own rows, and then the sums over all blocks."""
        tiling = self.checker.tiled.tiling
        slicing = Slicing([tiling.first])
        passed = []
        discards = []
        for at, block in enumerate(blocks):
            part = Slice(((at * tiling.rows[0], (at + 1) * tiling.rows[0]),))
            cut = {
                phase: slicing.cut_example(values, replace(request, example=block), part)
                for phase, request in requests.items()
            }
            own_values, _ = next(iter(cut.values()))
            own_requests = {phase: request for phase, (_, request) in cut.items()}
            try:
                errors = self._compare_some(own_values, own_requests, outcomes, slicing, part)
                passed.append((block, ExampleSummary(errors)))
            except Discard as discard:
                discards.append(str(discard))
        names = (name for p in requests for name in requests[p].tensors(outcomes[p]))
        if any(map(slicing.is_summed, names)):
            try:
                self._compare_some(values, requests, outcomes, slicing, None)
            except Discard as discard:
                discards.append(str(discard))
        return passed, discards

    def _compare_some(
        self,
        values: Values,
        requests: Mapping[str, Request],
        outcomes: Mapping[str, Outcome],
        slicing: Slicing,
        part: Slice | None,
    ) -> dict[str, float]:
        """The rows of one `part`, or with none the sums. The truth stands in for the rest."""
        errors = {}
        for phase, expected in self.checker.expectations(values, requests).items():

            def read(name: str, array: Array, truth: Values = expected.truth) -> Array:
                if slicing.is_summed(name) != (part is None):
                    return truth.get(name, array)
                return array if part is None else np.asarray(slicing.cut(name, array, part))

            errors[phase] = compare(expected, mapped(outcomes[phase], requests[phase], read))
        return errors


def _layout_groups(plan: Sequence[Example]) -> list[dict[str, str]]:
    """Each tensor takes its layouts in another order, since two alike could hide a misreading.

    Expanded ones come last, where no regime is, because they make all rows equal.
    """
    strided: dict[str, list[str]] = {}
    expanded: dict[str, list[str]] = {}
    for example in plan:
        for name, layout in example.layouts.items():
            (expanded if layouts.is_expanded(layout) else strided).setdefault(name, []).append(
                layout
            )
    count = max(len(_GROUPS), *map(len, strided.values())) if strided else 0
    groups: list[dict[str, str]] = [{} for _ in range(count)]
    for number, (name, choices) in enumerate(strided.items()):
        offset = 1 if name == UPSTREAM else number
        for at, layout in enumerate(choices):
            groups[(at + offset) % len(groups)][name] = layout
    for at in range(max(map(len, expanded.values()), default=0)):
        groups.append({name: some[at] for name, some in expanded.items() if at < len(some)})
    return groups
