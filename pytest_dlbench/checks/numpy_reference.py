"""A reference written in NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.checks.arguments import Arguments
from pytest_dlbench.checks.examples import SCALES
from pytest_dlbench.checks.faults import UnknownRange
from pytest_dlbench.checks.implementation import SEED_LIMIT
from pytest_dlbench.checks.outputs import as_array, split_outputs
from pytest_dlbench.checks.request import Outcome, Request, Values
from pytest_dlbench.checks.rounded_to_fp16 import RoundedToFp16, following
from pytest_dlbench.checks.tensor_names import write_name

_NUMERIC = np.ndarray | np.generic | float | int


@dataclass(frozen=True)
class NumPyCode:
    """A reference that is known to take arrays, so that nobody need try it on tensors."""

    fn: Callable[[Sequence[Array], bool], Array]

    def __call__(self, *inputs: Array, training: bool = False) -> Array:
        return self.fn(inputs, training)


@dataclass(frozen=True)
class NumPyReference:
    """A reference that takes arrays, and so has no backward pass.

    Attributes:
        parameters: If the function takes `parameters=`, the name of each variable's values, by
            the name that the function knows it under.
        takes_mode: Whether the function is to be given `training=`.
    """

    arguments: Arguments
    fn: Callable[..., Any]
    parameters: dict[str, str] | None
    takes_mode: bool
    dtype: str = "fp64"

    @property
    def is_certain(self) -> bool:
        """Whether the function can only be NumPy code."""
        return self.parameters is not None or isinstance(self.fn, NumPyCode)

    def run(self, values: Values, request: Request) -> Outcome:
        conversions: list[Any] = []
        arrays = {
            slot.name: self._argument(values[slot.name], conversions)
            for slot in self.arguments.slots
        }
        fn = partial(self.fn, **self._extra_keywords(values, request, conversions))
        np.random.seed(request.example.seed % SEED_LIMIT)
        returned, written = self.arguments.call(fn, arrays, request.outputs, values)
        if request.example.regime in SCALES and not conversions:
            _require_rounded(list(arrays.values()), [leaf.value for leaf in returned])
        # NumPy code often works in its arguments' memory, and means nothing by it.
        overwritten = {
            write_name(slot.name): arrays[slot.name]
            for slot in self.arguments.slots
            if slot.in_object or slot.name in self.arguments.inplace
        }
        found = {leaf.path: leaf.value for leaf in returned} | overwritten | written
        found = {name: as_array(x) for name, x in found.items() if isinstance(x, _NUMERIC)}
        given = {
            slot.name: self._copy(values[slot.name])
            for slot in self.arguments.slots
            if write_name(slot.name) in found
        }
        outputs, changed = split_outputs(
            request.named(found), written, self.arguments, given, request
        )
        return Outcome(outputs=outputs, changed=changed)

    def _extra_keywords(
        self, values: Values, request: Request, conversions: list[Any]
    ) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        if self.takes_mode:
            keywords["training"] = request.training
        if self.parameters is not None:
            keywords["parameters"] = {
                theirs: self._argument(values[ours], conversions)
                for theirs, ours in self.parameters.items()
            }
        return keywords

    def _argument(self, array: Array, conversions: list[Any]) -> Array:
        if self.dtype == "fp16" and array.dtype.kind == "f":
            return following(self._copy(array), conversions)
        return self._copy(array)

    def _copy(self, array: Array) -> Array:
        return array.astype(self._float_dtype if array.dtype.kind == "f" else array.dtype)

    @property
    def _float_dtype(self) -> type:
        # NumPy has no bf16. float32 has the same range, which is all that it is consulted for.
        return np.float64 if self.dtype == "fp64" else np.float32


def _require_rounded(arguments: Sequence[Array], results: Sequence[Any]) -> None:
    """Code that starts with `np.asarray` has shed the rounding to fp16, and never overflows."""
    was_given = any(isinstance(array, RoundedToFp16) for array in arguments)
    in_float32 = [x for x in results if getattr(x, "dtype", None) == np.float32]
    if was_given and not all(isinstance(x, RoundedToFp16) for x in in_float32):
        raise UnknownRange("the NumPy reference does not show whether fp16 overflows here")
