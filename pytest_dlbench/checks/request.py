"""What an implementation is asked to compute, and what comes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pytest_dlbench.adapter import Array, TensorInfo
from pytest_dlbench.checks import layouts, values
from pytest_dlbench.checks.arguments import UPSTREAM
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.precision import rounded

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Request:
    """What to compute.

    Attributes:
        sources: The tensors to differentiate with respect to. With none, there is no backward pass.
        record: Whether the forward pass records gradients.
        order: At 2, the first-order gradients take the place of the outputs.
        outputs: The kernel's names for its outputs. Another side's are matched to them.
        constant: Outputs that the kernel does not differentiate. They get no upstream gradient.
        ones: Use an upstream gradient of ones instead of a random one.
        seeded: Seed the framework before the call.
        meanwhile: Values for a second call, made before the first one's results are read.
        loudness: Scales the random upstream gradient.
        state_only: Look for changes in buffers alone, which spares a copy of every weight.
    """

    example: Example
    dtype: str
    training: bool
    record: bool
    sources: tuple[str, ...] = ()
    order: int = 1
    outputs: tuple[str, ...] = ()
    constant: frozenset[str] = frozenset()
    ones: bool = False
    seeded: bool = True
    meanwhile: Values | None = None
    loudness: float = 1.0
    state_only: bool = False
    drawn: dict[tuple[Any, ...], Array] = field(default_factory=dict, compare=False, repr=False)

    def upstream(self, name: str, shape: tuple[int, ...]) -> Array:
        """The same for every side, whichever asks first."""
        if self.ones:
            return np.ones(shape, np.float32)
        if (name, shape) not in self.drawn:
            array = values.upstream(self.example, name, shape, self.dtype)
            if self.loudness != 1:
                array = rounded(array * self.loudness, self.dtype)
            self.drawn[name, shape] = layouts.conform(self.upstream_layout, array)
        return self.drawn[name, shape]

    @property
    def upstream_layout(self) -> str:
        return self.example.layouts.get(UPSTREAM, "contiguous")

    def tensors(self, outcome: "Outcome") -> dict[str, Array]:
        """All that was computed, under the names that messages use."""
        gradients = {self.gradient_name(name): g for name, g in outcome.gradients.items()}
        state = {f"{name} afterwards": array for name, array in outcome.changed.items()}
        return {**outcome.outputs, **gradients, **state}

    def gradient_name(self, source: str) -> str:
        return f"{'second-order ' * (self.order - 1)}gradient of {source}"

    def named(self, found: Mapping[str, Any]) -> dict[str, Any]:
        if set(found) == set(self.outputs) or len(found) != len(self.outputs):
            return dict(found)
        return dict(zip(self.outputs, found.values(), strict=True))


@dataclass
class Outcome:
    """Attributes:
    gradients: By source. One that the backward pass did not reach is zero, and in `missing`.
    changed: Arguments and variables that the call left with other values, and those values.
    """

    outputs: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Array] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    changed: dict[str, Array] = field(default_factory=dict)
    infos: dict[str, TensorInfo] = field(default_factory=dict)
    tracked: set[str] = field(default_factory=set)
    strangers: list[Any] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)


class Evaluator(Protocol):
    @property
    def dtype(self) -> str: ...

    def run(self, values: Values, request: Request) -> Outcome: ...
