"""A model's reference, and the comparison of what the model computes with it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_dlbench.adapter import SupportsAutograd, is_out_of_memory, supports
from pytest_dlbench.checks.case import Case
from pytest_dlbench.checks.closeness import Tensors
from pytest_dlbench.checks.faults import Discard, Fault, summary
from pytest_dlbench.checks.implementation import Implementation
from pytest_dlbench.checks.numpy_reference import NumPyCode
from pytest_dlbench.checks.request import Evaluator, Request, Values
from pytest_dlbench.checks.tensor_names import is_output


class ModelReference:
    """A reference, run in float64.

    Attributes:
        followed: The model's variables whose other values it would take on.
        is_native: It is in the model's framework, and so defines the gradients too.
        is_zoo: It is the zoo's own NumPy description of the network.
    """

    def __init__(self, case: Case, fn: Callable[..., Any]) -> None:
        self._adapter = case.adapter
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

    def truth_for(self, got: Tensors, given: Values, request: Request) -> Tensors:
        """What `got` should be. Raises `Discard` or `Fault` if the two cannot be compared."""
        returned = tuple(name for name in got if is_output(name))
        request = replace(request, outputs=request.outputs or returned)
        try:
            truth = request.tensors(self.evaluator.run(given, request))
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
