"""Calls an Equinox module that was given by itself, as its users would call it.

Most take one sample and are mapped over the batch. One with dropout takes a key for each sample.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from pytest_dlbench.frameworks.jax import libraries, tensors
from pytest_dlbench.frameworks.jax.tensors import Parameter


def _signature(module: Any) -> inspect.Signature:
    module = libraries.unjitted(module)
    return inspect.signature(getattr(module, "__wrapped__", module))


def _numbers_of_key(seed: int) -> Any:
    return jax.random.key_data(jax.random.key(np.uint32(seed)))


class EquinoxCall:
    """The call of one module. `key` holds the numbers of the key that it gets, if it takes one."""

    def __init__(self, module: Any) -> None:
        self._module = module
        takes_key = "key" in _signature(module).parameters
        self.key = Parameter(_numbers_of_key(0), trainable=False) if takes_key else None
        self._is_mapped: bool | None = None

    def seed(self, seed: int) -> None:
        if self.key:
            self.key.value = _numbers_of_key(seed)

    def settle(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """It is mapped if only that works. The first call decides, so that all sizes agree."""
        if self._is_mapped is None:
            works = [self._works(call, args, kwargs) for call in (self._whole, self._mapped)]
            self._is_mapped = works == [False, True]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._mapped if self._is_mapped else self._whole
        result = call(args, self._with_key(args, kwargs))
        # A new state is no part of a loss.
        return jax.tree.map(
            lambda node: jax.lax.stop_gradient(node) if _is_state(node) else node,
            result,
            is_leaf=_is_state,
        )

    def _works(
        self, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> bool:
        # If neither way works, the real call will say why.
        with suppress(Exception):
            args, kwargs = with_new_states((args, self._with_key(args, kwargs)))
            jax.make_jaxpr(lambda: call(args, kwargs) is None)()
            return True
        return False

    def _with_key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.key is None:
            return kwargs
        if "key" in _signature(self._module).bind_partial(*args, **kwargs).arguments:
            return kwargs
        return {**kwargs, "key": jax.random.wrap_key_data(self.key.value)}

    def _whole(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._module(*args, **kwargs)

    def _mapped(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """All samples share an `eqx.nn.State`, and each gets its own part of a key."""
        equinox = sys.modules["equinox"]
        leaves, structure = jax.tree.flatten((args, kwargs), _is_state)
        size = next(len(leaf) for leaf in leaves if _has_samples(leaf))
        leaves = [jax.random.split(leaf, size) if _is_one_key(leaf) else leaf for leaf in leaves]
        batched, shared = equinox.partition(leaves, _has_samples, is_leaf=_is_state)

        def on_sample(sample: Any) -> Any:
            args, kwargs = structure.unflatten(equinox.combine(sample, shared, is_leaf=_is_state))
            return equinox.partition(self._module(*args, **kwargs), _is_state, is_leaf=_is_state)

        results = jax.vmap(on_sample, out_axes=(None, 0), axis_name=self._axis_name())(batched)
        return equinox.combine(*results, is_leaf=_is_state)

    def _axis_name(self) -> Any:
        """The one over which its batch norms take their statistics."""
        layers = libraries.open_module(self._module).submodules(self._module).values()
        return next((layer.axis_name for layer in layers if hasattr(layer, "axis_name")), None)


def with_new_states(arguments: Any) -> Any:
    """A call uses up the `eqx.nn.State` that it is given."""
    if "equinox" not in sys.modules or not any(
        map(_is_state, jax.tree.leaves(arguments, _is_state))
    ):
        return arguments
    return jax.tree.map(lambda leaf: leaf, arguments)


def _is_state(node: Any) -> bool:
    return isinstance(node, sys.modules["equinox"].nn.State)


def _has_samples(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.ndim > 0


def _is_one_key(leaf: Any) -> bool:
    return tensors.is_key(leaf) and not leaf.ndim
