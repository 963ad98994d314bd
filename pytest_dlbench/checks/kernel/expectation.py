"""One example in one mode: the truth, and the tolerance around it.

The tolerance is worked out in steps, each dearer than the last, and only as far as it takes to
accept the kernel's answer.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from pytest_dlbench.adapter import Array, is_out_of_memory
from pytest_dlbench.checks import examples, tolerance, values
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Discard, summary
from pytest_dlbench.checks.kernel.oracle import Oracle
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tolerance import Errors

Tensors = dict[str, Array]

# Correct code may be this many times further from the truth than the reference is.
_REFERENCE_MARGIN = 4
# A nudge is two thirds of one rounding, and unfused code rounds several intermediate results.
_NUDGE_MARGIN = 12
# The noise, in epsilons, that nudges find at a condition number of about ten.
_SENSITIVE = 32
_LARGE_VALUES_FLOOR = 0.1
# In a sum of terms of one sign, or of equal ones, rounding errors pile up instead of cancelling.
_COHERENT = {examples.OFFSET: 2, examples.NEGATIVE: 2, examples.TIES: 4, examples.WHOLE: 4}


class Expectation:
    """Attributes:
    usual: For a drawn example, each tensor's magnitude in a small example and at the timed shape.
    """

    def __init__(
        self,
        case: Case,
        oracle: Oracle,
        values: Values,
        request: Request,
        precision: str,
        usual: Mapping[str, tuple[float, float]],
    ) -> None:
        self.case, self.oracle, self.values, self.request = case, oracle, values, request
        self.precision, self.usual = precision, usual
        self.extreme = request.example.regime in examples.SCALES
        try:
            self.outcome = oracle.evaluate(values, request)
        except Exception as error:
            if is_out_of_memory(case.adapter, error):
                raise
            who = "reference" if oracle.has_reference else f"kernel in {oracle.outputs.dtype}"
            raise Discard(f"the {who} raised {summary(error)}", for_shape=True) from error
        self.truth = self.tensors(self.outcome)
        self.sizes = {name: tolerance.rms(array) for name, array in self.truth.items()}
        self.undefined = {
            name: ~np.isfinite(self.truth[name])
            for name, size in self.sizes.items()
            if not math.isfinite(size)
        }
        for name in self.undefined:
            self.sizes[name] = tolerance.rms(self.defined(name, self.truth[name]))
        self._noise = {name: Errors() for name in self.truth}
        self._widened = 0
        self._densities: dict[str, float] = {}

    def tensors(self, outcome: Outcome) -> Tensors:
        return self.request.tensors(outcome)

    def defined(self, name: str, array: Array) -> Array:
        """`array` with zeros wherever the truth is not a finite number."""
        return np.where(self.undefined[name], 0, array) if name in self.undefined else array

    @cached_property
    def gradient_names(self) -> dict[str, str]:
        return {self.request.gradient_name(source): source for source in self.outcome.gradients}

    @cached_property
    def elements(self) -> int:
        return max(array.size for array in (*self.values.values(), *self.truth.values()))

    @property
    def is_small(self) -> bool:
        """Whether the truth is cheap enough to compute many times over."""
        return self.elements < 50_000

    @cached_property
    def gradient_size(self) -> float:
        """The magnitude of the terms that gradients are made from. Upstream gradients have 1."""
        return max([1.0, *(self.sizes[name] for name in self.gradient_names)])

    def scale(self, name: str) -> float:
        others = self.gradient_size if name in self.gradient_names else 1.0
        count = self.truth[name].size
        if self.request.example.regime == examples.TINY:
            # Not against the tiny values themselves, or exp(x) - 1 would fail for not being expm1.
            return max(self.sizes[name], *self.usual.get(name, [1.0])) or 1.0
        return tolerance.scale(
            self.sizes[name], count, self.precision, self.usual.get(name), others
        )

    def errors(self, name: str, array: Array) -> Errors:
        truth = self.defined(name, self.truth[name])
        return tolerance.measure(
            self.defined(name, array), truth, self.scale(name), self._density(name)
        )

    def _density(self, name: str) -> float:
        if name not in self._densities:
            truth = self.truth[name]
            self._densities[name] = np.count_nonzero(truth) / max(truth.size, 1) or 1.0
        return self._densities[name]

    def allowed(self, name: str) -> Errors:
        example, terms = self.request.example, self.elements / max(self.truth[name].size, 1)
        floor = tolerance.floor(self.precision, terms) * _COHERENT.get(example.regime, 1)
        floor = max(floor, self.case.tolerance)
        if any(layout.startswith("expanded") for layout in example.layouts.values()):
            floor = max(floor, tolerance.of_equal_terms(terms))
        return tolerance.allowance(
            max(_LARGE_VALUES_FLOOR, floor) if self.extreme else floor, self._noise[name]
        )

    def is_ill_conditioned(self, name: str) -> bool:
        allowed = self.allowed(name).l2 * self.scale(name)
        return allowed > 8 * FORMATS[self.precision].floor * self.sizes[name]

    def excess(self, name: str, array: Array) -> float:
        """Above 1, `array` is outside the tolerance as it stands."""
        if array.dtype.kind != "f" or self.truth[name].dtype.kind != "f":
            return 0.0 if np.array_equal(array, self.truth[name]) else math.inf
        error, allowed = self.errors(name, array).over(self.allowed(name))
        return error / allowed

    def widen(self) -> bool:
        """Take the next step towards the full tolerance. False if there is none left."""
        nudges = 6 if self.is_small else 2
        if not self._widened:
            self._admit(self.rounded, _REFERENCE_MARGIN)
        elif self._widened <= nudges:
            own = FORMATS[self.oracle.outputs.dtype].epsilon
            # A quarter of an epsilon is too little to reorder two values.
            self._admit(
                self._nudged(max(FORMATS[self.precision].epsilon / 4, 2 * own)), _NUDGE_MARGIN
            )
        elif self._widened <= 2 * nudges and self._cancelled:
            self._admit(self._rounding_of_terms(), _REFERENCE_MARGIN)
        else:
            return False
        self._widened += 1
        return True

    @cached_property
    def rounded(self) -> Tensors:
        """The reference's answer at the timed precision. Empty if it has none."""
        outcome = self.attempt(self.values, self.oracle.rounded) if self.oracle.rounded else None
        return outcome or {}

    def attempt(self, values: Values, side: Evaluator | None = None) -> Tensors | None:
        """The answer at values other than the example's, which the code has a right to refuse."""
        try:
            # A side runs as the kernel does, so that both take any no-grad path.
            as_kernel = replace(self.request, record=bool(self.request.sources))
            outcome = (
                side.run(values, as_kernel) if side else self.oracle.evaluate(values, self.request)
            )
        except Exception as error:
            if is_out_of_memory(self.case.adapter, error):
                raise
            return None
        found = self.tensors(outcome).items()
        return {n: a for n, a in found if n in self.truth and a.shape == self.truth[n].shape}

    def acts_elementwise(self, source: str) -> bool:
        """Whether one element of a source reaches only a few outputs, as in an activation."""
        # Tried at the usual scale, where nothing saturates.
        scale = examples.SCALES[self.request.example.regime]
        specs = {slot.name for slot in self.case.arguments.slots if slot.spec and slot.floating}
        calm = {name: a / scale if name in specs else a for name, a in self.values.items()}
        poked = np.array(calm[source], np.float64)
        poked.flat[0] = 0.3
        before, after = (self.attempt(point) or {} for point in (calm, {**calm, source: poked}))
        names = before.keys() & after.keys() & self.outcome.outputs.keys()
        reached = sum(int((before[name] != after[name]).sum()) for name in names)
        outputs = sum(before[name].size for name in names)
        return 0 < reached <= 2 < outputs and 2 * outputs >= poked.size >= outputs // 2

    def moved(self, steps: Mapping[str, Array], times: float = 1.0) -> Values:
        """The example's values plus `times` these steps, kept within the declared ranges."""
        specs = {slot.name: slot.spec for slot in self.case.arguments.slots}
        moved = {
            name: values.clipped(np.asarray(self.values[name] + times * step), specs.get(name))
            for name, step in steps.items()
        }
        return {**self.values, **moved}

    def nudges(self, label: str, size: float, at_least_typical: bool = False) -> dict[str, Array]:
        """Random steps of up to `size` times each value, or times a typical one. Zeros stay."""
        rng, steps = values.generator(self.request.example.seed, label), {}
        for name, array in self.values.items():
            if array.dtype.kind == "f":
                reach = np.abs(np.nan_to_num(array, posinf=0, neginf=0))
                if at_least_typical and reach.size:
                    reach = np.maximum(reach, np.median(reach)) * (reach > 0)
                steps[name] = np.asarray(reach * rng.uniform(-size, size, array.shape))
        return steps

    def _responses(self, size: float, near: float) -> Tensors:
        """How the truth moves between two points on one ray, which leaves out the jump at a tie."""
        steps = self.nudges(f"rounding {self._widened}", size)
        close, far = (self.attempt(self.moved(steps, times)) or {} for times in (near, 1))
        both = far.keys() & close.keys()
        return {name: far[name] - close[name] for name in both if far[name].dtype.kind == "f"}

    def _nudged(self, size: float) -> Tensors:
        """The truth, shifted as it is when the inputs move by a rounding error."""
        return {n: self.truth[n] + shift for n, shift in self._responses(size, 1 / 64).items()}

    @cached_property
    def _cancelled(self) -> list[str]:
        """Tensors that may be small beside the terms that they are made from."""
        exact = self.oracle.outputs.dtype == self.oracle.gradients.dtype == "fp64"
        # fp32's floor is so many epsilons that it hides a condition number of up to 700.
        sensitive = _SENSITIVE * FORMATS[self.precision].epsilon
        return [
            name
            for name in self.truth
            if exact and (self.is_ill_conditioned(name) or self._noise[name].l2 > sensitive)
        ]

    def _rounding_of_terms(self) -> Tensors:
        """Where terms cancel, the float64 result is their rounding error. Scale that up."""
        factor = FORMATS[self.precision].epsilon / FORMATS["fp64"].epsilon
        return {
            name: self.truth[name] + factor * shift
            for name, shift in self._responses(2**-51, 1 / 2).items()
            # Anything larger is a jump, or a real slope.
            if name in self._cancelled and tolerance.rms(shift) < 1e-12 * self.scale(name)
        }

    def _admit(self, tensors: Tensors, margin: float) -> None:
        for name, array in tensors.items():
            errors = self.errors(name, array) if array.dtype.kind == "f" else Errors()
            if math.isfinite(errors.l2):
                self._noise[name] = self._noise[name].at_least(errors, margin)
