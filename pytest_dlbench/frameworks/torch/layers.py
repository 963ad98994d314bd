"""The zoo's layers as torch's own modules and functions."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_dlbench import zoo
from pytest_dlbench.adapter import Array, Built, Shape
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.frameworks.torch import transformer

_LSTM_NAMES = {"input": "weight_ih_l0", "recurrent": "weight_hh_l0", "bias": "bias_ih_l0"}


def build(layer: zoo.Layer, weights: zoo.Weights) -> Built:
    """A layer on its own: a function if it has no weights and torch has one, or else a module."""
    match layer:
        case zoo.Function():
            return layer.find(torch)
        case zoo.Lstm():
            return Built(_Lstm(layer, weights), _lstm_weights)
        case zoo.Attention(causal):
            return Built(partial(_attention, causal=causal))
        case zoo.GlobalMeanPool():
            return Built(_mean_of_pixels)
    return Built(_operator_function(layer) or module(layer, weights))


def _operator_function(layer: zoo.Layer) -> Callable[..., Tensor] | None:
    match layer:
        case zoo.Gemm(alpha, beta):
            return lambda a, b, c: torch.addmm(c, a, b, alpha=alpha, beta=beta)
        case zoo.MatMul():
            return torch.matmul
        case zoo.Add():
            return torch.add
        case zoo.Relu():
            return torch.relu
        case zoo.Gelu():
            return F.gelu
        case zoo.Softmax():
            return lambda x: torch.softmax(x, -1)
        case zoo.CrossEntropy():
            return F.cross_entropy
        case zoo.MeanSquaredError():
            return F.mse_loss
    return None


def module(layer: zoo.Layer, weights: zoo.Weights) -> nn.Module:
    """A layer as a module that holds these weights."""
    if isinstance(layer, zoo.Lstm):
        return _Lstm(layer, weights)
    # With no storage, so that no time goes on initial values that are about to be replaced.
    with torch.device("meta"):
        made = _image_module(layer) or _operator_module(layer) or _sequence_module(layer)
    if made is None:
        raise CannotRun(f"the torch adapter cannot build {type(layer).__name__}")
    state = {name: torch.tensor(array) for name, array in weights.items()}
    if isinstance(layer, zoo.BatchNorm):
        state["num_batches_tracked"] = torch.tensor(np.array(0))
    made.load_state_dict(state, assign=True)
    return made


def _image_module(layer: zoo.Layer) -> nn.Module | None:
    match layer:
        case zoo.Conv(inputs, outputs, depthwise, bias):
            window = layer.kernel, layer.stride, layer.pad
            return nn.Conv2d(inputs, outputs, *window, groups=inputs if depthwise else 1, bias=bias)
        case zoo.MaxPool():
            return nn.MaxPool2d(layer.kernel, layer.stride, layer.pad)
        case zoo.MeanPool():
            return nn.AvgPool2d(layer.kernel, layer.stride, layer.pad)
        case zoo.AdaptiveMeanPool(side):
            return nn.AdaptiveAvgPool2d(side)
        case zoo.GlobalMeanPool():
            return _Function(_mean_of_pixels)
        case zoo.PaddedShortcut(zeros):
            return _Function(lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, zeros, zeros)))
        case zoo.BatchNorm(channels, epsilon):
            return nn.BatchNorm2d(channels, epsilon)
    return None


def _operator_module(layer: zoo.Layer) -> nn.Module | None:
    match layer:
        case zoo.FlatDense(inputs, outputs, bias=bias):
            return _FlatLinear(inputs, outputs, bias)
        case zoo.Dense(inputs, outputs, bias=bias):
            return nn.Linear(inputs, outputs, bias)
        case zoo.Embedding(vocabulary, width):
            return nn.Embedding(vocabulary, width, _weight=torch.empty(vocabulary, width))
        case zoo.LayerNorm(width, epsilon):
            return nn.LayerNorm(width, epsilon)
        case zoo.RmsNorm(width, epsilon):
            return nn.RMSNorm(width, epsilon)
        case zoo.Relu():
            return nn.ReLU()
        case zoo.Sigmoid():
            return nn.Sigmoid()
        case zoo.Gelu():
            return nn.GELU()
    return None


def _sequence_module(layer: zoo.Layer) -> nn.Module | None:
    match layer:
        case zoo.Heads():
            return transformer.HeadsModule(layer)
        case zoo.SwiGlu():
            return _Function(transformer.swiglu)
        case zoo.Experts():
            return transformer.ExpertsModule(layer)
        case zoo.Positions(length, width):
            return _Function(transformer.add_positions, (length, width))
        case zoo.Tokens(width):
            return _Function(_tokens, (1, 1, width))
        case zoo.FirstStep():
            return _Function(lambda x: x[:, 0])
    return None


# The names of the three classes below are saved in run files, as the kinds of a model's layers.
class _Function(nn.Module):
    """A function as a module. With a `weight_shape`, `fn` also gets a weight."""

    def __init__(self, fn: Callable[..., Tensor], weight_shape: Shape | None = None) -> None:
        super().__init__()
        self.fn = fn
        self.weight = nn.Parameter(torch.empty(weight_shape)) if weight_shape else None

    def forward(self, x: Tensor) -> Tensor:
        return self.fn(x) if self.weight is None else self.fn(x, self.weight)


class _FlatLinear(nn.Linear):
    """A linear layer that first flattens each sample."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class _Lstm(nn.LSTM):
    """An LSTM with one bias, as elsewhere. Training both would double its learning rate."""

    def __init__(self, layer: zoo.Lstm, weights: zoo.Weights) -> None:
        super().__init__(layer.inputs, layer.hidden, batch_first=True)
        given = {native: torch.tensor(weights[name]) for name, native in _LSTM_NAMES.items()}
        self.load_state_dict({**given, "bias_hh_l0": torch.zeros(4 * layer.hidden)})
        self.get_parameter("bias_hh_l0").requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def _lstm_weights(held: Mapping[str, Array]) -> zoo.Weights:
    return {name: held[native] for name, native in _LSTM_NAMES.items()}


def _mean_of_pixels(x: Tensor) -> Tensor:
    return x.mean((2, 3))


def _attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    heads_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)


def _tokens(x: Tensor, first: Tensor) -> Tensor:
    return torch.cat([first.expand(x.shape[0], -1, -1), x.flatten(2).transpose(1, 2)], 1)
