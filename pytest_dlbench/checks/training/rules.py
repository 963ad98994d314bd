"""Compares an optimizer's steps with its NumPy rule.

The rule starts each step from the weights that the optimizer really had, and keeps its own state in
float64. So what is compared is one update, and rounding does not pile up in the weights.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Discard, Fault, beyond, summary
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tensor_names import update_name
from pytest_dlbench.optimizers import EPSILON_AT, Adaptive, State, Update

# In fp32, Adam's correction 1 - 0.999**step alone can be off by 6e-5. This is four times that.
_LEAST_TOLERANCE = 2**-12
# An update goes through about four rounded operations: two moments, a root and a division.
_FLOORS_IN_AN_UPDATE = 4
# An update is read as the difference of two stored weights, each of which is rounded once.
_ROUNDED_WEIGHTS = 2
# To see how far rounding can move an update, each gradient is moved by this many epsilons, either
# way, this many times. Twice the most that was seen is allowed. All three are empirical.
_NUDGE_EPSILONS = 8
_NUDGES = 6
_NOISE_MARGIN = 2


def new_state(step: int = 0) -> State:
    """What a rule starts from."""
    return defaultdict(float, step=step)


def clipping_factor(gradients: Iterable[Array], clip: float | None) -> float:
    """What limits their norm to `clip`."""
    if not clip:
        return 1.0
    norm = math.sqrt(sum(tolerance.rms(gradient) ** 2 * gradient.size for gradient in gradients))
    return clip / norm if norm > clip else 1.0


@dataclass
class Trajectory:
    """One tensor's weights before and after each step, and the gradients between."""

    weights: list[Array]
    gradients: list[Array] = field(default_factory=list)


class RuleComparison:
    """Holds trajectories to a rule. Raises `Discard` if the rule itself does not work."""

    def __init__(self, rule: Update, dtype: str) -> None:
        self._rule = rule
        self._dtype = dtype
        self._format = FORMATS[dtype]
        self._floor = max(_LEAST_TOLERANCE, _FLOORS_IN_AN_UPDATE * self._format.floor)
        self.worst_error = 0.0

    def require(self, trajectories: Sequence[Trajectory]) -> None:
        """Raises the `Fault` of the earliest step that is wrong."""
        faults = self._faults(trajectories)
        if faults:
            _, fault = min(faults, key=lambda found: found[0])
            fault.advice = self._advice(trajectories)
            raise fault

    def _faults(self, trajectories: Sequence[Trajectory]) -> list[tuple[int, Fault]]:
        found = (self._first_fault(one, index) for index, one in enumerate(trajectories))
        return [step_and_fault for step_and_fault in found if step_and_fault]

    def _first_fault(self, trajectory: Trajectory, index: int) -> tuple[int, Fault] | None:
        noise: list[Array] = []
        for step, truth in enumerate(self._updates(trajectory)):
            before, after = trajectory.weights[step : step + 2]
            got = after.astype(np.float64) - before
            size = tolerance.rms(truth)
            largest = np.maximum(np.abs(before), np.abs(after))
            rounding = _ROUNDED_WEIGHTS * self._format.epsilon * largest
            allowed = self._floor * (np.abs(truth) + size) + rounding + self._format.smallest
            error = np.abs(got - truth)
            if not (error <= allowed).all():
                noise = noise or self._noise(trajectory)
                allowed = allowed + _NOISE_MARGIN * noise[step]
            if not (error <= allowed).all():
                return step, _wrong_update(index, step, got, truth, allowed)
            beyond_rounding = tolerance.rms(np.maximum(error - rounding, 0))
            self.worst_error = max(self.worst_error, beyond_rounding / (size or 1.0))
        return None

    def _updates(
        self, trajectory: Trajectory, nudges: np.random.Generator | None = None
    ) -> Iterator[Array]:
        state = new_state()
        for before, gradient in zip(trajectory.weights, trajectory.gradients, strict=False):
            state["step"] += 1
            wide = gradient.astype(np.float64)
            if nudges:
                signs = nudges.choice([-1, 1], wide.shape)
                wide *= 1 + _NUDGE_EPSILONS * self._format.epsilon * signs
            try:
                after = np.asarray(self._rule(before.astype(np.float64), wide, state), np.float64)
                if after.shape != before.shape or not np.isfinite(after).all():
                    raise ValueError("it did not return finite weights of the same shape")
            except Exception as error:
                raise Discard(f"the reference gave {summary(error)}") from error
            yield np.asarray(after - before)

    def _noise(self, trajectory: Trajectory) -> list[Array]:
        """How far rounding the gradients could move each update, as it can flip a sign."""
        truths = list(self._updates(trajectory))
        noise = [np.zeros_like(truth) for truth in truths]
        for attempt in range(_NUDGES):
            nudged = self._updates(trajectory, np.random.default_rng(attempt))
            for most, truth, other in zip(noise, truths, nudged, strict=True):
                np.maximum(most, np.abs(other - truth), out=most)
        return noise

    def _advice(self, trajectories: Sequence[Trajectory]) -> str:
        if not isinstance(self._rule, Adaptive):
            return ""
        for place in EPSILON_AT:
            other = replace(self._rule, epsilon_at=place)
            if other != self._rule and not RuleComparison(other, self._dtype)._faults(trajectories):
                return f"It adds epsilon elsewhere. If that is meant, give epsilon_at={place!r}."
        return ""


def _wrong_update(index: int, step: int, got: Array, truth: Array, allowed: Array) -> Fault:
    error = np.abs(got - truth)
    worst = np.argmax(np.nan_to_num(error / allowed, nan=np.inf))
    scale = abs(truth.flat[worst]) or tolerance.rms(truth) or 1.0
    detail = beyond(error.flat[worst] / scale, allowed.flat[worst] / scale)
    return Fault(
        f"the update of tensor {index} in step {step + 1} is wrong",
        detail if np.isfinite(got).all() else "not finite",
        tensor=update_name(f"tensor {index}"),
        evidence=lambda: (got, truth),
    )
