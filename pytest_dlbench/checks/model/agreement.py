"""Whether the callable that is timed computes what the model that was checked does.

Run eagerly, the two are mostly the same to the last bit. A compiler rounds differently, and a deep
network magnifies that, so then the allowance is the eager model's own distance from float64. Where
that is too wide to prove anything, the model is compiled in float64 as well.
"""

import math
import statistics
from collections.abc import Callable, Mapping

from pytest_dlbench.checks import tolerance
from pytest_dlbench.checks.closeness import (
    Tensors,
    first_fault,
    first_integer_fault,
    negligible_size,
    require_close,
    require_same_integers,
    scales_of,
)
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tensor_names import is_gradient_or_update, is_output_or_loss
from pytest_dlbench.checks.tolerance import Errors

_MARGIN = 4
# One ReLU that flips can move a gradient this far, though the eager pass happened to flip none.
_FLIP = 0.1
_SHARP = 1e-3


class AgreementCheck:
    """Args:
    expected: Given a side and an offset to the seed, what the checked model computes.
    widened: What the timed callable computes in float64.
    grain: For tensors that are differences of rounded numbers, the size of one rounding.
    """

    def __init__(
        self,
        passes: Passes,
        precision: str,
        expected: Callable[[Implementation, int], Tensors],
        widened: Callable[[], Tensors],
        grain: Mapping[str, float] | None = None,
    ) -> None:
        self._passes, self._precision, self._grain = passes, precision, grain or {}
        self._expected, self._widened = expected, widened
        self._floor = max(FORMATS[precision].floor, passes.case.tolerance)
        self._eager = expected(passes.as_timed, 0)

    def require(self, got: Tensors) -> None:
        """Raises `Fault` or `Discard`."""
        for name, array in self._eager.items():
            if array.dtype.kind == "f" and not math.isfinite(tolerance.rms(array)):
                raise Discard(f"{name} is not finite in {self._precision}")
        mismatch = first_fault(got, self._eager, self._close, self._scales(self._eager))
        if mismatch is None and first_integer_fault(got, self._eager) is None:
            return
        outputs = {n: a for n, a in self._eager.items() if is_output_or_loss(n)}
        try:
            if mismatch:
                self._require_within_noise(got, mismatch)
            else:
                # Rounding may rightly change an integer, such as the best class. Float64 does not.
                require_same_integers(
                    self._widened(), self._expected(self._passes.in_fp64, 0), "in float64 "
                )
        except Fault as fault:
            if (mismatch or fault).tensor in outputs and self._is_random(outputs):
                raise Discard("compiled, it draws other random numbers than eagerly") from None
            raise

    def _is_random(self, outputs: Tensors) -> bool:
        again = self._expected(self._passes.as_timed, 1)
        return bool(first_fault(again, outputs, self._close) or first_integer_fault(again, outputs))

    def _require_within_noise(self, got: Tensors, mismatch: Fault) -> None:
        try:
            truth = self._expected(self._passes.in_fp64, 0)
        except Fault:
            raise mismatch from None
        scales = self._scales(truth)

        def distance(tensors: Tensors, name: str) -> Errors:
            return tolerance.measure(tensors[name], truth[name], scales[name])

        def within_noise(name: str, scale: float, count: int) -> Errors:
            least = _MARGIN * self._floor if is_output_or_loss(name) else _FLIP
            limit = max(_MARGIN * distance(self._eager, name).l2, least)
            return Errors(math.inf, limit, limit)

        if fault := first_fault(got, truth, within_noise, scales):
            raise fault
        sharp, faint = max(_SHARP, _MARGIN * self._floor), negligible_size(truth)
        real = [name for name in scales if name in got and tolerance.rms(truth[name]) > faint]
        if any(distance(got, name).l2 > sharp for name in real):
            self._eager = {}  # Room for what follows.
            require_close(self._widened(), truth, FORMATS["fp64"].floor, "in float64 ")

    def _scales(self, tensors: Tensors) -> dict[str, float]:
        number = FORMATS[self._precision]
        least = 2 * number.smallest / number.floor
        own = scales_of(tensors)
        # A gradient that cancels is the rounding error of terms as large as its neighbours.
        derived = [size for name, size in own.items() if is_gradient_or_update(name)]
        cancelled = statistics.median(derived or [0.0]) / 20
        return {
            name: max(
                size, least, self._grain.get(name, 0.0) / 4, cancelled * is_gradient_or_update(name)
            )
            for name, size in own.items()
        }

    def _close(self, name: str, scale: float, count: int) -> Errors:
        grain = self._grain.get(name, 0.0) / scale
        rounding = 2 * math.sqrt(self._floor * grain) + 4 * grain / math.sqrt(count)
        lean = rounding * min(1.0, 3 / math.sqrt(count))
        worst = math.inf if grain else 16 * self._floor
        return Errors(worst, _MARGIN * self._floor + rounding, self._floor + lean)
