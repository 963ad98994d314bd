"""What every layer of the zoo states about itself."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

import numpy as np

from pytest_dlbench.adapter import Array, Built, Shape
from pytest_dlbench.errors import CannotRun

Weights = Mapping[str, Array]
_Self = TypeVar("_Self", bound="Layer")


class Layer:
    """A description of a layer, from which each framework builds its own.

    Shapes and weights are laid out as in torch: NCHW images, and outputs first in a weight.
    """

    takes_images: ClassVar[bool] = False
    _seed: ClassVar[int] = 0

    def initial(self, rng: np.random.Generator) -> Weights:
        """Draw its weights."""
        return {}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        """Its output, computed in NumPy."""
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        """The shape of its output, if it takes one input as the layers of a network do."""
        return shape

    def multiply_adds(self, shapes: Sequence[Shape]) -> int | None:
        """The multiply-adds of its forward pass, if its work is matrix products."""
        return None

    def elements_unread(self, shapes: Sequence[Shape]) -> int:
        """The number of its weights that the forward pass does not touch."""
        return 0

    def seeded(self: _Self, seed: int) -> _Self:
        """The same layer with other weights."""
        other = copy.copy(self)
        vars(other)["_seed"] = seed
        return other

    def weights(self) -> Weights:
        """Its weights in fp32, which are the same every time."""
        initial = self.initial(np.random.default_rng(self._seed))
        return {name: array.astype(np.float32, copy=False) for name, array in initial.items()}


def uniform(rng: np.random.Generator, shape: Shape, fan_in: int, gain: float = 1.0) -> Array:
    """Values within `gain / sqrt(fan_in)` of zero. The work is in place, since they may be many."""
    array = rng.random(shape, np.float32)
    array -= 0.5
    array *= 2 * gain / math.sqrt(fan_in)
    return array


def near_one(rng: np.random.Generator, size: int) -> Array:
    return rng.uniform(0.5, 1.5, size)


@dataclass(frozen=True, init=False)
class Function(Layer):
    """An operator with no weights: its NumPy reference, and its dotted name in each framework.

    `Function(np.tanh, torch="tanh", tensorflow="math.tanh")`
    """

    numpy: Callable[..., Array]
    names: tuple[tuple[str, str], ...]

    def __init__(self, numpy: Callable[..., Array], **names: str) -> None:
        self.__dict__.update(numpy=numpy, names=tuple(names.items()))

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return self.numpy(*inputs)

    def find(self, framework: Any) -> Built:
        """The operator in a framework, which is given as its top-level module."""
        name = dict(self.names).get(framework.__name__)
        if name is None:
            raise CannotRun(f"this Function has no {framework.__name__}= name")
        return Built(attrgetter(name)(framework))
