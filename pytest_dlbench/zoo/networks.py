"""How layers combine. A weight's name is its path, as in "stage1.0.body.conv1.weight"."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.zoo.experts import Experts
from pytest_dlbench.zoo.layer import Layer, Weights
from pytest_dlbench.zoo.operators import Dense, Embedding


def within(weights: Weights, name: str) -> Weights:
    """The weights of one part of a network, by their names inside it."""
    stem = f"{name}."
    return {key.removeprefix(stem): array for key, array in weights.items() if key.startswith(stem)}


class Network(Layer):
    """A layer that is made of named parts, and takes one input."""

    @property
    def parts(self) -> Mapping[str, Layer]:
        raise NotImplementedError

    @property
    def vocabulary(self) -> int | None:
        """The number of tokens that it knows, or None if it takes no tokens."""
        first = next(iter(self.parts.values()))
        return first.vocabulary if isinstance(first, Network | Embedding) else None

    def initial(self, rng: np.random.Generator) -> Weights:
        return {
            f"{name}.{key}": array
            for name, part in self.parts.items()
            for key, array in part.initial(rng).items()
        }

    def layers(self, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
        """Each layer that is no network, in the order in which they run, and its input's shape."""
        for part in self.parts.values():
            yield from _layers(part, shape)

    def products(self, shape: Shape) -> Iterator[int]:
        """The multiply-adds of each layer that has any, in order."""
        for layer, given in self.layers(shape):
            if count := layer.multiply_adds([given]):
                yield count

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return sum(self.products(shapes[0]))

    def _apply(self, name: str, x: Array, weights: Weights, training: bool) -> Array:
        return self.parts[name].reference([x], within(weights, name), training)


def _layers(layer: Layer, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
    if isinstance(layer, Network):
        yield from layer.layers(shape)
    else:
        yield layer, shape


class Chain(Network):
    """One layer after another. Those given by position are named by it."""

    def __init__(self, *numbered: Layer, **named: Layer) -> None:
        self._parts = {str(index): layer for index, layer in enumerate(numbered)} | named

    @property
    def parts(self) -> Mapping[str, Layer]:
        return self._parts

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = inputs[0]
        for name in self.parts:
            x = self._apply(name, x, weights, training)
        return x

    def output_shape(self, shape: Shape) -> Shape:
        for part in self.parts.values():
            shape = part.output_shape(shape)
        return shape

    def layers(self, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
        for part in self.parts.values():
            yield from _layers(part, shape)
            shape = part.output_shape(shape)


@dataclass(frozen=True)
class Residual(Network):
    """The body's output plus the shortcut's, or plus the input. With `relu`, a ReLU follows."""

    body: Layer
    shortcut: Layer | None = None
    relu: bool = False

    @property
    def parts(self) -> Mapping[str, Layer]:
        if self.shortcut is None:
            return {"body": self.body}
        return {"body": self.body, "shortcut": self.shortcut}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = inputs[0]
        skipped = self._apply("shortcut", x, weights, training) if self.shortcut else x
        y: Array = self._apply("body", x, weights, training) + skipped
        return np.maximum(y, 0) if self.relu else y

    def output_shape(self, shape: Shape) -> Shape:
        return self.body.output_shape(shape)


@dataclass(frozen=True)
class Concat(Network):
    """An image's channels, followed by those that the body makes of it."""

    body: Layer

    @property
    def parts(self) -> Mapping[str, Layer]:
        return {"body": self.body}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.concatenate([inputs[0], self._apply("body", inputs[0], weights, training)], 1)

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[1] + self.body.output_shape(shape)[1], *shape[2:])


@dataclass(frozen=True)
class Mixture(Network):
    """Experts, with a linear router that scores them for each token."""

    experts: Experts

    @property
    def parts(self) -> Mapping[str, Layer]:
        router = Dense(self.experts.width, self.experts.count, bias=False)
        return {"router": router, "experts": self.experts}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        scores = self._apply("router", inputs[0], weights, training)
        return self.experts.reference([inputs[0], scores], within(weights, "experts"), training)


@dataclass(frozen=True)
class Tied(Network):
    """Tokens in and their logits out, through one table."""

    embedding: Embedding
    body: Layer

    @property
    def parts(self) -> Mapping[str, Layer]:
        return {"embedding": self.embedding, "body": self.body}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = self._apply("embedding", inputs[0], weights, training)
        return np.asarray(self._apply("body", x, weights, training) @ weights["embedding.weight"].T)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.embedding.vocabulary)

    def layers(self, shape: Shape) -> Iterator[tuple[Layer, Shape]]:
        embedded = self.embedding.output_shape(shape)
        yield self.embedding, shape
        yield from _layers(self.body, embedded)
        yield Dense(self.embedding.width, self.embedding.vocabulary, bias=False), embedded
