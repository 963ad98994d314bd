"""A model's reference, and the comparison of what the model computes with it."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import Array, Part, SupportsAutograd, Tensor, is_out_of_memory, supports
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.closeness import (
    Tensors,
    require_close,
    require_same_integers,
    scales_when_rounded,
)
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Discard, Fault, summary
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.model.passes import Boundary, BoundaryHook, Passes, name_of
from pytest_dlbench.checks.model.shared_code import SharedCode, find_shared_code
from pytest_dlbench.checks.numpy_reference import NumPyCode
from pytest_dlbench.checks.precision import FORMATS
from pytest_dlbench.checks.request import Evaluator, Outcome, Request, Values
from pytest_dlbench.checks.tensor_names import is_output
from pytest_dlbench.checks.tolerance import finite_part


class ModelReference:
    """A reference, run in float64.

    Attributes:
        followed: The model's variables whose other values it would take on.
        is_native: It is in the model's framework, and so defines the gradients too.
        is_zoo: It is the zoo's own NumPy description of the network.
    """

    def __init__(self, case: Case, fn: Callable[..., Any]) -> None:
        self._adapter = case.adapter
        self._passes = Passes(case)
        self._refuses_fp64 = False
        self.is_zoo = isinstance(fn, NumPyCode)
        numpy = case.numpy_reference(fn)
        self.evaluator: Evaluator
        if numpy.is_certain or not supports(case.adapter, SupportsAutograd):
            self.evaluator = numpy
            self.followed = set(case.trainable) if numpy.parameters else set()
        else:
            native, self.followed = case.native_reference(fn)
            self.evaluator = replace(native, dtype="fp64", widens_on_use=True)
        self.is_native = isinstance(self.evaluator, Implementation)

    @classmethod
    def of(cls, case: Case, fn: Callable[..., Any] | None) -> "ModelReference | None":
        """A model that is its own reference has none."""
        if fn is None or fn is case.kernel.fn:
            return None
        return cls(case, fn)

    @property
    def description(self) -> str:
        return "reference in fp64" if self.is_native else "NumPy reference in fp64"

    def shared_code(self, example: Example, phases: Collection[str]) -> SharedCode:
        if not isinstance(self.evaluator, Implementation):
            return SharedCode()
        passes = self._passes
        request = passes.request(example, "backward" if "backward" in phases else "forward")
        given = passes.case.values(example, example.seed)
        return find_shared_code(passes, self.evaluator, given, request)

    def run(self, given: Values, request: Request) -> Outcome:
        """If it refuses float64, it is run part by part, as the model is."""
        try:
            if not self._refuses_fp64:
                return self.evaluator.run(given, request)
        except Exception as error:
            if is_out_of_memory(self._adapter, error) or not self.is_native:
                raise
        assert isinstance(self.evaluator, Implementation)
        try:
            outcome = self._passes.run(self.evaluator, given, request)
        except Fault as fault:
            raise fault.__cause__ or fault from None
        self._refuses_fp64 = True
        return outcome

    def require_agreement(
        self, got: Tensors, truth: Tensors, given: Values, request: Request, least: float
    ) -> None:
        """Raise `Fault` unless the model's tensors in float64 are the reference's.

        An error of `least` is allowed in any case.
        """
        case = self._passes.case
        floors = (FORMATS[dtype].floor for dtype in ("fp64", *case.narrow_parts.values()))
        floor = max(least, case.tolerance, *floors)
        when = "against the reference in float64, "
        scales = scales_when_rounded(truth) if case.narrow_parts else None
        try:
            require_close(got, truth, floor, when, scales)
        except Fault as fault:
            if is_output(fault.tensor or "") and (
                part := self._first_different_part(given, request, floor)
            ):
                fault.advice = f"The first to differ from its namesake there is {name_of(part)}."
            raise
        require_same_integers(got, truth, when)

    def _first_different_part(self, given: Values, request: Request, floor: float) -> Part | None:
        """The first that makes another result of the same inputs than the reference's namesake."""
        if not isinstance(self.evaluator, Implementation):
            return None
        request = replace(request, sources=())
        try:
            theirs = {
                key: array for key, _, array in self._at_boundaries(self.evaluator, given, request)
            }
            ours = self._at_boundaries(self._passes.in_fp64, given, request)
        except Fault:
            return None
        for key, boundary, array in ours:
            if key in theirs and theirs[key].shape == array.shape:
                try:
                    require_close({"": finite_part(array)}, {"": finite_part(theirs[key])}, floor)
                except Fault:
                    return boundary.computed_by
        return None

    def _at_boundaries(
        self, model: Implementation, given: Values, request: Request
    ) -> list[tuple[Hashable, Boundary, Array]]:
        """Each tensor that enters or leaves a part, with a key that goes by the part's name."""
        found: list[tuple[Hashable, Boundary, Array]] = []
        counts: Counter[Hashable] = Counter()

        def keep(boundary: Boundary, tensor: Tensor) -> Tensor:
            place = boundary.part.name, boundary.entering
            counts[place] += 1
            found.append(((place, counts[place]), boundary, self._adapter.to_numpy(tensor)))
            return self._adapter.copy(tensor)

        hook = BoundaryHook(self._passes.case, keep, lambda _, gradient: gradient)
        self._passes.run(model, given, request, hook)
        return found

    def truth_for(self, got: Tensors, given: Values, request: Request) -> Tensors:
        """What `got` should be. Raises `Discard` or `Fault` if the two cannot be compared."""
        returned = tuple(name for name in got if is_output(name))
        request = replace(request, outputs=request.outputs or returned)
        try:
            truth = request.tensors(self.run(given, request))
        except Exception as error:
            if is_out_of_memory(self._adapter, error):
                raise
            raise Discard(f"the reference raised {summary(error)}") from error
        if not truth.keys() >= set(returned):
            raise Discard("the reference does not return the same tensors")
        if unmatched := set(request.outputs) - truth.keys():
            name = min(unmatched)
            detail = "the call writes it, and the reference does not"
            raise Fault(f"{name} is wrong", detail, tensor=name)
        return truth
