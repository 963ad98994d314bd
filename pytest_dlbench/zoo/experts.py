"""The experts of a mixture."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.zoo.layer import Layer, Weights, uniform
from pytest_dlbench.zoo.operators import SwiGlu


@dataclass(frozen=True)
class Experts(Layer):
    """SwiGLU networks side by side. It takes tokens, and each token's score for each expert.

    A token goes through the `active` experts that it scores highest. Their outputs are summed,
    weighted by the softmax of those scores.
    """

    count: int
    active: int
    width: int
    hidden: int
    gain: float = 1.0

    def __post_init__(self) -> None:
        if not 1 <= self.active <= self.count:
            raise DlbenchError(
                f"A token cannot take {self.active} of {self.count} experts. "
                f"Give active= a number from 1 to {self.count}."
            )

    def initial(self, rng: np.random.Generator) -> Weights:
        return {
            "up": uniform(rng, (self.count, 2 * self.hidden, self.width), self.width, self.gain),
            "down": uniform(rng, (self.count, self.width, self.hidden), self.hidden),
        }

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = inputs[0].reshape(-1, self.width)
        scores = inputs[1].reshape(-1, self.count)
        chosen = np.argsort(-scores, axis=-1, kind="stable")[:, : self.active]
        shares = special.softmax(np.take_along_axis(scores, chosen, axis=-1), axis=-1)
        y = np.zeros_like(x)
        for expert, (up, down) in enumerate(zip(weights["up"], weights["down"], strict=True)):
            tokens, ranks = np.nonzero(chosen == expert)
            hidden = SwiGlu().reference([x[tokens] @ up.T], {}, training)
            y[tokens] += shares[tokens, ranks, None] * (hidden @ down.T)
        return y.reshape(inputs[0].shape)

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return math.prod(shapes[0][:-1]) * self.active * self._weights_of_one

    def elements_unread(self, shapes: Sequence[Shape]) -> int:
        """As many as there are on average, if every choice of experts is as likely."""
        passed_over = (1 - self.active / self.count) ** math.prod(shapes[0][:-1])
        return round(self.count * passed_over * self._weights_of_one)

    def tiling(self, choices: int) -> tuple[int, int]:
        """For static shapes, each expert's tokens are padded to whole tiles, and none is dropped.

        Returns the rows of one tile, and the most tiles that so many choices can fill. Together
        those have fewer than two rows for each choice.
        """
        tile = max(choices // self.count, 1)
        return tile, (choices + self.count * (tile - 1)) // tile

    @property
    def _weights_of_one(self) -> int:
        return 3 * self.width * self.hidden
