"""The gradient of a model that has narrow parts, against finite differences.

A narrow part rounds, so it would drown the tiny steps that check the whole model. There it gives
way to a linear stand-in with the gradient that the part claims. That claim is then checked as a
kernel's is: in the part's own dtype, on the activations and gradients that it really receives.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from pytest_dlbench.adapter import Array, Part, PartHook, SupportsAutograd, Tensor, require
from pytest_dlbench.checks import finite_differences, tolerance
from pytest_dlbench.checks.faults import Discard, Fault, percent
from pytest_dlbench.checks.finite_differences import MOST_REWEIGHTING
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.gradients import ModelGradientCheck, MovedValues, slope_floor
from pytest_dlbench.checks.model.narrow import Crossing, CrossingHandler, Narrowing
from pytest_dlbench.checks.model.passes import Passes, name_of
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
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
# The slope is read where this many steps in a row agree best, and may be off by this many times
# their range. Both are empirical.
_STEPS_IN_A_ROW = 3
_RANGE_MARGIN = 2
# One rounding has a standard deviation of 0.2 epsilons, which is 0.14 over the step in a central
# difference. The slope that is read is nearer to that of twice the step, so this is three of those.
_ROUNDING_EPSILONS = 0.2
# Steps can agree by chance on a wrong slope, so a fault has to show along this many directions.
_DIRECTIONS_FOR_A_FAULT = 3
# If a random direction cannot show an error this small, an aligned one is tried too.
_GOOD_POWER = 0.01
# A tensor whose slope is this small beside a part's largest has a gradient of zero, up to fp32's
# rounding. Empirical.
_ZERO_SLOPE = 1e-5

# A tensor that enters a narrow part, or the name of a weight that it reads.
_Source = Crossing | str
_Sources = Mapping[Part, Sequence[_Source]]


@dataclass
class _Record:
    """The tensors that crossed in one backward pass, and the gradients of those that had any."""

    request: Request
    values: dict[Crossing, Array] = field(default_factory=dict)
    gradients: dict[Crossing, Array] = field(default_factory=dict)
    weights: dict[Part, list[str]] = field(default_factory=dict)
    outcome: Outcome = field(default_factory=Outcome)

    @classmethod
    def of(
        cls,
        passes: Passes,
        dtypes: Mapping[Part, str],
        given: Values,
        request: Request,
        hook: PartHook | None = None,
    ) -> "_Record":
        record = cls(request)
        adapter = require(passes.case.adapter, SupportsAutograd)

        def keep(kept: dict[Crossing, Array], crossing: Crossing, tensor: Tensor) -> Tensor:
            kept[crossing] = adapter.to_numpy(tensor)
            return adapter.copy(tensor)

        def tap(crossing: Crossing, tensor: Tensor) -> Tensor:
            on_value = partial(keep, record.values, crossing)
            return adapter.tap(tensor, on_value, partial(keep, record.gradients, crossing))

        narrowing = Narrowing(passes.case, dtypes, hook, tap)
        record.outcome = passes.run_narrowed(passes.in_fp64, given, request, narrowing)
        names = {v.key: name for name, v in passes.in_fp64.variables if name in request.sources}
        for part, keys in narrowing.weights.items():
            record.weights[part] = [name for key, name in names.items() if key in keys]
        return record

    def sources_of(
        self, parts: Collection[Part], moved: Collection[Crossing]
    ) -> dict[Part, list[_Source]]:
        """What each part that a gradient reached should pass one on to.

        `moved` are inputs that depend on the model's sources, whether or not they got a gradient.
        """
        reached = {c.part for c, g in self.gradients.items() if not c.inward and g.any()}
        sources: dict[Part, list[_Source]] = {
            part: list(self.weights.get(part, ())) for part in parts if part in reached
        }
        for crossing in self._inputs(moved):
            if crossing.part in sources:
                sources[crossing.part].append(crossing)
        return {part: own for part, own in sources.items() if own}

    def _inputs(self, moved: Collection[Crossing]) -> list[Crossing]:
        inputs = [c for c, array in self.values.items() if c.inward and array.size]
        return [crossing for crossing in inputs if crossing in self.gradients or crossing in moved]

    def value_at(self, crossing: Crossing, array: Array) -> Array:
        """What crossed in the place of `array`. Raises `Discard` if this pass went another way."""
        recorded = self.values.get(crossing)
        if recorded is None or recorded.shape != array.shape:
            raise Discard(f"{name_of(crossing.part)} takes another path after a small step")
        return recorded

    def rise(self, crossing: Crossing, array: Array) -> float:
        """What the loss gains, to first order, if `array` crosses in the place of the record."""
        change = tolerance.finite_part(array - self.value_at(crossing, array))
        return dot_in_fp64(self.gradients[crossing], change) if crossing in self.gradients else 0.0


def _replacing(passes: Passes, change: Callable[[Crossing, Array], Array]) -> CrossingHandler:
    """Gives each tensor that crosses the values that `change` makes of its own."""
    adapter = require(passes.case.adapter, SupportsAutograd)

    def refilled(crossing: Crossing, tensor: Tensor) -> Tensor:
        return adapter.refill(adapter.copy(tensor), change(crossing, adapter.to_numpy(tensor)))

    def tap(crossing: Crossing, tensor: Tensor) -> Tensor:
        return adapter.tap(tensor, partial(refilled, crossing), lambda gradient: gradient)

    return tap


def _may_move(activations: Array) -> Array:
    """Zeros stay, since they may be at a kink or tied, unless there is nothing else."""
    return np.asarray((activations != 0) | (not activations.any()))


class _WithStandIns(Passes):
    """Passes in which some parts are linear, with the gradient that they had in one record.

    What such a part passes on is a source in its own right, and its weights are none. What the
    change in its inputs would add to the loss, it adds to its result, along that result's gradient.

    Attributes:
        sources: The values of those new sources.
        moved: The inputs of those parts that were seen to depend on the sources.
    """

    def __init__(self, passes: Passes, dtypes: Mapping[Part, str], record: _Record) -> None:
        super().__init__(passes.case)
        self._dtypes = dtypes
        self._record = record
        self._passed_on = {_name(c): c for c in record.gradients if not c.inward}
        self.sources = {name: record.values[c] for name, c in self._passed_on.items()}
        self.moved: set[Crossing] = set()

    def owner(self, source: str) -> Part | None:
        return self._passed_on[source].part if source in self._passed_on else super().owner(source)

    def run(
        self, model: Implementation, values: Values, request: Request, hook: PartHook | None = None
    ) -> Outcome:
        if not request.sources:
            tap = _replacing(self, partial(self._stand_in, values, defaultdict(float)))
            return self.run_narrowed(
                model, values, request, Narrowing(self.case, self._dtypes, hook, tap)
            )
        record = _Record.of(self, self._dtypes, values, request, hook)
        theirs = {name for names in record.weights.values() for name in names}
        gradients = {name: g for name, g in record.outcome.gradients.items() if name not in theirs}
        for name, crossing in self._passed_on.items():
            gradients[name] = record.gradients.get(crossing, 0.0) * self._may_move(crossing)
        return replace(record.outcome, gradients=gradients)

    def _may_move(self, crossing: Crossing) -> Array:
        return _may_move(self._record.values[crossing])

    def _stand_in(
        self, values: Values, owed: dict[Part, float], crossing: Crossing, array: Array
    ) -> Array:
        recorded = self._record.value_at(crossing, array)
        if crossing.inward and not np.array_equal(array, recorded):
            self.moved.add(crossing)
            owed[crossing.part] += self._record.rise(crossing, array)
        if _name(crossing) not in self._passed_on:
            return recorded
        may_move = self._may_move(crossing)
        onward = np.where(may_move, values[_name(crossing)], recorded)
        gradient = self._record.gradients[crossing] * may_move
        if crossing.is_result and gradient.any():
            onward += gradient * (owed.pop(crossing.part, 0.0) / dot_in_fp64(gradient, gradient))
        return onward


@dataclass(frozen=True)
class _Direction:
    """A step for each of one part's sources, and the slopes that its gradients predict."""

    steps: dict[_Source, Array]
    slopes: dict[_Source, float]

    @property
    def predicted(self) -> float:
        return sum(self.slopes.values())

    @property
    def real_slopes(self) -> dict[_Source, float]:
        zero = _ZERO_SLOPE * max(self.slopes.values())
        return {source: slope for source, slope in self.slopes.items() if slope > zero}


