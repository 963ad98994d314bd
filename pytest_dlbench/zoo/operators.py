"""Layers on vectors and matrices, and losses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.zoo.layer import Layer, Weights, near_one, uniform


@dataclass(frozen=True)
class Add(Layer):
    """The sum of two tensors."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0] + inputs[1])


@dataclass(frozen=True)
class MatMul(Layer):
    """The product of two matrices, or of two batches of them."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0] @ inputs[1])

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        left, right = shapes[:2]
        return math.prod((*np.broadcast_shapes(left[:-2], right[:-2]), *left[-2:], right[-1]))


@dataclass(frozen=True)
class Gemm(MatMul):
    """The general matrix product, alpha·A·B + beta·C."""

    alpha: float = 1.0
    beta: float = 1.0

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        a, b, c = inputs
        return np.asarray(self.alpha * (a @ b) + self.beta * c)


@dataclass(frozen=True)
class Dense(Layer):
    """A linear layer on the last axis."""

    inputs: int
    outputs: int
    gain: float = 1.0
    bias: bool = True

    def initial(self, rng: np.random.Generator) -> Weights:
        weights = {"weight": uniform(rng, (self.outputs, self.inputs), self.inputs, self.gain)}
        if self.bias:
            weights["bias"] = uniform(rng, (self.outputs,), self.inputs)
        return weights

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        y: Array = inputs[0] @ weights["weight"].T
        return y + weights["bias"] if self.bias else y

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        return math.prod(shapes[0]) * self.outputs

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.outputs)


@dataclass(frozen=True, kw_only=True)
class FlatDense(Dense):
    """A linear layer on a flattened image of this many channels."""

    takes_images = True

    channels: int

    def channels_last(self, weight: Array) -> Array:
        """The weight for NHWC images, which then need no transposing."""
        by_channel = weight.reshape(self.outputs, self.channels, -1)
        return by_channel.swapaxes(1, 2).reshape(weight.shape)

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return super().reference([inputs[0].reshape(-1, self.inputs)], weights, training)

    def output_shape(self, shape: Shape) -> Shape:
        return shape[0], self.outputs


@dataclass(frozen=True)
class Embedding(Layer):
    """Looks up a row of its table for each token."""

    vocabulary: int
    width: int
    gain: float = 1.0

    def initial(self, rng: np.random.Generator) -> Weights:
        return {"weight": uniform(rng, (self.vocabulary, self.width), 1, self.gain)}

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.width)

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(weights["weight"][inputs[0]], np.float64)

    def elements_unread(self, shapes: Sequence[Shape]) -> int:
        return max(self.vocabulary - math.prod(shapes[0]), 0) * self.width


@dataclass(frozen=True)
class Relu(Layer):
    """The larger of each element and zero."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(np.maximum(inputs[0], 0))


@dataclass(frozen=True)
class Sigmoid(Layer):
    """The logistic function of each element."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(special.expit(inputs[0]))


@dataclass(frozen=True)
class Gelu(Layer):
    """GELU in its exact form, with erf."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0] * special.ndtr(inputs[0]))


@dataclass(frozen=True)
class SwiGlu(Layer):
    """The SiLU of the first half of the last axis, times the second half."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        gate, value = np.split(inputs[0], 2, axis=-1)
        return np.asarray(gate * special.expit(gate) * value)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // 2)


@dataclass(frozen=True)
class Softmax(Layer):
    """The softmax over the last axis."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(special.softmax(inputs[0], axis=-1))


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Layer normalization over the last axis."""

    width: int
    epsilon: float = 1e-5

    def initial(self, rng: np.random.Generator) -> Weights:
        return {"weight": near_one(rng, self.width), "bias": near_one(rng, self.width) - 1}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        centred = inputs[0] - inputs[0].mean(axis=-1, keepdims=True)
        return np.asarray(_unit_rms(centred, self.epsilon) * weights["weight"] + weights["bias"])


@dataclass(frozen=True)
class RmsNorm(Layer):
    """Divides by the root mean square of the last axis, and multiplies by a weight."""

    width: int
    epsilon: float = 1e-6

    def initial(self, rng: np.random.Generator) -> Weights:
        return {"weight": near_one(rng, self.width)}

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return _unit_rms(inputs[0], self.epsilon) * weights["weight"]


def _unit_rms(x: Array, epsilon: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon))


@dataclass(frozen=True)
class CrossEntropy(Layer):
    """The mean cross entropy over rows, from logits and integer labels."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        logits, labels = inputs
        return np.asarray(
            -special.log_softmax(logits, axis=-1)[np.arange(len(labels)), labels].mean()
        )


@dataclass(frozen=True)
class MeanSquaredError(Layer):
    """The mean squared difference between a tensor and its target."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(((inputs[0] - inputs[1]) ** 2).mean())
