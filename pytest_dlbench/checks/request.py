"""What an implementation is asked to compute, and what comes of it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from pytest_dlbench.adapter import Array, TensorInfo
from pytest_dlbench.checks import layouts, values
from pytest_dlbench.checks.examples import Example
from pytest_dlbench.checks.faults import Fault
from pytest_dlbench.checks.precision import rounded
from pytest_dlbench.checks.sketches import Sketch
from pytest_dlbench.checks.tensor_names import UPSTREAM, gradient_name, is_write, write_name

Values = Mapping[str, Array]


@dataclass(frozen=True)
class Request:
    """What to compute.

    Attributes:
        sources: The tensors to differentiate with respect to. With none, there is no backward pass.
        training: Whether modules run in training mode.
        record: Whether the forward pass records gradients.
        order: At 2, the first-order gradients take the place of the outputs.
        outputs: The kernel's names for its outputs. A reference's are matched to them.
        constant: Outputs that the kernel does not differentiate. They get no upstream gradient.
        ones: Use an upstream gradient of ones instead of a random one.
        seeded: Seed the framework before the call.
        meanwhile: Values for a second call, made before the first one's results are read.
        upstream_scale: Scales the random upstream gradient.
        state_only: Look for no changes in parameters, which spares a copy of every weight.
        added_loss: Give what the layers add to the training loss as one more output.
        weight_penalty: Of that loss, give only what the weights' regularizers add.
        sketches: By source. These gradients are given as their sketches.
        drawn: The upstream gradients so far, by name and shape.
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
    upstream_scale: float = 1.0
    state_only: bool = False
    added_loss: bool = False
    weight_penalty: bool = False
    sketches: Mapping[str, Sketch] = field(default_factory=dict, compare=False, repr=False)
    drawn: dict[tuple[Any, ...], Array] = field(default_factory=dict, compare=False, repr=False)

    def upstream(self, name: str, shape: tuple[int, ...]) -> Array:
        """An output's upstream gradient. It is drawn once, for every implementation."""
        if self.ones:
            return np.ones(shape, np.float32)
        if (name, shape) not in self.drawn:
            array = values.upstream(self.example, name, shape, self.dtype)
            if self.upstream_scale != 1:
                array = rounded(array * self.upstream_scale, self.dtype)
            self.drawn[name, shape] = layouts.conform(self.upstream_layout, array)
        return self.drawn[name, shape]

    @property
    def upstream_layout(self) -> str:
        return self.example.layouts.get(UPSTREAM, "contiguous")

    def tensors(self, outcome: "Outcome") -> dict[str, Array]:
        """All that was computed, under the names that messages use."""
        gradients = {self.gradient_name(name): g for name, g in outcome.gradients.items()}
        state = {write_name(name): array for name, array in outcome.changed.items()}
        # A slot can be overwritten and then replaced. What replaced it is an output, and counts,
        # so the outputs come first for their order and last for their values.
        return {**outcome.outputs, **gradients, **state} | outcome.outputs

    def gradient_name(self, source: str) -> str:
        return gradient_name(source, self.order)

    def named(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """`found` under the kernel's names, matched by their paths or else by their order."""
        ours = [name for name in self.outputs if not is_write(name)]
        theirs = [name for name in found if not is_write(name)]
        if set(ours) == set(theirs) or len(ours) != len(theirs):
            return dict(found)
        by_path = {_as_attributes(name): name for name in theirs}
        if by_path.keys() == set(map(_as_attributes, ours)) and len(by_path) == len(ours):
            theirs = [by_path[_as_attributes(name)] for name in ours]
        returned = {name: found[other] for name, other in zip(ours, theirs, strict=True)}
        return returned | {name: value for name, value in found.items() if is_write(name)}


def _as_attributes(path: str) -> str:
    """A dict's "['keys']" is an object's ".keys"."""
    return re.sub(r"\['(\w+)'\]", r".\1", path)


@dataclass
class Outcome:
    """What an implementation computed for a request.

    Attributes:
        gradients: By source. One that the backward pass did not reach is zero, and in `missing`.
        changed: Arguments and variables that the call left with other values, and those values.
        infos: The shape, dtype and device of each output that is a tensor.
        tracked: The outputs from which a gradient can flow back.
        in_objects: The outputs that were found in ordinary objects, returned or given.
        unknown_parameters: Trainable variables that the call used and `discovery` had not found.
        seconds: What each phase took, for the kernel on the timed values.
        fault: What the guards saw the kernel do wrong, whatever it computed.
    """

    outputs: dict[str, Array] = field(default_factory=dict)
    gradients: dict[str, Array] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    changed: dict[str, Array] = field(default_factory=dict)
    infos: dict[str, TensorInfo] = field(default_factory=dict)
    tracked: set[str] = field(default_factory=set)
    in_objects: set[str] = field(default_factory=set)
    unknown_parameters: list[Any] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    fault: Fault | None = None


def mapped(outcome: Outcome, request: Request, change: Callable[[str, Any], Array]) -> Outcome:
    """With `change` applied to every tensor. It is also given the name that messages use."""
    return replace(
        outcome,
        outputs={name: change(name, tensor) for name, tensor in outcome.outputs.items()},
        gradients={
            source: change(request.gradient_name(source), tensor)
            for source, tensor in outcome.gradients.items()
        },
        changed={
            path: change(write_name(path), tensor) for path, tensor in outcome.changed.items()
        },
    )


class Evaluator(Protocol):
    """Whatever answers a request: an `Implementation` or a `NumPyReference`."""

    @property
    def dtype(self) -> str: ...

    def run(self, values: Values, request: Request) -> Outcome: ...
