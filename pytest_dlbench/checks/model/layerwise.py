"""Every layer at the timed precision, on the activations and gradients that it really receives.

One pass at that precision records each tensor that enters or leaves a part, and its gradient. A
pass in float64 then compares what it computes at each such point with the record, and goes on from
the record. So no error travels further than the next point, and the code between a block's layers
is checked as the layers are.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pytest_dlbench.adapter import Array, Part, Tensor
from pytest_dlbench.checks import tolerance, values
from pytest_dlbench.checks.faults import Discard, Fault, beyond
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Passes, name_of
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import is_buffer
from pytest_dlbench.checks.tolerance import Errors

# A nudge of an eighth of the floor, times this margin, allows about one floor for each unit of the
# layer's condition number.
_NUDGE, _MARGIN = 1 / 8, 12
_NUDGED_PASSES = 3
_SURELY = 8
_DIVERGED = "it takes another path in float64 than at the timed precision"


@dataclass(frozen=True)
class _Place:
    """A tensor that is compared: `what` it is to `part`, whose code computed it."""

    key: int | str
    backward: bool
    part: Part | None
    what: str


@dataclass
class _Suspect:
    got: Array
    truth: Array
    scale: float
    floor: float
    errors: Errors
    noise: Errors

    @property
    def allowed(self) -> Errors:
        return tolerance.allowance(self.floor, self.noise)

    @property
    def excess(self) -> float:
        error, allowed = self.errors.over(self.allowed)
        return error / allowed


class LayerwiseCheck:
    """Attributes:
    outcome: Of the pass at the timed precision.
    power: For each gradient, the smallest relative error in its scale that would have shown.
    """

    def __init__(self, passes: Passes, given: Values, request: Request, precision: str) -> None:
        self._passes, self._values, self._request = passes, given, request
        self._adapter, self._precision = passes.case.adapter, precision
        self._record: dict[tuple[int | str, bool], Array] = {}
        self._suspects: dict[_Place, _Suspect] = {}
        self._largest = 1
        self.power: dict[_Place, float] = {}
        self.error = 0.0
        taps = BoundaryHook(passes.case, self._keeper(False), self._keeper(True))
        self.outcome = passes.run(passes.as_timed, given, request, taps)
        self._record |= {(p.key, p.backward): a for p, a in self._ends(self.outcome).items()}

    def faults(self, record: bool) -> list[Fault]:
        """The worst first. Raises `Discard` if the two passes cannot be compared.

        With `record`, the truth is computed as in training, to expose a wrong no-grad path.
        """
        request = replace(self._request, record=record)
        self._follow(request, None, self._compare)
        for attempt in range(_NUDGED_PASSES):
            if any(suspect.excess > 1 for suspect in self._suspects.values()):
                # With other random numbers, a dropout's mask counts as noise. Two precisions
                # need not draw the same one, and `slopes` has checked its gradient.
                example = replace(self._request.example, seed=self._request.example.seed + attempt)
                rng = values.generator(example.seed, "nudges")
                self._follow(replace(request, example=example), rng, self._admit)
        for place, suspect in self._suspects.items():
            self._note_power(place, suspect)
        wrong = [pair for pair in self._suspects.items() if pair[1].excess > 1]
        wrong.sort(key=lambda pair: -pair[1].excess)
        return [self._fault(*pair) for pair in wrong]

    def _keeper(self, backward: bool) -> Callable[[Boundary, Tensor], Tensor]:
        last = np.empty(0)

        def keep(point: Boundary, tensor: Tensor) -> Tensor:
            nonlocal last
            array = self._adapter.to_numpy(tensor)
            # What leaves one layer mostly enters the next as it is.
            last = last if np.array_equal(array, last) else array
            self._record[point.index, backward] = last
            self._largest = max(self._largest, array.size)
            return tensor if backward else self._adapter.copy(tensor)

        return keep

    def _follow(
        self,
        request: Request,
        rng: np.random.Generator | None,
        see: Callable[[_Place, Array], None],
    ) -> None:
        """The pass in float64. With `rng`, it goes on from slightly other values than recorded."""

        def follower(backward: bool) -> Callable[[Boundary, Tensor], Tensor]:
            def follow(point: Boundary, tensor: Tensor) -> Tensor:
                truth = self._adapter.to_numpy(tensor)
                recorded = self._record.get((point.index, backward))
                if recorded is None and backward and not truth.any():
                    return tensor
                if recorded is None or recorded.shape != truth.shape:
                    raise Discard(_DIVERGED)
                see(_place(point, backward), truth)
                onward = self._nudged(recorded, rng) if rng else recorded
                return self._adapter.refill(self._adapter.copy(tensor), onward)

            return follow

        taps = BoundaryHook(self._passes.case, follower(False), follower(True))
        outcome = self._passes.run(self._passes.in_fp64, self._values, request, taps)
        for place, truth in self._ends(outcome).items():
            see(place, truth)

    def _nudged(self, array: Array, rng: np.random.Generator) -> Array:
        """Zeros move a little too, since a tie between them may be broken either way."""
        typical = tolerance.rms(np.nan_to_num(array, posinf=0, neginf=0))
        size = FORMATS[self._precision].floor * _NUDGE
        return np.asarray(
            array + (np.abs(array) + typical / 64) * rng.uniform(-size, size, array.shape)
        )

    def _ends(self, outcome: Outcome) -> dict[_Place, Array]:
        owner = self._passes.owner
        ends = {_Place(name, False, None, name): a for name, a in outcome.outputs.items()}
        for name, array in outcome.gradients.items():
            ends[_Place(name, True, owner(name), f"the gradient of {name}")] = array
        for name, before in self._values.items():
            if is_buffer(name) and self._request.training:
                after = outcome.changed.get(name, before)
                ends[_Place(name, False, owner(name), f"{name} afterwards")] = after
        return {place: array for place, array in ends.items() if array.dtype.kind == "f"}

    def _compare(self, place: _Place, truth: Array) -> None:
        got = self._record.get((place.key, place.backward))
        if got is None or got.shape != truth.shape:
            raise Discard(_DIVERGED)
        if np.array_equal(got, truth):  # Handed on unchanged, or a mask of infinities.
            return
        masked = np.isinf(truth) & (got == truth)
        if masked.any():
            got, truth = np.where(masked, 0, got), np.where(masked, 0, truth)
        number = FORMATS[self._precision]
        scale = max(tolerance.rms(truth), 2 * number.smallest / number.floor)
        if not math.isfinite(scale) or (
            not np.isfinite(got).all() and np.abs(truth).max() > number.largest / 2
        ):
            raise Discard(f"in {name_of(place.part)}, {place.what} overflows {self._precision}")
        floor = tolerance.floor(self._precision, self._largest / truth.size)
        floor = max(floor, self._passes.case.tolerance)
        suspect = _Suspect(got, truth, scale, floor, _errors(got, truth, scale), Errors())
        if not math.isfinite(suspect.errors.l2):
            raise self._fault(place, suspect)  # It would spread to every later layer.
        if suspect.excess > 1:
            self._suspects[place] = suspect
        else:
            self.error = max(self.error, suspect.errors.l2)
            self._note_power(place, suspect)

    def _admit(self, place: _Place, nudged: Array) -> None:
        if suspect := self._suspects.get(place):
            finite = np.where(np.isfinite(nudged), nudged, suspect.truth)
            shift = _errors(finite, suspect.truth, suspect.scale)
            suspect.noise = suspect.noise.at_least(shift, _MARGIN)

    def _note_power(self, place: _Place, suspect: _Suspect) -> None:
        if place.backward:
            ratio = suspect.scale / (tolerance.rms(suspect.truth) or 1e-100)
            self.power[place] = min(suspect.allowed.l2 * ratio, suspect.allowed.bias * ratio**2)

    def _fault(self, place: _Place, suspect: _Suspect) -> Fault:
        errors, allowed = suspect.errors, suspect.allowed
        error, limit = (errors.l2, allowed.l2) if errors.l2 > allowed.l2 else errors.over(allowed)
        where = " in its worst element" if error == errors.worst != errors.l2 else ""
        size = beyond(error, limit, where) if math.isfinite(error) else "not finite"
        direction = "backward" if place.backward else "forward"
        return Fault(
            f"the {direction} pass of {name_of(place.part)} is wrong",
            f"{place.what} is {size}",
            tensor=f"{place.what} in {name_of(place.part)}",
            evidence=lambda: (suspect.got, suspect.truth),
            doubtful=errors.l2 < _SURELY * allowed.l2,
        )


def _place(point: Boundary, backward: bool) -> _Place:
    if backward:
        theirs = f"the gradient that it gives to {point.part.name}"
        what = "the gradient of its input" if point.entering else theirs
        return _Place(point.index, True, point.after, what)
    what = f"what it passes to {point.part.name}" if point.entering else "its output"
    return _Place(point.index, False, point.before, what)


def _errors(got: Array, truth: Array, scale: float) -> Errors:
    return tolerance.measure(got, truth, scale, np.count_nonzero(truth) / truth.size or 1.0)