@dataclass(frozen=True)
class _Verdict:
    """The slope along a direction, less the predicted one, and how large that may be."""

    direction: _Direction
    residual: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return abs(self.residual) <= self.allowed

    @property
    def powers(self) -> dict[_Source, float]:
        unseen = self.allowed + abs(self.residual)
        return {source: unseen / slope for source, slope in self.direction.real_slopes.items()}


class _PartsCheck:
    """Holds each narrow part's gradients against finite differences of its own code."""

    def __init__(
        self,
        passes: Passes,
        dtypes: Mapping[Part, str],
        given: Values,
        record: _Record,
        held: HeldValues,
    ) -> None:
        self._passes = passes
        self._held = held
        self._powers: dict[_Source, float] = {}
        self._dtypes = dtypes
        self._values = given
        self._request = record.request
        self._rng = finite_differences.direction_generator(record.request.example.seed)
        self._record = record

    def verify(self, parts: Collection[Part], moved: Collection[Crossing]) -> dict[str, float]:
        """Return, by source, the smallest error that would have shown, or raise `Fault`."""
        sources = self._record.sources_of(parts, moved)
        for dtype in dict.fromkeys(self._dtypes[part] for part in sources):
            alike = {part: own for part, own in sources.items() if self._dtypes[part] == dtype}
            if dtype == "fp32":
                self._verify_in_fp32(alike)
            else:
                self._verify_in_half_precision(alike)
        return {_name(source): power for source, power in self._powers.items()}

    def _verify_in_fp32(self, sources: _Sources) -> None:
        """Two passes settle every smooth part at once, as each goes on from the record."""
        directions = {part: self._direction(own, aligned=False) for part, own in sources.items()}
        slopes = self._slopes(directions.values(), _QUICK_STEP, together=True)
        unsettled = {}
        for part, one in directions.items():
            verdict = _Verdict(one, slopes[part] - one.predicted, self._least_allowed(one))
            if verdict.agrees:
                self._note_powers(verdict)
            else:
                unsettled[part] = sources[part]
        self._verify_along(unsettled, aligned=False)
        blunt = {part: own for part, own in unsettled.items() if self._is_blunt(own)}
        self._verify_along(blunt, aligned=True)

    def _verify_in_half_precision(self, sources: _Sources) -> None:
        """A part's sources move one at a time, so that each has the largest step that it can."""
        for index in range(max(map(len, sources.values()))):
            one_each = {part: [own[index]] for part, own in sources.items() if index < len(own)}
            self._verify_along(one_each, aligned=True)

    def _is_blunt(self, sources: Sequence[_Source]) -> bool:
        return any(self._powers.get(source, 0.0) > _GOOD_POWER for source in sources)

    def _note_powers(self, verdict: _Verdict) -> None:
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

    def _verdict_alone(self, part: Part, sources: Sequence[_Source], aligned: bool) -> _Verdict:
        for _ in range(_DIRECTIONS_FOR_A_FAULT):
            verdict = self._verdicts({part: sources}, aligned, together=False)[part]
            if verdict.agrees:
                return verdict
        measured = verdict.direction.predicted + verdict.residual
        error = abs(verdict.residual) / (abs(measured) or verdict.direction.predicted)
        raise Fault(
            f"the backward pass of {name_of(part)} is wrong",
            f"it refuses float64, and in {self._dtypes[part]} it is {percent(error)} off finite "
            "differences",
            tensor=name_of(part),
            advice="If it is not meant to be the derivative, pass a model that is as reference=.",
        )

    def _verdicts(self, sources: _Sources, aligned: bool, together: bool) -> dict[Part, _Verdict]:
        """For parts of one dtype, each at the steps that agree best."""
        directions = {part: self._direction(own, aligned) for part, own in sources.items()}
        best = {part: _Verdict(one, 0.0, math.inf) for part, one in directions.items()}
        residuals: dict[Part, list[float]] = {part: [] for part in sources}
        for step in _STEPS[self._dtypes[next(iter(sources))]]:
            slopes = self._slopes(directions.values(), step, together)
            for part, one in directions.items():
                slope = slopes[part] if together else sum(slopes.values())
                residuals[part].append(slope - one.predicted)
                verdict = self._verdict(part, one, residuals[part][-_STEPS_IN_A_ROW:], step)
                if verdict.allowed < best[part].allowed:
                    best[part] = verdict
            if all(v.allowed <= 2 * self._least_allowed(v.direction) for v in best.values()):
                break  # The noise is below what is allowed anyway.
        return best

    def _verdict(
        self, part: Part, direction: _Direction, residuals: Sequence[float], step: float
    ) -> _Verdict:
        """From the residuals at several steps in a row, of which `step` is the smallest."""
        if len(residuals) < _STEPS_IN_A_ROW or not all(map(math.isfinite, residuals)):
            return _Verdict(direction, 0.0, math.inf)
        noise = _RANGE_MARGIN * float(np.ptp(residuals)) + self._rounding(part) / step
        allowed = self._least_allowed(direction) + noise
        return _Verdict(direction, statistics.median(residuals), allowed)

    def _least_allowed(self, direction: _Direction) -> float:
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

    def _direction(self, sources: Sequence[_Source], aligned: bool) -> _Direction:
        """Each source adds as much to the slope as the others, as far as sane steps allow."""
        steps = {}
        slopes = {}
        for source in sources:
            point, gradient = self._point_and_gradient(source)
            step = finite_differences.random_step(gradient, self._rng, aligned)
            if isinstance(source, Crossing):
                step = step * _may_move(point)
            size = tolerance.rms(point)
            steps[source] = step * (size if 0 < size < math.inf else 1.0)
            slopes[source] = dot_in_fp64(steps[source], gradient)
            if not math.isfinite(slopes[source]):
                raise Discard(f"the gradient of {_name(source)} is not finite")
        uphill = _Direction(steps, {source: abs(slope) for source, slope in slopes.items()})
        weakest = min(uphill.real_slopes.values(), default=0.0)
        for source, slope in uphill.real_slopes.items():
            weight = math.copysign(max(weakest / slope, 1 / MOST_REWEIGHTING), slopes[source])
            steps[source] = steps[source] * weight
            slopes[source] *= weight
        return _Direction(steps, slopes)

    def _point_and_gradient(self, source: _Source) -> tuple[Array, Array]:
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
        self, directions: Iterable[_Direction], step: float, together: bool
    ) -> dict[Part | None, float]:
        """The slope of what each part passes on. That of the model's outputs goes by None."""
        steps = {source: array for one in directions for source, array in one.steps.items()}
        try:
            above, below = finite_differences.either_side(
                partial(self._rises, steps, together), step
            )
        except Discard:
            return defaultdict(lambda: math.nan, {None: math.nan})
        slopes = {key: finite_differences.slope(above[key] - below[key], step) for key in above}
        return defaultdict(float, slopes)

    def _rises(
        self, steps: Mapping[_Source, Array], together: bool, step: float
    ) -> dict[Part | None, float]:
        """A part may reach the outputs by no boundary, as a stored loss or a tied weight does.

        `together` keeps the parts apart, and so misses that.
        """
        passes, record = self._passes, self._record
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

        request = replace(self._request, sources=())
        of_weights = {name: array for name, array in steps.items() if isinstance(name, str)}
        moved = MovedValues(self._values, of_weights, step, request.sketches)
        narrowing = Narrowing(passes.case, self._dtypes, on_crossing=_replacing(passes, move))
        with self._held.holding():
            outputs = passes.run_narrowed(passes.in_fp64, moved, request, narrowing).outputs
        for name in record.outcome.tracked - request.constant:
            before = record.outcome.outputs[name]
            if outputs[name].shape != before.shape:
                raise Discard(f"{name} has another shape after a small step")
            change = tolerance.finite_part(outputs[name] - before)
            rises[None] += dot_in_fp64(request.upstream(name, before.shape), change)
        return rises


def _name(source: _Source) -> str:
    if isinstance(source, str):
        return source
    direction = "enters" if source.inward else "leaves"
    return f"tensor {source.index} that {direction} {name_of(source.part)}"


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
        linear = _WithStandIns(self._passes, self._dtypes, self._record)
        given = {**self._values, **linear.sources}
        powers = ModelGradientCheck(linear, given, self._request, self._held).verify()
        if self._checked:
            powers |= self._parts_check().verify(self._checked, linear.moved)
        return powers

    def _make_record(self, request: Request) -> None:
        self._held = HeldValues(self._passes.case.adapter)
        with self._held.recording():
            self._record = _Record.of(self._passes, self._dtypes, self._values, request)

    def _parts_check(self) -> _PartsCheck:
        """A part that fills a cache would need passes of its own, so the cache gets no gradient."""
        request, outcome = self._request, self._record.outcome
        tracked = outcome.tracked - request.constant
        if tracked & outcome.in_objects and tracked - outcome.in_objects:
            request = replace(request, constant=request.constant | outcome.in_objects)
            self._make_record(request)
        return _PartsCheck(self._passes, self._dtypes, self._values, self._record, self._held)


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
