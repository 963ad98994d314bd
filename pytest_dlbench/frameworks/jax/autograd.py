"""Backward passes in JAX."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from pytest_dlbench.frameworks.jax.modules import purely
from pytest_dlbench.frameworks.jax.tensors import Parameter


class JaxTape:
    """A forward pass through `jax.vjp`."""

    def __init__(
        self,
        run: Callable[[Sequence[Any]], dict[str, Any]],
        sources: Sequence[Any],
        nested: bool = False,
    ) -> None:
        boxed = [isinstance(source, Parameter) for source in sources]
        names: list[str] = []

        def function(arrays: list[Any]) -> tuple[dict[str, Any], Any]:
            held = [array for array, is_boxed in zip(arrays, boxed, strict=True) if is_boxed]
            parameters = [source for source in sources if isinstance(source, Parameter)]
            outputs, assignments = purely(lambda: run(arrays), parameters, held)
            names.extend(outputs)
            tracked = {name: y for name, y in outputs.items() if _is_tracked(y)}
            others = {name: y for name, y in outputs.items() if name not in tracked}
            return tracked, (others, assignments)

        arrays = [s.value if is_boxed else s for s, is_boxed in zip(sources, boxed, strict=True)]
        self._tracked, self._backward, (others, assignments) = jax.vjp(
            function, arrays, has_aux=True
        )
        assignments.apply()
        self.outputs = {name: (self._tracked | others)[name] for name in names}
        self.tracked = set(self._tracked)

    def gradients(self, upstream: Mapping[str, Any]) -> Sequence[Any]:
        zeros = {
            name: jnp.zeros_like(y) for name, y in self._tracked.items() if name not in upstream
        }
        gradients: list[Any] = self._backward({**zeros, **upstream})[0]
        return gradients

    def leaves(self) -> Sequence[Any]:
        return ()


def _is_tracked(output: Any) -> bool:
    return isinstance(output, jax.core.Tracer) and jnp.issubdtype(output.dtype, jnp.floating)


def tap(tensor: Any, on_value: Callable[[Any], Any], on_gradient: Callable[[Any], Any]) -> Any:
    if not isinstance(tensor, jax.core.Tracer):
        return on_value(tensor)
    return _TAP.bind(tensor, on_value=on_value, on_gradient=on_gradient)


def _identity(name: str) -> Primitive:
    """Unlike the rules of a `custom_vjp`, a primitive is given real arrays inside `vmap` too."""
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **handlers: x)
    mlir.register_lowering(primitive, lambda context, x, **handlers: [x])
    batching.defvectorized(primitive)
    return primitive


def _tap_forward(primals: Any, tangents: Any, **handlers: Any) -> tuple[Any, Any]:
    return _TAP.bind(*primals, **handlers), _TAP_OF_TANGENT.bind(*tangents, **handlers)


def _tap_backward(gradient: Any, _: Any, on_value: Any, on_gradient: Any) -> list[Any]:
    return [tap(ad.instantiate_zeros(gradient), on_gradient, on_value)]


_TAP = _identity("dlbench_tap")
_TAP.def_impl(lambda x, on_value, on_gradient: on_value(x))
ad.primitive_jvps[_TAP] = _tap_forward
_TAP_OF_TANGENT = _identity("dlbench_tap_of_tangent")
_TAP_OF_TANGENT.def_impl(lambda x, **handlers: x)
ad.deflinear2(_TAP_OF_TANGENT, _tap_backward)
