"""Layers on images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from pytest_dlbench.adapter import Array
from pytest_dlbench.zoo.layer import Layer, Shape, Weights, near_one, uniform


@dataclass(frozen=True, kw_only=True)
class _Window(Layer):
    takes_images = True

    kernel: int
    stride: int = 1
    pad: int = 0

    def output_size(self, size: int) -> int:
        return (size + 2 * self.pad - self.kernel) // self.stride + 1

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
    """With `depthwise`, each channel has its own filter and `outputs` equals `inputs`."""

    inputs: int
    outputs: int
    depthwise: bool = False

    @property
    def fan_in(self) -> int:
        return self.kernel**2 * (1 if self.depthwise else self.inputs)

    def initial(self, rng: np.random.Generator) -> Weights:
        shape = (self.outputs, 1 if self.depthwise else self.inputs, self.kernel, self.kernel)
        return {
            "weight": uniform(rng, shape, self.fan_in),
            "bias": uniform(rng, shape[:1], self.fan_in),
        }

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        patches = np.stack(list(self.taps(inputs[0])), axis=2)
        batch, _, _, height, width = patches.shape
        groups = self.inputs if self.depthwise else 1
        filters = weights["weight"].reshape(groups, -1, self.fan_in)
        y: Array = filters @ patches.reshape(batch, groups, self.fan_in, height * width)
        y = y.reshape(batch, self.outputs, height, width)
        y += weights["bias"][:, None, None]
        return y

    def multiply_adds(self, shapes: Sequence[Shape]) -> int:
        batch, _, height, width = shapes[0]
        return (
            batch * self.output_size(height) * self.output_size(width) * self.outputs * self.fan_in
        )


@dataclass(frozen=True)
class MaxPool(_Window):
    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return reduce(np.maximum, self.taps(inputs[0], fill=-np.inf))


@dataclass(frozen=True)
class MeanPool(_Window):
    """Padding counts as zeros."""

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return reduce(np.add, self.taps(inputs[0])) / self.kernel**2


@dataclass(frozen=True)
class GlobalMeanPool(Layer):
    takes_images = True

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        return np.asarray(inputs[0].mean(axis=(2, 3)))


@dataclass(frozen=True)
class BatchNorm(Layer):
    takes_images = True

    channels: int
    epsilon: float = 1e-5

    def initial(self, rng: np.random.Generator) -> Weights:
        size = self.channels
        return {
            "weight": near_one(rng, size),
            "bias": near_one(rng, size) - 1,
            "running_mean": near_one(rng, size) - 1,
            "running_var": near_one(rng, size),
        }

    def reference(self, inputs: Sequence[Array], weights: Weights, training: bool) -> Array:
        x = inputs[0].transpose(0, 2, 3, 1)
        if training:
            mean, variance = x.mean(axis=(0, 1, 2)), x.var(axis=(0, 1, 2))
        else:
            mean, variance = weights["running_mean"], weights["running_var"]
        y: Array = (x - mean) / np.sqrt(variance + self.epsilon) * weights["weight"] + weights[
            "bias"
        ]
        return y.transpose(0, 3, 1, 2)
