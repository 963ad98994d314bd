"""Optax's optimizers, and users' own."""

from collections.abc import Sequence
from typing import Any

import jax

from pytest_dlbench import optimizers as rules
from pytest_dlbench.adapter import Array, Stepper
from pytest_dlbench.errors import DlbenchError, NotInstalled
from pytest_dlbench.frameworks.jax import tensors
from pytest_dlbench.frameworks.jax.tensors import Parameter


def parameter(array: Array, dtype: str, device: str) -> Parameter:
    return Parameter(tensors.create(array, dtype, device), trainable=True)


def epsilon_at(rule: rules.Update) -> str:
    return "root" if isinstance(rule, rules.Adam) else "square"


def _make(how: Any) -> Any:
    if hasattr(how, "init") and hasattr(how, "update"):
        return how
    try:
        import optax
    except ImportError:
        raise NotInstalled("optax is not installed: run `pip install optax`") from None
    match how:
        case rules.Sgd():
            return optax.sgd(how.learning_rate, how.momentum or None)
        case rules.AdamW():
            rate, decay = how.learning_rate, how.weight_decay
            return optax.adamw(rate, how.beta1, how.beta2, how.epsilon, weight_decay=decay)
        case rules.Adam():
            return optax.adam(how.learning_rate, how.beta1, how.beta2, how.epsilon)
        case rules.AdaGrad():
            return optax.adagrad(how.learning_rate, how.initial, how.epsilon)
        case rules.RmsProp():
            return optax.rmsprop(how.learning_rate, how.decay, how.epsilon)
    raise DlbenchError("In JAX, give an Optax transformation: anything with init and update.")


class OptaxOptimizer:
    """A transformation, and its state between steps."""

    def __init__(self, how: Any, weights: Sequence[Parameter]) -> None:
        self._transformation = _make(how)
        self._weights = weights
        self.reset()

    def reset(self) -> None:
        # A step is given the state's buffers to overwrite, so no two may be the same.
        fresh = jax.tree.map(jax.numpy.array, self._transformation.init(self.values))
        self.state = jax.device_put(fresh, self.values[0].device)

    @property
    def values(self) -> list[Any]:
        return [weight.value for weight in self._weights]

    def updated(self, values: list[Any], state: Any, gradients: Sequence[Any]) -> Any:
        steps, state = self._transformation.update(list(gradients), state, values)
        return [(w + step).astype(w.dtype) for w, step in zip(values, steps, strict=True)], state

    def keep(self, values: list[Any], state: Any) -> None:
        self.state = state
        for weight, value in zip(self._weights, values, strict=True):
            weight.value = value

    def tensors(self) -> list[Any]:
        return list(jax.tree.leaves(self.state))


def optimizer(how: Any, weights: Sequence[Parameter], mode: str) -> Stepper:
    own = OptaxOptimizer(how, weights)
    run = jax.jit(own.updated, donate_argnums=(0, 1)) if mode == "jit" else own.updated

    def step(gradients: Sequence[Any]) -> Any:
        own.keep(*run(own.values, own.state, gradients))
        return own.values

    return Stepper(step, own.reset, own.tensors)
