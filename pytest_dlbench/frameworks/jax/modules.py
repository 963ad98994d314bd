"""JAX has pure functions and no modules. This is the least that lets one hold the zoo's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.frameworks.jax import layer_names, tensors
from pytest_dlbench.frameworks.jax.tensors import Parameter

# For each transformation under way, what its function has assigned. A tracer must not outlive it.
_ASSIGNED: list[dict[Parameter, Any]] = []


def assign(parameter: Parameter, value: Any) -> None:
    """Give it a new value, now or once the transformation under way has returned."""
    if _ASSIGNED:
        _ASSIGNED[-1][parameter] = value
    else:
        parameter.value = value


@jax.tree_util.register_dataclass
@dataclass
class Assignments:
    """New values for parameters, as a pytree that a transformed function can return."""

    values: list[Any]
    parameters: tuple[Parameter, ...] = field(metadata={"static": True})

    def apply(self) -> None:
        for parameter, value in zip(self.parameters, self.values, strict=True):
            assign(parameter, value)


def purely(
    run: Callable[[], Any], parameters: Sequence[Parameter], values: Sequence[Any]
) -> tuple[Any, Assignments]:
    """`run` with these values in the parameters, and what it would have assigned."""
    before = [parameter.value for parameter in parameters]
    assigned: dict[Parameter, Any] = {}
    _ASSIGNED.append(assigned)
    try:
        for parameter, value in zip(parameters, values, strict=True):
            parameter.value = value
        return run(), Assignments(list(assigned.values()), tuple(assigned))
    finally:
        _ASSIGNED.pop()
        for parameter, value in zip(parameters, before, strict=True):
            parameter.value = value


@dataclass
class RunMode:
    """How modules run. With `fused`, each layer is one compiled call.

    `names_layers` is for the profiler, in whose trace each layer then has its name.
    """

    training: bool = False
    mixed: bool = False
    fused: bool = True
    watch: PartHook | None = None
    names_layers: bool = False


RUN_MODE = RunMode()


class Module:
    """A layer or network of the zoo, with its weights.

    Args:
        run: Computes it, given the module and the inputs.

    Attributes:
        plain: For a layer with no weights, its bare function, which is quicker to call.
    """

    def __init__(
        self,
        name: str,
        kind: str,
        run: Callable[..., Any],
        parameters: Mapping[str, Parameter],
        children: Mapping[str, "Module"],
    ) -> None:
        self._run = run
        self.parameters = parameters
        self.children = children
        self.plain: Callable[..., Any] | None = None
        self.part = Part(name, kind, frozenset(map(id, parameters.values())))

    def __call__(self, *inputs: Any) -> Any:
        if watch := RUN_MODE.watch:
            return watch(self.part, False, self._run(self, *watch(self.part, True, inputs)))
        if RUN_MODE.names_layers:
            with layer_names.named(self.part):
                return self._run(self, *inputs)
        return self._run(self, *inputs)

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class JaxVariable:
    """A module's parameter, as the check loads and restores it."""

    def __init__(self, parameter: Parameter) -> None:
        self.key = id(parameter)
        self.tensor = parameter
        self._original = parameter.value
        self.trainable = parameter.trainable

    def load(self, array: Array, dtype: str, device: str) -> None:
        self.tensor.value = tensors.create(array, dtype, device)

    def restore(self) -> None:
        self.tensor.value = self._original


class JaxModules:
    """The zoo's modules that a callable uses."""

    def __init__(self, found: Mapping[str, Module]) -> None:
        every = [(prefix, module) for prefix, root in found.items() for module in root.walk()]
        self.variables: dict[str, Variable] = {
            ".".join(filter(None, (prefix, module.part.name, name))): JaxVariable(parameter)
            for prefix, module in every
            for name, parameter in module.parameters.items()
        }
        self.parts = [module.part for _, module in every]
        self.has_modes = bool(every)

    def prepare(self, dtype: str, training: bool, seed: int) -> None:
        RUN_MODE.training = training
        RUN_MODE.mixed = dtype == "autocast"

    @contextmanager
    def watched(self, watch: PartHook, dtype: str) -> Iterator[None]:
        before, RUN_MODE.watch = RUN_MODE.watch, watch
        try:
            yield
        finally:
            RUN_MODE.watch = before

    def restore(self) -> None:
        RUN_MODE.training = RUN_MODE.mixed = False
