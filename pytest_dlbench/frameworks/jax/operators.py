"""What each layer of the zoo computes, in JAX. Half precisions take their sums in fp32."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pytest_dlbench import zoo
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.frameworks.jax import transformer
from pytest_dlbench.frameworks.jax.tensors import widened
from pytest_dlbench.frameworks.jax.training import loss

Weights = Mapping[str, Any]
# A function of a layer's weights and then its inputs.
LayerFunction = Callable[..., Any]

# The share of a running statistic that a step keeps, as in torch.
_MOMENTUM = 0.9


def _plus(x: Any, broadcast: Any) -> Any:
    return (widened(x) + widened(broadcast)).astype(x.dtype)


@cache
def function_of(layer: zoo.Layer) -> LayerFunction:
    """Batch norm has none, since it changes its statistics. It is `batch_norm`."""
    if layer.takes_images:
        fn = _image_function(layer)
    else:
        fn = _weighted_function(layer) or _operator_function(layer) or _sequence_function(layer)
    if fn is None:
        raise CannotRun(f"the JAX adapter cannot build {type(layer).__name__}")
    return fn


def _weighted_function(layer: zoo.Layer) -> LayerFunction | None:
    match layer:
        case zoo.Dense():
            return _dense
        case zoo.Embedding():
            return lambda w, x: w["weight"][x]
        case zoo.LayerNorm(epsilon=epsilon):
            return partial(_layer_norm, epsilon)
        case zoo.RmsNorm(epsilon=epsilon):
            return lambda w, x: (_unit_rms(widened(x), epsilon) * w["weight"]).astype(x.dtype)
    return None


def _operator_function(layer: zoo.Layer) -> LayerFunction | None:
    match layer:
        case zoo.Gemm(alpha, beta):
            return lambda _, a, b, c: alpha * (a @ b) + beta * c
        case zoo.MatMul():
            return lambda _, a, b: a @ b
        case zoo.Add():
            return lambda _, a, b: a + b
        case zoo.Relu():
            return lambda _, x: jax.nn.relu(x)
        case zoo.Sigmoid():
            return _in_fp32(jax.nn.sigmoid)
        case zoo.Gelu():
            return _in_fp32(partial(jax.nn.gelu, approximate=False))
        case zoo.Softmax():
            return _in_fp32(jax.nn.softmax)
        case zoo.CrossEntropy():
            return _in_fp32(loss)
        case zoo.MeanSquaredError():
            return _in_fp32(lambda x, target: jnp.square(x - target).mean())
    return None


def _sequence_function(layer: zoo.Layer) -> LayerFunction | None:
    match layer:
        case zoo.Lstm():
            return _lstm
        case zoo.Attention(causal):
            return lambda _, query, key, value: transformer.attention(query, key, value, causal)
        case zoo.Heads():
            return lambda _, x: transformer.heads(layer, x)
        case zoo.SwiGlu():
            return lambda _, x: transformer.swiglu(x)
        case zoo.Experts():
            return partial(transformer.experts, layer)
        case zoo.Positions():
            return _add_positions
        case zoo.FirstStep():
            return lambda _, x: x[:, 0]
    return None


def _image_function(layer: zoo.Layer) -> LayerFunction | None:
    match layer:
        case zoo.Conv(bias=True):
            return lambda w, x: _plus(_convolve(layer, x, w["weight"]), w["bias"])
        case zoo.Conv():
            return lambda w, x: _convolve(layer, x, w["weight"])
        case zoo.MaxPool():
            return lambda _, x: _pool(layer, x, -jnp.inf, lax.max)
        case zoo.MeanPool():
            return _in_fp32(lambda x: _pool(layer, x, 0.0, lax.add) / layer.kernel**2)
        case zoo.GlobalMeanPool():
            return _in_fp32(lambda x: x.mean((1, 2)))
        case zoo.AdaptiveMeanPool():
            return lambda _, x: _pool_adaptively(layer, x)
        case zoo.PaddedShortcut(zeros):
            return lambda _, x: jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(zeros, zeros)])
        case zoo.FlatDense():
            return lambda w, x: _dense(w, x.reshape(len(x), -1))
        case zoo.Tokens():
            return _tokens
    return None


def _in_fp32(fn: Callable[..., Any]) -> LayerFunction:
    """`fn`, which has no weights, computed in at least fp32 and rounded back."""
    return lambda _, x, *others: fn(widened(x), *others).astype(x.dtype)


def _dense(weights: Weights, x: Any) -> Any:
    y = x @ weights["weight"]
    return _plus(y, weights["bias"]) if "bias" in weights else y


def _layer_norm(epsilon: float, weights: Weights, x: Any) -> Any:
    centred = widened(x) - widened(x).mean(-1, keepdims=True)
    return (_unit_rms(centred, epsilon) * weights["weight"] + weights["bias"]).astype(x.dtype)


def _add_positions(weights: Weights, x: Any, positions: Any = None) -> Any:
    table = weights["weight"]
    return _plus(x, table[: x.shape[1]] if positions is None else table[positions])


def _tokens(weights: Weights, x: Any) -> Any:
    first = jnp.broadcast_to(weights["weight"], (len(x), 1, x.shape[-1]))
    return jnp.concatenate([first, x.reshape(len(x), -1, x.shape[-1])], axis=1)


def _pool_adaptively(layer: zoo.AdaptiveMeanPool, x: Any) -> Any:
    if x.shape[1:3] == (layer.side, layer.side):
        return x
    rows, columns = (jnp.asarray(layer.matrix(size), x.dtype) for size in x.shape[1:3])
    return jnp.einsum("ih,bhwc,jw->bijc", rows, x, columns)


def _convolve(layer: zoo.Conv, x: Any, weight: Any) -> Any:
    return lax.conv_general_dilated(
        x,
        weight,
        (layer.stride, layer.stride),
        [(layer.pad, layer.pad)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=layer.inputs if layer.depthwise else 1,
    )


def _pool(layer: zoo.MaxPool | zoo.MeanPool, x: Any, start: float, combine: Any) -> Any:
    window = (1, layer.kernel, layer.kernel, 1)
    strides = (1, layer.stride, layer.stride, 1)
    sides = (layer.pad, layer.pad)
    return lax.reduce_window(x, start, combine, window, strides, ((0, 0), sides, sides, (0, 0)))


def batch_norm(
    layer: zoo.BatchNorm, weights: Weights, x: Any, training: bool
) -> tuple[Any, Weights]:
    """The output, and the running statistics that it changes."""
    wide = widened(x)
    state = {}
    mean, variance = widened(weights["running_mean"]), widened(weights["running_var"])
    if training:
        batch = {"running_mean": wide.mean((0, 1, 2)), "running_var": wide.var((0, 1, 2))}
        mean, variance = batch.values()
        for name, new in batch.items():
            mixed = _MOMENTUM * widened(weights[name]) + (1 - _MOMENTUM) * lax.stop_gradient(new)
            state[name] = mixed.astype(weights[name].dtype)
    y = (wide - mean) * (lax.rsqrt(variance + layer.epsilon) * weights["weight"]) + weights["bias"]
    return y.astype(x.dtype), state


def _unit_rms(x: Any, epsilon: float) -> Any:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def _lstm(weights: Weights, x: Any) -> Any:
    def step(carry: Any, projected: Any) -> Any:
        state, cell = carry
        write, forget, new, read = jnp.split(projected + state @ weights["recurrent"], 4, axis=-1)
        cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(write) * jnp.tanh(new)
        state = (jax.nn.sigmoid(read) * jnp.tanh(cell)).astype(x.dtype)
        return (state, cell), state

    zeros = jnp.zeros((len(x), len(weights["recurrent"])), x.dtype)
    projected = widened(x @ weights["input"]) + weights["bias"]
    return lax.scan(step, (zeros, widened(zeros)), projected.swapaxes(0, 1))[1].swapaxes(0, 1)
