"""Update rules. Each is the NumPy reference for an optimizer, and names the framework's own.

A rule takes a tensor's weights, its gradient and its state, and returns the new weights. The state
is a dict that starts at zero for any key, and `state["step"]` counts from 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from pytest_dlbench.errors import DlbenchError, unknown

State = dict[str, Any]
Update = Callable[[Any, Any, State], Any]

# Epsilon is added to the root of the mean square, to the mean square itself, or to the root before
# Adam corrects its bias.
EPSILON_AT = ("root", "square", "uncorrected root")
_DECAYS = ("momentum", "beta1", "beta2", "decay")


@dataclass(frozen=True)
class Rule:
    """The base of the update rules, which checks their settings."""

    learning_rate: float = 0.001

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "epsilon_at":
                self._require_number(name, value)
            elif value is not None and value not in EPSILON_AT:
                raise unknown(name, value, EPSILON_AT)

    def _require_number(self, name: str, value: object) -> None:
        limit, wanted = (
            (1, "from 0 to below 1") if name in _DECAYS else (math.inf, "that is positive")
        )
        in_range = isinstance(value, int | float) and 0 <= value < limit
        if not in_range or (name == "learning_rate" and value == 0):
            raise DlbenchError(f"{type(self).__name__}({name}={value!r}): give a number {wanted}.")

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Sgd(Rule):
    """Stochastic gradient descent, with momentum that is not dampened."""

    learning_rate: float = 0.01
    momentum: float = 0.0

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        state["speed"] = self.momentum * state["speed"] + gradient
        return weight - self.learning_rate * state["speed"]


@dataclass(frozen=True, kw_only=True)
class Adaptive(Rule):
    """The base of the rules that divide a step by the root of the squared gradients.

    Attributes:
        epsilon: What keeps that root from being zero.
        epsilon_at: Where it is added, as one of `EPSILON_AT`. Frameworks differ on that, and by
            default each is held to its own way.
    """

    epsilon: float = 1e-8
    epsilon_at: str | None = None

    def _root(self, square: Any, correction: float = 1.0) -> Any:
        if self.epsilon_at == "square":
            return (square / correction + self.epsilon) ** 0.5
        if self.epsilon_at == "uncorrected root":
            return (square**0.5 + self.epsilon) / correction**0.5
        return (square / correction) ** 0.5 + self.epsilon


@dataclass(frozen=True, kw_only=True)
class Adam(Adaptive):
    """Adam, with both of its means corrected for their bias."""

    beta1: float = 0.9
    beta2: float = 0.999

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        state["mean"] = self.beta1 * state["mean"] + (1 - self.beta1) * gradient
        state["square"] = self.beta2 * state["square"] + (1 - self.beta2) * gradient**2
        mean = state["mean"] / (1 - self.beta1 ** state["step"])
        root = self._root(state["square"], 1 - self.beta2 ** state["step"])
        return weight - self.learning_rate * mean / root


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam with weight decay that is applied to the weights, and not through the gradient."""

    weight_decay: float = 0.01

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        decayed = weight * (1 - self.learning_rate * self.weight_decay)
        return super().__call__(decayed, gradient, state)


@dataclass(frozen=True, kw_only=True)
class AdaGrad(Adaptive):
    """AdaGrad, whose sum of squared gradients starts from `initial`."""

    initial: float = 0.0

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        state["square"] = state["square"] + gradient**2
        return weight - self.learning_rate * gradient / self._root(self.initial + state["square"])


@dataclass(frozen=True, kw_only=True)
class RmsProp(Adaptive):
    """RMSProp, whose mean of squared gradients keeps `decay` of itself in each step."""

    decay: float = 0.99

    def __call__(self, weight: Any, gradient: Any, state: State) -> Any:
        state["square"] = self.decay * state["square"] + (1 - self.decay) * gradient**2
        return weight - self.learning_rate * gradient / self._root(state["square"])


def placed(rule: Update, epsilon_at: str) -> Update:
    """`rule` with its epsilon at `epsilon_at`, unless it has no epsilon or names a place itself."""
    if isinstance(rule, Adaptive) and rule.epsilon_at is None:
        return replace(rule, epsilon_at=epsilon_at)
    return rule


def name_of(optimizer: Any) -> str:
    """A name that is the same in every process, so that it can be part of a result's identity."""
    if isinstance(optimizer, Rule):
        values = ((item.name, getattr(optimizer, item.name)) for item in fields(optimizer))
        settings = ", ".join(f"{name}={value}" for name, value in values if value is not None)
        return f"{type(optimizer).__name__}({settings})"
    optimizer = getattr(optimizer, "func", optimizer)
    return str(getattr(optimizer, "__name__", type(optimizer).__name__))


@dataclass(frozen=True)
class Recipe:
    """How a training step updates the weights.

    Attributes:
        optimizer: A rule, for the framework's own optimizer, or what makes the user's.
        reference: The rule that the user's optimizer follows.
        clip: Limits the norm of all the gradients together.
    """

    optimizer: Any = Sgd(0.01, momentum=0.9)
    reference: Update | None = field(default=None, kw_only=True)
    clip: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.optimizer, type) and issubclass(self.optimizer, Rule):
            raise DlbenchError(f"Write {self.optimizer.__name__}(), with its parentheses.")
        if isinstance(self.optimizer, int | float | str):
            raise DlbenchError(
                f"{self.optimizer!r} is no optimizer. Give one such as optimizers.Adam(0.001)."
            )
        if self.reference and (isinstance(self.reference, type) or not callable(self.reference)):
            raise DlbenchError(
                "reference= takes a rule such as optimizers.Adam(0.001), or a NumPy function of "
                "(weight, gradient, state) that returns the new weight."
            )
        if not (self.clip is None or (isinstance(self.clip, int | float) and self.clip > 0)):
            raise DlbenchError(f"clip={self.clip!r}: give a positive number.")

    @property
    def rule(self) -> Update | None:
        """What a step is checked against. None for a user's optimizer that has no reference."""
        if self.reference:
            return self.reference
        return self.optimizer if isinstance(self.optimizer, Rule) else None

    @property
    def described(self) -> dict[str, str | float | None]:
        """What a result's identity says of it."""
        return {"optimizer": name_of(self.optimizer), "clip": self.clip}
