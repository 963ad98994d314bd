"""A large model's weights, which the check reads from the user's own tensors as it needs them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pytest_dlbench.adapter import (
    Adapter,
    Array,
    Shape,
    SupportsLargeWeights,
    Variable,
    WeightValues,
    supports,
)
from pytest_dlbench.checks import thresholds


@dataclass(frozen=True, eq=False)
class StoredWeight(NDArrayOperatorsMixin):
    """Stands among an example's values for an array, which it makes only when used as one.

    A variable is loaded from it with no such array.
    """

    adapter: SupportsLargeWeights
    values: WeightValues

    @property
    def shape(self) -> Shape:
        return tuple(self.values.source.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64 if self.values.shift else np.float32)

    def rounded(self, dtype: str) -> Array:
        return cast(Array, replace(self, values=replace(self.values, rounding=dtype)))

    def shifted(self, left: Array, right: Array) -> Array:
        return cast(Array, replace(self, values=replace(self.values, shift=(left, right))))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        array = self.adapter.read_weight(self.values)
        return np.array(array, dtype) if copy else np.asarray(array, dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        arrays = [np.asarray(value) if as_stored(value) else value for value in inputs]
        return getattr(ufunc, method)(*arrays, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


def as_stored(array: Array) -> StoredWeight | None:
    found: object = array
    return found if isinstance(found, StoredWeight) else None


def stored_for(variable: Variable, array: Array) -> StoredWeight | None:
    """None unless the variable can be loaded from it. A reference's may be of another kind."""
    stored = as_stored(array)
    if stored is None or stored.adapter.source_of(variable) is None:
        return None
    return stored


def initial_values(adapter: Adapter, variables: Mapping[str, Variable]) -> dict[str, Array]:
    """Copies of the variables' values. A large model's large weights get a `StoredWeight`."""
    stored = _stored_weights(adapter, variables)
    if sum(weight.size for weight in stored.values()) <= thresholds.LARGE_MODEL:
        stored = {}
    return {
        name: cast(Array, stored[name]) if name in stored else adapter.to_numpy(variable.tensor)
        for name, variable in variables.items()
    }


def _stored_weights(adapter: Adapter, variables: Mapping[str, Variable]) -> dict[str, StoredWeight]:
    if not supports(adapter, SupportsLargeWeights):
        return {}
    sources = {name: adapter.source_of(variable) for name, variable in variables.items()}
    weights = {
        name: StoredWeight(adapter, WeightValues(source))
        for name, source in sources.items()
        if source is not None
    }
    return {
        name: weight
        for name, weight in weights.items()
        if weight.ndim > 1 and weight.size >= thresholds.LARGE_WEIGHT
    }
