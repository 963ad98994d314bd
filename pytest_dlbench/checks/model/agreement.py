"""Whether the callable that is timed computes what the model that was checked does.

Run eagerly, the two are mostly the same to the last bit. A compiler rounds differently, and a deep
network magnifies that, so then the allowance is the eager model's own distance from float64. Where
that is too wide to prove anything, the model is compiled in float64 as well.

A compiler may draw other random numbers too. The model is then compiled again so as to draw the
eager model's, and `own_draws` checks those of the code that is timed.
"""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from pytest_dlbench.adapter import SupportsEagerDraws, is_out_of_memory, supports
from pytest_dlbench.checks import closeness, tolerance
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.faults import Discard, Fault
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.jitter import jittered
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.precision import FORMATS, wider_first
from pytest_dlbench.checks.tensor_names import is_output_or_loss
from pytest_dlbench.checks.tolerance import Errors

# The L2 error and the worst element may be this many floors, since both runs have rounded in every
# layer. Empirical.
_L2_FLOORS = 4
_WORST_FLOORS = 16
# One ReLU that flips can move a gradient this far, though the eager pass happened to flip none.
_FLIPPED_RELU = 0.1
# In fp32 few flip. They moved the gradients of 20 conv-BN-ReLU blocks by 0.9%.
FLIPS_IN_FP32 = 0.01
# A result within this of float64 needs no second comparison, in float64. Empirical.
_CLOSE_ENOUGH = 1e-3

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

_OTHER_DRAWS = "compiled, it draws other random numbers than eagerly"


