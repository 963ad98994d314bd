"""Layers on sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array
from pytest_dlbench.zoo.layer import Layer, Shape, Weights, uniform


@dataclass(frozen=True)
class Lstm(Layer):
    """Takes (batch, steps, inputs) and returns every step. Gates: input, forget, cell, output."""

    inputs: int
    hidden: int

    def initial(self, rng: np.random.Generator) -> Weights:
        gates = 4 * self.hidden
        shapes = {
            "input": (gates, self.inputs),
            "recurrent": (gates, self.hidden),
            "bias": (gates,),
        }
        return {name: uniform(rng, shape, self.hidden) for name, shape in shapes.items()}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        projected = inputs[0] @ weights["input"].T + weights["bias"]
        state = cell = np.zeros((len(projected), self.hidden), projected.dtype)
        states = []
        for step in projected.swapaxes(0, 1):
            write, forget, new, read = np.split(step + state @ weights["recurrent"].T, 4, axis=-1)
            cell = special.expit(forget) * cell + special.expit(write) * np.tanh(new)
            state = special.expit(read) * np.tanh(cell)
            states.append(state)
        return np.stack(states, axis=1)

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return math.prod(shapes[0][:2]) * 4 * self.hidden * (self.inputs + self.hidden)


@dataclass(frozen=True)
class Attention(Layer):
    """Scaled dot-product attention on queries, keys and values of (batch, length, heads, depth)."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        query, key, value = (x.swapaxes(1, 2) for x in inputs)
        scores = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[-1])
        return np.asarray(special.softmax(scores, axis=-1) @ value).swapaxes(1, 2)

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return 2 * math.prod(shapes[0]) * shapes[1][1]
