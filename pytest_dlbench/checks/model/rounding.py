"""Tells the framework's own rounding in a layer from a fault.

Two passes do that, and neither hides what a user's code does in the timed dtype alone. One runs the
float64 code and rounds after each stock operator, which shows what that dtype costs the formula.
The other runs the timed code with each stock operator computed in float64, which takes away those
operators' own errors and nothing else.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from pytest_dlbench.adapter import Array, SupportsOperatorControl
from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.faults import Discard, percent
from pytest_dlbench.checks.model.layer_tensors import WHOLE_SIZE, LayerTensor, TensorLocation
from pytest_dlbench.checks.model.passes import name_of
from pytest_dlbench.checks.power import BLUNT
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tolerance import Errors

# A large tensor's error may be this many times that of the float64 code with rounded operators. The
# two are about equal, since they are the same roundings.
_ROUNDED_MARGIN = 2
# Other values round differently, so up to this many sets are tried. Empirical.
_ROUNDED_PASSES = 3
# The dtype that results are stored in, where the precision has another name.
_STORED_AS = {"autocast": "bf16", "tf32": "fp32"}

OnTensor = Callable[[TensorLocation, Array], None]


class Replays(Protocol):
    """Runs a model again, with each layer given the values that it had in a recorded pass."""

    def replay_as_timed(self, on_tensor: OnTensor) -> None: ...

    def replay_in_fp64(self, on_tensor: OnTensor, perturbation: int | None = None) -> None: ...


@dataclass(frozen=True)
class Rounding:
    """A tensor that the framework's own rounding puts beyond the tolerance.

    Attributes:
        kind: That of the part which computed it.
        excess: Its error over the tolerance.
    """

    kind: str
    excess: float
    text: str


class RoundingCheck:
    """Brings within their tolerance those tensors that are off by the framework's own rounding.

    `most_terms` is the length of the longest sum that the model may have.
    """

    def __init__(
        self, adapter: SupportsOperatorControl, replays: Replays, precision: str, most_terms: int
    ) -> None:
        self._adapter = adapter
        self._replays = replays
        self._precision = precision
        self._most_terms = most_terms

    def excuse(self, tensors: Sequence[LayerTensor]) -> list[Rounding]:
        """Returns those that it cleared, but for any that cancel and so have no relative error."""
        shown = [(t, self._describe(t)) for t in tensors if t.errors.l2 < WHOLE_SIZE]
        self._allow_for_rounded_results([t for t in tensors if not _is_unstable_formula(t)])
        self._discount_operators(
            [t for t in tensors if t.excess > 1 and t.errors.l2 <= self._most_operator_error(t)]
        )
        return [rounding for tensor, rounding in shown if tensor.excess <= 1]

    def _allow_for_rounded_results(self, tensors: Sequence[LayerTensor]) -> None:
        """Add to the tolerance what the float64 code loses if each operator's result is rounded."""
        dtype = _STORED_AS.get(self._precision, self._precision)
        by_location = {tensor.location: tensor for tensor in tensors}

        def widen(location: TensorLocation, rounded: Array) -> None:
            tensor = by_location.get(location)
            if tensor and tensor.excess > 1:
                shift = tensor.shift_to(rounded)
                tensor.noise = tensor.noise.at_least(shift, _margin(shift, rounded.size))

        for perturbation in (None, *range(1, _ROUNDED_PASSES)):
            if any(tensor.excess > 1 for tensor in tensors):
                # Rounding may send the pass down another path, which then excuses nothing more.
                with self._adapter.rounded_operators(dtype), suppress(Discard):
                    self._replays.replay_in_fp64(widen, perturbation)

    def _most_operator_error(self, tensor: LayerTensor) -> float:
        """An operator that is further off than this is broken, whoever wrote it.

        Each term of a sum adds one rounding at most, and a sum that stops growing loses its whole
        size at most. A cancellation may magnify either.
        """
        longest_sum = FORMATS[self._precision].epsilon * self._most_terms
        most = min(longest_sum, WHOLE_SIZE if tensor.location.backward else BLUNT)
        return max(most, tolerance.REFERENCE_MARGIN * tensor.noise.l2)

    def _discount_operators(self, tensors: Sequence[LayerTensor]) -> None:
        """Judge each tensor by what the timed code gives when its stock operators are exact."""
        with self._adapter.exact_operators():
            exact = self._errors_when_repeated(tensors)
        cured = [t for t in tensors if exact[t.location].excess(t.allowed) <= 1]
        # A fault that comes and goes is gone in any second pass, whatever its operators.
        plain = self._errors_when_repeated(cured)
        for tensor in cured:
            if plain[tensor.location].excess(tensor.allowed) > 1:
                tensor.errors = exact[tensor.location]

    def _errors_when_repeated(self, tensors: Sequence[LayerTensor]) -> dict[TensorLocation, Errors]:
        by_location = {tensor.location: tensor for tensor in tensors}
        errors = {tensor.location: tensor.errors for tensor in tensors}

        def measure(location: TensorLocation, got: Array) -> None:
            if location in by_location:
                errors[location] = by_location[location].errors_of(got)

        if tensors:
            with suppress(Discard):
                self._replays.replay_as_timed(measure)
        return errors

    def _describe(self, tensor: LayerTensor) -> Rounding:
        part = tensor.location.part
        error, _ = tensor.errors.to_report(tensor.allowed)
        where = " in its worst element" if error == tensor.errors.worst else ""
        text = (
            f"the framework's own rounding in {self._precision}: in {name_of(part)}, "
            f"{tensor.location.description} is off by {percent(error)}{where}"
        )
        return Rounding(part.kind if part else "", tensor.excess, text)


def _is_unstable_formula(tensor: LayerTensor) -> bool:
    """Whether it is an output of the user's own code that is too far off for any excuse.

    The framework derives the backward pass, but the author chose the forward one's formula.
    """
    location = tensor.location
    is_stock = location.part is not None and location.part.is_stock
    return not (location.backward or is_stock) and tensor.errors.l2 > BLUNT


def _margin(shift: Errors, count: int) -> float:
    """The errors of a few elements vary more. A tensor that has cancelled has no power to lose."""
    if shift.l2 > WHOLE_SIZE:
        return tolerance.PERTURBATION_MARGIN
    return tolerance.REFERENCE_MARGIN if count < tolerance.FEW_ELEMENTS else _ROUNDED_MARGIN
