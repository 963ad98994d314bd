"""Whether the callable that is timed computes what the model that was checked does.

Run eagerly, the two are mostly the same to the last bit. A compiler rounds differently, and a deep
network magnifies that, so then the allowance is the eager model's own distance from float64. Where
that is too wide to prove anything, the model is compiled in float64 as well.
"""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping

from pytest_dlbench.checks import closeness, tolerance
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.jitter import jittered
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.tensor_names import is_gradient_or_update, is_output_or_loss
from pytest_dlbench.checks.tolerance import Errors

# The L2 error and the worst element may be this many floors, since both runs have rounded in every
# layer. Empirical.
_L2_FLOORS = 4
_WORST_FLOORS = 16
# One ReLU that flips can move a gradient this far, though the eager pass happened to flip none.
_FLIPPED_RELU = 0.1
# A result within this of float64 needs no second comparison, in float64. Empirical.
_CLOSE_ENOUGH = 1e-3
# A gradient that cancels is the rounding error of terms as large as its neighbours, so its scale is
# at least the median gradient's size over this. Empirical.
_CANCELLED_ONE_IN = 20

# An update is a difference of rounded weights, and so moves in whole roundings. Its scale is at
# least this share of one. Empirical.
_LEAST_SCALE_IN_ROUNDINGS = 1 / 4
# An error of one floor tips a share floor / rounding of the elements over to the next number, which
# is an L2 error of sqrt(floor * rounding). This margin on that is empirical.
_TIPPED_MARGIN = 2
# However small the tensor, this many roundings are allowed in one element. Empirical.
_ROUNDINGS_IN_ONE_ELEMENT = 4
# Those errors have random signs, and this many standard deviations of their mean are allowed.
_BIAS_DEVIATIONS = 3


class AgreementCheck:
    """Holds the timed callable's results against those of the eager model, which was checked.

    Args:
        expected: Given an implementation and an offset to the seed, what the eager model computes.
        timed_in_fp64: What the timed callable computes in float64.
        roundings: For tensors that are differences of rounded numbers, the size of one rounding.
    """

    def __init__(
        self,
        passes: Passes,
        precision: str,
        expected: Callable[[Implementation, int], Tensors],
        timed_in_fp64: Callable[[], Tensors],
        roundings: Mapping[str, float] | None = None,
    ) -> None:
        self._passes = passes
        self._precision = precision
        self._expected = expected
        self._timed_in_fp64 = timed_in_fp64
        self._roundings = roundings or {}
        self._floor = max(FORMATS[precision].floor, passes.case.tolerance)
        self._eager = expected(passes.as_timed, 0)

    def require(self, got: Tensors) -> None:
        """Raise `Fault` if `got` is wrong, or `Discard` if there is no telling."""
        self._require_finite_expectation()
        mismatch = closeness.first_fault(
            got, self._eager, self._allowed_beside_eager, self._scales(self._eager)
        )
        if mismatch is None and closeness.first_integer_fault(got, self._eager) is None:
            return
        outputs = {name: a for name, a in self._eager.items() if is_output_or_loss(name)}
        try:
            if mismatch:
                self._require_within_noise(got, mismatch)
            else:
                # Rounding may rightly change an integer, such as the best class. Float64 does not.
                closeness.require_same_integers(
                    self._timed_in_fp64(), self._expected(self._passes.in_fp64, 0), "in float64 "
                )
        except Fault as fault:
            if (mismatch or fault).tensor in outputs and self._is_random(outputs):
                raise Discard("compiled, it draws other random numbers than eagerly") from None
            raise

    def _require_finite_expectation(self) -> None:
        for name, array in self._eager.items():
            if tolerance.is_float(array) and not math.isfinite(tolerance.rms(array)):
                raise Discard(f"{name} is not finite in {self._precision}")

    def _is_random(self, outputs: Tensors) -> bool:
        reseeded = self._expected(self._passes.as_timed, 1)
        return bool(
            closeness.first_fault(reseeded, outputs, self._allowed_beside_eager)
            or closeness.first_integer_fault(reseeded, outputs)
        )

    def _require_within_noise(self, got: Tensors, mismatch: Fault) -> None:
        """`got` may be a few times as far from float64 as the eager model is."""
        try:
            truth = self._expected(self._passes.in_fp64, 0)
        except Fault:
            raise mismatch from None
        scales = self._scales(truth)

        def distance(tensors: Tensors, name: str) -> float:
            return tolerance.measure(tensors[name], truth[name], scales[name]).l2

        self._require_near_truth(got, truth, scales)
        if self._passes.case.packed:
            return  # Their kernels cannot be compiled in float64.
        close_enough = max(_CLOSE_ENOUGH, _L2_FLOORS * self._floor)
        negligible = closeness.negligible_size(truth)
        names = [name for name in scales if name in got and tolerance.rms(truth[name]) > negligible]
        if any(distance(got, name) > close_enough for name in names):
            self._eager = {}  # This frees memory for the pass in float64.
            floor = FORMATS["fp64"].floor
            closeness.require_close(self._timed_in_fp64(), truth, floor, "in float64 ")

    def _require_near_truth(self, got: Tensors, truth: Tensors, scales: dict[str, float]) -> None:
        """Where other rounding errors make the eager model fail too, they count as its noise."""
        limits = {
            name: _L2_FLOORS * self._floor if is_output_or_loss(name) else _FLIPPED_RELU
            for name in scales
        }

        def distances(eager: Tensors) -> Iterator[tuple[str, float]]:
            for name in scales.keys() & eager.keys():
                yield name, tolerance.measure(eager[name], truth[name], scales[name]).l2

        def allowed(name: str, scale: float, count: int) -> Errors:
            return Errors(worst=math.inf, l2=limits[name], bias=limits[name])

        for name, distance in distances(self._eager):
            limits[name] = max(limits[name], tolerance.REFERENCE_MARGIN * distance)
        others = jittered(self._passes.as_timed, self._precision)
        while fault := closeness.first_fault(got, truth, allowed, scales):
            other = next(others, None)
            if other is None:
                raise fault
            for name, distance in distances(self._expected(other, 0)):
                if limits[name] < distance < math.inf:
                    limits[name] = tolerance.REFERENCE_MARGIN * distance

    def _scales(self, tensors: Tensors) -> dict[str, float]:
        """The magnitude that each floating-point tensor's errors are measured against."""
        sizes = closeness.scales_of(tensors)
        gradient_sizes = [size for name, size in sizes.items() if is_gradient_or_update(name)]
        cancelled = statistics.median(gradient_sizes or [0.0]) / _CANCELLED_ONE_IN
        scales = {}
        for name, size in sizes.items():
            rounding = self._roundings.get(name, 0.0) * _LEAST_SCALE_IN_ROUNDINGS
            scales[name] = max(size, tolerance.least_scale(self._precision), rounding)
            if is_gradient_or_update(name):
                scales[name] = max(scales[name], cancelled)
        return scales

    def _allowed_beside_eager(self, name: str, scale: float, count: int) -> Errors:
        rounding = self._roundings.get(name, 0.0) / scale
        tipped = _TIPPED_MARGIN * math.sqrt(self._floor * rounding)
        l2 = tipped + _ROUNDINGS_IN_ONE_ELEMENT * rounding / math.sqrt(count)
        bias = l2 * min(1.0, _BIAS_DEVIATIONS / math.sqrt(count))
        return Errors(
            worst=math.inf if rounding else _WORST_FLOORS * self._floor,
            l2=_L2_FLOORS * self._floor + l2,
            bias=self._floor + bias,
        )
