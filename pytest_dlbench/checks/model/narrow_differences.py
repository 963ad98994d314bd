"""Finite differences of each narrow part's own code, in its own dtype."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, Part
from pytest_dlbench.checks import finite_differences, tolerance
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.finite_differences import MOST_REWEIGHTING
from pytest_dlbench.checks.model.gradients import MovedValues, slope_floor
from pytest_dlbench.checks.model.narrow import Crossing, Narrowing
from pytest_dlbench.checks.model.narrow_record import (
    CrossingRecord,
    Source,
    movable,
    name_of_source,
    replacing,
)
from pytest_dlbench.checks.model.narrow_verdicts import (
    DIRECTIONS_FOR_A_FAULT,
    RANGE_MARGIN,
    STEPS_IN_A_ROW,
    PartDirection,
    RandomVerdict,
    SlopeVerdict,
)
from pytest_dlbench.checks.model.passes import Passes, name_of
from pytest_dlbench.checks.power import POOR_POWER
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Values
from pytest_dlbench.checks.stopped_gradients import HeldValues
from pytest_dlbench.checks.tolerance import dot_in_fp64

# Steps are relative to each tensor's size. At this one, fp32's rounding (epsilon over the step) is
# about 1e-4 of the slope and curvature (the step's square) less, so a smooth part needs no other.
_QUICK_STEP = 2.0**-9
# A large step crosses kinks and changes a router's choice, and a small one drowns in rounding.
_STEPS = {
    "fp32": [2.0**-k for k in range(5, 18, 2)],
    "fp16": [2.0**-k for k in range(3, 10)],
    "bf16": [2.0**-k for k in range(1, 8)],
}
# One rounding has a standard deviation of 0.2 epsilons, which is 0.14 over the step in a central
# difference. The slope that is read is nearer to that of twice the step, so this is three of those.
_ROUNDING_EPSILONS = 0.2
# A direction along a gradient cannot see what that leaves out. The residuals along random ones
# have the error's L2 norm as their root mean square. Of this many, that is over half of it nine
# times in ten, which the margin allows for. A fault has to show again along twice as many.
_RANDOM_DIRECTIONS = 4
_RANDOM_MARGIN = 2
# Elements under this share of a gradient's root mean square are also moved on their own. It is
# four times bf16's floor, so that an element which should be zero but for rounding is among them.
_SMALL_ELEMENT = 2.0**-4
# Steps that move most elements by a few of their last digits or more. The second is for a part
# that takes another path after the first.
_STEPS_THAT_MOVE = {
    "fp32": (2.0**-13, 2.0**-17),
    "fp16": (2.0**-7, 2.0**-9),
    "bf16": (2.0**-4, 2.0**-6),
}
# If a random direction cannot show an error this small, an aligned one is tried too.
_GOOD_POWER = 0.01

_Sources = Mapping[Part, Sequence[Source]]


class PartsCheck:
    """Holds each narrow part's gradients against finite differences of its own code."""

    def __init__(
        self,
        passes: Passes,
        dtypes: Mapping[Part, str],
        given: Values,
        record: CrossingRecord,
        held: HeldValues,
    ) -> None:
        self._passes = passes
        self._held = held
        self._powers: dict[Source, float] = {}
        self._dtypes = dtypes
        self._values = given
        self._request = record.request
        self._rng = finite_differences.direction_generator(record.request.example.seed)
        self._record = record

    def verify(self, parts: Collection[Part], moved: Collection[Crossing]) -> dict[str, float]:
        """Return, by source, the smallest error that would have shown, or raise `Fault`."""
        reached = self._record.reached
        for dtype, alike in self._by_dtype([p for p in parts if p in reached], moved).items():
            if dtype == "fp32":
                self._verify_in_fp32(alike)
            else:
                self._verify_in_half_precision(alike)
        return {name_of_source(source): power for source, power in self._powers.items()}

    def dropped(
        self, parts: Collection[Part], moved: Collection[Crossing]
    ) -> dict[Crossing, Array]:
        """Which elements follow a part's sources, in what it passes on with no gradient."""
        suspects = {crossing.part for crossing in self._record.cut_off}
        found: dict[Crossing, Array] = {}
        for dtype, alike in self._by_dtype([p for p in parts if p in suspects], moved).items():
            steps = {source: self._noise(source) for own in alike.values() for source in own}
            for step in _STEPS_THAT_MOVE[dtype]:
                above, below = finite_differences.either_side(partial(self._changes, steps), step)
                for crossing in above:
                    if crossing in below and _is_smooth(above[crossing], below[crossing]):
                        found[crossing] = above[crossing] * below[crossing] < 0
                if self._record.cut_off <= above.keys() & below.keys():
                    break
        return found

    def _changes(self, steps: Mapping[Source, Array], step: float) -> dict[Crossing, Array]:
        """Of each tensor that is cut off, as far as the pass goes the recorded way."""
        cut_off = self._record.cut_off
        changes = {}

        def move(crossing: Crossing, array: Array) -> Array:
            recorded = self._record.value_at(crossing, array)
            if crossing in cut_off:
                changes[crossing] = tolerance.finite_part(array - recorded)
            return recorded + step * steps[crossing] if crossing in steps else recorded

        with suppress(Discard):
            self._outputs(steps, step, move)
        return changes

    def _by_dtype(
        self, parts: Collection[Part], moved: Collection[Crossing]
    ) -> dict[str, dict[Part, list[Source]]]:
        grouped: dict[str, dict[Part, list[Source]]] = defaultdict(dict)
        for part, own in self._record.sources_of(parts, moved).items():
            grouped[self._dtypes[part]][part] = own
        return grouped

    def _verify_in_fp32(self, sources: _Sources) -> None:
        """Two passes settle every smooth part at once, as each goes on from the record."""
        directions = {part: self._direction(own, aligned=False) for part, own in sources.items()}
        slopes = self._slopes(directions.values(), _QUICK_STEP, together=True)
        unsettled = {}
        for part, one in directions.items():
            verdict = SlopeVerdict(one, slopes[part] - one.predicted, self._least_allowed(one))
            if verdict.agrees:
                self._note_powers(verdict)
            else:
                unsettled[part] = sources[part]
        self._verify_along(unsettled, aligned=False)
        blunt = {part: own for part, own in unsettled.items() if self._is_blunt(own)}
        self._verify_along(blunt, aligned=True)

    def _verify_in_half_precision(self, sources: _Sources) -> None:
        """A part's sources move one at a time, so that each has the largest step that it can."""
        case = self._passes.case
        for index in range(max(map(len, sources.values()))):
            one_each = {part: own[index] for part, own in sources.items() if index < len(own)}
            in_l2 = self._verify_at_random(one_each, small_only=False)
            self._verify_at_random(one_each, small_only=True)
            self._verify_along({part: [one] for part, one in one_each.items()}, aligned=True)
            for source in in_l2.keys() & self._powers.keys():
                if self._powers[source] < POOR_POWER:  # The others are reported as too faint.
                    unseen = in_l2[source] * _RANDOM_MARGIN
                    case.unseen_in_narrow_parts = max(case.unseen_in_narrow_parts, unseen)

    def _verify_at_random(
        self, sources: Mapping[Part, Source], small_only: bool
    ) -> dict[Source, float]:
        """Return the L2 errors that may have gone unseen, or raise `Fault`."""
        powers = {}
        together = self._random_verdicts(sources, small_only, _RANDOM_DIRECTIONS, together=True)
        for part, verdict in together.items():
            if not (verdict.agrees and math.isfinite(verdict.allowed)):
                alone = {part: sources[part]}
                count = 2 * _RANDOM_DIRECTIONS
                verdict = self._random_verdicts(alone, small_only, count, together=False)[part]
            if not verdict.agrees:
                where = " where it is zero or small" if small_only else ""
                raise self._fault(part, verdict.error, where)
            if verdict.usual:
                powers[sources[part]] = (verdict.allowed + verdict.residual) / verdict.usual
        return powers

    def _random_verdicts(
        self, sources: Mapping[Part, Source], small_only: bool, count: int, together: bool
    ) -> dict[Part, RandomVerdict]:
        """For parts of one dtype, each at the steps that agree best over `count` directions."""
        dtype = self._dtypes[next(iter(sources))]
        floor = max(FORMATS[dtype].floor, self._passes.case.tolerance)
        measured: dict[Part, list[list[float]]] = {part: [] for part in sources}
        predicted: dict[Part, list[float]] = {part: [] for part in sources}
        usual = {}
        for _ in range(count):
            directions = []
            for part, source in sources.items():
                one, usual[part] = self._random_direction(source, small_only)
                directions.append(one)
                predicted[part].append(one.predicted)
            by_step = [self._slopes(directions, step, together) for step in _STEPS[dtype]]
            for part in sources:
                measured[part].append([s[part] if together else sum(s.values()) for s in by_step])
        return {
            part: RandomVerdict.of(
                np.array(measured[part]),
                np.array(predicted[part]),
                floor * usual[part] + self._rounding(part) / np.array(_STEPS[dtype]),
                usual[part],
            )
            for part in sources
        }

    def _random_direction(self, source: Source, small_only: bool) -> tuple[PartDirection, float]:
        """Also the slope to expect along it, for elements of the gradient's usual size."""
        _, gradient = self._point_and_gradient(source)
        step, size = self._noise(source), tolerance.rms(gradient)
        if not math.isfinite(size):
            raise Discard(f"the gradient of {name_of_source(source)} is not finite")
        if small_only:
            step = step * (np.abs(gradient) <= _SMALL_ELEMENT * size)
        direction = PartDirection({source: step}, {source: dot_in_fp64(step, gradient)})
        return direction, size * tolerance.norm(step)

    def _noise(self, source: Source) -> Array:
        point, gradient = self._point_and_gradient(source)
        return _scaled_to(source, point, self._rng.standard_normal(gradient.shape))

    def _is_blunt(self, sources: Sequence[Source]) -> bool:
        return any(self._powers.get(source, 0.0) > _GOOD_POWER for source in sources)

    def _note_powers(self, verdict: SlopeVerdict) -> None:
        for source, power in verdict.powers.items():
            self._powers[source] = min(power, self._powers.get(source, math.inf))

    def _verify_along(self, sources: _Sources, aligned: bool) -> None:
        """All the parts together, and then alone each one that this has not cleared."""
        if not sources:
            return
        for part, verdict in self._verdicts(sources, aligned, together=True).items():
            if verdict.agrees and math.isfinite(verdict.allowed):
                self._note_powers(verdict)
            else:
                self._note_powers(self._verdict_alone(part, sources[part], aligned))

    def _verdict_alone(self, part: Part, sources: Sequence[Source], aligned: bool) -> SlopeVerdict:
        for _ in range(DIRECTIONS_FOR_A_FAULT):
            verdict = self._verdicts({part: sources}, aligned, together=False)[part]
            if verdict.agrees:
                return verdict
        measured = verdict.direction.predicted + verdict.residual
        error = abs(verdict.residual) / (abs(measured) or verdict.direction.predicted)
        raise self._fault(part, error)

    def _fault(self, part: Part, error: float, where: str = "") -> Fault:
        return Fault(
            f"the backward pass of {name_of(part)} is wrong",
            f"it refuses float64, and in {self._dtypes[part]} it is {percent(error)} off finite "
            f"differences{where}",
            tensor=name_of(part),
            advice="If it is not meant to be the derivative, pass a model that is as reference=.",
        )

    def _verdicts(
        self, sources: _Sources, aligned: bool, together: bool
    ) -> dict[Part, SlopeVerdict]:
        """For parts of one dtype, each at the steps that agree best."""
        directions = {part: self._direction(own, aligned) for part, own in sources.items()}
        best = {part: SlopeVerdict(one, 0.0, math.inf) for part, one in directions.items()}
        residuals: dict[Part, list[float]] = {part: [] for part in sources}
        dtype = self._dtypes[next(iter(sources))]
        for step in _STEPS[dtype]:
            slopes, bends = self._slopes_and_bends(directions.values(), step, together)
            for part, one in directions.items():
                slope = slopes[part] if together else sum(slopes.values())
                residuals[part].append(slope - one.predicted)
                verdict = self._verdict(part, one, residuals[part][-STEPS_IN_A_ROW:], step)
                if dtype != "fp32":
                    # No step is small enough to miss a kink, and aligned ones all meet the same.
                    bend = bends[part] if together else sum(bends.values())
                    verdict = replace(verdict, allowed=verdict.allowed + abs(bend))
                if verdict.allowed < best[part].allowed:
                    best[part] = verdict
            if all(v.allowed <= 2 * self._least_allowed(v.direction) for v in best.values()):
                break  # The noise is below what is allowed anyway.
        return best

    def _verdict(
        self, part: Part, direction: PartDirection, residuals: Sequence[float], step: float
    ) -> SlopeVerdict:
        """From the residuals at several steps in a row, of which `step` is the smallest."""
        if len(residuals) < STEPS_IN_A_ROW or not all(map(math.isfinite, residuals)):
            return SlopeVerdict(direction, 0.0, math.inf)
        noise = RANGE_MARGIN * float(np.ptp(residuals)) + self._rounding(part) / step
        allowed = self._least_allowed(direction) + noise
        return SlopeVerdict(direction, statistics.median(residuals), allowed)

    def _least_allowed(self, direction: PartDirection) -> float:
        floor = slope_floor(self._passes.case)
        return floor * min(direction.real_slopes.values(), default=0.0)

    def _rounding(self, part: Part) -> float:
        """What one rounding of each tensor that the part computes does to the loss."""
        record = self._record
        terms = [
            tolerance.norm(tolerance.finite_part(record.values[crossing]) * gradient)
            for crossing, gradient in record.gradients.items()
            if crossing.part is part and not crossing.inward
        ]
        return _ROUNDING_EPSILONS * FORMATS[self._dtypes[part]].epsilon * math.hypot(*terms)

    def _direction(self, sources: Sequence[Source], aligned: bool) -> PartDirection:
        """Each source adds as much to the slope as the others, as far as sane steps allow."""
        steps = {}
        slopes = {}
        for source in sources:
            point, gradient = self._point_and_gradient(source)
            step = finite_differences.random_step(gradient, self._rng, aligned)
            steps[source] = _scaled_to(source, point, step)
            slopes[source] = dot_in_fp64(steps[source], gradient)
            if not math.isfinite(slopes[source]):
                raise Discard(f"the gradient of {name_of_source(source)} is not finite")
        uphill = PartDirection(steps, {source: abs(slope) for source, slope in slopes.items()})
        weakest = min(uphill.real_slopes.values(), default=0.0)
        for source, slope in uphill.real_slopes.items():
            weight = math.copysign(max(weakest / slope, 1 / MOST_REWEIGHTING), slopes[source])
            steps[source] = steps[source] * weight
            slopes[source] *= weight
        return PartDirection(steps, slopes)

    def _point_and_gradient(self, source: Source) -> tuple[Array, Array]:
        if isinstance(source, str):
            gradient = self._record.outcome.gradients[source]
            if sketch := self._request.sketches.get(source):
                gradient = gradient * sketch.norm_ratio
            return self._values[source], gradient
        point = self._record.values[source]
        # Masked scores hold the lowest number, which is not to set the size of a step.
        point = np.where(np.abs(point) < FORMATS["bf16"].largest, point, 0.0)
        return point, self._record.gradients.get(source, np.zeros(point.shape))

    def _slopes(
        self, directions: Iterable[PartDirection], step: float, together: bool
    ) -> dict[Part | None, float]:
        """The slope of what each part passes on. That of the model's outputs goes by None."""
        return self._slopes_and_bends(directions, step, together)[0]

    def _slopes_and_bends(
        self, directions: Iterable[PartDirection], step: float, together: bool
    ) -> tuple[dict[Part | None, float], dict[Part | None, float]]:
        """A bend is how far the slope on one side is from the central one."""
        steps = {source: array for one in directions for source, array in one.steps.items()}
        try:
            above, below = finite_differences.either_side(
                partial(self._rises, steps, together), step
            )
        except Discard:
            unknown: dict[Part | None, float] = defaultdict(lambda: math.nan, {None: math.nan})
            return unknown, unknown
        slopes = {key: finite_differences.slope(above[key] - below[key], step) for key in above}
        bends = {key: finite_differences.slope(above[key] + below[key], step) for key in above}
        return defaultdict(float, slopes), defaultdict(float, bends)

    def _rises(
        self, steps: Mapping[Source, Array], together: bool, step: float
    ) -> dict[Part | None, float]:
        """A part may reach the outputs by no boundary, as a stored loss or a tied weight does.

        `together` keeps the parts apart, and so misses that.
        """
        request, record = self._request, self._record
        rises: dict[Part | None, float] = defaultdict(float)

        def move(crossing: Crossing, array: Array) -> Array:
            onward = record.value_at(crossing, array)
            if not crossing.inward:
                rises[crossing.part] += record.rise(crossing, array)
            elif not together:
                onward = array
            if crossing in steps:
                onward = onward + step * steps[crossing]
            return onward

        outputs = self._outputs(steps, step, move)
        for name in record.outcome.tracked - request.constant:
            before = record.outcome.outputs[name]
            if outputs[name].shape != before.shape:
                raise Discard(f"{name} has another shape after a small step")
            change = tolerance.finite_part(outputs[name] - before)
            rises[None] += dot_in_fp64(request.upstream(name, before.shape), change)
        return rises

    def _outputs(
        self, steps: Mapping[Source, Array], step: float, move: Callable[[Crossing, Array], Array]
    ) -> Values:
        """A forward pass with the weights a step away, and each crossing put through `move`."""
        passes = self._passes
        request = replace(self._request, sources=())
        of_weights = {name: array for name, array in steps.items() if isinstance(name, str)}
        moved = MovedValues(self._values, of_weights, step, request.sketches)
        narrowing = Narrowing(passes.case, self._dtypes, on_crossing=replacing(passes, move))
        with self._held.holding():
            return passes.run_narrowed(passes.in_fp64, moved, request, narrowing).outputs


def _scaled_to(source: Source, point: Array, step: Array) -> Array:
    """A step of unit size, made as large as the tensor that it moves."""
    if isinstance(source, Crossing):
        step = step * movable(point)
    size = tolerance.rms(point)
    return step * (size if 0 < size < math.inf else 1.0)


def _is_smooth(above: Array, below: Array) -> bool:
    """From a tensor's changes on either side. An element of a mask jumps on one side at most."""
    moves = (above != 0) | (below != 0)
    return bool(2 * np.count_nonzero(above * below < 0) > np.count_nonzero(moves))
