"""Mixed precision, compiling and training steps in JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from pytest_dlbench.adapter import Stepper
from pytest_dlbench.frameworks.jax import optimizers
from pytest_dlbench.frameworks.jax.modules import RUN_MODE, Module, purely
from pytest_dlbench.frameworks.jax.tensors import Parameter
from pytest_dlbench.optimizers import Recipe


def to_bf16(tree: Any) -> Any:
    """Cast the fp32 arrays in a pytree."""
    return jax.tree.map(
        lambda x: x.astype(jnp.bfloat16) if getattr(x, "dtype", None) == jnp.float32 else x, tree
    )


def autocast(fn: Callable[..., Any], device: str) -> Callable[..., Any]:
    """JAX has no autocast. Its users cast the arguments, and keep norms' weights in fp32."""
    if isinstance(fn, Module):
        return fn
    return lambda *args, **kwargs: fn(*to_bf16(args), **to_bf16(kwargs))


def compiled(
    fn: Callable[..., Any], mode: str, variables: Sequence[Parameter]
) -> Callable[..., Any]:
    if mode == "eager":
        plain = fn.plain if isinstance(fn, Module) and not RUN_MODE.mixed else None
        return plain or partial(_unfused, fn)
    if not variables:
        # A new function each time: jit shares its traces between wrappers of one callable.
        whole: Callable[..., Any] = jax.jit(lambda *args, **kwargs: fn(*args, **kwargs))
        return whole

    def pure(values: list[Any], arguments: Any) -> Any:
        args, kwargs = _as_given(arguments)
        return purely(lambda: fn(*args, **kwargs), variables, values)

    jitted = jax.jit(pure)

    def call(*args: Any, **kwargs: Any) -> Any:
        values = [variable.value for variable in variables]
        result, assignments = jitted(values, _for_jit(args, kwargs))
        assignments.apply()
        return result

    return call


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Setting:
    """An argument such as a flag, which `jit` is not to trace."""

    value: Any


def _for_jit(args: Sequence[Any], kwargs: Any) -> Any:
    """A module's users make its plain arguments static, as `filter_jit` does."""
    if not kwargs and all(isinstance(arg, jax.Array) for arg in args):
        return args, kwargs
    return jax.tree.map(
        lambda leaf: leaf if hasattr(leaf, "dtype") else _Setting(leaf), (args, kwargs)
    )


def _as_given(arguments: Any) -> Any:
    return jax.tree.map(
        lambda leaf: leaf.value if isinstance(leaf, _Setting) else leaf,
        arguments,
        is_leaf=lambda node: isinstance(node, _Setting),
    )


def _unfused(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    RUN_MODE.fused = False
    try:
        return fn(*args, **kwargs)
    finally:
        RUN_MODE.fused = True


def loss(output: Any, labels: Any) -> Any:
    wide = output.astype(jnp.promote_types(output.dtype, jnp.float32))
    if labels is None:
        return jnp.mean(wide * wide)
    return -jnp.take_along_axis(jax.nn.log_softmax(wide), labels[..., None], axis=-1).mean()


def trainer(
    fn: Callable[..., Any],
    loss: Callable[[Any, Any], Any],
    trainable: Sequence[Parameter],
    state: Sequence[Parameter],
    recipe: Recipe,
    mode: str,
) -> Stepper:
    optimizer = optimizers.OptaxOptimizer(recipe.optimizer, trainable)

    def objective(weights: list[Any], held: list[Any], labels: Any, arguments: Any) -> Any:
        args, kwargs = _as_given(arguments)
        return purely(
            lambda: loss(fn(*args, **kwargs), labels), [*trainable, *state], [*weights, *held]
        )

    def update(weights: list[Any], slots: Any, held: list[Any], labels: Any, arguments: Any) -> Any:
        with_gradients = jax.value_and_grad(objective, has_aux=True)
        (value, assignments), gradients = with_gradients(weights, held, labels, arguments)
        if recipe.clip:
            norm = jnp.sqrt(sum(map(_sum_of_squares, gradients)))
            gradients = [g * jnp.minimum(1, recipe.clip / norm).astype(g.dtype) for g in gradients]
        return value, optimizer.updated(weights, slots, gradients), assignments

    run = jax.jit(update, donate_argnums=(0, 1)) if mode == "jit" else partial(_unfused, update)

    def step(labels: Any, /, *args: Any, **kwargs: Any) -> Any:
        held = [parameter.value for parameter in state]
        arguments = _for_jit(args, kwargs)
        value, new, assignments = run(optimizer.values, optimizer.state, held, labels, arguments)
        assignments.apply()
        optimizer.keep(*new)
        if mode != "jit":
            # Uncompiled, the loss is ready long before the weights are.
            jax.block_until_ready((value, new))
        return value

    return Stepper(step, optimizer.reset, optimizer.tensors)


def _sum_of_squares(x: Any) -> Any:
    return jnp.square(x.astype(jnp.promote_types(x.dtype, jnp.float32))).sum()
