"""Takes a module of Flax NNX or Equinox apart, and makes another around other arrays.

Neither library is imported here: a user who has such a module has imported it.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp

from pytest_dlbench.frameworks.jax import tensors

# A counter is what a stream of random keys advances.
Role = Literal["weight", "state", "counter"]
# Gives a module's leaves as they are now.
Reader = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class ModuleLeaf:
    """One leaf of a module, with its dotted path. It need not be an array."""

    name: str
    value: Any
    role: Role


class Library(Protocol):
    """One module of the user's, which is never changed."""

    leaves: list[ModuleLeaf]

    def submodules(self, module: Any) -> dict[str, Any]:
        """`module` itself, named "", and all that it holds, by their dotted paths."""

    def rebuilt(self, values: Sequence[Any], training: bool, dtype: str) -> tuple[Any, Reader]:
        """A new module with these leaves, which computes in this mode and dtype."""


def is_module(value: object) -> bool:
    """Equinox's transformed functions are modules too, and count only if they hold arrays."""
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(value, nnx.Module | nnx.Rngs):
        return True
    return is_equinox(value) and (
        hasattr(value, "inference")
        or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    )


def is_equinox(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("equinox"), "Module", ()))


def open_module(module: Any) -> Library:
    return EquinoxModule(module) if is_equinox(module) else FlaxModule(module)


def dotted(*path: object) -> str:
    return ".".join(filter(None, map(str, path)))


def _name(path: Any) -> str:
    return str(jax.tree_util.keystr(path, simple=True, separator="."))


class FlaxModule:
    """Its `nnx.Param`s are trained."""

    def __init__(self, module: Any) -> None:
        self._nnx = sys.modules["flax.nnx"]
        self._graph, state = self._nnx.split(module)
        self._structure = jax.tree.structure(state)
        self.leaves = []
        for path, variable in self._nnx.to_flat_state(state):
            held = jax.tree.leaves(variable)
            for index, value in enumerate(held):
                name = dotted(*path, index if len(held) > 1 else "")
                self.leaves.append(ModuleLeaf(name, value, self._role(variable)))

    def _role(self, variable: Any) -> Role:
        if isinstance(variable, self._nnx.Param):
            return "weight"
        return "counter" if isinstance(variable, self._nnx.RngCount) else "state"

    def submodules(self, module: Any) -> dict[str, Any]:
        nodes = self._nnx.iter_graph(module)
        found = {dotted(*path): node for path, node in nodes if isinstance(node, self._nnx.Module)}
        return {"": module} | found

    def rebuilt(self, values: Sequence[Any], training: bool, dtype: str) -> tuple[Any, Reader]:
        module = self._nnx.merge(self._graph, self._structure.unflatten(values))
        if isinstance(module, self._nnx.Module):
            set_mode = module.train if training else module.eval
            set_mode()
        self._set_dtypes(list(self.submodules(module).values()), dtype)
        # It holds the module's own variables, and none that a call adds.
        state = self._nnx.state(module)
        return module, lambda: jax.tree.leaves(state)

    def _set_dtypes(self, layers: Sequence[Any], dtype: str) -> None:
        """Layers note the dtype that they cast to. One that differs from the rest's was chosen.

        An embedding notes that of its weight if it is given none.
        """
        native = tensors.native_dtype(dtype)
        noted = {_float_dtype(layer, "dtype") for layer in layers if hasattr(layer, "param_dtype")}
        for layer in layers:
            own = _float_dtype(layer, "dtype")
            of_weights = _float_dtype(layer, "param_dtype")
            is_implied = isinstance(layer, self._nnx.Embed) and own == of_weights
            if own and (dtype == "fp64" or noted == {own} or is_implied):
                layer.dtype = native
            if of_weights:
                layer.param_dtype = native


def _float_dtype(layer: Any, attribute: str) -> str | None:
    dtype = vars(layer).get(attribute)
    if not isinstance(dtype, type | jnp.dtype):
        return None
    return str(jnp.dtype(dtype).name) if jnp.issubdtype(dtype, jnp.floating) else None


class EquinoxModule:
    """All its floating-point arrays are trained, as `filter_grad` would have it."""

    def __init__(self, module: Any) -> None:
        self._equinox = sys.modules["equinox"]
        # `filter_jit` hides the module's paths and modes, and is put back around each new one.
        self._is_jitted = is_jitted(module)
        keyed, self._structure = jax.tree_util.tree_flatten_with_path(
            unjitted(module), lambda node: isinstance(node, self._equinox.nn.StateIndex)
        )
        self.leaves = [ModuleLeaf(_name(path), value, "weight") for path, value in keyed]

    def submodules(self, module: Any) -> dict[str, Any]:
        return dict(self._walk("", unjitted(module)))

    def _walk(self, name: str, module: Any) -> Iterator[tuple[str, Any]]:
        yield name, module
        keyed = jax.tree.leaves_with_path(
            module, lambda node: node is not module and is_equinox(node)
        )
        for path, node in keyed:
            if is_equinox(node):
                yield from self._walk(dotted(name, _name(path)), node)

    def rebuilt(self, values: Sequence[Any], training: bool, dtype: str) -> tuple[Any, Reader]:
        module = self._structure.unflatten(values)
        module = self._equinox.nn.inference_mode(module, not training)
        return self._equinox.filter_jit(module) if self._is_jitted else module, lambda: values


def is_jitted(module: Any) -> bool:
    return type(module) is type(sys.modules["equinox"].filter_jit(id))


def unjitted(module: Any) -> Any:
    return module.__wrapped__ if is_jitted(module) else module
