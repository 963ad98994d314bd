"""JAX has pure functions and no modules. This is the least that lets one hold the zoo's weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax

from pytest_dlbench.adapter import Array, Part, PartHook, Variable
from pytest_dlbench.frameworks.jax import tensors
from pytest_dlbench.frameworks.jax.tensors import Parameter

# For each transformation under way, what its function has assigned. A tracer must not outlive it.
_ASSIGNED: list[dict[Parameter, Any]] = []


def assign(parameter: Parameter, value: Any) -> None:
    if _ASSIGNED:
        _ASSIGNED[-1][parameter] = value
    else:
        parameter.value = value


@jax.tree_util.register_dataclass
@dataclass
class Assignments:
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
class Setting:
    """How modules run. With `fused`, each layer is one compiled call."""

    training: bool = False
    mixed: bool = False
    fused: bool = True
    watch: PartHook | None = None


SETTING = Setting()


class Module:
    """`run` computes it, given the module and the inputs. `plain` does, if it holds nothing."""

    def __init__(
        self,
        name: str,
        kind: str,
        run: Callable[..., Any],
        parameters: Mapping[str, Parameter],
        children: Mapping[str, "Module"],
    ) -> None:
        self._run, self.parameters, self.children = run, parameters, children
        self.plain: Callable[..., Any] | None = None
        self.part = Part(name, kind, frozenset(map(id, parameters.values())))

    def __call__(self, *inputs: Any) -> Any:
        if (watch := SETTING.watch) is None:
            return self._run(self, *inputs)
        return watch(self.part, False, self._run(self, *watch(self.part, True, inputs)))

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class JaxVariable:
    def __init__(self, parameter: Parameter) -> None:
        self.key, self.tensor, self._original = id(parameter), parameter, parameter.value
        self.trainable = parameter.trainable

    def load(self, array: Array, dtype: str, device: str) -> None:
        self.tensor.value = tensors.create(array, dtype, device)

    def restore(self) -> None:
        self.tensor.value = self._original


class JaxModules:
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
        SETTING.training, SETTING.mixed = training, dtype == "autocast"

    @contextmanager
    def watched(self, watch: PartHook, dtype: str) -> Iterator[None]:
        before, SETTING.watch = SETTING.watch, watch
        try:
            yield
        finally:
            SETTING.watch = before

    def restore(self) -> None:
        SETTING.training = SETTING.mixed = False
