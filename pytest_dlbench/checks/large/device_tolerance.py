"""The tolerance around a truth that is on the device. It can accept a tensor, and never reject."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from pytest_dlbench.adapter import FLOATS, Tensor
from pytest_dlbench.checks import examples, tolerance
from pytest_dlbench.checks.device_measures import DeviceMeasures, Magnitude
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.kernel.expectation import floor_for
from pytest_dlbench.checks.large.sliced_call import Tensors
from pytest_dlbench.checks.tolerance import Errors
from pytest_dlbench.inputs import FP8_DTYPES


@dataclass(frozen=True)
class Difference:
    """How far some of one of the kernel's tensors is from the truth, and by what measure."""

    got: Tensor
    truth: Tensor
    magnitude: Magnitude
    scale: float
    errors: Errors


class DeviceTolerance:
    """Measures the slices of one call. What correct code was off by in one is allowed in all.

    `terms` has, for each tensor, how many numbers one of its elements may be a sum of.
    """

    def __init__(
        self,
        measures: DeviceMeasures,
        example: Example,
        precision: str,
        declared: Callable[[str], float],
        terms: Mapping[str, float],
    ) -> None:
        self._measures = measures
        self._example = example
        self._precision = precision
        self._floors = {
            name: floor_for(example, precision, count, declared(name))
            for name, count in terms.items()
        }
        self._noise = dict.fromkeys(terms, Errors())
        self._truth_squares = dict.fromkeys(terms, 0.0)
        self._error_squares = dict.fromkeys(terms, 0.0)
        self._counts = dict.fromkeys(terms, 0)

    @property
    def sizes(self) -> dict[str, float]:
        """The root mean square of the truth in the slices so far."""
        return {
            name: math.sqrt(self._truth_squares[name] / count)
            for name, count in self._counts.items()
            if count
        }

    @property
    def errors(self) -> dict[str, float]:
        """The relative L2 error of each tensor, over the slices so far."""
        if self._example.regime in examples.SCALES:
            return {}
        squares = self._error_squares
        return {name: math.sqrt(squares[name] / self._counts[name]) for name in self.sizes}

    def outside(self, got: Tensors, truth: Tensors) -> dict[str, Difference]:
        """The tensors that are outside the tolerance as it stands."""
        found = {name: self._difference(name, got[name], truth[name]) for name in truth}
        return self.widened(found, {})

    def widened(self, outside: Mapping[str, Difference], correct: Tensors) -> dict[str, Difference]:
        """Those that stay outside once it allows for the errors of this correct answer."""
        for name in outside.keys() & correct.keys():
            self.allow(name, self._errors(correct[name], outside[name]))
        return {name: one for name, one in outside.items() if self.excess(name, one) > 1}

    def agrees(self, outside: Mapping[str, Difference], correct: Tensors) -> bool:
        """Whether each would be within the tolerance if this correct answer were the truth."""
        return outside.keys() <= correct.keys() and all(
            self._errors(one.got, replace(one, truth=correct[name])).excess(self.allowed(name)) <= 1
            for name, one in outside.items()
        )

    def allow(self, name: str, errors: Errors, margin: float = tolerance.REFERENCE_MARGIN) -> None:
        if math.isfinite(errors.l2):
            self._noise[name] = self._noise[name].at_least(errors, margin)

    def allowed(self, name: str) -> Errors:
        return tolerance.allowance(self._floors[name], self._noise[name])

    def excess(self, name: str, difference: Difference) -> float:
        return difference.errors.excess(self.allowed(name))

    def _difference(self, name: str, got: Tensor, truth: Tensor) -> Difference:
        magnitude = self._measures.magnitude(truth)
        scale = max(magnitude.size, tolerance.least_scale(self._precision))
        if magnitude.count < tolerance.FEW_ELEMENTS:
            scale = max(scale, self.sizes.get(name, 0.0))
        unmeasured = Difference(got, truth, magnitude, scale, Errors())
        errors = self._errors(got, unmeasured)
        if math.isfinite(magnitude.size + errors.l2):
            self._truth_squares[name] += magnitude.size**2 * magnitude.count
            # A truth of zeros has no relative error.
            self._error_squares[name] += errors.l2**2 * magnitude.count if errors.l2 < 1 else 0
            self._counts[name] += magnitude.count
        return Difference(got, truth, magnitude, scale, errors)

    def _errors(self, tensor: Tensor, against: Difference) -> Errors:
        """Integers have to be equal."""
        measures = self._measures
        if tuple(tensor.shape) == tuple(against.truth.shape):
            if measures.adapter.describe(tensor).dtype in (*FLOATS, *FP8_DTYPES):
                density = against.magnitude.density
                return measures.errors(tensor, against.truth, against.scale, density)
            if not measures.count_different(tensor, against.truth):
                return Errors()
        return Errors(math.inf, math.inf, math.inf)
