"""One tensor that a layer computed, beside its truth, and what is said if the two differ."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pytest_dlbench.adapter import Array, Part
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.model.passes import Boundary, name_of
from pytest_dlbench.checks.tolerance import Errors

# A tensor whose rounding error is more than its whole size has cancelled.
WHOLE_SIZE = 1.0
# An L2 error within this many times the tolerance has to show again with other values. Empirical.
_DOUBTFUL_EXCESS = 8


@dataclass(frozen=True)
class TensorLocation:
    """Where in the model a compared tensor is.

    Attributes:
        key: The index of its boundary, or the name of an output, a source or a buffer.
        part: The part whose own code computed it.
        description: What it is to that part, such as "its output".
    """

    key: int | str
    backward: bool
    part: Part | None
    description: str

    @classmethod
    def at(cls, boundary: Boundary, backward: bool) -> "TensorLocation":
        if backward and boundary.entering:
            description = "the gradient of its input"
        elif backward:
            description = f"the gradient that it gives to {boundary.part.name}"
        elif boundary.entering:
            description = f"what it passes to {boundary.part.name}"
        else:
            description = "its output"
        part = boundary.used_by if backward else boundary.computed_by
        return cls(boundary.index, backward, part, description)

    def name(self) -> str:
        return f"{self.description} in {name_of(self.part)}"


@dataclass
class LayerTensor:
    """One tensor at the timed precision beside its truth, with the tolerance found so far.

    Attributes:
        masked: The elements that mask a score, if any do. They are zero in `got` and `truth`.
    """

    location: TensorLocation
    got: Array
    truth: Array
    scale: float
    floor: float
    masked: Array | None = None
    errors: Errors = field(default_factory=Errors)
    noise: Errors = field(default_factory=Errors)

    @property
    def allowed(self) -> Errors:
        return tolerance.allowance(self.floor, self.noise)

    @property
    def excess(self) -> float:
        return self.errors.excess(self.allowed)

    def errors_of(self, array: Array) -> Errors:
        if self.masked is not None:
            array = np.where(self.masked, 0, array)
        return tolerance.measure(array, self.truth, self.scale, tolerance.density(self.truth))

    def shift_to(self, other_truth: Array) -> Errors:
        """How far the truth is from one that was computed a little differently."""
        return self.errors_of(np.where(np.isfinite(other_truth), other_truth, self.truth))

    def fault(self, suspects: Sequence[str] = ()) -> Fault:
        """`suspects` names all the code that computed it, if that is more than one part's."""
        location = self.location
        direction = "backward" if location.backward else "forward"
        return Fault(
            f"the {direction} pass of {' or '.join(suspects) or name_of(location.part)} is wrong",
            f"{location.description} is {self._how_wrong()}",
            tensor=location.name(),
            evidence=lambda: (self.got, self.truth),
            doubtful=self.errors.l2 < _DOUBTFUL_EXCESS * self.allowed.l2,
        )

    def _how_wrong(self) -> str:
        if not math.isfinite(self.errors.l2):
            return "not finite"
        if WHOLE_SIZE < self.allowed.l2 < self.errors.l2:
            size, noise = self.errors.l2 * self.scale, self.allowed.l2 * self.scale
            return f"of size {size:.2g} where it should vanish, and rounding explains {noise:.2g}"
        return self.errors.describe(self.allowed)
