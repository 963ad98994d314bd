"""Layers on images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pytest_dlbench.adapter import Array, Shape
from pytest_dlbench.zoo.layer import Layer, Weights, near_one, uniform


@dataclass(frozen=True, kw_only=True)
class _Window(Layer):
    """A layer that slides a square window over an image."""

    takes_images = True

    kernel: int
    stride: int = 1
    pad: int = 0

    def output_size(self, size: int) -> int:
        return (size + 2 * self.pad - self.kernel) // self.stride + 1

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:2], *map(self.output_size, shape[2:]))

    def taps(self, x: Array, fill: float = 0.0) -> Iterator[Array]:
        """For each position in the window, the input that it sees at every output pixel."""
        sides = (self.pad, self.pad)
        padded = np.pad(x, ((0, 0), (0, 0), sides, sides), constant_values=fill)
        height, width = (self.output_size(size) * self.stride for size in x.shape[2:])
        for row, column in np.ndindex(self.kernel, self.kernel):
            yield padded[
                :, :, row : row + height : self.stride, column : column + width : self.stride
            ]


@dataclass(frozen=True)
class Conv(_Window):
    """A convolution. With `depthwise`, each channel has its own filter, and stays one channel."""

    inputs: int
    outputs: int
    depthwise: bool = False
    bias: bool = True
    gain: float = 1.0

    @property
    def fan_in(self) -> int:
        return self.kernel**2 * (1 if self.depthwise else self.inputs)

    def initial(self, rng: np.random.Generator) -> Weights:
        shape = (self.outputs, 1 if self.depthwise else self.inputs, self.kernel, self.kernel)
        bias = {"bias": uniform(rng, shape[:1], self.fan_in)} if self.bias else {}
        return {"weight": uniform(rng, shape, self.fan_in, self.gain), **bias}

    def output_shape(self, shape: Shape) -> Shape:
        return super().output_shape((shape[0], self.outputs, *shape[2:]))

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        patches = np.stack(list(self.taps(inputs[0])), axis=2)
        batch, _, _, height, width = patches.shape
        groups = self.inputs if self.depthwise else 1
        filters = weights["weight"].reshape(groups, -1, self.fan_in)
        y: Array = filters @ patches.reshape(batch, groups, self.fan_in, height * width)
        y = y.reshape(batch, self.outputs, height, width)
        return y + weights["bias"][:, None, None] if self.bias else y

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        batch, _, height, width = shapes[0]
        return (
            batch * self.output_size(height) * self.output_size(width) * self.outputs * self.fan_in
        )


@dataclass(frozen=True)
class MaxPool(_Window):
    """The largest value in each window."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return reduce(np.maximum, self.taps(inputs[0], fill=-np.inf))


@dataclass(frozen=True)
class MeanPool(_Window):
    """The mean of each window. Padding counts as zeros."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return reduce(np.add, self.taps(inputs[0])) / self.kernel**2


@dataclass(frozen=True)
class GlobalMeanPool(Layer):
    """The mean of each channel's pixels."""

    takes_images = True

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0].mean(axis=(2, 3)))

    def output_shape(self, shape: Shape) -> Shape:
        return shape[:2]


@dataclass(frozen=True)
class AdaptiveMeanPool(Layer):
    """Pools an image of any size to `side` by `side`, with windows that may overlap."""

    takes_images = True

    side: int

    def matrix(self, size: int) -> Array:
        """The matrix that pools one axis of this size."""
        matrix = np.zeros((self.side, size))
        for index, row in enumerate(matrix):
            start = index * size // self.side
            end = math.ceil((index + 1) * size / self.side)
            row[start:end] = 1 / (end - start)
        return matrix

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        height, width = inputs[0].shape[2:]
        return np.asarray(self.matrix(height) @ inputs[0] @ self.matrix(width).T)

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:2], self.side, self.side)


@dataclass(frozen=True)
class PaddedShortcut(Layer):
    """Every second pixel, with this many channels of zeros before its own and after them."""

    takes_images = True

    zeros: int

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.pad(inputs[0][:, :, ::2, ::2], ((0, 0), (self.zeros, self.zeros), (0, 0), (0, 0)))

    def output_shape(self, shape: Shape) -> Shape:
        return (shape[0], shape[1] + 2 * self.zeros, *(math.ceil(size / 2) for size in shape[2:]))


@dataclass(frozen=True)
class BatchNorm(Layer):
    """Batch normalization. `gain` scales its first weight and bias."""

    takes_images = True

    channels: int
    epsilon: float = 1e-5
    gain: float = 1.0

    def initial(self, rng: np.random.Generator) -> Weights:
        size = self.channels
        return {
            "weight": near_one(rng, size) * self.gain,
            "bias": (near_one(rng, size) - 1) * self.gain,
            "running_mean": near_one(rng, size) - 1,
            "running_var": near_one(rng, size),
        }

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = inputs[0].transpose(0, 2, 3, 1)
        if training:
            mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
        else:
            mean, variance = weights["running_mean"], weights["running_var"]
        normalized = (x - mean) / np.sqrt(variance + self.epsilon)
        y: Array = normalized * weights["weight"] + weights["bias"]
        return y.transpose(0, 3, 1, 2)