class AgreementCheck:
    """Holds the timed callable's results against those of the eager model, which was checked.

    Args:
        expected: Given an implementation and an offset to the seed, what the eager model computes.
        timed: What the timed callable computes in another dtype, or with None as it is timed.
        roundings: For tensors that are differences of rounded numbers, the size of one rounding.
        checked: An answer that is known to be right. It spares the eager model's pass.

    Attributes:
        has_own_draws: Whether the timed callable was seen to draw other random numbers.
    """

    def __init__(
        self,
        passes: Passes,
        precision: str,
        expected: Callable[[Implementation, int], Tensors],
        timed: Callable[[str | None], Tensors],
        roundings: Mapping[str, float] | None = None,
        checked: Tensors | None = None,
    ) -> None:
        self._passes = passes
        self._precision = precision
        self._expected = expected
        self._timed = timed
        self.has_own_draws = False
        self._roundings = roundings or {}
        self._floor = max(FORMATS[precision].floor, passes.case.tolerance)
        self._eager = checked or expected(passes.as_timed, 0)

    def require(self, got: Tensors) -> None:
        """Raise `Fault` if `got` is wrong, or `Discard` if there is no telling."""
        self._require_finite_expectation()
        try:
            self._require_as_eager(got)
        except Fault as fault:
            adapter = self._passes.case.adapter
            self._eager = self._eager or self._expected(self._passes.as_timed, 0)
            if not self._is_random():
                raise
            if supports(adapter, SupportsEagerDraws):
                self._require_with_eager_draws(adapter, got)
            elif is_output_or_loss(fault.tensor or ""):
                raise Discard(_OTHER_DRAWS) from None
            else:
                raise

    def require_unchanged_model(self, got: Tensors) -> None:
        """Raise `Fault` if the eager model no longer gives what it gave at first.

        `require` explains a mismatch by further passes. A model that has gone wrong with use would
        vouch for itself in those.
        """
        self._require_finite_expectation()
        before = self._eager
        if not self._mismatch(got, before):
            return
        now = self._expected(self._passes.as_timed, 0)
        if not self._mismatch(now, before):
            return
        self._eager = now
        try:
            self._require_near_truth(before, now, self._scales(now))
        except Fault as fault:
            detail = f"it has changed with use, so that its earlier answer is {fault.detail}"
            raise Fault(fault.claim, detail, tensor=fault.tensor) from None

    def for_own_draws(self) -> Callable[[Tensors], None]:
        """Check what the timed callable gives now. Returns what holds it to that later on."""
        right = self._timed(None)
        self.require(right)
        return lambda got: self._require_repeated(got, right)

    def _require_as_eager(self, got: Tensors) -> None:
        if mismatch := self._mismatch(got, self._eager):
            self._require_within_noise(got, mismatch)
        elif closeness.first_integer_fault(got, self._eager):
            # Rounding may rightly change an integer, such as the best class. Float64 does not.
            truth = self._expected(self._passes.in_fp64, 0)
            dtype, widest = self._timed_in_widest_dtype(got)
            closeness.require_same_integers(widest, truth, _in(dtype))

    def _require_with_eager_draws(self, adapter: SupportsEagerDraws, got: Tensors) -> None:
        self._eager = self._expected(self._passes.as_timed, 0)
        eager_state = adapter.random_state()
        with adapter.with_eager_draws():
            recompiled = self._timed(None)
            has_drawn_as_much = adapter.random_state() == eager_state
            try:
                self._require_as_eager(recompiled)
            except Fault as fault:
                if is_output_or_loss(fault.tensor or "") and not has_drawn_as_much:
                    raise Discard(_OTHER_DRAWS) from None
                raise fault from fault.__cause__
        self._require_repeated(got, self._timed(None))
        self.has_own_draws = True

    def _require_repeated(self, got: Tensors, right: Tensors) -> None:
        if fault := self._mismatch(got, right, "against another call with the same seed, "):
            raise fault

    def _mismatch(self, got: Tensors, right: Tensors, when: str = "") -> Fault | None:
        scales = self._scales(right)
        return closeness.first_fault(got, right, self._allowed_beside_eager, scales, when)

    def _timed_in_widest_dtype(self, got: Tensors) -> tuple[str, Tensors]:
        """Compiled, a model is not helped to take float64. `got` is at the timed precision."""
        case = self._passes.case
        for dtype in wider_first(case.cell.dtype):
            if dtype == case.cell.precision or (dtype == "fp64" and case.narrow_parts):
                continue
            try:
                return dtype, self._timed(dtype)
            except Exception as error:
                if is_out_of_memory(case.adapter, error):
                    raise
        return case.cell.dtype, got

    def _require_finite_expectation(self) -> None:
        for name, array in self._eager.items():
            if tolerance.is_float(array) and not math.isfinite(tolerance.rms(array)):
                raise Discard(f"{name} is not finite in {self._precision}")

    def _is_random(self) -> bool:
        """Another seed also changes the upstream gradient, so only the outputs tell."""
        reseeded = self._expected(self._passes.as_timed, 1)
        outputs = {name: a for name, a in self._eager.items() if is_output_or_loss(name)}
        return any(not np.array_equal(reseeded.get(name, ()), a) for name, a in outputs.items())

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
            self._require_close_when_wider(got, truth)

    def _require_close_when_wider(self, got: Tensors, truth: Tensors) -> None:
        dtype, widest = self._timed_in_widest_dtype(got)
        if dtype == "fp64":
            closeness.require_close(widest, truth, FORMATS["fp64"].floor, _in(dtype))
        elif widest is not got:
            limits = Errors(worst=math.inf, l2=_FLIPPED_RELU, bias=FLIPS_IN_FP32)
            scales = self._scales(truth)
            if fault := closeness.first_fault(widest, truth, lambda *_: limits, scales, _in(dtype)):
                raise fault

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
        scales = {}
        for name, size in closeness.scales_when_rounded(tensors).items():
            rounding = self._roundings.get(name, 0.0) * _LEAST_SCALE_IN_ROUNDINGS
            scales[name] = max(size, tolerance.least_scale(self._precision), rounding)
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


def _in(dtype: str) -> str:
    return "in float64 " if dtype == "fp64" else f"in {dtype} "
