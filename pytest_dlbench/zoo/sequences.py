"""Layers on sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.errors import DlbenchError
from pytest_dlbench.zoo.layer import Layer, Weights, uniform


@dataclass(frozen=True)
class Lstm(Layer):
    """An LSTM that takes (batch, steps, inputs) and returns every step.

    Its gates are in the order input, forget, cell, output.
    """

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

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:2], self.hidden)


@dataclass(frozen=True)
class Attention(Layer):
    """Scaled dot-product attention on queries, keys and values of (batch, length, heads, depth)."""

    causal: bool = False

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        query, key, value = (x.swapaxes(1, 2) for x in inputs)
        scores = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[-1])
        if self.causal:
            scores = np.where(np.tri(query.shape[2], key.shape[2]) > 0, scores, -np.inf)
        return np.asarray(special.softmax(scores, axis=-1) @ value).swapaxes(1, 2)

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return 2 * math.prod(shapes[0]) * shapes[1][1]


@dataclass(frozen=True)
class Heads(Layer):
    """Attention on queries, keys and values that lie side by side in (batch, length, width).

    Attributes:
        group: How many neighbouring heads share one head of keys and values.
        rope_base: If given, queries and keys get rotary positions. As in transformers, each
            element in the first half of a head turns with its counterpart in the second half.
    """

    heads: int
    causal: bool = False
    group: int = 1
    rope_base: float | None = None

    def __post_init__(self) -> None:
        if self.group < 1 or self.heads % self.group:
            raise DlbenchError(
                f"{self.heads} heads do not make groups of {self.group}. "
                f"Give group= a divisor of {self.heads}."
            )

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def head_counts(self) -> tuple[int, int, int]:
        """Of the queries, the keys and the values."""
        return self.heads, self.kv_heads, self.kv_heads

    def depth(self, width: int) -> int:
        """The size of one head, in an input of this width."""
        depth, rest = divmod(width, sum(self.head_counts))
        if rest or (self.rope_base and depth % 2):
            multiple = sum(self.head_counts) * (2 if self.rope_base else 1)
            raise DlbenchError(
                f"{self!r} cannot split a width of {width}. Give it a multiple of {multiple}."
            )
        return depth

    def rope_tables(self, length: int, depth: int) -> tuple[Array, Array]:
        """Two of (length, depth): a head becomes `head * cos + head_with_halves_swapped * sin`."""
        assert self.rope_base is not None
        angles = np.outer(np.arange(length), self.rope_base ** (-np.arange(0, depth, 2) / depth))
        cos, sin = np.cos(angles), np.sin(angles)
        return np.hstack([cos, cos]), np.hstack([-sin, sin])

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        batch, length, width = inputs[0].shape
        by_head = inputs[0].reshape(batch, length, -1, self.depth(width))
        query, key, value = np.split(by_head, [self.heads, self.heads + self.kv_heads], axis=2)
        if self.rope_base:
            query, key = _rotated(query, self.rope_base), _rotated(key, self.rope_base)
        three = query, key.repeat(self.group, axis=2), value.repeat(self.group, axis=2)
        return Attention(self.causal).reference(three, {}, training).reshape(batch, length, -1)

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return 2 * math.prod(self.output_shape(shapes[0])) * shapes[0][1]

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:2], self.heads * self.depth(shape[2]))


def _rotated(x: Array, base: float) -> Array:
    """In complex numbers, so that a mistake in the tables that the frameworks use would show."""
    real, imaginary = np.split(x, 2, axis=-1)
    _, length, _, pairs = real.shape
    angles = np.arange(length)[:, None, None] / base ** (np.arange(pairs) / pairs)
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)


@dataclass(frozen=True)
class Positions(Layer):
    """Adds a learned vector to each step. A shorter sequence uses the first ones."""

    length: int
    width: int
    gain: float = 1.0

    def initial(self, rng: np.random.Generator) -> Weights:
        return {"weight": uniform(rng, (self.length, self.width), 1, self.gain)}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0] + weights["weight"][: inputs[0].shape[1]])


@dataclass(frozen=True)
class Tokens(Layer):
    """An image's pixels as a sequence, after a learned class token."""

    takes_images = True

    width: int

    def initial(self, rng: np.random.Generator) -> Weights:
        return {"weight": uniform(rng, (1, 1, self.width), 1)}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        pixels = inputs[0].reshape(len(inputs[0]), self.width, -1).swapaxes(1, 2)
        return np.concatenate([weights["weight"].repeat(len(pixels), axis=0), pixels], axis=1)

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], 1 + shape[2] * shape[3], self.width


@dataclass(frozen=True)
class FirstStep(Layer):
    """The first step of each sequence, which is where a class token lies."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return inputs[0][:, 0]

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], shape[2]
