"""The gradient of a model that has narrow parts, against finite differences.

A narrow part rounds, so it would drown the tiny steps that check the whole model. There it gives
way to a linear stand-in with the gradient that the part claims. That claim is then checked as a
kernel's is: in the part's own dtype, on the activations and gradients that it really receives.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.gradients import ModelGradientCheck
from pytest_dlbench.checks.model.narrow import Crossing, Narrowing
from pytest_dlbench.checks.model.narrow_differences import PartsCheck
from pytest_dlbench.checks.model.narrow_record import (
    CrossingRecord,
    movable,
    name_of_source,
    replacing,
)
from pytest_dlbench.checks.model.passes import Passes, name_of
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.stopped_gradients import HeldValues
from pytest_dlbench.checks.tolerance import dot_in_fp64


class _WithStandIns(Passes):
    """Passes in which some parts are linear, with the gradient that they had in one record.

    What such a part passes on is a source in its own right, and its weights are none. What the
    change in its inputs would add to the loss, it adds to its result, along that result's gradient.

    Args:
        dropped: Elements that those parts pass on with no gradient, though they depend on the
            sources. They are sources too, with a gradient of zero, so the loss must not need them.

    Attributes:
        sources: The values of those new sources.
        moved: The inputs of those parts that were seen to depend on the sources.
    """

    def __init__(
        self,
        passes: Passes,
        dtypes: Mapping[Part, str],
        record: CrossingRecord,
        dropped: Mapping[Crossing, Array],
    ) -> None:
        super().__init__(passes.case)
        self._dtypes = dtypes
        self._record = record
        self._dropped = dropped
        self._passed_on = {
            name_of_source(c): c for c in [*record.gradients, *dropped] if not c.inward
        }
        self.sources = {name: record.values[c] for name, c in self._passed_on.items()}
        self.moved: set[Crossing] = set()

    def owner(self, source: str) -> Part | None:
        return self._passed_on[source].part if source in self._passed_on else super().owner(source)

    def run(
        self, model: Implementation, values: Values, request: Request, hook: PartHook | None = None
    ) -> Outcome:
        if not request.sources:
            tap = replacing(self, partial(self._stand_in, values, defaultdict(float)))
            return self.run_narrowed(
                model, values, request, Narrowing(self.case, self._dtypes, hook, tap)
            )
        record = CrossingRecord.of(self, self._dtypes, values, request, hook)
        theirs = {name for names in record.weights.values() for name in names}
        gradients = {name: g for name, g in record.outcome.gradients.items() if name not in theirs}
        for name, crossing in self._passed_on.items():
            gradients[name] = record.gradients.get(crossing, 0.0) * self._may_move(crossing)
        return replace(record.outcome, gradients=gradients)

    def _may_move(self, crossing: Crossing) -> Array:
        return np.asarray(
            movable(self._record.values[crossing]) & self._dropped.get(crossing, True)
        )

    def _stand_in(
        self, values: Values, owed: dict[Part, float], crossing: Crossing, array: Array
    ) -> Array:
        recorded = self._record.value_at(crossing, array)
        if crossing.inward and not np.array_equal(array, recorded):
            self.moved.add(crossing)
            owed[crossing.part] += self._record.rise(crossing, array)
        if name_of_source(crossing) not in self._passed_on:
            return recorded
        may_move = self._may_move(crossing)
        onward = np.where(may_move, values[name_of_source(crossing)], recorded)
        gradient = self._record.gradients.get(crossing, 0.0) * may_move
        if crossing.is_result and gradient.any():
            onward += gradient * (owed.pop(crossing.part, 0.0) / dot_in_fp64(gradient, gradient))
        return onward


class SplitGradientCheck:
    """As `ModelGradientCheck`, with the narrow parts checked on their own.

    Args:
        trusted: Parts whose gradients a reference vouches for, and need not be the derivative.
    """

    def __init__(
        self, passes: Passes, given: Values, request: Request, trusted: Collection[Part] = ()
    ) -> None:
        self._passes = passes
        self._values = given
        self._request = request
        narrow = passes.case.narrow_parts
        self._checked = [part for part in narrow if part not in trusted]
        self._dtypes = dict.fromkeys(trusted, "fp64") | narrow
        self._make_record(request)
        self.outputs = self._record.outcome.outputs
        self.changed = set(self._record.outcome.changed)

    def verify(self) -> dict[str, float]:
        """Return, by source, the smallest error that would have shown, or raise `Fault`."""
        powers, moved = self._verify_the_rest({})
        parts = PartsCheck(self._passes, self._dtypes, self._values, self._record, self._held)
        cleared: dict[Crossing, Array] = {}
        # A tensor that is cut off may feed another part, which may cut off one more.
        while (dropped := parts.dropped(self._checked, moved)).keys() - cleared.keys():
            cleared |= dropped
            moved |= self._verify_unneeded(cleared)
        if self._checked:
            powers |= self._parts_check().verify(self._checked, moved)
        return powers

    def _verify_the_rest(
        self, dropped: Mapping[Crossing, Array]
    ) -> tuple[dict[str, float], set[Crossing]]:
        """In float64. Returns the powers, and the narrow parts' inputs that moved."""
        linear = _WithStandIns(self._passes, self._dtypes, self._record, dropped)
        given = {**self._values, **linear.sources}
        return ModelGradientCheck(linear, given, self._request, self._held).verify(), linear.moved

    def _verify_unneeded(self, dropped: Mapping[Crossing, Array]) -> set[Crossing]:
        """Raise `Fault` if the loss follows these. Returns the narrow parts' inputs that moved."""
        with suppress(Fault):
            return self._verify_the_rest(dropped)[1]
        moved: set[Crossing] = set()
        for part in dict.fromkeys(crossing.part for crossing in dropped):
            own = {c: elements for c, elements in dropped.items() if c.part is part}
            try:
                moved |= self._verify_the_rest(own)[1]
            except Fault:
                raise Fault(
                    f"the backward pass through {name_of(part)} is wrong",
                    "the outputs depend on a tensor that it passes on, and no gradient comes "
                    "back through that tensor",
                    tensor=name_of(part),
                    advice="Look for a detach or no_grad there, or where that tensor is used. "
                    "If it is meant, pass a model that does the same as reference=.",
                ) from None
        return moved

    def _make_record(self, request: Request) -> None:
        self._held = HeldValues(self._passes.case.adapter)
        with self._held.recording():
            self._record = CrossingRecord.of(self._passes, self._dtypes, self._values, request)

    def _parts_check(self) -> PartsCheck:
        """A part that fills a cache would need passes of its own, so the cache gets no gradient."""
        request, outcome = self._request, self._record.outcome
        tracked = outcome.tracked - request.constant
        if tracked & outcome.in_objects and tracked - outcome.in_objects:
            request = replace(request, constant=request.constant | outcome.in_objects)
            self._make_record(request)
        return PartsCheck(self._passes, self._dtypes, self._values, self._record, self._held)


def gradient_check(
    passes: Passes, given: Values, request: Request, trusted: Collection[Part] = ()
) -> ModelGradientCheck | SplitGradientCheck:
    """The check that suits the model. Its first backward pass may yet find narrow parts."""
    if not (passes.case.narrow_parts or trusted):
        whole = ModelGradientCheck(passes, given, request)
        if not passes.case.narrow_parts:
            return whole
    try:
        return SplitGradientCheck(passes, given, request, trusted)
    except Fault:
        passes.run(passes.in_fp64, given, request)  # This finds the others, or raises again.
    return SplitGradientCheck(passes, given, request, trusted)
