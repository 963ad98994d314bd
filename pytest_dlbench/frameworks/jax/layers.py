"""The zoo's layers and networks as JAX functions, on NHWC images."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Array, Built, Shape
from pytest_dlbench.frameworks.jax import operators, transformer
from pytest_dlbench.frameworks.jax.modules import RUN_MODE, Module, assign
from pytest_dlbench.frameworks.jax.tensors import Parameter
from pytest_dlbench.frameworks.jax.training import to_bf16
from pytest_dlbench.zoo.caching import CURRENT, CachedCall, cache_layout

_KEPT_IN_FP32 = (zoo.BatchNorm, zoo.LayerNorm, zoo.RmsNorm)


def build(layer: zoo.Layer, shapes: Sequence[Shape]) -> Built:
    if isinstance(layer, zoo.Function):
        return layer.find(jax)
    module = _module(layer, layer.weights(), "")
    if isinstance(layer, zoo.Network):
        vars(module)["cache_layout"] = cache_layout(layer)
        return Built(module, channels_last=len(shapes[0]) == 4)

    if not module.parameters:
        module.plain = partial(operators.function_of(layer), {})

    def weights(held: Mapping[str, Array]) -> zoo.Weights:
        return {name: held[name].transpose(np.argsort(_axes(layer, held[name]))) for name in held}

    return Built(module, weights, channels_last=layer.takes_images)


def _axes(layer: zoo.Layer, weight: Array) -> tuple[int, ...]:
    """The order in which JAX code has the zoo's axes."""
    if isinstance(layer, zoo.Conv | zoo.Dense | zoo.Lstm) and weight.ndim > 1:
        return (*range(2, weight.ndim), 1, 0)
    if isinstance(layer, zoo.Experts):
        return 0, 2, 1
    return tuple(range(weight.ndim))


def _module(layer: zoo.Layer, weights: zoo.Weights, name: str) -> Module:
    kind = type(layer).__name__
    if isinstance(layer, zoo.Network):
        children = {
            part: _module(inner, zoo.within(weights, part), f"{name}.{part}".lstrip("."))
            for part, inner in layer.parts.items()
        }
        return Module(name, kind, partial(_run_network, layer), {}, children)
    if isinstance(layer, zoo.FlatDense):
        weights = {**weights, "weight": layer.channels_last(weights["weight"])}
    parameters = {
        key: Parameter(jnp.asarray(array.transpose(_axes(layer, array))), "running_" not in key)
        for key, array in weights.items()
    }
    return Module(name, kind, partial(_run_layer, layer), parameters, {})


def _pure(layer: zoo.Layer, training: bool, mixed: bool, weights: Any, *inputs: Any) -> Any:
    if mixed:
        inputs = to_bf16(inputs)
        if not isinstance(layer, _KEPT_IN_FP32):
            weights = to_bf16(weights)
    if isinstance(layer, zoo.BatchNorm):
        return operators.batch_norm(layer, weights, inputs[0], training)
    return operators.function_of(layer)(weights, *inputs), {}


_fused = jax.jit(_pure, static_argnums=(0, 1, 2))
_fused_heads_with_cache = jax.jit(transformer.heads_with_cache, static_argnums=(0, 1))


def _run_layer(layer: zoo.Layer, module: Module, *inputs: Any) -> Any:
    if CURRENT.call is not None and isinstance(layer, zoo.Heads):
        return _run_heads_with_cache(layer, CURRENT.call, inputs[0])
    if CURRENT.call is not None and isinstance(layer, zoo.Positions):
        inputs = (*inputs, CURRENT.call.chunk.positions)
    weights = {name: parameter.value for name, parameter in module.parameters.items()}
    # Only batch norm has two modes, so the other layers are compiled once for both.
    training = RUN_MODE.training and isinstance(layer, zoo.BatchNorm)
    compute = _fused if RUN_MODE.fused else _pure
    y, state = compute(layer, training, RUN_MODE.mixed, weights, *inputs)
    for name, value in state.items():
        assign(module.parameters[name], value)
    return y


def _run_heads_with_cache(layer: zoo.Heads, call: CachedCall, x: Any) -> Any:
    index = call.next_layer()
    compute = _fused_heads_with_cache if RUN_MODE.fused else transformer.heads_with_cache
    y, call.buffers[index] = compute(layer, call.is_prompt, call.chunk, call.buffers[index], x)
    return y


def _run_network(layer: zoo.Network, module: Module, x: Any) -> Any:
    parts = module.children
    match layer:
        case zoo.Residual():
            y = parts["body"](x) + (parts["shortcut"](x) if layer.shortcut else x)
            return jax.nn.relu(y) if layer.relu else y
        case zoo.Concat():
            return jnp.concatenate([x, parts["body"](x)], axis=-1)
        case zoo.Mixture():
            return parts["experts"](x, parts["router"](x))
        case zoo.Tied():
            y = parts["body"](parts["embedding"](x))
            if CURRENT.call is not None:
                y = y[:, -1:]  # Only the last token's logits are wanted.
            return jnp.inner(y, parts["embedding"].parameters["weight"].value.astype(y.dtype))
    for part in parts.values():
        x = part(x)
    return x
