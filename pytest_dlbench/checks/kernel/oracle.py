"""Where the right answer comes from: the reference if there is one, or else the kernel itself."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_dlbench.adapter import is_any_module, is_out_of_memory
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.faults import Discard, Fault, summary
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.narrow_gradients import gradient_check
from pytest_dlbench.checks.model.passes import Passes
from pytest_dlbench.checks.model.shared_code import SharedCode, find_shared_code
from pytest_dlbench.checks.numpy_reference import NumPyReference
from pytest_dlbench.checks.precision import wider_first
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values

_Reference = Implementation | NumPyReference


@dataclass(frozen=True)
class Oracle:
    """The implementations that give the right answer.

    Attributes:
        outputs: Gives the right outputs.
        gradients: Gives the gradients to compare with, element by element.
        differenced: If those gradients are the kernel's own, the function whose finite differences
            have to confirm them.
        at_precision: The reference at the timed precision, whose own error widens the tolerance.
        shared: The code of the kernel's modules that the reference runs too.
    """

    outputs: Evaluator
    gradients: Evaluator
    differenced: Evaluator | None
    at_precision: Evaluator | None
    has_reference: bool
    shared: SharedCode = field(default_factory=SharedCode)

    @classmethod
    def without_reference(cls, kernel: Evaluator) -> "Oracle":
        """The kernel as its own oracle, with finite differences to confirm its gradients."""
        return cls(kernel, kernel, differenced=kernel, at_precision=None, has_reference=False)

    def evaluate(self, values: Values, request: Request) -> Outcome:
        if request.order > 1:
            return self.gradients.run(values, request)
        if self.gradients is self.outputs or not request.sources:
            return self.outputs.run(values, request)
        backward = self.gradients.run(values, request)
        forward = self.outputs.run(values, replace(request, sources=()))
        return replace(forward, gradients=backward.gradients, missing=backward.missing)

    def narrower(self, dtype: str) -> list["Oracle"]:
        """In each narrower dtype down to `dtype`, if it is one implementation in the framework.

        The kernel at its own dtype is no oracle for itself.
        """
        source = self.outputs
        if source is not self.gradients or not isinstance(source, Implementation):
            return []
        dtypes = wider_first(dtype)
        dtypes = dtypes[dtypes.index(source.dtype) + 1 : None if self.has_reference else -1]
        sources = [replace(source, dtype=narrow) for narrow in dtypes]
        return [replace(self, outputs=one, gradients=one) for one in sources]

    def describe(self, backward: bool, reference: str = "reference") -> str:
        """What the kernel is checked against, for the record. `reference` is what to call one."""
        source = self.outputs
        if isinstance(source, WithoutGradients):
            source = source.reference
        if self.shared.is_copy or not self.has_reference:
            text = f"itself in {source.dtype}"
        elif isinstance(source, NumPyReference):
            text = f"NumPy reference in {source.dtype}"
        else:
            text = f"{reference} in {source.dtype}"
        if self.differenced and backward:
            text += ", finite differences"
        return text


@dataclass(frozen=True)
class WithoutGradients:
    """A reference that gives outputs only, and may not even tolerate being recorded."""

    reference: Evaluator

    @property
    def dtype(self) -> str:
        return self.reference.dtype

    def run(self, values: Values, request: Request) -> Outcome:
        return self.reference.run(values, replace(request, sources=(), record=False))


class OracleFinder:
    """Finds the best oracle by trying which dtypes and arrays a kernel and its reference accept.

    Attributes:
        followed: The kernel's variables whose values the oracle takes over, and so can be varied.
    """

    def __init__(self, case: Case, reference: Callable[..., Any] | None) -> None:
        self._case = case
        self._reference = reference
        self._native: Implementation | None = None
        self.followed = set(case.trainable)
        if reference is not None:
            self._native, self.followed = case.native_reference(reference)

    def from_kernel(self, values: Values, request: Request) -> list[Oracle]:
        """The kernel itself in each dtype that it takes, widest first."""
        *wider, timed = (
            replace(self._case.kernel, dtype=dtype, under_test=False)
            for dtype in wider_first(self._case.cell.dtype)
        )
        accepted = [k for k in wider if isinstance(self._try(k, values, request), Outcome)]
        return [Oracle.without_reference(kernel) for kernel in (*accepted, timed)]

    def best(
        self, values: Values, request: Request, kernel: Outcome, numpy_only: bool = False
    ) -> Oracle:
        """The most independent oracle. Raises `Discard` if the reference refuses these values."""
        if self._native is None:
            return self.from_kernel(values, request)[0]
        reference, outcome = self._working_reference(values, request, kernel, numpy_only)
        unfollowed = self._unfollowed(reference, outcome, request, kernel)
        if self._has_gradients(outcome, request, unfollowed):
            oracle = self._of_reference(reference, self._may_be_numpy_in_fp16(values, request))
            return self._less_shared_code(oracle, values, request)
        at_precision = replace(reference, dtype=self._case.cell.dtype)
        # The reference lacks some gradient, so the kernel's own are used. Its finite differences
        # can confirm them only if it follows every parameter.
        wide_kernel = self.from_kernel(values, request)[0].gradients
        outputs = WithoutGradients(reference)
        return Oracle(
            outputs,
            gradients=wide_kernel,
            differenced=wide_kernel if unfollowed else outputs,
            at_precision=WithoutGradients(at_precision),
            has_reference=True,
        )

    def reference_alone(self, values: Values, request: Request, kernel: Outcome) -> Oracle | None:
        """As `best`, but None instead of an oracle that runs the kernel on these values."""
        reference, outcome = self._working_reference(values, request, kernel, numpy_only=False)
        unfollowed = self._unfollowed(reference, outcome, request, kernel)
        if self._has_gradients(outcome, request, unfollowed):
            oracle = self._less_shared_code(self._of_reference(reference), values, request)
            return None if oracle.differenced else oracle
        return None

    def untried(self) -> Oracle:
        """The reference in the framework and in float64, where no example is small enough."""
        assert self._native is not None
        return self._of_reference(replace(self._native, dtype="fp64"))

    def _of_reference(self, reference: _Reference, narrow_in_numpy: bool = False) -> Oracle:
        if self._case.packed:
            # At the timed precision the reference may run the very kernels that are under test.
            return Oracle(reference, reference, None, None, has_reference=True)
        narrow = self._case.numpy_reference(reference.fn) if narrow_in_numpy else reference
        at_precision = replace(narrow, dtype=self._case.cell.dtype)
        return Oracle(reference, reference, None, at_precision, has_reference=True)

    def _less_shared_code(self, oracle: Oracle, values: Values, request: Request) -> Oracle:
        """A reference says nothing of the gradients or the rounding of code that it shares."""
        if not isinstance(oracle.outputs, Implementation):
            return oracle
        passes = Passes(self._case)
        shared = find_shared_code(passes, oracle.outputs, values, request)
        oracle = replace(oracle, shared=shared)
        if shared.shares_backward or (shared.shared and not shared.has_own_code):
            oracle = replace(oracle, at_precision=None)
        if not (request.sources and shared.needs_differences):
            return oracle
        if shared.has_own_code:
            # Its other code may define gradients that are not the derivative.
            with suppress(Fault, Discard):
                gradient_check(passes, values, request, shared.different).verify()
                return oracle
        return replace(oracle, differenced=oracle.outputs)

    def _may_be_numpy_in_fp16(self, values: Values, request: Request) -> bool:
        """With no gradient to record, NumPy code takes tensors too, and would run in float16."""
        if request.sources or self._case.cell.dtype != "fp16":
            return False
        return self.reference_takes_arrays(values, request)

    def _unfollowed(
        self, reference: _Reference, outcome: Outcome, request: Request, kernel: Outcome
    ) -> set[str]:
        """Note which parameters the reference follows. Returns the kernel's others."""
        trainable = set(self._case.trainable)
        if isinstance(reference, NumPyReference):
            self.followed = trainable if reference.parameters is not None else set()
        else:
            self.followed |= trainable & (set(outcome.gradients) - outcome.missing)
        return (trainable & set(request.sources)) - kernel.missing - self.followed

    @staticmethod
    def _has_gradients(outcome: Outcome, request: Request, unfollowed: set[str]) -> bool:
        reached = set(outcome.gradients) - outcome.missing
        return not request.sources or (bool(reached) and not unfollowed)

    def reference_takes_arrays(self, values: Values, request: Request) -> bool:
        """Whether the reference works as NumPy code."""
        if self._reference is None or is_any_module(self._case.adapter, self._reference):
            return False
        outcome = self._try(self._case.numpy_reference(self._reference), values, request)
        return isinstance(outcome, Outcome) and bool(outcome.outputs)

    def _working_reference(
        self, values: Values, request: Request, kernel: Outcome, numpy_only: bool
    ) -> tuple[_Reference, Outcome]:
        assert self._native is not None
        errors = []
        for reference, asked in self._ways_to_call(self._native, request, numpy_only):
            outcome = self._try(reference, values, asked)
            if isinstance(outcome, Exception):
                errors.append(outcome)
                continue
            # Arrays in place of the kernel's tensors mean that NumPy code took the tensors.
            is_native = bool(outcome.infos) or not kernel.infos
            if outcome.outputs and (is_native or isinstance(reference, NumPyReference)):
                return reference, outcome
        if not errors:
            raise Discard("the reference returned no tensor", for_shape=True)
        raise Discard(f"the reference raised {summary(errors[0])}", for_shape=True) from errors[0]

    def _ways_to_call(
        self, native: Implementation, request: Request, numpy_only: bool
    ) -> list[tuple[_Reference, Request]]:
        """The reference in each form and dtype, in order of preference."""
        numpy = self._case.numpy_reference(native.fn)
        if numpy_only or numpy.is_certain:
            return [(numpy, request)]
        natives = [replace(native, dtype=dtype) for dtype in wider_first(self._case.cell.dtype)]
        # Recording comes first, since torch then refuses to let NumPy code use its tensors.
        ways: list[tuple[_Reference, Request]] = [(natives[0], request), (numpy, request)]
        ways += [(narrower, request) for narrower in natives[1:]]
        if request.record:
            unrecorded = replace(request, sources=(), record=False)
            ways += [(reference, unrecorded) for reference in natives]
        return ways

    def _try(self, evaluator: Evaluator, values: Values, request: Request) -> Outcome | Exception:
        try:
            return evaluator.run(values, request)
        except Exception as error:
            if is_out_of_memory(self._case.adapter, error):
                raise
            return error
